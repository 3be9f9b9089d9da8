"""Margins that hold in ONNX Runtime: the function that is served has the last word."""

import numpy as np
import torch
from torch import Tensor

from calibration.margins.attacks.attack import attack
from calibration.margins.attacks.best import Rows
from calibration.margins.attacks.cube import cube_attack
from calibration.margins.attacks.efforts import Effort
from calibration.margins.attacks.square import square_attack
from calibration.margins.gaps import lead
from calibration.margins.threats.norms import Norm
from calibration.margins.threats.space import Space
from calibration.models.classifier import Classifier
from guard.tensors import Array

# How far a rival must lead, relative to the logits' size, for the change of class to survive
# another batch size or processor: about 16 roundings of float32.
_CLEARANCE = 2e-6
# An example that ONNX Runtime does not confirm is pushed this much farther, in turn.
_NUDGES = (0, 1e-4, 1e-3, 1e-2, 1e-1, 1)
# Where logits move in steps, farther need not be better, so there are more tries.
_STEPWISE_NUDGES = (0, 1e-4, 1e-3, *np.geomspace(0.004, 1, 12), *np.geomspace(2, 1e4, 12))
# And there an example must outlast rounding, by which a client's tensor may differ from ours.
_JITTER, _JITTERED_COPIES = 4e-7, 6


def confirmed_margins(
    classifier: Classifier, x: Array, norm: Norm, effort: Effort, seed: int = 0
) -> tuple[Array, Array]:
    """Margins [N], and the examples [N, features] that they are the distances to.

    Both are NaN for a row where no example was found, or none was confirmed.
    """
    rows, step = _attack(classifier, x, norm, effort, seed)
    return _confirm(classifier, rows, step, norm)


def searched_margins(
    classifier: Classifier, x: Array, norm: Norm, effort: Effort, seed: int = 0
) -> tuple[Array, Array]:
    """The same from the gradient-free search, and NaN where that does not beat the attack."""
    rows, starts = _attack(classifier, x, norm, effort, seed)
    steps = [
        square_attack(classifier, rows[i], starts[i], norm) for i in torch.arange(len(x))[:, None]
    ]
    return _confirm(classifier, rows, torch.cat(steps), norm)


def _attack(
    classifier: Classifier, x: Array, norm: Norm, effort: Effort, seed: int
) -> tuple[Rows, Tensor]:
    """The rows, with the classes that are served, and the attack's steps. Both are on the CPU."""
    point, served = torch.tensor(x), torch.from_numpy(classifier.served_logits(x))
    logits, size = classifier.logits(point.to(classifier.device)), served.abs().amax(1)
    # A float16 model rounds far more than our float32 copy of it, and that must be cleared too.
    disagreement = (logits.cpu() - served).abs().amax(1)
    clearance = torch.maximum(_CLEARANCE * size.clamp(min=1e-3), 2 * disagreement)
    space = Space.of(classifier.preprocessing)
    # Where logits move in steps, a search that aimed at less would stop at a tie.
    clearance.clamp_(min=classifier.grain / 2)
    rows = Rows(point, space.box(point), served.argmax(1), clearance, space)
    if classifier.gradients == "none":
        return rows, cube_attack(classifier, rows, norm, effort.starts)
    return rows, attack(classifier, rows.to(classifier.device), logits, norm, effort, seed).cpu()


def _confirm(classifier: Classifier, rows: Rows, step: Tensor, norm: Norm) -> tuple[Array, Array]:
    examples, smooth = torch.full_like(step, torch.nan), classifier.gradients == "exact"
    index = norm.length(step).isfinite().nonzero()[:, 0]
    for nudge in _NUDGES if smooth else _STEPWISE_NUDGES:
        if not len(index):
            break
        some = rows[index]
        candidates = rows.space.clip(some.moved(step[index] * (1 + nudge)))
        confirmed, rng = _changes_class(classifier, some, candidates), np.random.default_rng(0)
        for _ in range(_JITTERED_COPIES if classifier.gradients == "stand-in" else 0):
            jitter = torch.tensor(
                rng.uniform(-_JITTER, _JITTER, step.shape[1]), dtype=torch.float32
            )
            confirmed &= _changes_class(classifier, some, candidates.addcmul(candidates, jitter))
        examples[index[confirmed]] = candidates[confirmed]
        index = index[~confirmed]
    margins = norm.length(rows.space.step_of(examples.double() - rows.x.double()))
    return margins.numpy().astype(np.float32), examples.numpy()


def _changes_class(classifier: Classifier, rows: Rows, points: Tensor) -> Tensor:
    logits = torch.from_numpy(classifier.served_logits(points.numpy()))
    return lead(logits, rows.prediction) < -rows.clearance / 2
