"""Arrays that hold runs of different lengths, end to end."""

import math
from typing import Literal

import numpy as np

from guard.tensors import Array

_APART = 1 << 42  # Between runs, so that one running maximum serves them all.
_MANY_VALUES = 2048


class SortedRuns:
    """Runs of rising floats. `firsts` has the place of each run, and then the number of all."""

    def __init__(self, values: Array, firsts: Array) -> None:
        sizes = np.diff(firsts)
        self._values, self._firsts = values, firsts
        self._keys = _keys(np.arange(len(sizes)).repeat(sizes), values)
        self._halves = []
        while sizes.max() > 1:
            self._halves.append(sizes // 2)
            sizes = sizes - sizes // 2

    def search(self, run: Array, values: Array, side: Literal["left", "right"]) -> Array:
        """`searchsorted` for `values` [n, ...], each line in its `run` [n, 1]. NaN goes last."""
        if values.size < _MANY_VALUES:
            return self._keys.searchsorted(_keys(run, values), side)
        # Bisecting all at once has no branch to mispredict, which makes it three times as quick.
        is_past = np.greater if side == "left" else np.greater_equal
        values = np.fmin(values, math.inf)
        place = self._firsts[run].repeat(values.shape[1], 1)
        for half in self._halves:
            place += half[run] * is_past(values, self._values.take(place + half[run]))
        return np.asarray(place + is_past(values, self._values.take(place)))


def _keys(run: Array, values: Array) -> Array:
    """Complex numbers sort by their real part first, so one search serves all runs."""
    keys = np.empty(values.shape, np.complex128)
    keys.real = run
    np.fmin(values, math.inf, out=keys.imag)  # NaN would sort past every run.
    return keys


def is_first_of_run(keys: Array) -> Array:
    """Where a key differs from the one before it."""
    is_first = np.empty(len(keys), bool)
    is_first[:1] = True
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    return is_first


def runs(starts: Array, ends: Array) -> tuple[Array, Array]:
    """For ranges laid end to end: each place's range, and its number."""
    sizes = ends - starts
    owner = np.arange(len(sizes)).repeat(sizes)
    return owner, np.arange(len(owner)) + (ends - sizes.cumsum()).repeat(sizes)


def running_maxima(values: Array, run: Array) -> tuple[Array, Array]:
    """Each run's maximum up to each place, and from it on, for integers within 2^41 of zero."""
    offset = run * _APART
    rising = np.maximum.accumulate(values + offset) - offset
    return rising, np.maximum.accumulate((values - offset)[::-1])[::-1] + offset


def stable_order(keys: Array) -> Array:
    """A stable `argsort` of integers that are not negative, in a fraction of its time."""
    bits = len(keys).bit_length()
    packed = keys << bits | np.arange(len(keys))
    packed.sort()
    return np.asarray(packed & (1 << bits) - 1)
