"""Moves a changed row until it keeps the constraints, and its derived columns reach a target."""

import math

import numpy as np

from guard.tensors import Array
from guard.verification.tolerances import Tolerances

_PASSES = 8
# The values that a column is tried at, as shares of the way to each end of its range.
_SHARES = np.concatenate([np.linspace(1, 0.125, 8), 2.0 ** -np.arange(4, 18, 1.5)])
_VALUES_AT_ONCE = 1 << 20


def repaired(tolerances: Tolerances, x: Array, y: Array, low: Array, high: Array) -> Array:
    """`y` with its derived columns worked out, and moved by greedy coordinate descent if need be.

    All are [rows, columns]. Numbers move between `low` and `high`, which for a derived column are
    its target. The descent may fail, so the caller checks what it returns.
    """
    y = tolerances.follow(x, y).copy()
    free = np.flatnonzero(tolerances.in_formulas & tolerances.may_change & ~tolerances.is_derived)
    if not len(free):
        return y
    left = np.flatnonzero(_violations(tolerances, x, y, low, high).any(axis=-1))
    size = max(1, _VALUES_AT_ONCE // (2 * len(_SHARES) * len(free) * y.shape[1]))
    for start in range(0, len(left), size):
        rows = left[start : start + size]
        for _ in range(_PASSES):
            parts = (each[rows, None] for each in (x, y, low, high))
            y[rows], goes_on = _best_move(tolerances, free, *parts)
            if not len(rows := rows[goes_on]):
                break
    return y


def _best_move(
    tolerances: Tolerances, free: Array, x: Array, y: Array, low: Array, high: Array
) -> tuple[Array, Array]:
    """Each row after the best change of one column, and whether another pass may help."""
    now, least, most = (each[:, 0, free, None] for each in (y, low, high))
    with np.errstate(invalid="ignore"):
        values = np.concatenate(
            [now + (end - now) * _SHARES[::-1] for end in (least, most)], axis=2
        )
    place, is_number = free.repeat(values.shape[2]), tolerances.can_move & ~tolerances.is_listed
    values = tolerances.on_steps(x[:, 0, place], values.reshape(len(y), -1), place)
    values = np.where(is_number[place], values, x[:, 0, place])  # Any other is only taken back.
    is_inside = (low[:, 0, place] <= values) & (values <= high[:, 0, place])
    trials = y.repeat(1 + len(place), axis=1)  # The first stays as it is.
    trials[:, 1 + np.arange(len(place)), place] = np.where(is_inside, values, y[:, 0, place])
    trials = tolerances.follow(x, trials)

    violations = _violations(tolerances, x, trials, low, high)
    worst = violations.max(axis=1, keepdims=True, where=np.isfinite(violations), initial=1e-300)
    total = (violations / worst).sum(axis=2)
    total[tolerances.changed(x, trials).sum(axis=2) > tolerances.max_changed] = math.inf
    rows, best = np.arange(len(y)), total.argmin(axis=1)
    return trials[rows, best], (best > 0) & (total[rows, best] > 0)


def _violations(tolerances: Tolerances, x: Array, y: Array, low: Array, high: Array) -> Array:
    """[..., terms]: how far each derived column is from its target, and each constraint from 0."""
    derived = tolerances.is_derived
    with np.errstate(invalid="ignore"):
        outside = np.fmax(low[..., derived] - y[..., derived], y[..., derived] - high[..., derived])
    has_target = low[..., derived] <= high[..., derived]
    broken = [-slack[..., None] for slack in tolerances.slacks(x, y)]
    return np.asarray(np.fmax(np.concatenate([np.where(has_target, outside, 0), *broken], -1), 0))
