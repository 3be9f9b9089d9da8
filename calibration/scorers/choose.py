"""Comparing scorers on the rows that made them. Learning can hurt, so it has to show a gain."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.stats import norm, rankdata

from guard.tensors import Array

_RESAMPLES = 200
_CERTAINTY = 0.9
# False flags at one recall hang on a few rows, so they are averaged over these multiples
# of its misses.
_MISSES = np.linspace(0.4, 2, 9)
_GAIN_FOR_COST = 0.2  # A tenth more cost must cut the error in rank by a fiftieth.


def false_flags(brittle_scores: Array, other_scores: Array, recall: float) -> float:
    """The share of the other rows that is flagged, at recalls around this one."""
    if not (len(brittle_scores) and len(other_scores)):
        return 0
    thresholds = np.quantile(brittle_scores, np.maximum(0, 1 - (1 - recall) * _MISSES))
    return float(np.mean(other_scores[:, None] <= thresholds))


@dataclass(frozen=True)
class Validation:
    """Judges scores of the rows that have these margins."""

    margin: Array
    eps: float
    recall: float
    rng: np.random.Generator

    def rank_errors(self, scores: Array) -> Array:
        """How far each row's rank is from that of its margin. It is steadier than false flags."""
        errors: Array = np.abs(rankdata(scores) - rankdata(self.margin))
        return errors

    def is_better(self, ours: Array, theirs: Array) -> bool:
        """In both false flags and ranks, or clearly in false flags, or clearly in ranks alone."""
        gains = self.rank_errors(theirs) - self.rank_errors(ours)
        fewer, more = self._wins(ours, theirs)
        if fewer >= _CERTAINTY or (fewer > more and gains.mean() > 0):
            return True
        error = gains.std() / math.sqrt(len(gains))
        return bool(gains.mean() > norm.ppf(_CERTAINTY) * error and more < _CERTAINTY)

    def pays(self, ours: Array, theirs: Array, added_cost: float) -> bool:
        """Whether our scores are better by enough for a cost that is higher by that share."""
        error, other = (self.rank_errors(each).mean() for each in (ours, theirs))
        gains_enough = error < other * (1 - _GAIN_FOR_COST * added_cost)
        return bool(gains_enough and self._wins(ours, theirs)[1] < _CERTAINTY)

    def _wins(self, ours: Array, theirs: Array) -> tuple[float, float]:
        """The shares of bootstrap resamples in which ours raise fewer false flags, and more."""
        mask, differences = self.margin <= self.eps, np.empty(_RESAMPLES)
        for number in range(_RESAMPLES):
            brittle, others = (self.rng.choice(np.flatnonzero(m), m.sum()) for m in (mask, ~mask))
            first, second = (
                false_flags(s[brittle], s[others], self.recall) for s in (ours, theirs)
            )
            differences[number] = first - second
        return float(np.mean(differences < 0)), float(np.mean(differences > 0))
