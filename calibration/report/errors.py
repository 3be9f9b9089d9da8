"""How many of the model's errors the flag catches, compared with a softmax threshold.

The baseline is the maximum softmax probability (Hendrycks and Gimpel, arXiv 1610.02136), at a
threshold that flags as many rows. The flag is for brittleness, so the baseline can be expected to
catch about as many errors, or more.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from calibration.stats.evaluation import share_interval
from guard.bundle.decision import DecisionRule
from guard.tensors import Array


@dataclass(frozen=True)
class Errors:
    """The model's errors among the held-out rows."""

    rows: int  # The rows whose decision is not their label.
    flagged_rows: int
    flagged_interval: tuple[float, float] | None  # At 95%, for flagged_rows / rows.
    softmax_flagged_rows: int  # By a threshold that flags as many of all rows.
    unflagged_error_ratio: float | None  # Among the rows that are not flagged.


def count_errors(rule: DecisionRule, logits: Array, wrong: Array, flagged: Array) -> Errors:
    """Count the rows in the mask `wrong` that the mask `flagged` catches, and that softmax does."""
    rows = int(wrong.sum())
    caught = int((wrong & flagged).sum())
    confidence = np.where(rule.exempt(rule.decide(logits)), np.inf, _confidence(rule, logits))
    return Errors(
        rows=rows,
        flagged_rows=caught,
        flagged_interval=share_interval(caught, rows) if rows else None,
        softmax_flagged_rows=_among_lowest(confidence, wrong, int(flagged.sum())),
        unflagged_error_ratio=None if flagged.all() else float(wrong[~flagged].mean()),
    )


def _confidence(rule: DecisionRule, logits: Array) -> Array:
    """A score [rows] that ranks as the top classes' probability, or the distance to a cut-off."""
    if rule.cutoffs:
        return rule.cutoff_distance(logits)
    others, top = np.hsplit(np.sort(logits.astype(np.float64), axis=1), [-rule.top_k])
    if rule.link == "votes":
        return np.asarray(top.sum(axis=1))
    return np.asarray(logsumexp(top, axis=1) - logsumexp(others, axis=1))  # It never rounds to 1.


def _among_lowest(score: Array, wrong: Array, count: int) -> int:
    """How many of the `count` lowest scores are `wrong`. Ties at the end count in proportion."""
    if not count:
        return 0
    last = np.sort(score)[count - 1]
    below = score < last
    tied = (count - below.sum()) * wrong[score == last].mean()
    return round(float(wrong[below].sum() + tied))
