"""The points of the report's charts, thinned so that their number does not grow with the data."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import precision_recall_curve, roc_curve

from calibration.report.findings import Findings
from guard.tensors import Array

_SCATTER_POINTS = 600
_CURVE_POINTS = 80
_EPS_POINTS = 41
_EPS_MULTIPLE = 4


@dataclass(frozen=True)
class Points:
    x: list[float]
    y: list[float]


@dataclass(frozen=True)
class Curves:
    """The points of each chart, which is named as its y against its x."""

    score_against_margin: Points
    roc: dict[str, Points]
    precision_against_recall: dict[str, Points]
    clever_against_attack: Points
    robust_against_eps: Points


def make_curves(found: Findings) -> Curves:
    measured = np.flatnonzero(found.bounds.measured[found.held_out])
    some = np.random.default_rng(0).permutation(measured)[:_SCATTER_POINTS]
    eps = np.linspace(0, _EPS_MULTIPLE * found.manifest.eps, _EPS_POINTS)
    roc, precision = {}, {}
    for name, score in found.scores.items() if found.brittle.any() else ():
        roc[name] = _thinned(*roc_curve(found.brittle, -score)[:2])
        precision[name] = _thinned(*precision_recall_curve(found.brittle, -score)[1::-1])
    clever = scatter = robustness = Points([], [])
    if found.bounds.has_margins:
        scatter = _points(found.bounds.found[found.held_out[some]], found.score[some])
        shares = [found.robust_ratio(each, found.bounds.measured) for each in eps.tolist()]
        robustness = _points(eps, np.array(shares))
    if found.clever is not None:
        clever = _points(found.bounds.upper[found.clever_rows], found.clever.columns["margin"])
    return Curves(
        score_against_margin=scatter,
        roc=roc,
        precision_against_recall=precision,
        clever_against_attack=clever,
        robust_against_eps=robustness,
    )


def _thinned(x: Array, y: Array) -> Points:
    """A few points spread along a curve, most densely in the corner where a good scorer turns."""
    warped = [np.sqrt(values) - np.sqrt(1 - values) for values in (x, y)]
    along = np.append(0, np.cumsum(np.hypot(*map(np.diff, warped))))
    kept = np.unique(along.searchsorted(np.linspace(0, along[-1], _CURVE_POINTS)))
    return _points(x[kept], y[kept])


def _points(x: Array, y: Array) -> Points:
    known = np.isfinite(x) & np.isfinite(y)
    return Points(*([float(f"{value:.4g}") for value in values[known]] for values in (x, y)))
