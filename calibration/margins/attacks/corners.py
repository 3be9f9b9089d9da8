"""Attacking a target class that has several classes to beat, as under `--flips`.

The target's region is bounded by a plane for each of those classes, and its nearest point is often
a corner, which a run along one plane only circles. So a linear or quadratic program solves the
planes together, and that is repeated from the new point.
"""

import math

import numpy as np
import scipy  # It loads each submodule at its first use, and most attacks meet no corner.
import torch
from torch import Tensor

from calibration.margins.attacks.best import Best, Rows
from calibration.margins.threats.norms import Norm
from calibration.models.classifier import Classifier
from guard.tensors import Array

_PLANES = 9
_TARGETS = 3
_STEPS = 3
_MAX_FEATURES = 1024  # Past this, a program for each row would take longer than all the runs.
_OVERSHOOTS = (1 + 1e-4, 1.01, 1.1)
_OPEN = 1e20


def approach_corners(
    classifier: Classifier, rows: Rows, rivals: Tensor, norm: Norm, best: Best
) -> None:
    """Offer `best` the nearest points at which one of each row's `rivals` beats all others."""
    if rows.x.shape[1] > _MAX_FEATURES:
        return
    everyone = torch.arange(len(rows), device=rows.x.device)
    for rival in rivals[:, :_TARGETS].T:
        step = best.step.clone()
        for _ in range(_STEPS):
            step = _nearest(classifier, rows, rival, step, norm)
            for overshoot in _OVERSHOOTS:
                further = rows.box.clip_(step * overshoot)
                best.offer(
                    everyone, further, norm.length(further), classifier.logits(rows.moved(further))
                )


def _nearest(classifier: Classifier, rows: Rows, rival: Tensor, step: Tensor, norm: Norm) -> Tensor:
    """The shortest step past the planes at `step`. A row with no such point keeps its step."""
    point = rows.moved(step)
    logits = classifier.logits(point)
    targets = rows.criterion.targets.to(logits.device)
    count = min(_PLANES, int((~targets).sum(1).max()))
    held, others = logits.masked_fill(targets, -math.inf).topk(count)
    others = others.where(held.isfinite(), others[:, :1])
    planes = []
    for other in others.T:
        weights = torch.zeros_like(logits).scatter_(1, other[:, None], 1)
        planes.append(classifier.gradient(point, weights.scatter_(1, rival[:, None], -1))[1])
    gradients = torch.stack(planes, 1)
    gaps = logits.gather(1, others) - logits.gather(1, rival[:, None]) + 2 * rows.clearance[:, None]
    limits = (gradients * step[:, None]).sum(2) - gaps
    arrays = [
        each.cpu().double().numpy() for each in (gradients, limits, rows.box.low, rows.box.high)
    ]
    solved = np.array([_shortest(norm.order, *row) for row in zip(*arrays, strict=True)])
    nearest = torch.from_numpy(solved).to(step)
    return nearest.where(nearest.isfinite(), step)


def _shortest(order: float, planes: Array, limits: Array, low: Array, high: Array) -> Array:
    """The shortest step in the box with `planes @ step <= limits`, or NaN."""
    features = len(low)
    sizes = np.abs(planes).sum(axis=1) + 1e-30
    planes, limits = planes / sizes[:, None], limits / sizes
    unit = np.abs(limits).max()  # The solvers' tolerances are absolute.
    if not 0 < unit < _OPEN:
        return np.full(features, np.nan)
    limits = limits / unit
    low = np.where(low < -_OPEN, -np.inf, low / unit)
    high = np.where(high > _OPEN, np.inf, high / unit)
    if order == 2:
        # The dual has one variable for each plane.
        def loss(prices: Array) -> tuple[float, Array]:
            step = (-prices @ planes).clip(low, high)
            excess = planes @ step - limits
            return -(step @ step / 2 + prices @ excess), -excess

        bounds = [(0, None)] * len(planes)
        prices = scipy.optimize.minimize(
            loss, np.zeros(len(planes)), jac=True, bounds=bounds, tol=1e-12
        ).x
        step: Array = (-prices @ planes).clip(low, high) * unit
        return step

    # Beside the step, a bound on the size of each feature's part, or in Linf one on all.
    from scipy.sparse import eye_array, hstack, vstack

    sizes = eye_array(features) if order == 1 else np.ones((features, 1))
    extra = sizes.shape[1]
    identity = eye_array(features)
    padded = np.hstack([planes, np.zeros((len(planes), extra))])
    result = scipy.optimize.linprog(
        np.append(np.zeros(features), np.ones(extra)),
        vstack([hstack([identity, -sizes]), hstack([-identity, -sizes]), padded]),
        np.append(np.zeros(2 * features), limits),
        bounds=[*zip(low, high, strict=True), *[(0, None)] * extra],
    )
    return result.x[:features] * unit if result.success else np.full(features, np.nan)
