"""The minimum-norm attack: a run along one rival's boundary, toward its point nearest the row.

Each step rescales the change onto the boundary, strides against the gap's gradient, and projects
back to that length. The stride and the Relus' softness both start wide, to travel, and end narrow,
to settle: on a Relu network the nearest point lies on many kinks at once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from calibration.margins.attacks.best import Best, Rows
from calibration.margins.attacks.efforts import Round
from calibration.margins.threats.norms import Box, Norm, dot, quotient
from calibration.models.classifier import Classifier

_LAST_SOFTNESS = 0.08
# Each pair goes from a run's first step to its last.
_RESCALE_LIMITS = (2.5, 1.1)  # One plane is trusted this many times along the step.
_OVER_BEST = (1.2, 1.01)  # A step is at most this many times as long as the best example's.
# How far through the run laggards are dropped. The slack falls to a third each time.
_CUTS = (0.15, 0.35, 0.6)
_HEAD_START = 1.1  # A run may trail a finished example by this much more than another run.
_SETBACK, _RECOVERY = 1.02, 1.2  # What counts as lost ground, and how the stride grows back.
_LANDINGS = 8


@dataclass(frozen=True)
class StepSchedule:
    """The direction and the sizes of the steps in one norm."""

    # The direction to move against, and its factor, from the gradient, the step and its length.
    heading: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    strides: tuple[float, float]  # The first and the last.
    momentum: float
    steps: float = 1  # Scales a round's steps.
    backoff: float = 1  # Scales the stride after a setback.


def _linf_heading(gradient: Tensor, _: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    return gradient.sign(), length


def _l2_heading(gradient: Tensor, _: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    return gradient, quotient(length, torch.linalg.vector_norm(gradient, dim=1))


def _l1_heading(gradient: Tensor, step: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    # A feature as steep as those in use moves by about as much as they have.
    return gradient, quotient(dot(step, step), dot(gradient, step).abs())


STEP_SCHEDULES = {
    "linf": StepSchedule(_linf_heading, (2, 0.15), momentum=0.3),
    "l2": StepSchedule(_l2_heading, (3, 0.15), momentum=0.2),
    "l1": StepSchedule(_l1_heading, (6, 0.3), momentum=0.55, steps=2.5, backoff=0.6),
}


@dataclass
class Runs:
    """The attack's state, with one entry for each pair of a row and a rival."""

    index: Tensor  # The row's number.
    rows: Rows
    rival: Tensor
    step: Tensor
    relu_rates: Tensor  # [W, relus]: how far their inputs move, for each unit of length.

    def keep(self, chosen: Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def probe(
        self, classifier: Classifier, best: Best, length: Tensor, sharpness: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """At each step: the gap that is left, its gradient, and whether the class has changed."""
        point, goal = self.rows.moved(self.step), self.rows.goal
        varies = goal.contested or goal.is_curved
        weights = goal.weights(self.rival, classifier.logits(point) if varies else None)
        logits, gradient = classifier.gradient(point, weights, sharpness)
        changed = best.offer(self.index, self.step, length, logits)
        return goal.gap(self.rival, weights, logits) + 2 * self.rows.clearance, gradient, changed


def minimum_norm_attack(
    classifier: Classifier, runs: Runs, norm: Norm, round_: Round, best: Best
) -> None:
    """Offer `best` every example that the runs meet."""
    schedule = STEP_SCHEDULES[norm.name]
    steps = round(round_.steps * schedule.steps)
    cuts = [round(position * steps) for position in _CUTS]
    strides = (schedule.strides[0] * round_.boldness, schedule.strides[1])
    caution = torch.ones_like(runs.rows.clearance)
    reached = torch.full_like(caution, math.inf)
    for count in range(steps):
        position, length = count / (steps - 1), norm.length(runs.step)
        softness = _between((round_.softness, _LAST_SOFTNESS), position)
        widths = (runs.relu_rates * (softness * length)[:, None]).clamp_(min=1e-20)
        gap, gradient, _ = runs.probe(classifier, best, length, 1 / widths)
        if count == 0:
            mean_gradient = gradient
        mean_gradient.lerp_(gradient, 1 - schedule.momentum)

        scale = _scale_to_plane(gap, gradient, runs.step)
        setback, reached = length * scale > _SETBACK * reached, length * scale
        caution = (caution * torch.where(setback, schedule.backoff, _RECOVERY)).clamp_(0.02, 1)
        limit = _between(_RESCALE_LIMITS, position)
        radius = length * scale.clamp(1 / limit, limit)
        outlook = torch.maximum(reached, radius)
        radius = torch.minimum(radius, best.length[runs.index] * _between(_OVER_BEST, position))

        runs.step *= quotient(radius, length)[:, None]
        direction, unit = schedule.heading(mean_gradient, runs.step, radius)
        stride = (_between(strides, position) * caution * unit).nan_to_num_(0, 0)
        runs.step.addcmul_(direction, stride[:, None], value=-1)
        runs.step = norm.project(runs.step, radius, runs.rows.box)

        if count in cuts:
            ahead = _ahead(runs.index, outlook, best, round_.slack, cuts.index(count))
            if not ahead.any():
                return
            if not ahead.all():
                runs, mean_gradient = runs.keep(ahead), mean_gradient[ahead]
                caution, reached = caution[ahead], reached[ahead]
    _land(classifier, runs, norm, best)


def _scale_to_plane(gap: Tensor, gradient: Tensor, step: Tensor) -> Tensor:
    """The factor on each step that would close its gap, if the model were linear from there."""
    closed = -dot(gradient, step)
    scale = torch.where(closed > 0, 1 + gap / closed, torch.where(gap > 0, math.inf, 0))
    return scale.nan_to_num_(0, math.inf)  # Where the logits are NaN, back toward the row.


def _ahead(index: Tensor, outlook: Tensor, best: Best, slack: float, cut: int) -> Tensor:
    """The runs that are not far behind the best of their row."""
    leader = best.length * (_HEAD_START if cut else math.inf)
    leader = leader.scatter_reduce_(0, index, outlook, "amin")
    behind: Tensor = outlook > leader[index] * (1 + slack / 3**cut)
    return ~behind


def _between(ends: tuple[float, float], position: float) -> float:
    return math.exp(math.log(ends[0]) * (1 - position) + math.log(ends[1]) * position)


def _land(classifier: Classifier, runs: Runs, norm: Norm, best: Best) -> None:
    """Push each run that ended short of the boundary across it, ever harder, by true gradients."""
    for count in range(_LANDINGS):
        length = norm.length(runs.step)
        gap, gradient, changed = runs.probe(classifier, best, length)
        short = (~changed & (length < best.length[runs.index])).nonzero()[:, 0]
        if not len(short):
            return
        runs = runs.keep(short)
        box = Box(runs.rows.box.low - runs.step, runs.rows.box.high - runs.step)
        push = norm.step_to_plane(gradient[short], gap[short] * (1 + 0.15 * 2**count), box)
        runs.step = runs.rows.box.clip_(runs.step + push.nan_to_num_(0))
