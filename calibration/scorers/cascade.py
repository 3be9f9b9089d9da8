"""The cascade's band: the free margins for which it spends its compute budget on a gradient.

The cascade takes a gradient for a pair of a row and a rival only if the pair's free margin lies in
a fixed band, and no other pair flags the row already. So a verdict depends on neither the batch nor
the load. The band is as wide as the budget allows on rows like the sample. Traffic that crowds into
it costs up to as much as the gradient scorer does.

The band must hold the threshold, or the gradients decide nothing. But the threshold comes from the
held-out rows, which must not shape the scorer. So fitting makes a band for every threshold, such
that a higher one flags all that a lower one does. The least threshold that flags a row is then a
score like any other, and the guarantee's argument applies to it (Gupta et al., arXiv 1910.10562).

At another eps the band stays where it is. The threshold there holds for any band, and so the
cascade is no better than its free score.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from calibration.config import CalibrateSettings
from calibration.scorers.runner import PairMargins
from calibration.scorers.validation import false_flags
from calibration.stats.rules import HeldOut, threshold_at
from guard.bundle.decision import EXEMPT
from guard.bundle.manifest import Band
from guard.detection.scorers import EVERY_SCORE, chosen_pairs
from guard.tensors import Array

_PARTS_BELOW = np.linspace(0.2, 0.9, 15)  # Of the band, under its threshold.
_SMOOTHING = 5
_ABOVE_ALL = np.finfo(np.float32).max


class Placed(NamedTuple):
    """A cascade's results once its band is fixed at the threshold. Arrays have one value a row."""

    band: Band
    score: Array  # As it is served.
    least_threshold: Array  # From `SlidingBand.least_threshold`.
    highest_score: Array  # The highest that any band could give the row.
    has_gradient: Array


@dataclass(frozen=True)
class SlidingBand:
    """A band of free margins for every threshold.

    The band from `lows[n]` to `highs[n]` serves from `thresholds[n]` up to the next threshold. All
    three arrays are non-decreasing.
    """

    thresholds: Array
    lows: Array
    highs: Array
    rival_ratio: float

    @classmethod
    def each(
        cls, free: Array, rival_ratio: float, pairs_a_row: float, parts_below: Array
    ) -> list[Self]:
        """A sliding band for each of `parts_below`, the share of its pairs below the threshold.

        A band takes gradients for at most `pairs_a_row` on average, among rows with the margins
        `free` [rows, rivals].
        """
        free = free[free.min(axis=1).argsort(kind="stable")].astype(np.float32)
        rows, _ = near = chosen_pairs(free, EVERY_SCORE, rival_ratio).nonzero()
        order = free[near].argsort(kind="stable")
        rows, margins = rows[order], free[near][order]
        width = max(1, int(pairs_a_row * len(free)))
        places = np.append(np.minimum(width - 1, (parts_below * width).astype(int)), width)
        # A band that starts at a row leaves out all the pairs of the rows below, which are flagged.
        ends = []
        for first in range(len(free)):
            left = margins[rows >= first]
            ends.append(np.append(left[: width + 1], _ABOVE_ALL)[np.minimum(places, len(left))])
            if len(left) <= width:
                break
        *by_part, highs = np.transpose(ends)
        # It starts just above a score, so that rows which tie there cannot widen it.
        lows = np.append(np.float32(0), np.nextafter(free.min(axis=1), _ABOVE_ALL))[: len(highs)]
        bands = []
        for each in by_part:
            thresholds = np.append(np.float32(0), np.maximum(each, lows)[1:])
            holding = np.maximum(highs, np.append(thresholds[1:], _ABOVE_ALL))
            bands.append(cls(thresholds, lows, holding, rival_ratio))
        return bands

    def at(self, threshold: float) -> Band:
        place = self.thresholds.searchsorted(np.float32(threshold), side="right") - 1
        return Band(float(self.lows[place]), float(self.highs[place]))

    def least_threshold(self, pairs: PairMargins) -> Array:
        """For each row, the least threshold whose band makes the cascade flag it."""
        thresholds = np.append(self.thresholds, _ABOVE_ALL)
        enters = thresholds[self.highs.searchsorted(pairs.free, side="right")]
        leaves = thresholds[self.lows.searchsorted(pairs.free, side="right")]
        least: Array = np.minimum(leaves, np.maximum(enters, pairs.costly)).min(axis=1)
        return least

    def place(
        self, pairs: PairMargins, exempt: Array, rows: HeldOut, settings: CalibrateSettings
    ) -> Placed:
        """Fix the band at the threshold that the held-out `rows` and their `pairs` give."""
        least = np.where(exempt, EXEMPT, self.least_threshold(pairs))
        promise = (settings.eps, settings.recall, settings.confidence)
        band = self.at(threshold_at(replace(rows, score=least), *promise))
        chosen = chosen_pairs(pairs.free, band, self.rival_ratio)
        score, highest = (
            np.where(exempt, EXEMPT, each.min(axis=1))
            for each in (
                np.where(chosen, pairs.costly, pairs.free),
                np.maximum(pairs.free, pairs.costly),
            )
        )
        return Placed(band, score, least, highest, np.asarray(chosen.any(axis=1)))


def best_part_below(
    pairs: PairMargins, brittle: Array, rival_ratio: float, pairs_a_row: float, recall: float
) -> tuple[float, float]:
    """The share of the band below its threshold with the fewest false flags, and their rate."""
    bands = SlidingBand.each(pairs.free, rival_ratio, pairs_a_row, _PARTS_BELOW)
    scores = (band.least_threshold(pairs) for band in bands)
    left = [false_flags(score[brittle], score[~brittle], recall) for score in scores]
    # The mean of its neighbours keeps the choice off the edge of a plateau.
    padded = np.pad(left, _SMOOTHING // 2, mode="edge")
    smoothed = np.convolve(padded, np.ones(_SMOOTHING) / _SMOOTHING, "valid")
    return float(np.median(_PARTS_BELOW[smoothed <= smoothed.min()])), float(smoothed.min())
