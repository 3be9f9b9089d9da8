"""Rounding rows to float32, in which they are measured, for trees that compare in float64."""

from dataclasses import replace

import numpy as np

from calibration.data.dataset import Dataset
from calibration.graph.batching import BatchedModel
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array

_SAME = 1e-6  # Of a logit.


def with_all_digits(preprocessing: Preprocessing, stored: Array) -> Array:
    """What a float64 model receives for flat rows, which here are not rounded to float32."""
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
    """One stored row. Each value is rounded by itself, to see whether it changes the logits."""
    origin = np.array(preprocessing.origin or 0.0)
    nearest = (row - origin).astype(np.float32)
    beyond = np.nextafter(nearest, np.copysign(np.inf, row - origin - nearest).astype(np.float32))
    trials = np.where(np.eye(len(row), dtype=bool), nearest + origin, row)
    errors = np.abs(model.logits(with_all_digits(preprocessing, trials)) - wanted).max(axis=1)
    return np.where(errors > _SAME, beyond + origin, row)
