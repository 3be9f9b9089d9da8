"""Margins and CPU time with one operator's derivative withheld, beside the gradient attack's.

Usage: python benchmarks/without_a_derivative.py [SHARED]

The last line of each model forces the search, which takes over where no surrogate is of use.
Exits 1 if a fallback that calibration would choose misses the target.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch

from calibration.graph.ops import OPERATORS
from calibration.inputs.problem import Problem, load_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.measure import measure_by_attack
from calibration.running.work import working
from guard.tensors import Array
from rig import shared, timed, use_cores

MOST_RATIO = 1.15
IMAGES = 32


def margins(problem: Problem) -> Array:
    with working(problem) as work:
        threat = ThreatModel.of("linf", problem.preprocessing)
        return measure_by_attack(work, threat, "standard").bounds.upper


def compare(name: str, x: Array, operators: Sequence[str], **options: Any) -> bool:
    model = shared(f"models/{name}.onnx")
    whole = load_problem(model, x, **options)
    margins(whole)  # First calls set up kernels and buffers.
    best, seconds = timed(margins, whole)
    print(f"\n{name}, {len(x)} rows\nwithheld  gradients  median over the attack's  ms a row")

    def show(withheld: str, problem: Problem, found: Array, seconds: float) -> float:
        ratio = float(np.median(found) / np.median(best))
        kind = problem.classifier.gradients
        print(f"{withheld:9} {kind:9} {ratio:25.3f} {1e3 * seconds / len(x):9.1f}", flush=True)
        return ratio

    show("nothing", whole, best, seconds)
    met = True
    for operator in operators:
        with mock.patch.dict(OPERATORS):
            del OPERATORS[operator]
            problem = load_problem(model, x, **options)
            met &= show(operator, problem, *timed(margins, problem)) <= MOST_RATIO
    searched = replace(whole, classifier=replace(whole.classifier, gradients="none"))
    show("all", searched, *timed(margins, searched))
    return met


def main() -> bool:
    digits = np.load(shared("truth/digits_exact.npz"))["x"]
    mnist = np.load(shared("data/mnist_test.npz"))["x"][:IMAGES]
    return all(
        [
            compare("digits_mlp", digits, ["Relu", "Gemm"], bounds=(0, 1)),
            compare("mnist_wk17a_eps0.1", mnist, ["Relu", "Conv"]),
        ]
    )


if __name__ == "__main__":
    torch.set_num_threads(use_cores(1))
    sys.exit(0 if main() else 1)
