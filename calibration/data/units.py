"""From --mean, --std and --bounds to the preprocessing that fits this data to this model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from calibration.data.dataset import Dataset
from guard.bundle.preprocessing import Bounds, Preprocessing, Shape, match_layout
from guard.errors import GuardError

Numbers: TypeAlias = float | Sequence[float]
BoundsChoice: TypeAlias = Bounds | Literal["auto"] | None


def choose_preprocessing(
    dataset: Dataset,
    model_shape: Sequence[int | None],
    mean: Numbers | None,
    std: Numbers | None,
    bounds: BoundsChoice,
) -> Preprocessing:
    data_shape = dataset.x.shape[1:]
    row_shape, _ = match_layout(data_shape, model_shape)
    if dataset.capture is not None:  # It knows how it was served.
        served = dataset.capture.preprocessing
        mean, std = served.mean if mean is None else mean, served.std if std is None else std
        bounds = served.bounds if isinstance(bounds, str) and bounds == "auto" else bounds
    means = _finite("--mean", 0 if mean is None else mean)
    stds = _finite("--std", 1 if std is None else std)
    if min(stds) <= 0:
        raise GuardError(f"--std holds {min(stds):g}; give positive numbers")
    if len(row_shape) == 1:
        means, stds = _flatten(means, data_shape), _flatten(stds, data_shape)
    preprocessing = Preprocessing(
        row_shape,
        means,
        stds,
        _channel_axis(row_shape, {len(means), len(stds)} - {1}),
        _bounds(bounds, dataset),
        columns=dataset.columns,
        framing=dataset.framing,
    )
    if dataset.capture is not None:
        served = dataset.capture.preprocessing
        preprocessing = replace(
            preprocessing, scale=served.scale, feature_bounds=served.feature_bounds
        )
    preprocessing.check_range(dataset.low, dataset.high)
    return preprocessing


def _finite(flag: str, numbers: Numbers) -> tuple[float, ...]:
    values = tuple(np.asarray(numbers, dtype=float).ravel().tolist())
    if not values or not all(map(math.isfinite, values)):
        raise GuardError(f"{flag} is {list(values)}; give finite numbers")
    return values


def _flatten(values: tuple[float, ...], data_shape: Shape) -> tuple[float, ...]:
    """Where images feed a flat model, a value for each channel becomes one for each feature."""
    if len(values) in (1, math.prod(data_shape)):
        return values
    trailing = len(data_shape) - 1 - _channel_axis(data_shape, {len(values)})
    spread = np.broadcast_to(np.reshape(values, (-1, *[1] * trailing)), data_shape)
    return tuple(spread.ravel().tolist())


def _channel_axis(shape: Shape, lengths: set[int]) -> int:
    for axis in (0, len(shape) - 1):
        if lengths <= {shape[axis]}:
            return axis
    raise GuardError(
        f"--mean and --std have {' and '.join(map(str, sorted(lengths)))} values, but a row has "
        f"shape {list(shape)}; give one value, or one for each channel or feature"
    )


def _bounds(choice: BoundsChoice, dataset: Dataset) -> Bounds | None:
    pixels = dataset.white is not None
    if choice is None:
        return None
    if isinstance(choice, str):
        if choice != "auto":
            raise GuardError(f"bounds is {choice!r}; give (low, high), None or 'auto'")
        return (0.0, 1.0) if pixels else None
    values = _finite("--bounds", choice)
    if len(values) != 2 or values[0] >= values[1]:
        raise GuardError(f"--bounds is {list(values)}; give LO,HI with LO below HI, or none")
    if pixels and values[1] >= 2:
        raise GuardError(
            f"--bounds reaches {values[1]:g}, but pixels are read as [0, 1]; leave --bounds "
            f"out, and give --std 1/{dataset.white} if the model takes raw pixels"
        )
    return values[0], values[1]
