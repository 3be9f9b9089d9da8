"""How many of the model's errors the flag catches, beside the softmax that anyone has for free.

The baseline is the maximum softmax probability (Hendrycks and Gimpel, arXiv 1610.02136).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logsumexp

from calibration.stats.evaluation import share_interval
from guard.bundle.decision import DecisionRule
from guard.tensors import Array


@dataclass(frozen=True)
class Errors:
    """Of the held-out rows."""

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
    """It ranks as the highest probability does, or as the distance from the nearest cut-off."""
    values = logits.astype(np.float64)
    if not rule.cutoffs:
        ordered = np.sort(values, axis=1)
        others = 0 if rule.link == "votes" else logsumexp(ordered[:, :-1], axis=1)
        return np.asarray(ordered[:, -1] - others)  # Log odds, which do not round to 1.
    if not rule.multi_label:
        values = values[:, 1:] - (values[:, :1] if rule.link == "softmax" else 0)
    shares = values if rule.link == "votes" else expit(values)
    return np.asarray(np.abs(shares - np.array(rule.cutoffs)).min(axis=1))


def _among_lowest(score: Array, wrong: Array, count: int) -> int:
    """Rows that tie with the last are taken in proportion."""
    if not count:
        return 0
    last = np.sort(score)[count - 1]
    below = score < last
    tied = (count - below.sum()) * wrong[score == last].mean()
    return round(float(wrong[below].sum() + tied))
