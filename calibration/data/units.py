"""Choosing the data units, and the `Preprocessing` that fits this data to this model.

Eps, bounds and margins are all stated in data units. Pixels are divided by their level of white,
and get the bounds [0, 1]. Anything else is taken as it is, with no bounds unless the user gives
them. The model then receives `(data - mean) / std`. The bundle records the units, so the type that
later data is stored in changes nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from calibration.data.dataset import Dataset
from guard.bundle.preprocessing import (
    AS_THEY_ARE,
    FEWEST_PIXELS,
    NO_PIXELS,
    WHITE,
    Bounds,
    Preprocessing,
    Shape,
    match_layout,
)
from guard.errors import GuardError

Numbers: TypeAlias = float | Sequence[float]
BoundsChoice: TypeAlias = Bounds | Literal["auto"] | None

_NORMALISED = 16  # Normalised images stay below this, and 8-bit levels do not.


def choose_preprocessing(
    dataset: Dataset,
    model_shape: Sequence[int | None],
    mean: Numbers | None,
    std: Numbers | None,
    bounds: BoundsChoice,
    white: int | None = None,
) -> Preprocessing:
    """The preprocessing for this data and a model whose rows have `model_shape`.

    A size that the model leaves free is taken from the data. A capture supplies its own mean, std
    and bounds where none are given. `white` is the level of white of an earlier bundle or a
    capture, if the rows were read in its units.
    """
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
        framing=dataset.resize_crop,
        white=_white(dataset, row_shape) if white is None else white,
    )
    if dataset.capture is not None:
        served = dataset.capture.preprocessing
        preprocessing = replace(
            preprocessing, scale=served.scale, feature_bounds=served.feature_bounds
        )
    preprocessing.check_range(dataset.low, dataset.high)
    return preprocessing


def _white(dataset: Dataset, row_shape: Shape) -> int:
    """What later integers are divided by: the level of white, if these rows are pixels.

    Floats from 0 to 1 are pixels where they have the shape of images, or lie on 8-bit levels.
    """
    if dataset.white is not None:
        return dataset.white
    shapes = row_shape, dataset.x.shape[1:]
    is_wide = dataset.columns is None and math.prod(row_shape) >= FEWEST_PIXELS
    is_image = any(len(shape) == 3 for shape in shapes)
    if not (is_image or is_wide) or max(-dataset.low, dataset.high) >= _NORMALISED:
        return AS_THEY_ARE
    values = np.nan_to_num(next(dataset.chunks()).astype(np.float64))
    if (values == np.rint(values)).all():
        return AS_THEY_ARE
    on_levels = np.allclose(values * WHITE, np.rint(values * WHITE), rtol=0, atol=0.01)
    is_unit = dataset.low >= 0 and dataset.high <= 1
    return WHITE if is_unit and (is_image or on_levels) else NO_PIXELS


def _finite(flag: str, numbers: Numbers) -> tuple[float, ...]:
    values = tuple(np.asarray(numbers, dtype=float).ravel().tolist())
    if not values or not all(map(math.isfinite, values)):
        raise GuardError(f"{flag} is {list(values)}; give finite numbers")
    return values


def _flatten(values: tuple[float, ...], data_shape: Shape) -> tuple[float, ...]:
    """For images that feed a flat model, repeat each channel's value for each of its features."""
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
