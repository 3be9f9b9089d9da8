"""The attack's margins and CPU time on one thread, beside AutoAttack's FAB with 100 steps.

Usage: python benchmarks/attack_against_fab.py [SHARED]

Our time covers all that `guard margins` does once the model is loaded: the attack, its confirmation
in ONNX Runtime, and the gradient-free check. Exits 1 if `standard` misses a target.

FAB takes its gradients from torch, and we from a backward graph in ONNX Runtime. The row
"on torch" is `standard` with FAB's engine, so its speed-up is the algorithm's alone.
"""

import sys

import numpy as np
import torch
from pyautoattack.fab_pt import FABAttack_PT

from calibration.inputs.problem import Problem, load_problem
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.threats.norms import NORMS
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.measure import measure_by_attack
from calibration.running.work import working
from guard.tensors import Array
from peers import TorchModel, on_torch
from rig import RESNET, shared, timed, use_cores

# The most that the mean ratio to the best known margin may be, and the least speed-up.
TARGETS = {"linf": (1.005, 25), "l2": (1.005, 25), "l1": (1.02, 10)}
LENET_ROWS = 500
FAB_BATCH_ROWS = 128


def ours(problem: Problem, norm: str, effort: str) -> Array:
    with working(problem) as work:
        return measure_by_attack(
            work, ThreatModel.of(norm, work.problem.preprocessing), effort
        ).bounds.upper


def fab(problem: Problem, norm: str) -> Array:
    """Infinite where it found nothing."""
    attack = FABAttack_PT(TorchModel(problem), norm=norm.capitalize(), eps=np.inf, device="cpu")
    x, classes = torch.tensor(problem.rows(slice(None))), torch.tensor(problem.prediction)
    batches = zip(x.split(FAB_BATCH_ROWS), classes.split(FAB_BATCH_ROWS), strict=True)
    margin = NORMS[norm].length(torch.cat([attack.perturb(*batch) for batch in batches]) - x)
    return np.where(margin > 0, margin, np.inf)


def resnet() -> bool:
    known = np.load(shared("truth/resnet_2b_peers.npz"))
    problem = load_problem(shared("models/resnet_2b.onnx"), known["x"], **RESNET)
    ours(problem, "linf", "fast")  # First calls set up kernels and buffers, in torch too.
    print(f"resnet_2b, {len(problem)} rows\nnorm  attack    over best known  ms a row  speed-up")
    met = True
    for norm, (most, least) in TARGETS.items():
        results = {"FAB": timed(fab, problem, norm)}
        results |= {effort: timed(ours, problem, norm, effort) for effort in EFFORTS}
        results["on torch"] = timed(ours, on_torch(problem), norm, "standard")
        for name, (margin, seconds) in results.items():
            ratio, gain = np.mean(margin / known[f"{norm}_best"]), results["FAB"][1] / seconds
            each = 1e3 * seconds / len(problem)
            print(f"{norm:5} {name:9} {ratio:15.4f} {each:9.1f} {gain:9.1f}", flush=True)
            met &= name != "standard" or bool(ratio <= most and gain >= least)
    return met


def lenet() -> bool:
    model, data = shared("models/mnist_lenet5_pgd_eps0.3.onnx"), shared("data/mnist_test.npz")
    problem = load_problem(model, data, limit=LENET_ROWS)
    print(f"\nlenet5, {len(problem)} rows\nnorm  attack    median margin  ms a row")
    met = True
    for norm in NORMS:
        results = {
            "FAB": timed(fab, problem, norm),
            "standard": timed(ours, problem, norm, "standard"),
        }
        medians = {
            name: np.median(np.nan_to_num(m, nan=np.inf)) for name, (m, _) in results.items()
        }
        for name, (_, seconds) in results.items():
            each = 1e3 * seconds / len(problem)
            print(f"{norm:5} {name:9} {medians[name]:13.4f} {each:9.1f}", flush=True)
        met &= bool(medians["standard"] <= medians["FAB"])
    return met


if __name__ == "__main__":
    torch.set_num_threads(use_cores(1))
    sys.exit(0 if all([resnet(), lenet()]) else 1)
