"""Spending a compute budget: for which free scores the cascade takes gradients."""

import math

import numpy as np

from calibration.scorers.choose import false_flags
from guard.bundle.manifest import Band
from guard.tensors import Array

FREE_COST = 1.2  # The model and the free score, in passes of the plain model.
# Gradients are planned at this cost, or a rung above it on a ladder, whichever first covers what
# was measured. So the same seed gives the same band, unless a timing falls right on a rung.
_LEAST_GRADIENT_COST = 10
_RUNG = 1.3
_HEADROOM = 1.3  # For a busier machine, and for more live rows in the band than were planned.
_POSITIONS = 60
_SMOOTHING = 5
_ABOVE_ALL = float(np.finfo(np.float32).max)


def affordable_share(budget: float, gradient_cost: float) -> float:
    """Of the rows. Both arguments are in passes of the plain model."""
    rungs = math.log(max(1, _HEADROOM * gradient_cost / _LEAST_GRADIENT_COST), _RUNG)
    return min(1, (budget - FREE_COST) / (_LEAST_GRADIENT_COST * _RUNG ** math.ceil(rungs)))


def band_start(free: Array, costly: Array, brittle: Array, share: float, recall: float) -> float:
    """The free scores' quantile from which a band of `share` leaves the fewest false flags."""

    def left(start: float) -> float:
        mixed = np.where(band_at(free, start, share).holds(free), costly, free)
        return false_flags(mixed[brittle], mixed[~brittle], recall)

    starts = np.linspace(0, 1 - share, _POSITIONS)
    # The mean of its neighbours keeps the choice off the edge of a plateau.
    padded = np.pad(list(map(left, starts)), _SMOOTHING // 2, mode="edge")
    smoothed = np.convolve(padded, np.ones(_SMOOTHING), "valid")
    return float(np.median(starts[smoothed <= smoothed.min()]))


def band_at(free: Array, start: float, share: float) -> Band:
    low, high = np.quantile(free, [start, min(1, start + share)]).tolist()
    band = Band(low if start > 0 else 0.0, high if start + share < 1 else _ABOVE_ALL)
    if band.holds(free).mean() > share + 2 / len(free):  # Many rows tie at its lower edge.
        return Band(float(np.nextafter(np.float32(low), np.float32(np.inf))), band.high)
    return band
