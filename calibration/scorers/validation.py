"""Comparing scorers by their cross-validated scores of the fitting rows.

Learning can hurt, so a learned or costlier scorer has to show a gain. "Clearly" means with 90%
confidence.
"""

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
    """The false-positive rate, averaged over thresholds for recalls around `recall`."""
    if not (len(brittle_scores) and len(other_scores)):
        return 0
    thresholds = np.quantile(brittle_scores, np.maximum(0, 1 - (1 - recall) * _MISSES))
    return float(np.mean(other_scores[:, None] <= thresholds))


@dataclass(frozen=True)
class Validation:
    """Compares two scorers by their scores of the fitting rows, whose margins are `margin`."""

    margin: Array
    eps: float
    recall: float
    rng: np.random.Generator

    def rank_errors(self, scores: Array) -> Array:
        """How far each score's rank is from its margin's, which is steadier than false flags."""
        errors: Array = np.abs(rankdata(scores) - rankdata(self.margin))
        return errors

    def is_better(self, ours: Array, theirs: Array) -> bool:
        """Whether the scores `ours` beat `theirs`.

        They do if they are better in both false flags and ranks, or clearly in false flags, or
        clearly in ranks without clearly more false flags.
        """
        gains = self.rank_errors(theirs) - self.rank_errors(ours)
        fewer, more = self._wins(ours, theirs)
        if fewer >= _CERTAINTY or (fewer > more and gains.mean() > 0):
            return True
        error = gains.std() / math.sqrt(len(gains))
        return bool(gains.mean() > norm.ppf(_CERTAINTY) * error and more < _CERTAINTY)

    def pays(self, ours: Array, theirs: Array, added_cost: float) -> bool:
        """Whether `ours` rank better by enough to pay for a cost that is higher by that share.

        They must not clearly add false flags either.
        """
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
