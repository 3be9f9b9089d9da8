"""Fitting rows, which are measured in float32, to a model that takes integers or float64.

A model of integers, such as uint8 pixels, must get whole levels within its type. For a model of
float64, rounding to float32 must neither merge a column's values nor move a row to another leaf.
"""

from dataclasses import replace

import numpy as np

from calibration.data.dataset import Dataset
from calibration.data.units import Numbers
from calibration.graph.batching import BatchedModel
from guard.bundle.input_map import InputMap
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError
from guard.tensors import Array

_ROUNDING = 0.02  # Of a level. Float32 loses about a hundredth of one of 16 bits.
_EXACT = 2**24  # Float32 holds each whole number up to here.
_COARSE = 1e-3  # Of a feature's range.
_SAME = 1e-6  # Of a logit.


def default_std(input_map: InputMap, dataset: Dataset, given: Numbers | None) -> Numbers | None:
    """The `given` std, or else the one that gives an integer model an image's own levels back."""
    if given is not None or input_map.levels is None or dataset.white is None:
        return given
    return 1 / min(dataset.white, input_map.levels[1] - input_map.levels[0])


def within_levels(
    preprocessing: Preprocessing, input_map: InputMap, dataset: Dataset
) -> Preprocessing:
    """Add the bounds that an integer input's type sets, and refuse data that it cannot hold."""
    if input_map.levels is None:
        return preprocessing
    (part,) = input_map.typed
    for chunk in dataset.chunks():
        batch = preprocessing.normalise(preprocessing.arrange(chunk))
        error = np.abs(batch - input_map.rounded(batch))
        if not error.max() <= _ROUNDING:
            raise GuardError(
                f"the model takes {part.datatype}, but would get values such as "
                f"{batch.flat[error.argmax()]:g} from this data; give the --mean and --std that "
                "make them whole numbers of that type, such as --mean 128/255 for pixels as INT8"
            )
    if part.dtype.itemsize > 2:
        return preprocessing
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
    least, greatest = (level * std + mean for level in input_map.levels)
    low, high = preprocessing.bounds or (-np.inf, np.inf)
    low = max(low, min(float(least.max()), dataset.low))
    high = min(high, max(float(greatest.min()), dataset.high))
    return replace(preprocessing, bounds=(low, high))


def with_origin(preprocessing: Preprocessing, dataset: Dataset) -> Preprocessing:
    """Measure from the middle of its range each feature that float32 would round, as 20240115."""
    if len(preprocessing.row_shape) != 1 or dataset.x.dtype.itemsize < 4:
        return preprocessing
    low, high = np.full((2, *preprocessing.row_shape), np.nan)
    error, has_fractions = np.zeros(len(low)), np.zeros(len(low), bool)
    for chunk in dataset.x.chunks():
        rows = chunk.reshape(len(chunk), -1).astype(np.float64)
        low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
        error = np.fmax(error, np.fmax.reduce(np.abs(rows.astype(np.float32) - rows)))
        has_fractions |= (rows > np.floor(rows)).any(axis=0)
    spread, size = high - low, np.fmax(-low, high)
    is_coarse = (error > _COARSE * spread) & (size > 1 / _COARSE)
    is_lost = np.where(has_fractions, is_coarse, (size > _EXACT) & (spread < _EXACT))
    origin = tuple(np.where(is_lost, np.rint((low + high) / 2), 0).tolist())
    return replace(preprocessing, origin=origin) if is_lost.any() else preprocessing


def with_all_digits(preprocessing: Preprocessing, stored: Array) -> Array:
    """Flat `stored` rows as a float64 model receives them, with no rounding to float32."""
    rows = preprocessing.swap_channels(stored.reshape(len(stored), -1))
    return np.asarray((rows - np.array(preprocessing.mean)) / np.array(preprocessing.std))


def rounded_within_leaves(
    dataset: Dataset, preprocessing: Preprocessing, model: BatchedModel
) -> Dataset:
    """The data, with a value rounded the other way where the nearest float32 is in another leaf.

    LightGBM's threshold between 0.2 and 0.4 lies above 0.3, and below the float32 nearest to 0.3.
    """
    moved: dict[int, Array] = {}
    start = 0
    for chunk in dataset.x.chunks():
        wanted = model.logits(with_all_digits(preprocessing, chunk))
        errors = np.abs(model.logits(preprocessing.prepare(chunk)) - wanted).max(axis=1)
        for row in np.flatnonzero(errors > _SAME).tolist():
            moved[start + row] = _rounded(chunk[row], preprocessing, model, wanted[row])
        start += len(chunk)
    if not moved:
        return dataset
    stored, numbers = dataset.x, np.array(list(moved))

    def read(some: Array) -> Array:
        rows = stored.read(some)
        for place in np.flatnonzero(np.isin(some, numbers)):
            rows[place] = moved[int(some[place])]
        return rows

    return replace(dataset, x=replace(stored, read=read))


def _rounded(row: Array, preprocessing: Preprocessing, model: BatchedModel, wanted: Array) -> Array:
    """One stored row, with each value whose nearest float32 changes the logits rounded away."""
    origin = np.array(preprocessing.origin or 0.0)
    nearest = (row - origin).astype(np.float32)
    beyond = np.nextafter(nearest, np.copysign(np.inf, row - origin - nearest).astype(np.float32))
    trials = np.where(np.eye(len(row), dtype=bool), nearest + origin, row)
    errors = np.abs(model.logits(with_all_digits(preprocessing, trials)) - wanted).max(axis=1)
    return np.where(errors > _SAME, beyond + origin, row)
