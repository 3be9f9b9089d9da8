"""The minimum-norm attack, for models with gradients: rank the rivals, then attack the nearest.

Rivals are ranked by first-order distance, as in DeepFool (Moosavi-Dezfooli et al., arXiv
1511.04599), because the nearest class is often not the runner-up. A *run* then follows one rival's
boundary toward the point nearest the row. Each step rescales the change onto the boundary, strides
against the gap's gradient, and projects back to that length. Runs that fall behind the best of
their row are dropped. The rest are pushed across the boundary, and a line search takes back the
overshoot.

ReLUs are softened in the backward pass alone, so the logits stay exact. A run thus feels units that
are nearly on, which a true gradient hides, and escapes most local minima without restarts. The
stride and the softness both start wide, to travel, and end narrow, to converge: on a ReLU network
the nearest point lies on many kinks at once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

from calibration.margins.attacks.best import Best, Rows
from calibration.margins.attacks.corners import approach_corners
from calibration.margins.attacks.efforts import ON_A_CURVE, REFINING, Effort, Round
from calibration.margins.threats.balls import row_generator, sample_ball
from calibration.margins.threats.norms import NORMS, Box, Norm, dot, quotient
from calibration.models.classifier import Classifier

# A row is nonlinear if its margin and its first-order distance differ by more than this factor. An
# L1 step moves few features far, so first order errs more there even on a smooth model.
_NONLINEAR_RATIO = {"linf": 1.2, "l2": 1.2, "l1": 1.35}
# So is a row whose gradient grows this much once the Relus are this soft: dormant units then
# hide a shorter way.
_DORMANT_GROWTH, _DORMANT_SOFTNESS = 1.2, 200
_LAST_SOFTNESS = 0.08
# Each pair goes from a run's first step to its last.
_RESCALE_LIMITS = (2.5, 1.1)  # One plane is trusted this many times along the step.
_OVER_BEST = (1.2, 1.01)  # A step is at most this many times as long as the best example's.
# How far through the run laggards are dropped. The slack falls to a third each time.
_CUTS = (0.15, 0.35, 0.6)
_HEAD_START = 1.1  # A run may trail a finished example by this much more than another run.
_SETBACK, _RECOVERY = 1.02, 1.2  # What counts as lost ground, and how the stride grows back.
_CROSSING_STEPS = 8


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
        """Try each run's step. Returns the gap left, its gradient, and whether the row flipped."""
        point, criterion = self.rows.moved(self.step), self.rows.criterion
        varies = criterion.contested or criterion.is_curved
        weights = criterion.weights(self.rival, classifier.logits(point) if varies else None)
        logits, gradient = classifier.gradient(point, weights, sharpness)
        changed = best.offer(self.index, self.step, length, logits)
        return (
            criterion.gap(self.rival, weights, logits) + 2 * self.rows.clearance,
            gradient,
            changed,
        )


@dataclass(frozen=True)
class Rivals:
    """Each row's rivals, from the least gap up, with their first-order distances."""

    classes: Tensor  # [N, rivals]
    gap: Tensor  # [N, rivals], with the clearance.
    gradient: Tensor  # [N, rivals, features]
    distance: Tensor  # [N, rivals]. Infinite where the gap has no gradient.
    nearest_step: Tensor  # [N, features]: to the nearest rival's plane.

    def nearest(self, wanted: Tensor, count: int, max_ratio: float) -> tuple[Tensor, Tensor]:
        """Rows and columns of up to `count` rivals a row, up to `max_ratio` times the nearest."""
        distance, order = self.distance.sort(dim=1, stable=True)
        near = wanted[:, None] & distance.isfinite() & (distance <= max_ratio * distance[:, :1])
        row, rank = near[:, :count].nonzero().T
        return row, order[row, rank]


def minimum_norm_attack(
    classifier: Classifier, rows: Rows, logits: Tensor, norm: Norm, effort: Effort, seed: int
) -> Tensor:
    """The shortest step found that changes each row's class: [N, features], NaN for none."""
    best = Best(rows, norm)
    rivals = _rank_rivals(classifier, rows, logits, norm, effort.ranked_under(classifier.rule))
    first_order, step = rivals.distance.amin(1), rivals.nearest_step
    shifts = classifier.relu_shifts(rows.x, rows.moved(step))
    relu_rates = quotient(shifts, norm.length(step)[:, None])
    if any(round_.nonlinear_only for round_ in effort.rounds):
        dormant = _has_dormant_units(classifier, rows, logits, rivals, shifts)
    # Just past the plane, which for a linear model is the answer.
    step = rows.box.clip_(step * (1 + 1e-4))
    everyone = torch.arange(len(rows), device=step.device)
    best.offer(everyone, step, norm.length(step), classifier.logits(rows.moved(step)))

    for number, round_ in enumerate(effort.rounds + ON_A_CURVE * rows.criterion.is_curved):
        wanted = (best.length if round_.start == "best" else first_order).isfinite()
        if round_.nonlinear_only:
            wanted &= dormant | (
                (best.length / first_order).log().abs() > math.log(_NONLINEAR_RATIO[norm.name])
            )
        if not wanted.any():
            continue
        if round_.start == "best":
            index, rival, step = _from_best(classifier, rows, wanted, best)
        else:
            index, rival, step = _from_planes(rows, wanted, rivals, norm, round_, best)
        if round_.start == "random":
            step = _random_steps(rows[index], rival, step, norm, seed, number)
        runs = Runs(index, rows[index], rival, step, relu_rates[index])
        _run_round(classifier, runs, norm, round_, best)
    if rows.criterion.contested:
        approach_corners(classifier, rows, rivals.classes, norm, best)
    best.shorten(classifier)
    return best.steps()


def refine(classifier: Classifier, rows: Rows, step: Tensor, norm: Norm) -> Tensor:
    """Shorten class-changing steps by the gradients at their ends, for rows without a gradient."""
    best = Best(rows, norm)
    length = norm.length(step)
    everyone = torch.arange(len(rows), device=step.device)
    best.offer(everyone, step, length, classifier.logits(rows.moved(step)))
    found = best.length.isfinite()
    if not found.any():
        return step
    relu_rates = quotient(classifier.relu_shifts(rows.x, rows.moved(step)), length[:, None])
    for round_ in REFINING:
        index, rival, start = _from_best(classifier, rows, found, best)
        runs = Runs(index, rows[index], rival, start, relu_rates[index])
        _run_round(classifier, runs, norm, round_, best)
    best.shorten(classifier)
    return torch.where(found[:, None], best.step, step)


def _has_dormant_units(
    classifier: Classifier, rows: Rows, logits: Tensor, rivals: Rivals, shifts: Tensor
) -> Tensor:
    """Which rows have ReLUs that are nearly on, so that softening them steepens the gradient."""
    weights = rows.criterion.weights(rivals.classes[:, 0], logits)
    sharpness = 1 / (_DORMANT_SOFTNESS * shifts).clamp_(min=1e-20)
    _, soft = classifier.gradient(rows.x, weights, sharpness)
    return soft.abs().sum(1) > _DORMANT_GROWTH * rivals.gradient[:, 0].abs().sum(1)


def _from_planes(
    rows: Rows, wanted: Tensor, rivals: Rivals, norm: Norm, round_: Round, best: Best
) -> tuple[Tensor, Tensor, Tensor]:
    """Start runs at the nearest rivals' linearised boundaries: each one's row, rival and step."""
    index, column = rivals.nearest(wanted, round_.targets, round_.max_ratio)
    gradient, gap = rivals.gradient[index, column], rivals.gap[index, column]
    # The shortest L1 step stakes all on a few features. From a dense one, the run chooses better.
    step = (NORMS["l2"] if norm.order == 1 else norm).step_to_plane(gradient, gap, rows.box[index])
    step *= (best.length[index] / norm.length(step)).clamp_(max=1)[:, None]
    return index, rivals.classes[index, column], step


def _from_best(
    classifier: Classifier, rows: Rows, wanted: Tensor, best: Best
) -> tuple[Tensor, Tensor, Tensor]:
    """Start a run at each wanted row's best example: each one's row, rival and step."""
    index = wanted.nonzero()[:, 0]
    logits = classifier.logits(rows[index].moved(best.step[index]))
    return index, rows.criterion[index].rivals(logits, 1)[:, 0], best.step[index]


def _random_steps(rows: Rows, rival: Tensor, step: Tensor, norm: Norm, *keys: int) -> Tensor:
    """Random first steps, each from the ball whose radius is the length of its `step`."""
    offsets = [
        sample_ball(row_generator(row, *keys, target), norm.order, 1, len(row))
        for row, target in zip(rows.x.cpu().numpy(), rival.tolist(), strict=True)
    ]
    noise = torch.from_numpy(np.concatenate(offsets)).to(step.device)
    return rows.box.clip_(noise * norm.length(step)[:, None])


def _rank_rivals(
    classifier: Classifier, rows: Rows, logits: Tensor, norm: Norm, count: int
) -> Rivals:
    """The first-order distances to the `count` rivals with the least gaps."""
    classes = rows.criterion.rivals(logits, count)
    gaps = rows.criterion.gaps(logits).gather(1, classes)
    gaps += 2 * rows.clearance[:, None]
    nearest, nearest_step = torch.full_like(rows.clearance, math.inf), torch.zeros_like(rows.x)
    detour = torch.ones_like(nearest)  # How much the bounds lengthen the step to the nearest.
    distances, gradients = [], []
    for rival, gap in zip(classes.T, gaps.T, strict=True):
        weights = rows.criterion.weights(rival, logits)
        _, gradient = classifier.gradient(rows.x, weights)
        slope = norm.dual_length(gradient)
        unbounded = torch.where(slope > 0, gap / slope, math.inf)
        distance = unbounded * detour
        # The step within bounds costs more, so it is taken only where it could be the shortest.
        if len(index := (unbounded < nearest).nonzero()[:, 0]):
            step = norm.step_to_plane(gradient[index], gap[index], rows.box[index])
            share = quotient(-dot(step, gradient[index]), gap[index])
            distance[index] = torch.where(share > 0, norm.length(step) / share, math.inf)
            nearer = distance < nearest
            nearest_step[nearer] = step[nearer[index]]
            nearest = torch.where(nearer, distance, nearest)
            detour = torch.where(nearer, distance / unbounded, detour)
        distances.append(distance)
        gradients.append(gradient)
    return Rivals(classes, gaps, torch.stack(gradients, 1), torch.stack(distances, 1), nearest_step)


def _run_round(classifier: Classifier, runs: Runs, norm: Norm, round_: Round, best: Best) -> None:
    """Take the runs through one round, and offer `best` every example that they meet."""
    schedule = STEP_SCHEDULES[norm.name]
    steps = round(round_.steps * schedule.steps)
    cuts = [round(position * steps) for position in _CUTS]
    strides = (schedule.strides[0] * round_.stride_scale, schedule.strides[1])
    damping = torch.ones_like(runs.rows.clearance)
    reached = torch.full_like(damping, math.inf)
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
        damping = (damping * torch.where(setback, schedule.backoff, _RECOVERY)).clamp_(0.02, 1)
        limit = _between(_RESCALE_LIMITS, position)
        radius = length * scale.clamp(1 / limit, limit)
        expected = torch.maximum(reached, radius)
        radius = torch.minimum(radius, best.length[runs.index] * _between(_OVER_BEST, position))

        runs.step *= quotient(radius, length)[:, None]
        direction, unit = schedule.heading(mean_gradient, runs.step, radius)
        stride = (_between(strides, position) * damping * unit).nan_to_num_(0, 0)
        runs.step.addcmul_(direction, stride[:, None], value=-1)
        runs.step = norm.project(runs.step, radius, runs.rows.box)

        if count in cuts:
            ahead = _ahead(runs.index, expected, best, round_.slack, cuts.index(count))
            if not ahead.any():
                return
            if not ahead.all():
                runs, mean_gradient = runs.keep(ahead), mean_gradient[ahead]
                damping, reached = damping[ahead], reached[ahead]
    _cross_boundary(classifier, runs, norm, best)


def _scale_to_plane(gap: Tensor, gradient: Tensor, step: Tensor) -> Tensor:
    """The factor on each step that would close its gap, if the model were linear from there."""
    closed = -dot(gradient, step)
    scale = torch.where(closed > 0, 1 + gap / closed, torch.where(gap > 0, math.inf, 0))
    return scale.nan_to_num_(0, math.inf)  # Where the logits are NaN, back toward the row.


def _ahead(index: Tensor, expected: Tensor, best: Best, slack: float, cut: int) -> Tensor:
    """The runs that are not far behind the best of their row."""
    leader = best.length * (_HEAD_START if cut else math.inf)
    leader = leader.scatter_reduce_(0, index, expected, "amin")
    behind: Tensor = expected > leader[index] * (1 + slack / 3**cut)
    return ~behind


def _between(ends: tuple[float, float], position: float) -> float:
    """Interpolate geometrically between two ends, for a position from 0 to 1."""
    return math.exp(math.log(ends[0]) * (1 - position) + math.log(ends[1]) * position)


def _cross_boundary(classifier: Classifier, runs: Runs, norm: Norm, best: Best) -> None:
    """Push each run that ended short of the boundary across it, ever harder, by true gradients."""
    for count in range(_CROSSING_STEPS):
        length = norm.length(runs.step)
        gap, gradient, changed = runs.probe(classifier, best, length)
        short = (~changed & (length < best.length[runs.index])).nonzero()[:, 0]
        if not len(short):
            return
        runs = runs.keep(short)
        box = Box(runs.rows.box.low - runs.step, runs.rows.box.high - runs.step)
        push = norm.step_to_plane(gradient[short], gap[short] * (1 + 0.15 * 2**count), box)
        runs.step = runs.rows.box.clip_(runs.step + push.nan_to_num_(0))
