"""The rows that are valid for a model, and random ones among them.

All values are as the model takes them. Rows are flat, except for the model's own tensors.
"""

import math

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.trees.forest import Forest

_TRIMMED = 5  # Per cent on each side.
_OCTAVES = 3


class Domain:
    """The valid values of each feature: its bounds, whole numbers, categories or NaN."""

    def __init__(
        self, model: ModelSpec, preprocessing: Preprocessing, forest: Forest | None = None
    ) -> None:
        self._model = model
        self.shape = model.input.row_shape
        self.size = math.prod(self.shape)

        def each(values: Array) -> Array:
            return np.broadcast_to(values, self.shape).astype(np.float64).ravel()

        self._mean = each(preprocessing.centre)
        self._std = each(preprocessing.broadcast(preprocessing.std))
        table = preprocessing.table or ()
        self.whole, self.may_be_missing = np.zeros((2, self.size), bool)
        self.whole[: len(table)] = [column.integer for column in table]
        self.may_be_missing[: len(table)] = [column.has_missing for column in table]
        low, high = map(each, preprocessing.limits())
        self.low = (np.where(self.whole, np.ceil(low), low) - self._mean) / self._std
        self.high = (np.where(self.whole, np.floor(high), high) - self._mean) / self._std
        has_origin = preprocessing.origin is not None
        self.origin = (-self._mean / self._std * has_origin).clip(self.low, self.high)

        self.categories: dict[int, Array] = {} if forest is None else _tested_codes(forest)
        for place, column in enumerate(table):
            if column.categories is not None:
                seen = set(column.categories).intersection(column.seen or ())
                values = np.array(sorted(seen or column.categories) or [np.nan])
                self.categories[place] = (values - self._mean[place]) / self._std[place]

    def valid(self, rows: Array) -> Array:
        """The model's tensor of the valid rows nearest to `rows`. A missing value stays missing."""
        tensor = self._model.input
        rows = rows.reshape(len(rows), self.size).clip(self.low, self.high)
        mean, std = self._mean[self.whole], self._std[self.whole]
        rows[:, self.whole] = (np.rint(rows[:, self.whole] * std + mean) - mean) / std
        for place, values in self.categories.items():
            nearest = values[((values[:-1] + values[1:]) / 2).searchsorted(rows[:, place])]
            rows[:, place] = np.where(np.isnan(rows[:, place]), np.nan, nearest)
        largest = float(np.finfo(tensor.dtype).max)
        rows = self._model.input_map.rounded(rows).clip(-largest, largest)
        return rows.astype(tensor.dtype).reshape(-1, *self.shape)

    def draw(self, centre: Array, spread: Array, radii: Array, rng: np.random.Generator) -> Array:
        """A valid row for each of `radii`, about that many spreads from the centre.

        In half of them the features also move together, as real ones do.
        """
        count = len(radii)
        noise = np.stack([_noise(self.shape, rng).ravel() for _ in range(count)])
        noise += rng.standard_normal((count, 1)) * rng.integers(2, size=(count, 1))
        rows = centre + spread * radii[:, None] * noise
        for place, values in self.categories.items():
            rows[:, place] = rng.choice(values, count)
        return self.valid(rows)


def centre_and_spread(values: Array) -> tuple[float, float]:
    """The winsorised mean and standard deviation, which no outlier shows through."""
    trimmed = values.clip(*np.percentile(values, [_TRIMMED, 100 - _TRIMMED]))
    return float(trimmed.mean()), float(trimmed.std()) if np.ptp(trimmed) else 0


def _tested_codes(forest: Forest) -> dict[int, Array]:
    """The values that the trees test for equality, by column.

    Libraries differ on a fraction between two codes: LightGBM rounds it down, and ONNX does not.
    """
    codes = {}
    for feature in np.flatnonzero(~forest.ordered):
        cells = slice(*forest.first_cell[feature : feature + 2])
        points = forest.start[cells][forest.start[cells] == forest.end[cells]]
        if len(points):  # One more stands for the codes that no test names.
            codes[int(forest.columns[feature])] = np.append(np.sort(points), points.max() + 1)
    return codes


def _noise(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Standard normal. An image's has patches of every size, since a network blurs white noise."""
    if len(shape) == 1:
        return rng.standard_normal(shape)
    noise = np.zeros(shape)
    for _ in range(_OCTAVES):
        patches = [round(size ** rng.random()) for size in shape]
        places = (np.arange(size) * n // size for size, n in zip(shape, patches, strict=True))
        noise += rng.standard_normal(patches)[np.ix_(*places)]
    return noise / math.sqrt(_OCTAVES)
