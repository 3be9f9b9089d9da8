"""Other libraries' minimum-norm attacks on rows in [0, 1], and the margins that they show.

The settings of adv-lib's three are those of AttackBench (Cinà et al., 2025). Where they differ, it
is in the attack's favour, and its docstring says so.
"""

import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias
from unittest.mock import Mock

import numpy as np
import torch
from pyautoattack.fab_pt import FABAttack_PT
from torch import Tensor
from torch.nn import Module

from calibration.inputs.problem import Problem
from calibration.margins.threats.norms import NORMS
from guard.tensors import Array
from peers import TorchModel

# From a model, rows, their classes and a norm to examples. A row without one comes back as it was.
Attack: TypeAlias = Callable[[Module, Tensor, Tensor, str], Tensor]

STEPS = 1000
BATCH_ROWS = 128
APGD_STEPS = 100
APGD_FIRST_RADIUS = {"linf": 1 / 255, "l2": 1.0, "l1": 10.0}

# adv-lib imports these two for its live plots and its perceptual distance, which no attack here
# uses. The Makefile says why they are not installed.
for unused in ("torchvision", "visdom"):
    sys.modules.setdefault(unused, Mock(ModuleType, models=None))

from adv_lib import attacks as adv_lib  # noqa: E402


def fab(model: Module, x: Tensor, classes: Tensor, norm: str) -> Tensor:
    """AutoAttack's FAB, with 100 steps and no bound."""
    attack = FABAttack_PT(model, norm=norm.capitalize(), eps=math.inf, device="cpu")
    return torch.as_tensor(attack.perturb(x, classes))


def apgd(model: Module, x: Tensor, classes: Tensor, norm: str) -> Tensor:
    """Minimal targeted APGD: its radius doubles until it succeeds, and is then bisected.

    It has `STEPS` for each rival class, where AttackBench's budget covers all of them together.
    """
    settings = {"norm": NORMS[norm].order, "n_iter": APGD_STEPS, "use_large_reps": norm == "l1"}
    best = x.clone()
    radius = torch.full((len(x),), APGD_FIRST_RADIUS[norm])
    failed, succeeded = torch.zeros_like(radius), torch.full_like(radius, math.inf)
    for _ in range(STEPS // APGD_STEPS):
        found = adv_lib.apgd_targeted(model, x, classes, eps=radius, **settings)
        flipped = model(found).argmax(1) != classes
        best[flipped] = found[flipped]
        failed, succeeded = failed.where(flipped, radius), radius.where(flipped, succeeded)
        radius = torch.minimum((failed + succeeded) / 2, 2 * radius)
    return best


def ddn(model: Module, x: Tensor, classes: Tensor, norm: str) -> Tensor:
    """DDN, for L2 alone. Like the others, it does not round its examples to 256 levels."""
    return torch.as_tensor(adv_lib.ddn(model, x, classes, steps=STEPS, levels=None))


def pdpgd(model: Module, x: Tensor, classes: Tensor, norm: str) -> Tensor:
    """PDPGD, with the whole of AttackBench's budget, which is twice the steps that it sets."""
    return torch.as_tensor(adv_lib.pdpgd(model, x, classes, NORMS[norm].order, num_steps=STEPS))


def attacks_in(norm: str) -> dict[str, Attack]:
    return {"FAB": fab, "APGD": apgd, **({"DDN": ddn} if norm == "l2" else {}), "PDPGD": pdpgd}


def examples(attack: Attack, problem: Problem, norm: str) -> Tensor:
    torch.manual_seed(0)
    model = TorchModel(problem)
    x, classes = torch.tensor(problem.rows(slice(None))), torch.tensor(problem.prediction)
    batches = zip(x.split(BATCH_ROWS), classes.split(BATCH_ROWS), strict=True)
    return torch.cat([attack(model, *batch, norm) for batch in batches]).detach()


def confirmed_margins(found: Tensor, problem: Problem, norm: str) -> Array:
    """Each example's distance, once clipped to the bounds, if ONNX Runtime says that it flips.

    It is infinite otherwise. A failed attack returns the row itself, which is no margin of 0.
    """
    found = found.clamp(*problem.preprocessing.bounds or (-math.inf, math.inf))
    decision = problem.rule.decide(problem.classifier.served_logits(found.numpy()))
    distance = NORMS[norm].length(found - torch.tensor(problem.rows(slice(None)))).numpy()
    flipped = problem.rule.flipped(problem.prediction, decision) & np.isfinite(distance)
    return np.where(flipped, distance, np.inf)
