"""How many flagged brittle rows get a confirmed example, and at what cost.

Usage: python benchmarks/examples_on_request.py [SHARED]

A row is brittle if the reference attack in truth/ breaks it. It is flagged if its logit margin is
within that of 95% of the brittle rows: the weakest scorer, which hands on the most robust rows.
A gradient counts as two passes, one forward and one backward. The CPU time of the whole search, on
one thread, is also given in passes of the plain model. Exits 1 if a target is missed.
"""

import sys

import numpy as np

from calibration.inputs.problem import load_problem
from calibration.models.gradients import backward_graph
from guard.detection.verdicts import logit_margin
from guard.tensors import Array
from guard.verification.gradient_attack import GradientAttack
from rig import RESNET, shared, timed, use_cores

EPS = 2 / 255
LEAST_CONFIRMED = 0.98
MOST_PASSES = 10
BATCH_ROWS = 32
PASSES_A_STEP = 3  # Each pass of the served model follows one gradient.


def measure(name: str) -> bool:
    known = np.load(shared(f"truth/{name}_linf.npz"))
    images = np.load(shared("data/cifar10_test.npz"))["x"][known["rows"]]
    problem = load_problem(shared(f"models/{name}.onnx"), images, **RESNET)
    brittle = known["margin"] <= EPS
    margin = logit_margin(problem.logits)
    flagged = np.flatnonzero(margin <= np.quantile(margin[brittle], 0.95))
    served = []

    def logits(batch: Array) -> Array:
        served.append(len(batch))
        return problem.model.logits(batch)

    backward = backward_graph(problem.imported, problem.classifier)
    steps = GradientAttack(backward, logits, problem.model.spec, problem.preprocessing, "linf")
    found = []
    seconds = plain_seconds = 0.0
    for start in range(0, len(flagged), BATCH_ROWS):
        batch = problem.batch(flagged[start : start + BATCH_ROWS])
        own, taken = timed(problem.model.logits, batch)
        plain_seconds += taken
        (confirmed, _), taken = timed(steps.examples, batch, own, EPS)
        seconds += taken
        found += confirmed.tolist()

    share = np.array(found)[brittle[flagged]].mean()
    passes = PASSES_A_STEP * sum(served) / len(flagged)
    print(
        f"{name:10} {len(flagged):7} {brittle[flagged].sum():8} {share:10.2%} {passes:7.1f} "
        f"{seconds / plain_seconds:14.1f}",
        flush=True,
    )
    return bool(share >= LEAST_CONFIRMED and passes <= MOST_PASSES)


if __name__ == "__main__":
    use_cores(1)
    print("model      flagged  brittle  confirmed  passes  CPU, in passes")
    sys.exit(0 if all([measure("resnet_2b"), measure("resnet_4b")]) else 1)
