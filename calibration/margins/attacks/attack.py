"""A batched minimum-norm attack: rank the rival classes, then attack the nearest few."""

import math

import numpy as np
import torch
from torch import Tensor

from calibration.margins.attacks.best import Best, Rows
from calibration.margins.attacks.corners import approach_corners
from calibration.margins.attacks.efforts import ON_A_CURVE, REFINING, Effort, Round
from calibration.margins.attacks.minimum_norm import Runs, minimum_norm_attack
from calibration.margins.attacks.rivals import Rivals, rank_rivals
from calibration.margins.threats.balls import row_generator, sample_ball
from calibration.margins.threats.norms import NORMS, Norm, quotient
from calibration.models.classifier import Classifier

# A row is rough if its margin and its first-order distance differ by more than this factor. An L1
# step moves few features far, so first order errs more there even on a smooth model.
_SMOOTH = {"linf": 1.2, "l2": 1.2, "l1": 1.35}
# So is a row whose gradient grows this much once the Relus are this soft: dormant units then
# hide a shorter way.
_AWAKENING, _WAKING_SOFTNESS = 1.2, 200


def attack(
    classifier: Classifier, rows: Rows, logits: Tensor, norm: Norm, effort: Effort, seed: int
) -> Tensor:
    """The shortest step found that changes each row's class: [N, features], NaN for none."""
    best = Best(rows, norm)
    rivals = rank_rivals(classifier, rows, logits, norm, effort.ranked_under(classifier.rule))
    first_order, step = rivals.distance.amin(1), rivals.nearest_step
    shifts = classifier.relu_shifts(rows.x, rows.moved(step))
    relu_rates = quotient(shifts, norm.length(step)[:, None])
    if any(round_.rough_only for round_ in effort.rounds):
        dormant = _has_dormant_units(classifier, rows, logits, rivals, shifts)
    # Just past the plane, which for a linear model is the answer.
    step = rows.box.clip_(step * (1 + 1e-4))
    everyone = torch.arange(len(rows), device=step.device)
    best.offer(everyone, step, norm.length(step), classifier.logits(rows.moved(step)))

    for number, round_ in enumerate(effort.rounds + ON_A_CURVE * rows.goal.is_curved):
        wanted = (best.length if round_.start == "best" else first_order).isfinite()
        if round_.rough_only:
            wanted &= dormant | (
                (best.length / first_order).log().abs() > math.log(_SMOOTH[norm.name])
            )
        if not wanted.any():
            continue
        if round_.start == "best":
            index, rival, step = _from_best(classifier, rows, wanted, best)
        else:
            index, rival, step = _from_planes(rows, wanted, rivals, norm, round_, best)
        if round_.start == "random":
            step = _scatter(rows[index], rival, step, norm, seed, number)
        runs = Runs(index, rows[index], rival, step, relu_rates[index])
        minimum_norm_attack(classifier, runs, norm, round_, best)
    if rows.goal.contested:
        approach_corners(classifier, rows, rivals.classes, norm, best)
    best.shorten(classifier)
    return best.steps()


def refine(classifier: Classifier, rows: Rows, step: Tensor, norm: Norm) -> Tensor:
    """Shorten class-changing steps by the gradients at their ends, for rows that have none."""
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
        minimum_norm_attack(classifier, runs, norm, round_, best)
    best.shorten(classifier)
    return torch.where(found[:, None], best.step, step)


def _has_dormant_units(
    classifier: Classifier, rows: Rows, logits: Tensor, rivals: Rivals, shifts: Tensor
) -> Tensor:
    weights = rows.goal.weights(rivals.classes[:, 0], logits)
    sharpness = 1 / (_WAKING_SOFTNESS * shifts).clamp_(min=1e-20)
    _, soft = classifier.gradient(rows.x, weights, sharpness)
    return soft.abs().sum(1) > _AWAKENING * rivals.gradient[:, 0].abs().sum(1)


def _from_planes(
    rows: Rows, wanted: Tensor, rivals: Rivals, norm: Norm, round_: Round, best: Best
) -> tuple[Tensor, Tensor, Tensor]:
    """Each run's row, rival and first step."""
    index, column = rivals.nearest(wanted, round_.targets, round_.reach)
    gradient, gap = rivals.gradient[index, column], rivals.gap[index, column]
    # The shortest L1 step stakes all on a few features. From a dense one, the run chooses better.
    step = (NORMS["l2"] if norm.order == 1 else norm).step_to_plane(gradient, gap, rows.box[index])
    step *= (best.length[index] / norm.length(step)).clamp_(max=1)[:, None]
    return index, rivals.classes[index, column], step


def _from_best(
    classifier: Classifier, rows: Rows, wanted: Tensor, best: Best
) -> tuple[Tensor, Tensor, Tensor]:
    index = wanted.nonzero()[:, 0]
    logits = classifier.logits(rows[index].moved(best.step[index]))
    return index, rows.goal[index].rivals(logits, 1)[:, 0], best.step[index]


def _scatter(rows: Rows, rival: Tensor, step: Tensor, norm: Norm, *keys: int) -> Tensor:
    """Random steps, about as long as these."""
    offsets = [
        sample_ball(row_generator(row, *keys, target), norm.order, 1, len(row))
        for row, target in zip(rows.x.cpu().numpy(), rival.tolist(), strict=True)
    ]
    noise = torch.from_numpy(np.concatenate(offsets)).to(step.device)
    return rows.box.clip_(noise * norm.length(step)[:, None])
