"""CLEVER's scores and CPU time on one thread, beside the Adversarial Robustness Toolbox's.

Usage: python benchmarks/clever_against_art.py [SHARED]

Both take 50 batches of 64 from 3,200 distinct points. ART draws its batches from a pool, which is
made that large. Exits 1 if ours is under 20 times as fast.
"""

import os
import sys
import tempfile

import numpy as np
import torch

from calibration.inputs.problem import Problem, load_problem
from calibration.margins.bounds.sampling import Sampling
from calibration.margins.threats.norms import NORMS
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.measure import measure_by_clever
from calibration.running.work import working
from guard.tensors import Array
from peers import TorchModel
from rig import RESNET, shared, timed, use_cores

ROWS = 12
BATCHES, BATCH_SAMPLES = 50, 64
RADII = {"linf": 8 / 255, "l2": 1.0, "l1": 20.0}
LEAST_SPEED_UP = 20


def ours(problem: Problem, norm: str) -> Array:
    sampling = Sampling(RADII[norm], BATCHES, BATCH_SAMPLES, seed=0)
    with working(problem) as work:
        return measure_by_clever(
            work,
            np.arange(len(problem)),
            ThreatModel.of(norm, work.problem.preprocessing),
            sampling,
        ).bounds.lower


def main() -> int:
    x = np.load(shared("truth/resnet_2b_peers.npz"))["x"][:ROWS]
    problem = load_problem(shared("models/resnet_2b.onnx"), x, **RESNET)
    with tempfile.TemporaryDirectory() as os.environ["HOME"]:  # ART writes there on import.
        from art.estimators.classification import PyTorchClassifier
        from art.metrics import clever_u

    shape, loss = problem.preprocessing.row_shape, torch.nn.CrossEntropyLoss()
    peer = PyTorchClassifier(TorchModel(problem), loss, shape, 10, clip_values=(0, 1))

    def art(norm: str) -> Array:
        settings = (BATCHES, BATCH_SAMPLES, RADII[norm], NORMS[norm].order)
        rows = problem.preprocessing.arrange(x)
        return np.array(
            [clever_u(peer, r, *settings, pool_factor=BATCHES, verbose=False) for r in rows]
        )

    print(
        f"resnet_2b, {ROWS} rows\nnorm  ART s a row  our s a row  speed-up  median score over ART's"
    )
    gains = []
    for norm in NORMS:
        (theirs, slow), (scores, fast) = timed(art, norm), timed(ours, problem, norm)
        gains.append(slow / fast)
        ratio = np.median(scores / theirs)
        print(
            f"{norm:5} {slow / ROWS:11.2f} {fast / ROWS:12.3f} {gains[-1]:9.1f} {ratio:24.3f}",
            flush=True,
        )
    return int(min(gains) < LEAST_SPEED_UP)


if __name__ == "__main__":
    torch.set_num_threads(use_cores(1))
    sys.exit(main())
