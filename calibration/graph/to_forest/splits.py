"""The trees' tests as sets of cells of the model's own features.

Nothing here imitates a scaler or an encoder. ONNX Runtime runs them, and bisection over the
floating-point numbers finds the value at which each test turns.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calibration.graph.ensemble import EQ, GT, GTE, LEQ, LT, holds
from guard.tensors import Array


@dataclass(frozen=True)
class Tests:
    """The distinct tests on one feature."""

    column: Array  # Among all the trees' inputs.
    mode: Array
    threshold: Array
    missing_is_true: Array

    def passed(self, values: Array) -> Array:
        """Evaluate the tests on the values that they read, [..., tests], missing ones included."""
        passed = holds(self.mode, values, self.threshold) | (
            np.isnan(values) & self.missing_is_true
        )
        return np.asarray(passed)


@dataclass(frozen=True)
class Partition:
    """One feature's cells, and the side to which each test sends each cell.

    A cell is a range from `start` to `end`, inclusive, within which no test changes.
    """

    start: Array
    end: Array
    true_is_left: Array  # [tests]
    cut: Array | None  # [tests]: the last cell on the left, from -1. None if they are unordered.
    left: Array  # [tests, 1 + unordered cells], where the first is the missing value.


# From some of a feature's values [N] and places among the trees' inputs [N, K], to those inputs.
Preprocess = Callable[[Array, Array], Array]


def partition_categories(tests: Tests, preprocess: Preprocess, categories: Array) -> Partition:
    """Partition a categorical feature, with one cell for each category."""
    return _unordered(tests, preprocess, categories, categories, categories)


def partition_line(
    tests: Tests, preprocess: Preprocess, dtype: np.dtype[np.floating], whole: bool, limit: float
) -> Partition:
    """Partition a numeric feature, on which the trees' inputs are monotone up to ±`limit`."""
    limit = min(limit, float(np.finfo(dtype).max))
    # A test for equality turns twice, where those for less and for at most do.
    is_equality = tests.mode >= EQ
    mode = np.where(np.isin(tests.mode, (LT, GTE)), LT, LEQ)
    twice = np.concatenate([np.arange(len(mode)), np.flatnonzero(is_equality)])
    mode = np.concatenate([mode, np.full(is_equality.sum(), LT)])

    def is_below(values: Array) -> Array:
        read = preprocess(values, tests.column[twice, None])[:, 0]
        return holds(mode, read, tests.threshold[twice])

    guesses = tests.threshold[twice].astype(np.float64).clip(-limit, limit).astype(dtype)
    turn, at_first = _turning_points(is_below, guesses, np.array([-limit, limit], dtype))
    turn = np.ceil(turn) if whole else turn
    edges = np.unique(turn[np.isfinite(turn)])
    start = np.concatenate([[-limit], edges])
    end = np.concatenate([np.nextafter(edges, dtype.type(-np.inf)), [limit]])
    end = np.floor(end) if whole else end
    if is_equality.any():
        return _unordered(tests, preprocess, start, end, np.clip(0, start, end))
    true_is_left = at_first != np.isin(tests.mode, (GT, GTE))
    missing = tests.passed(preprocess(np.array([np.nan]), tests.column[None]))[0] == true_is_left
    return Partition(start, end, true_is_left, edges.searchsorted(turn), missing[:, None])


def _unordered(
    tests: Tests, preprocess: Preprocess, start: Array, end: Array, samples: Array
) -> Partition:
    values = np.concatenate([[np.nan], samples])
    read = preprocess(values, np.broadcast_to(tests.column, (len(values), len(tests.column))))
    return Partition(start, end, np.ones(len(tests.mode), bool), None, tests.passed(read).T)


def _turning_points(
    test: Callable[[Array], Array], guesses: Array, ends: Array
) -> tuple[Array, Array]:
    """Bisect over the floats for the least value at which each monotone test changes.

    Returns those values, which are infinite where a test never changes, and each test's result at
    the lower of the two `ends`. The floats around each guess are tried first, which saves most
    steps where no preprocessing moves the value.
    """
    integers = np.dtype(f"i{ends.itemsize}")

    def ordinals(bits: Array) -> Array:
        """Map a float's bits to its rank, or back again. Negative floats' bits run backward."""
        return np.where(bits < 0, np.iinfo(integers).min - bits, bits)

    low, high = (np.full(len(guesses), side) for side in ordinals(ends.view(integers)))
    at_first = test(ordinals(low).view(ends.dtype))
    turns = test(ordinals(high).view(ends.dtype)) != at_first
    first_tries = [ordinals(guesses.view(integers)) + offset for offset in (-2, 2)]
    while (turns & (low + 1 < high)).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        middle = first_tries.pop().clip(low, high) if first_tries else middle
        is_past = test(ordinals(middle).view(ends.dtype)) != at_first
        low = np.where(is_past, low, middle)
        high = np.where(is_past, middle, high)
    return np.where(turns, ordinals(high).view(ends.dtype), np.inf), at_first
