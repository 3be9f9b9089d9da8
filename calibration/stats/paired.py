"""Paired comparisons of two models, or two ways to run one, that were judged on the same rows."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from guard.tensors import Array

_Z = NormalDist().inv_cdf(0.975)
_BISECTIONS = 40
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class PairedChange:
    """How the share of rows with some property, such as being brittle, changes between models."""

    old_rows: int
    new_rows: int
    gained_rows: int  # The rows that have the property only under the new model.
    lost_rows: int  # The rows that have it only under the old one.
    old_ratio: float
    new_ratio: float
    change: float
    interval: tuple[float, float]  # At 95%, of the change.

    @classmethod
    def of(cls, old: Array, new: Array, first_copy: Array) -> Self:
        """The change between two masks [rows]. Rows with one `first_copy` are the same input."""
        rows = len(old)
        gained = int(np.sum(new & ~old))
        lost = int(np.sum(old & ~new))
        effect = design_effect(new.astype(int) - old, first_copy)
        return cls(
            old_rows=int(old.sum()),
            new_rows=int(new.sum()),
            gained_rows=gained,
            lost_rows=lost,
            old_ratio=float(old.mean()),
            new_ratio=float(new.mean()),
            change=(gained - lost) / rows,
            interval=paired_interval(gained / effect, lost / effect, rows / effect),
        )

    @property
    def direction(self) -> int:
        """1 or -1 where the whole interval lies on that side of 0, and otherwise 0."""
        low, high = self.interval
        return (low > 0) - (high < 0)


def paired_interval(gained: float, lost: float, rows: float) -> tuple[float, float]:
    """The 95% interval for (gained - lost) / rows: the changes that Tango's score test accepts.

    Tango, Statistics in Medicine 17, 1998. Unlike Wald's, it holds where few rows differ, or none.
    """

    def is_accepted(change: float) -> bool:
        linear = gained + lost - (2 * rows - gained + lost) * change
        root = math.sqrt(max(0, linear**2 + 8 * rows * lost * change * (1 - change)))
        lost_ratio = (linear + root) / (4 * rows)  # The likeliest, given that change.
        variance = rows * (2 * lost_ratio + change * (1 - change))
        return (gained - lost - rows * change) ** 2 <= _Z**2 * variance

    def end(outside: float) -> float:
        inside = (gained - lost) / rows
        for _ in range(_BISECTIONS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_accepted(middle) else (inside, middle)
        return outside

    return end(-1.0), end(1.0)


def design_effect(values: Array, first_copy: Array) -> float:
    """The factor by which repeated inputs inflate the mean's variance (Rao and Scott, 1992)."""
    _, inputs, copies = np.unique(first_copy, return_inverse=True, return_counts=True)
    squares = (values - values.mean()) ** 2
    if not squares.any():
        return len(values) / len(copies)
    return float(np.average(copies[inputs], weights=squares))


def clearly_more_accurate(ours: Array, theirs: Array) -> bool:
    """Whether `ours` clearly leads by McNemar's test. Each mask marks the rows that are right."""
    gained, lost = (ours & ~theirs).sum(), (theirs & ~ours).sum()
    return bool(gained - lost > _STANDARD_ERRORS * math.sqrt(gained + lost))


def balanced_accuracy(right: Array, labels: Array) -> float:
    """The mean of the accuracies in each class that has rows."""
    _, which, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return float((right / counts[which]).sum() / len(counts))


def leads_in_balanced_accuracy(ours: Array, theirs: Array, labels: Array) -> bool:
    """Whether `ours` clearly leads in balanced accuracy. Each mask marks the rows that are right.

    The test allows for one loss in each class that the sample happens not to show.
    """
    _, which, counts = np.unique(labels, return_inverse=True, return_counts=True)
    gains = (ours.astype(float) - theirs) / counts[which]
    variance = np.square(gains).sum() + np.square(1 / counts).sum()
    return bool(gains.sum() > _STANDARD_ERRORS * math.sqrt(variance))
