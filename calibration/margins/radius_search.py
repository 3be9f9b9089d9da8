"""Margins from a search that can only say whether a row flips within a radius, by bisection."""

from collections.abc import Callable

import numpy as np

from guard.tensors import Array
from guard.verification.outcome import Outcome

PRECISION = 1e-3  # Of a margin.
_GROWTH = 4
_FARTHEST = 4.0**8
_STEPS = 40


def bisected_margins(
    verify: Callable[[Array, Array], Outcome],
    lengths: Callable[[Array, Array], Array],
    batch: Array,
    proves: bool,
) -> tuple[Array, Array, Array]:
    """Each margin's lower and upper bound, and its example, or else the row unchanged.

    `verify` takes row numbers and their radii. The first radius is 1, the tolerances themselves, so
    a margin is never on the wrong side of that. If `verify` `proves` rows, the radius does not grow
    past one that it left undecided.
    """
    lower, tried, upper = np.zeros(len(batch)), np.zeros(len(batch)), np.full(len(batch), np.inf)
    examples, rows, radius = batch.copy(), np.arange(len(batch)), np.ones(len(batch))
    was_inside = np.zeros(len(batch), bool)
    for _ in range(_STEPS):
        if not len(rows):
            break
        outcome = verify(rows, radius)
        found, missed = rows[outcome.confirmed], rows[~outcome.confirmed]
        examples[found] = outcome.example[outcome.confirmed]
        upper[found] = np.minimum(lengths(batch[rows], outcome.example), radius)[outcome.confirmed]
        tried[missed] = radius[~outcome.confirmed]
        lower[rows[outcome.proven]] = radius[outcome.proven]
        may_grow = (tried < _FARTHEST) & ((lower == tried) | (not proves))
        # An example well inside its radius lies on a step or a threshold, and is often the nearest.
        is_inside = np.zeros(len(batch), bool)
        is_inside[rows] = outcome.confirmed & ~was_inside & (upper[rows] < radius * (1 - PRECISION))
        rows = np.flatnonzero(np.where(upper < np.inf, tried < upper * (1 - PRECISION), may_grow))
        radius = np.where(upper < np.inf, (tried + upper) / 2, tried * _GROWTH)[rows]
        was_inside = is_inside[rows]
        radius = np.where(was_inside, upper[rows] * (1 - PRECISION), radius)
    return np.minimum(lower, upper), upper, examples
