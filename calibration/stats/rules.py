"""The threshold and the risk curve, at the calibrated eps and at every other that has support.

Traffic repeats itself, so the guarantee is kept in two ways, and the higher threshold is served. By
request, the threshold comes from every held-out request. By distinct input, it comes from the
held-out inputs that fitting never saw, each once.

The same held-out rows give a threshold for any eps: from where enough of them are brittle for the
guarantee, to where ten are not. The guarantee holds for each eps alone, not for all at once, and a
slightly larger eps can have a slightly lower threshold. The rows were split in proportion at the
calibrated eps, so for another they are a stratified sample.
"""

from dataclasses import astuple, dataclass

import numpy as np

from calibration.stats.risk import fit_risk
from calibration.stats.split import MIN_OTHER_ROWS
from calibration.stats.threshold import (
    guaranteed_threshold,
    running_thresholds,
    zero_fpr_thresholds,
)
from guard.detection.rules import RULE_COLUMNS
from guard.tensors import Array

_RISK_FITS = 16
_ABOVE_ZERO = 1e-30


@dataclass(frozen=True)
class HeldOut:
    """The score and the measured margin of each held-out request."""

    score: Array
    margin: Array
    unseen: Array  # As in `Split`.


def threshold_at(rows: HeldOut, eps: float, recall: float, confidence: float) -> float:
    """The threshold to serve at `eps`: the highest of the two guaranteed and the zero-FPR one."""
    brittle = rows.margin <= eps
    by_request = guaranteed_threshold(rows.score[brittle], recall, confidence)
    by_input = guaranteed_threshold(rows.score[brittle & rows.unseen], recall, confidence)
    brittle_first = np.append(rows.score[brittle], rows.score[~brittle])
    zero_fpr = float(zero_fpr_thresholds(brittle_first)[brittle.sum() - 1])
    return max(by_request, by_input, zero_fpr)


def rule_table(
    rows: HeldOut, eps: float, recall: float, confidence: float, served: Array | None = None
) -> dict[str, Array]:
    """The table of `guard.detection.rules.Rules`. It spans `eps`, which has both kinds of row.

    The brittle rows change only where eps passes a margin. So the table holds `threshold_at` for
    any eps between its ends. The risk is fitted to the `served` scores, if those are others.
    """
    order = np.argsort(rows.margin, kind="stable")
    margin = np.maximum(rows.margin[order], _ABOVE_ZERO)
    score = rows.score[order]
    unseen = rows.unseen[order]
    supported = margin[:-MIN_OTHER_ROWS]
    steps = np.unique(np.append(supported[np.isfinite(supported)], np.float32(eps)))
    steps = np.union1d(steps, margin[margin <= eps])

    def at_steps(running: Array, margins: Array) -> Array:
        """From a threshold for the first n rows, for each n."""
        return np.append(np.nan, running)[margins.searchsorted(steps, side="right")]

    by_request = at_steps(running_thresholds(score, recall, confidence), margin)
    by_input = at_steps(running_thresholds(score[unseen], recall, confidence), margin[unseen])
    zero_fpr = at_steps(zero_fpr_thresholds(score), margin)
    thresholds = np.max([by_request, by_input, zero_fpr], axis=0)
    usable = (steps < margin[-1]) & ~np.isnan(thresholds)
    steps = steps[usable]

    # The curve changes smoothly with eps, so it is fitted at a few, and interpolated.
    spread = steps[np.linspace(0, len(steps) - 1, _RISK_FITS).astype(int)]
    fitted_at = np.unique(np.append(spread, np.float32(eps)))
    score = score if served is None else served[order]
    curves = [fit_risk(score, margin <= at, at) for at in fitted_at.tolist()]
    columns = [
        np.interp(np.log(steps), np.log(fitted_at), values)
        for values in zip(*map(astuple, curves), strict=True)
    ]
    return dict(zip(RULE_COLUMNS, (steps, thresholds[usable], *columns), strict=True))
