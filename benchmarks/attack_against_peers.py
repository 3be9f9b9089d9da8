"""The attack's margins and CPU time on one thread, beside FAB and AttackBench's leaders.

Usage: python benchmarks/attack_against_peers.py [SHARED]

Our time covers all that `guard margins` does once the model is loaded: the attack, its confirmation
in ONNX Runtime, and the gradient-free check. A peer's examples are confirmed too, outside its time.
Exits 1 if `standard` is looser or slower than a peer, or misses a target against FAB.

The peers take their gradients from torch, and we from a backward graph in ONNX Runtime. The row
"on torch" is `standard` with their engine, so its speed-up is the algorithm's alone.
"""

import sys

import numpy as np
import torch

from calibration.inputs.problem import Problem, load_problem
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.threats.norms import NORMS
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.measure import measure_by_attack
from calibration.running.work import working
from guard.tensors import Array
from peer_attacks import Attack, attacks_in, confirmed_margins, examples, fab
from peers import on_torch
from rig import RESNET, shared, timed, use_cores

# The most that the mean ratio to the best known margin may be, and the least speed-up.
TARGETS = {"linf": (1.005, 25), "l2": (1.005, 25), "l1": (1.02, 10)}
LENET_ROWS = 500
LEADERS_ROWS = 32  # The first of the 128. The leaders take seconds for each.


def ours(problem: Problem, norm: str, effort: str) -> Array:
    with working(problem) as work:
        return measure_by_attack(
            work, ThreatModel.of(norm, work.problem.preprocessing), effort
        ).bounds.upper


def theirs(attack: Attack, problem: Problem, norm: str) -> tuple[Array, float]:
    """A peer's margins, which are infinite where it failed, and its CPU seconds."""
    found, seconds = timed(examples, attack, problem, norm)
    return confirmed_margins(found, problem, norm), seconds


def resnet() -> bool:
    known = np.load(shared("truth/resnet_2b_peers.npz"))
    problem = load_problem(shared("models/resnet_2b.onnx"), known["x"], **RESNET)
    ours(problem, "linf", "fast")  # First calls set up kernels and buffers, in torch too.
    print(f"resnet_2b, {len(problem)} rows\nnorm  attack    over best known  ms a row  speed-up")
    met = True
    for norm, (most, least) in TARGETS.items():
        results = {"FAB": theirs(fab, problem, norm)}
        results |= {effort: timed(ours, problem, norm, effort) for effort in EFFORTS}
        results["on torch"] = timed(ours, on_torch(problem), norm, "standard")
        for name, (margin, seconds) in results.items():
            ratio, gain = np.mean(margin / known[f"{norm}_best"]), results["FAB"][1] / seconds
            each = 1e3 * seconds / len(problem)
            print(f"{norm:5} {name:9} {ratio:15.4f} {each:9.1f} {gain:9.1f}", flush=True)
            met &= name != "standard" or bool(ratio <= most and gain >= least)
    return met


def leaders(rows: int = LEADERS_ROWS) -> bool:
    """A peer's ratios are over the rows that it broke, and are held against ours on the same rows.

    The median counts beside the mean, which one bad result on a tiny margin can raise a long way.
    """
    known = np.load(shared("truth/resnet_2b_peers.npz"))
    problem = load_problem(shared("models/resnet_2b.onnx"), known["x"][:rows], **RESNET)
    torch_problem = on_torch(problem)
    for each in (problem, torch_problem):
        ours(each, "linf", "fast")
    print(f"\nresnet_2b, {rows} rows. The mean and median are of the margin over the best known.")
    print("norm  attack        mean   median  failed  tighter than ours  ms a row  over our CPU")
    met = True
    for norm in NORMS:
        best = known[f"{norm}_best"][:rows]
        our_margin, our_seconds = timed(ours, problem, norm, "standard")
        peers = {name: theirs(attack, problem, norm) for name, attack in attacks_in(norm).items()}
        results = {"standard": (our_margin, our_seconds), **peers}
        results["on torch"] = timed(ours, torch_problem, norm, "standard")
        for name, (margin, seconds) in results.items():
            broken = np.isfinite(margin)
            ratios = np.array([margin / best, our_margin / best])[:, broken]
            (mean, our_mean), (median, our_median) = ratios.mean(1), np.median(ratios, 1)
            print(
                f"{norm:5} {name:9} {mean:8.4f} {median:8.4f} {np.sum(~broken):7} "
                f"{np.sum(margin < our_margin):18} {1e3 * seconds / rows:9.1f} "
                f"{seconds / our_seconds:13.1f}",
                flush=True,
            )
            if name in peers:  # One that broke no row is set up wrongly, and its NaN fails the run.
                met &= bool(our_mean <= mean and our_median <= median and our_seconds <= seconds)
    return met


def lenet() -> bool:
    model, data = shared("models/mnist_lenet5_pgd_eps0.3.onnx"), shared("data/mnist_test.npz")
    problem = load_problem(model, data, limit=LENET_ROWS)
    print(f"\nlenet5, {len(problem)} rows\nnorm  attack    median margin  ms a row")
    met = True
    for norm in NORMS:
        results = {
            "FAB": theirs(fab, problem, norm),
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
    sys.exit(0 if all([resnet(), leaders(), lenet()]) else 1)
