"""Ranking each row's rival classes by first-order distance.

DeepFool does the same (Moosavi-Dezfooli et al., arXiv 1511.04599). The nearest class is often not
the runner-up.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from calibration.margins.attacks.best import Rows
from calibration.margins.threats.norms import Norm, dot, quotient
from calibration.models.classifier import Classifier


@dataclass(frozen=True)
class Rivals:
    """Each row's rivals, from the least gap up."""

    classes: Tensor  # [N, rivals]
    gap: Tensor  # [N, rivals], with the clearance.
    gradient: Tensor  # [N, rivals, features]
    distance: Tensor  # [N, rivals]. Infinite where the gap has no gradient.
    nearest_step: Tensor  # [N, features]: to the nearest rival's plane.

    def nearest(self, wanted: Tensor, count: int, reach: float) -> tuple[Tensor, Tensor]:
        """Rows and columns of up to `count` rivals a row, within `reach` of its nearest."""
        distance, order = self.distance.sort(dim=1, stable=True)
        near = wanted[:, None] & distance.isfinite() & (distance <= reach * distance[:, :1])
        row, rank = near[:, :count].nonzero().T
        return row, order[row, rank]


def rank_rivals(
    classifier: Classifier, rows: Rows, logits: Tensor, norm: Norm, count: int
) -> Rivals:
    """The first-order distances to the `count` rivals with the least gaps."""
    classes = rows.goal.rivals(logits, count)
    gaps = rows.goal.gaps(logits).gather(1, classes)
    gaps += 2 * rows.clearance[:, None]
    nearest, nearest_step = torch.full_like(rows.clearance, math.inf), torch.zeros_like(rows.x)
    detour = torch.ones_like(nearest)  # How much the bounds lengthen the step to the nearest.
    distances, gradients = [], []
    for rival, gap in zip(classes.T, gaps.T, strict=True):
        weights = rows.goal.weights(rival, logits)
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
