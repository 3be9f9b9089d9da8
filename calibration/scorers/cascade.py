"""Spending a compute budget: for which free scores the cascade takes gradients, and what then.

The band must hold the threshold, or the gradients decide nothing. But the threshold comes from the
held-out rows, which must not shape the scorer. So fitting makes a band for every threshold, such
that a higher one flags all that a lower one does. The least threshold that flags a row is then a
score like any other, and the guarantee's argument applies to it (Gupta et al., arXiv 1910.10562).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from calibration.config import CalibrateSettings
from calibration.scorers.choose import false_flags
from calibration.stats.rules import HeldOut, threshold_at
from guard.bundle.manifest import Band
from guard.tensors import Array

FREE_COST = 1.2  # The model and the free score, in passes of the plain model.
_HEADROOM = 1.15  # For the count's error, and for more live rows in the band than were planned.
_PARTS_BELOW = np.linspace(0.2, 0.9, 15)  # Of the band, under its threshold.
_SMOOTHING = 5
_ABOVE_ALL = np.finfo(np.float32).max
NO_ROWS, ALL_ROWS = Band(0.0, 0.0), Band(0.0, float(_ABOVE_ALL))


def affordable_share(budget: float, passes: float) -> float:
    """Of the rows, where each takes that many passes of the plain model."""
    return min(1, (budget - FREE_COST) / (_HEADROOM * passes))


class Placed(NamedTuple):
    """A cascade with its band at its threshold. The arrays have one value a row."""

    band: Band
    score: Array  # As it is served.
    least_threshold: Array


@dataclass(frozen=True)
class SlidingBand:
    """Each band serves from its threshold up to the next one's. No array falls."""

    thresholds: Array
    lows: Array
    highs: Array

    @classmethod
    def of(cls, free: Array, share: float, below: float) -> Self:
        """Each holds at most `share` of these free scores, with that part of them `below`."""
        ordered = np.sort(free).astype(np.float32)
        width = max(1, int(share * len(free)))
        starts = np.arange(-1, len(free)) - min(width - 1, int(below * width))
        starts = starts.clip(0, len(free) - width)
        # It starts just above a score, so that rows which tie there cannot widen it.
        lows = np.append(np.float32(0), np.nextafter(ordered, _ABOVE_ALL))
        highs = np.append(ordered, _ABOVE_ALL)
        return cls(np.append(np.float32(0), ordered), lows[starts], highs[starts + width])

    def at(self, threshold: float) -> Band:
        place = self.thresholds.searchsorted(np.float32(threshold), side="right") - 1
        return Band(float(self.lows[place]), float(self.highs[place]))

    def least_threshold(self, free: Array, costly: Array) -> Array:
        """For each row, the least at which the cascade with that threshold's band flags it."""
        thresholds = np.append(self.thresholds, _ABOVE_ALL)
        enters = thresholds[self.highs.searchsorted(free, side="right")]
        leaves = thresholds[self.lows.searchsorted(free, side="right")]
        least: Array = np.minimum(leaves, np.maximum(enters, costly))
        return least

    def place(
        self, free: Array, costly: Array, rows: HeldOut, settings: CalibrateSettings
    ) -> Placed:
        """From both scores of the held-out rows."""
        least = self.least_threshold(free, costly)
        promise = (settings.eps, settings.recall, settings.confidence)
        band = self.at(threshold_at(replace(rows, score=least), *promise))
        return Placed(band, np.where(band.holds(free), costly, free), least)


def best_part_below(
    free: Array, costly: Array, brittle: Array, share: float, recall: float
) -> tuple[float, float]:
    """The part of the band under its threshold that leaves the fewest false flags, and those."""

    def left(below: float) -> float:
        score = SlidingBand.of(free, share, below).least_threshold(free, costly)
        return false_flags(score[brittle], score[~brittle], recall)

    # The mean of its neighbours keeps the choice off the edge of a plateau.
    padded = np.pad(list(map(left, _PARTS_BELOW)), _SMOOTHING // 2, mode="edge")
    smoothed = np.convolve(padded, np.ones(_SMOOTHING) / _SMOOTHING, "valid")
    return float(np.median(_PARTS_BELOW[smoothed <= smoothed.min()])), float(smoothed.min())
