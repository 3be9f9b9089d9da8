"""The threshold and the risk curve at every eps that the held-out rows support."""

from dataclasses import astuple

import numpy as np

from calibration.stats.evaluation import is_brittle
from calibration.stats.risk import fit_risk
from calibration.stats.split import MIN_OTHER_ROWS
from calibration.stats.threshold import running_thresholds, spotless_thresholds
from guard.detection.rules import RULE_COLUMNS
from guard.tensors import Array

_RISK_FITS = 16
_ABOVE_ZERO = 1e-30


def rule_table(
    score: Array, margin: Array, eps: float, recall: float, confidence: float
) -> dict[str, Array]:
    """The table of `guard.detection.rules.Rules`. It spans `eps`, which has both kinds of row.

    The brittle rows change only where eps passes a margin. So the table holds, for any eps between
    its ends, exactly the threshold that these rows give there.
    """
    margin = np.fmax(margin, _ABOVE_ZERO)  # A row without a margin is brittle at every eps.
    order = np.argsort(margin, kind="stable")
    margin, score = margin[order], score[order]
    last = max(np.float32(eps), margin[-MIN_OTHER_ROWS - 1])
    steps = np.unique(np.append(margin[margin <= last], np.float32(eps)))
    counts = margin.searchsorted(steps, side="right")
    thresholds = running_thresholds(score, recall, confidence)
    thresholds = np.maximum(thresholds, spotless_thresholds(score))[counts - 1]
    usable = (counts > 0) & (counts < len(margin)) & ~np.isnan(thresholds)
    steps, thresholds = steps[usable], thresholds[usable]

    # The curve changes smoothly with eps, so it is fitted at a few, and interpolated.
    spread = steps[np.linspace(0, len(steps) - 1, _RISK_FITS).astype(int)]
    fitted_at = np.unique(np.append(spread, np.float32(eps)))
    curves = [fit_risk(score, is_brittle(margin, at), at) for at in fitted_at.tolist()]
    columns = [
        np.interp(np.log(steps), np.log(fitted_at), values)
        for values in zip(*map(astuple, curves), strict=True)
    ]
    return dict(zip(RULE_COLUMNS, (steps, thresholds, *columns), strict=True))
