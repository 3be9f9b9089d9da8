"""How many of the model's errors the flag catches, beside the softmax that anyone has for free.

The baseline is the maximum softmax probability (Hendrycks and Gimpel, arXiv 1610.02136).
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

    rows: int  # Those whose decision is not their label.
    flagged_rows: int
    flagged_interval: tuple[float, float] | None  # Of their share.
    softmax_flagged_rows: int  # By a threshold that flags as many of all rows.
    unflagged_error_ratio: float | None  # Among the rows that are not flagged.


def count_errors(rule: DecisionRule, logits: Array, wrong: Array, flagged: Array) -> Errors:
    rows = int(wrong.sum())
    caught = int((wrong & flagged).sum())
    sureness = np.where(rule.exempt(rule.decide(logits)), np.inf, _sureness(rule, logits))
    return Errors(
        rows=rows,
        flagged_rows=caught,
        flagged_interval=share_interval(caught, rows) if rows else None,
        softmax_flagged_rows=_among_lowest(sureness, wrong, int(flagged.sum())),
        unflagged_error_ratio=None if flagged.all() else float(wrong[~flagged].mean()),
    )


def _sureness(rule: DecisionRule, logits: Array) -> Array:
    """Ranks rows as the top classes' probability does, or as the distance from a cut-off."""
    if rule.cutoffs:
        return rule.cutoff_distance(logits)
    others, top = np.hsplit(np.sort(logits.astype(np.float64), axis=1), [-rule.top_k])
    if rule.link == "votes":
        return np.asarray(top.sum(axis=1))
    return np.asarray(logsumexp(top, axis=1) - logsumexp(others, axis=1))  # It never rounds to 1.


def _among_lowest(score: Array, wrong: Array, count: int) -> int:
    """Rows that tie with the last are taken in proportion."""
    if not count:
        return 0
    last = np.sort(score)[count - 1]
    below = score < last
    tied = (count - below.sum()) * wrong[score == last].mean()
    return round(float(wrong[below].sum() + tied))
