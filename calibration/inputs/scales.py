"""Turning --scale and --feature-bounds into one value for each feature."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from calibration.config import FeatureBounds, Range, ScaleChoice
from calibration.data.dataset import Dataset
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError, quote
from guard.rows.table import find_columns
from guard.tensors import Array

_T = TypeVar("_T")


def scales_of(preprocessing: Preprocessing, dataset: Dataset, choice: ScaleChoice) -> list[float]:
    """Each feature's scale, from "std", "range", a sequence, or a mapping by name or number."""
    if isinstance(choice, str):
        if choice not in ("std", "range"):
            raise GuardError(
                f"--scale is {quote(choice)}; give std, range, or one for each feature"
            )
        return [float(f"{each:.6g}") for each in _spreads(preprocessing, dataset, choice)]
    scales = list(
        map(float, _for_each("--scale", preprocessing, {} if choice is None else choice, 1.0))
    )
    if not all(0 <= scale < math.inf for scale in scales):
        raise GuardError("--scale holds a scale below 0; give positive scales")
    return scales


def bounds_of(preprocessing: Preprocessing, bounds: FeatureBounds) -> list[Range | None]:
    """Each feature's range, if it was given one. A side that is open is infinite."""
    given: Sequence[Range | None] | Mapping[Any, Range | None] = {} if bounds is None else bounds
    pairs = _for_each("--feature-bounds", preprocessing, given, None)
    return [None if pair is None else _sides(pair) for pair in pairs]


def _spreads(preprocessing: Preprocessing, dataset: Dataset, kind: str) -> Array:
    """Each feature's standard deviation or range, over all rows that have a value for it."""
    low, high = np.full((2, *preprocessing.row_shape), np.nan)
    count, total, squares = np.zeros((3, *preprocessing.row_shape))
    for rows in map(preprocessing.arrange, dataset.chunks()):
        low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
        count += (~np.isnan(rows)).sum(axis=0)
        total += np.nansum(rows, axis=0, dtype=np.float64)
    extent: Array = np.nan_to_num(high - low)
    if kind == "range":
        return extent
    # A second pass keeps the digits of a column that lies far from 0.
    for rows in map(preprocessing.arrange, dataset.chunks()):
        squares += np.nansum((rows - total / count.clip(1)) ** 2, axis=0)
    return np.where(extent > 0, np.sqrt(squares / count.clip(1)), 0)


def _for_each(
    flag: str, preprocessing: Preprocessing, given: Sequence[_T] | Mapping[Any, _T], default: _T
) -> list[_T]:
    (count,) = preprocessing.row_shape
    if isinstance(given, Mapping):
        named = {feature_place(flag, preprocessing, name): value for name, value in given.items()}
        return [named.get(number, default) for number in range(count)]
    if len(given) != count:
        raise GuardError(
            f"{flag} has {len(given)} values for {count} features; give one for each, or NAME=VALUE"
        )
    return list(given)


def feature_place(flag: str, preprocessing: Preprocessing, name: str | int) -> int:
    """The place of the feature that `flag` names by its column, or by its number from 0."""
    numbers, columns = (
        list(map(str, range(preprocessing.row_shape[0]))),
        preprocessing.columns or (),
    )
    if str(name) in numbers and name not in columns:
        return int(name)
    try:
        return find_columns([str(name)], columns)[0]
    except GuardError as error:
        raise GuardError(
            f"{flag} names {quote(name)}; give a feature's number, from 0 to {numbers[-1]}"
            + (f", or one of {quote(list(columns))}" if columns else "")
        ) from error


def _sides(pair: Range) -> Range:
    low, high = (None if side is None or math.isinf(side) else float(side) for side in pair)
    sides = -math.inf if low is None else low, math.inf if high is None else high
    if not sides[0] <= sides[1]:
        raise GuardError(f"--feature-bounds holds {low}:{high}; give LO:HI with LO not above HI")
    return sides
