"""Helpers for ragged arrays, which hold runs of different lengths end to end."""

import numpy as np

from guard.tensors import Array

_APART = 1 << 42  # Between runs, so that one running maximum serves them all.


def is_first_of_run(keys: Array) -> Array:
    """Bool: whether each key differs from the one before it."""
    is_first = np.empty(len(keys), bool)
    is_first[:1] = True
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    return is_first


def flat_ranges(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Concatenate `range(start, end)` for each pair: each entry's pair, and its value."""
    sizes = ends - starts
    owner = np.arange(len(sizes)).repeat(sizes)
    return owner, np.arange(len(owner)) + (ends - sizes.cumsum()).repeat(sizes)


def running_maxima(values: Array, run: Array) -> tuple[Array, Array]:
    """The prefix and suffix maxima within each run, for integers within 2^41 of zero."""
    offset = run * _APART
    rising = np.maximum.accumulate(values + offset) - offset
    return rising, np.maximum.accumulate((values - offset)[::-1])[::-1] + offset


def stable_order(keys: Array) -> Array:
    """A stable `argsort` of integers that are not negative, in a fraction of its time."""
    bits = len(keys).bit_length()
    packed = keys << bits | np.arange(len(keys))
    packed.sort()
    return np.asarray(packed & (1 << bits) - 1)
