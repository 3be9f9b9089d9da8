"""The rows that we prove on networks, and our CPU time on one thread, beside auto_LiRPA's CROWN.

Usage: python benchmarks/proofs_against_crown.py [SHARED]

The reference in truth/crown/ is auto_LiRPA 0.7.1. The times are beside 0.3, its last release on
PyPI, on the first rows of each file, if `make lirpa` has installed it. Exits 1 if we prove over two
rows fewer than the reference, or one that its attack breaks.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from calibration.graph.to_layers.reading import read_network
from calibration.inputs.problem import Problem, load_problem
from guard.tensors import Array
from guard.verification.networks.prover import NetworkProver
from rig import RESNET, ROOT, shared, timed, use_cores

CIFAR, MNIST, DIGITS = "data/cifar10_test.npz", "data/mnist_test.npz", "truth/digits_exact.npz"
CERTIFIED = {"mean": (0.485, 0.456, 0.406), "std": 0.225}
CASES: list[tuple[str, str, str, dict[str, Any]]] = [
    ("digits_mlp", "0.05", DIGITS, {}),
    ("digits_mlp", "0.1", DIGITS, {}),
    ("mnist_wk17a_eps0.1", "0.1", MNIST, {}),
    ("cifar_base_kw", "1of255", CIFAR, CERTIFIED),
    ("cifar_base_kw", "2of255", CIFAR, CERTIFIED),
    ("resnet_2b", "1of255", CIFAR, RESNET),
    ("resnet_2b", "2of255", CIFAR, RESNET),
]
PEER = ROOT / ".peers/lirpa/bin/python"
PEER_ROWS = 20
MOST_ROWS_LOST = 2


def peer_seconds(model: Path, problem: Problem, eps: float, reference: Array) -> float:
    if not PEER.exists():
        return math.nan
    rows = problem.rows(slice(PEER_ROWS))
    low, high = (problem.imported.tensor((rows + move).clip(0, 1)) for move in (-eps, eps))
    with tempfile.NamedTemporaryFile(suffix=".npz") as boxes:
        np.savez(boxes.name, low=low, high=high, prediction=problem.prediction[:PEER_ROWS])
        command = [PEER, "-I", "-Wignore", ROOT / "benchmarks/on_auto_lirpa.py", model, boxes.name]
        output = subprocess.check_output(list(map(str, command)))
    gaps, seconds = json.loads(output.splitlines()[-1])
    if ((np.array(gaps) > 0) != (reference[:PEER_ROWS] > 0)).sum() > 1:
        sys.exit(f"auto_LiRPA does not prove the reference's rows of {model.name}")
    return float(seconds)


def measure(name: str, label: str, data: str, units: dict[str, Any]) -> bool:
    known = np.load(shared(f"truth/crown/{name}_crown_{label}.npz"))
    model, eps = shared(f"models/{name}.onnx"), known["eps"].item()
    problem = load_problem(model, np.load(shared(data))["x"][known["rows"]], bounds=(0, 1), **units)
    network = read_network(problem.imported)
    prover = NetworkProver(network, problem.model.spec, problem.preprocessing, "linf")
    batch, decision = problem.batch(slice(None)), problem.prediction

    first, seconds = timed(prover.proves, batch[:PEER_ROWS], decision[:PEER_ROWS], eps)
    speed_up = peer_seconds(model, problem, eps, known["crown"]) / seconds
    others, more_seconds = timed(prover.proves, batch[PEER_ROWS:], decision[PEER_ROWS:], eps)
    seconds += more_seconds
    plain_seconds = min(timed(problem.model.logits, batch)[1] for _ in range(3))

    proven = np.concatenate([first, others])
    reference = (known["crown"] > 0).sum()
    broken = known["attack_margin"] <= eps
    print(
        f"{name:18} {label:6} {reference:9} {proven.sum():6} {(~broken).sum():8} "
        f"{(proven & broken).sum():5} {1000 * seconds / len(batch):8.1f} "
        f"{seconds / plain_seconds:7.0f} {speed_up:8.1f}",
        flush=True,
    )
    return bool(proven.sum() >= reference - MOST_ROWS_LOST and not proven[broken].any())


if __name__ == "__main__":
    use_cores(1)
    print("model              eps    reference proven unbroken wrong ms a row  passes speed-up")
    results = [measure(*case) for case in CASES]
    sys.exit(int(not all(results)))
