"""How far each feature may move within a norm's ball and the bounds, and the steepest move."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array

ORDERS = {"linf": math.inf, "l2": 2.0, "l1": 1.0}
# The relative error that float32 can add between data units and the model's, there and back.
CONVERSION_ERROR = 2.0**-21
SHORTFALL = 1 - 2.0**-18  # A factor on eps, so that a length is within eps however it is summed.
# How far a rival must lead, relative to the logits' size, for the change of class to survive
# another batch size or processor: about 16 roundings of float32.
CLEARANCE = 2e-6
_FILLING_STEPS = 12


@dataclass(frozen=True)
class FeatureLimits:
    """Each feature's normalisation, scale and bounds, as [features] for a flat row."""

    mean: Array
    std: Array
    scale: Array  # 0 where it is frozen, or takes only categories.
    low: Array
    high: Array
    whole: Array

    @classmethod
    def of(cls, preprocessing: Preprocessing, dtype: type[np.floating]) -> Self:
        shape = preprocessing.row_shape
        count = math.prod(shape)
        mean, std = (
            np.broadcast_to(values, shape).ravel().astype(dtype)
            for values in (preprocessing.centre, preprocessing.broadcast(preprocessing.std))
        )
        low, high = (np.broadcast_to(side, count).astype(dtype) for side in preprocessing.limits())
        scale = np.array(preprocessing.scale or np.ones(count), dtype)
        whole = np.zeros(count, bool)
        for place, column in enumerate(preprocessing.table or ()):
            whole[place] = column.integer
            if column.categories is not None:
                scale[place] = 0
        return cls(mean, std, scale, low, high, whole)

    def in_data_units(self, rows: Array) -> Array:
        data: Array = rows * self.std + self.mean
        return data

    def error(self, data: Array, eps: float) -> Array:
        """The most by which rounding misplaces a value within eps of `data`."""
        error: Array = CONVERSION_ERROR * (np.abs(data) + (np.abs(self.mean) + eps * self.scale))
        return error

    def room(self, data: Array, eps: float) -> tuple[Array, Array]:
        """How far each value may fall, and rise, in data units. A missing value cannot move."""
        most = eps * self.scale
        down, up = (
            np.fmax(np.minimum(far, most), 0) for far in (data - self.low, self.high - data)
        )
        return down, up


def as_typed(x: Array) -> Array:
    """The decimal of up to 7 digits that float32 stores as each value, or NaN if none is.

    This recovers what the user typed: 0.3 from 0.30000001192.
    """
    with np.errstate(all="ignore"):
        unit = 10.0 ** (5 - np.floor(np.log10(np.where(x == 0, 1, np.abs(x)))))
        short, long = np.rint(x * unit) / unit, np.rint(x * unit * 10) / (unit * 10)
        typed = np.where(long.astype(np.float32) == x, long, math.nan)
        return np.where(short.astype(np.float32) == x, short, typed)


def steepest_move(rate: Array, room: Array, eps: float, order: float) -> Array:
    """The move in [0, room] with a length of at most eps that has the largest `sum(rate * move)`.

    All are [rows, features]. No rate is negative, and no room is over eps.
    """
    room = room * (rate > 0)
    if order == math.inf:
        return room
    if order == 1:
        ranks = (-rate).argsort(axis=1, kind="stable")
        ranked = np.take_along_axis(room, ranks, axis=1)
        left = eps - (ranked.cumsum(axis=1, dtype=np.float64) - ranked)
        np.put_along_axis(room, ranks, left.clip(0, ranked), axis=1)
        return room
    # In proportion to the rates. What a full feature cannot take goes to the others, in turns.
    rate = rate / rate.max(axis=1, keepdims=True).clip(1e-37).astype(np.float64)
    full = room == 0
    for _ in range(_FILLING_STEPS):
        left = eps**2 - np.square(room * full).sum(axis=1, keepdims=True, dtype=np.float64)
        speed = np.square(rate * ~full).sum(axis=1, keepdims=True)
        wanted = rate * np.sqrt(left.clip(0) / speed.clip(1e-200))
        filled = ~full & (wanted > room)
        full |= filled
        if not filled.any():
            break
    return np.where(full, room, wanted).astype(room.dtype)
