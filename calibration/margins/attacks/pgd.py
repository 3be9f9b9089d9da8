"""The attack at one eps: PGD that gives up early, to tell cheaply which side of eps a row is on.

Each rival gets one step of eps along its gradient, as in FGSM, and then projected gradient descent
(Madry et al., arXiv 1706.06083). A row ends at its first example. Each stage also estimates the
margin, better than the one before, and gives up where that estimate is past a *cut* above eps. The
cut narrows from stage to stage.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calibration.margins.attacks.best import Rows
from calibration.margins.attacks.confirm import rows_to_attack
from calibration.margins.attacks.minimum_norm import STEP_SCHEDULES
from calibration.margins.criterion import Criterion
from calibration.margins.threats.norms import Norm, quotient
from calibration.margins.threats.threat_model import ThreatModel
from calibration.models.classifier import Classifier
from guard.tensors import Array

# The share of the cut's width over eps that holds after each step. Before the first, all does.
_AFTER_STEPS = (0.5, 0.3, 0.2, 0.12, 0.08, 0.05, 0.02)
_INSIDE = 0.999  # Of eps. Rounding to float32 must not carry an example past it.
_STRIDES = (0.5, 0.15)  # The first and the last, over the first of the norm's step schedule.


class PgdResult(NamedTuple):
    """What the attack at eps found, with one value a row in each field."""

    distance: Tensor  # To an example within eps that ONNX Runtime confirms. Infinite without one.
    estimate: Tensor  # Of the margin.
    # The narrowest cut at which the attack would have gone on. 0 where it never gave up.
    given_up_at: Tensor


def attack_at_eps(
    classifier: Classifier,
    x: Array,
    threat: ThreatModel,
    eps: float,
    cut: float,
    slope_ratios: Sequence[float],
) -> PgdResult:
    """Attack rows [N, features] at eps, trying the rivals from the least gap up.

    `cut` is in multiples of eps. `slope_ratios` has a factor for each rival after the first. A
    rival gets no gradient if it would be past the cut even with that many times the steepest slope
    so far.
    """
    served = torch.from_numpy(classifier.served_logits(x))
    criterion = Criterion.of(classifier.rule, served)
    rivals = criterion.rivals(served, 1 + len(slope_ratios))
    weights = criterion.weights(rivals[:, 0], served)
    logits, gradient = _gradient(classifier, torch.tensor(x), weights)
    rows = rows_to_attack(classifier, x, threat, served, logits)
    gaps = criterion.gaps(served).gather(1, rivals) + 2 * rows.clearance[:, None]

    state = _Descent(classifier, rows, threat.norm, eps, cut)
    index = torch.arange(len(x))
    steepest = torch.zeros(len(x))
    for rank in range(rivals.shape[1]):
        if rank:
            index = index[state.distance[index].isinf()]
            guess = gaps[index, rank] / (steepest[index] * slope_ratios[rank - 1])
            index = index[state.within(index, guess, 1)]
            if not len(index):
                break
            weights = criterion[index].weights(rivals[index, rank], served[index])
            gradient = _gradient(classifier, rows.x[index], weights)[1]
        steepest[index] = torch.maximum(steepest[index], threat.norm.dual_length(gradient))
        state.pursue(index, rivals[index, rank], weights, gaps[index, rank], gradient)
    state.given_up_at[steepest == 0] = 0  # Without a gradient, nothing was learned.
    return PgdResult(state.distance, state.estimate, state.given_up_at)


class _Descent:
    """The state of PGD on a batch. Methods take the rows at `index`, and an entry for each."""

    def __init__(
        self, classifier: Classifier, rows: Rows, norm: Norm, eps: float, cut: float
    ) -> None:
        self._classifier = classifier
        self._rows = rows
        self._norm = norm
        self._eps = eps
        self._cut = cut
        self.distance = torch.full((len(rows),), math.inf)
        self.estimate = torch.full((len(rows),), math.inf)
        self.given_up_at = torch.full((len(rows),), math.inf)

    def within(self, index: Tensor, estimate: Tensor, share: float) -> Tensor:
        """Whether each estimate is within a stage's cut. The others are noted as given up."""
        needed = 1 + (estimate / self._eps - 1) / share
        beyond = needed > self._cut
        self.given_up_at.scatter_reduce_(0, index[beyond], needed[beyond], "amin")
        return ~beyond

    def pursue(
        self, index: Tensor, rival: Tensor, weights: Tensor, gap: Tensor, gradient: Tensor
    ) -> None:
        """Try to close the gap to one rival, given its gradient at the row."""
        estimate = gap / self._norm.dual_length(gradient)
        near = self.within(index, estimate, 1)
        self._note(index[~near], estimate[~near])
        if not near.any():
            return
        parts = (each[near] for each in (index, rival, weights, gap, gradient))
        index, rival, weights, gap, gradient = parts
        rows = self._rows[index]
        step = self._norm.step_to_plane(gradient, gap, rows.box)
        first_order = self._norm.length(step)
        step = self._fit(rows, step * quotient(self._radius(rows), first_order)[:, None])
        left, weights = self._try(index, rows, step, rival, weights)
        self._descend(index, rival, weights, gap, step, self._secant(gap, left), gradient)

    def _descend(
        self,
        index: Tensor,
        rival: Tensor,
        weights: Tensor,
        gap: Tensor,
        step: Tensor,
        estimate: Tensor,
        heading: Tensor,
    ) -> None:
        schedule = STEP_SCHEDULES[self._norm.name]
        strides = np.geomspace(*_STRIDES, len(_AFTER_STEPS) - 1).tolist()
        for count, share in enumerate(_AFTER_STEPS):
            going = self.distance[index].isinf()
            going[going.clone()] = self.within(index[going], estimate[going], share)
            self._note(index[~going], estimate[~going])
            parts = (each[going] for each in (index, rival, weights, gap, step, estimate, heading))
            index, rival, weights, gap, step, estimate, heading = parts
            if not len(index) or count == len(strides):
                break
            rows = self._rows[index]
            gradient = _gradient(self._classifier, rows.moved(step), weights)[1]
            heading = heading.lerp(gradient, 1 - schedule.momentum)
            direction, unit = schedule.heading(heading, step, self._radius(rows))
            stride = (schedule.strides[0] * strides[count] * unit).nan_to_num_(0, 0)
            step = self._fit(rows, step - direction * stride[:, None])
            left, weights = self._try(index, rows, step, rival, weights)
            estimate = torch.minimum(estimate, self._secant(gap, left))
        self._note(index, estimate)
        self.given_up_at[index] = 0

    def _try(
        self, index: Tensor, rows: Rows, step: Tensor, rival: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Keep each step that makes an example. Returns the gaps left, and their weights there."""
        points = self._within_eps(rows, step)
        logits = torch.from_numpy(self._classifier.served_logits(points.numpy()))
        length = self._norm.length(rows.space.step_of(points - rows.x))
        found = (rows.criterion.lead(logits) < -rows.clearance / 2) & (length <= self._eps)
        self.distance[index[found]] = length[found]
        if rows.criterion.is_curved:
            weights = rows.criterion.weights(rival, logits)
        return rows.criterion.gap(rival, weights, logits) + 2 * rows.clearance, weights

    def _within_eps(self, rows: Rows, step: Tensor) -> Tensor:
        """The moved rows. Where float32 is too coarse for `_INSIDE`, they are rounded inward."""
        points = rows.space.clip(rows.moved(step))
        taken = rows.space.step_of(points - rows.x)
        if not (is_past := self._norm.length(taken) > self._eps).any():
            return points
        overshoots = is_past[:, None] & (taken.abs() > step.abs())
        return torch.where(overshoots, points.nextafter(rows.x), points)

    def _secant(self, gap: Tensor, left: Tensor) -> Tensor:
        """Where the gap would close, if it fell evenly along the step. 0 if `left` is NaN."""
        closed = gap - left
        estimate = torch.where(closed > 0, self._eps * _INSIDE * gap / closed, math.inf)
        return torch.where(left.isnan(), 0, estimate)

    def _fit(self, rows: Rows, step: Tensor) -> Tensor:
        """Project each step into the bounds and the ball just inside eps."""
        radius = self._radius(rows)
        step = self._norm.project(step, radius, rows.box)
        return step.mul_((radius / self._norm.length(step)).clamp_(max=1)[:, None])

    def _radius(self, rows: Rows) -> Tensor:
        return torch.full((len(rows),), _INSIDE * self._eps)

    def _note(self, index: Tensor, estimate: Tensor) -> None:
        self.estimate[index] = torch.minimum(self.estimate[index], estimate)


def _gradient(classifier: Classifier, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the gradient, on the CPU, where the served model judges each step."""
    device = classifier.device
    logits, gradient = classifier.gradient(x.to(device), weights.to(device))
    return logits.cpu(), gradient.cpu()
