"""The threat model on a forest's cells: which a row can reach, and at what cost."""

import math

import numpy as np

from guard.bundle.columns import Column
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.trees.boxes import GAP_BIT, NO_CELL, WORD_BITS, Boxes, pack, unpack
from guard.verification.trees.forest import Forest


class Cells:
    """Rows `x` and `y` are float64 [features, rows], as the model takes them. NaN is a gap."""

    def __init__(self, forest: Forest, preprocessing: Preprocessing) -> None:
        self._forest = forest
        shape = preprocessing.row_shape
        table = preprocessing.table or (Column(),) * math.prod(shape)

        def each(values: object) -> Array:
            flat = np.broadcast_to(np.array(values, np.float64).ravel(), len(table))
            return flat[forest.columns, None]

        def as_taken(values: Array) -> Array:
            rows = np.broadcast_to(values, len(table)).astype(np.float32).reshape(1, *shape)
            return each(preprocessing.normalise(rows))

        def costs(given: list[float | None]) -> Array:
            return each([math.inf if cost is None else cost for cost in given])

        std = np.broadcast_to(preprocessing.broadcast(preprocessing.std), shape)
        self._unit = each(preprocessing.scale or 1) / each(std)
        self._low, self._high = map(as_taken, preprocessing.limits())
        self._category_cost = costs([column.category_cost for column in table])
        self._missing_cost = costs([column.missing_cost for column in table])
        self._is_listed = each([column.categories is not None for column in table]) > 0
        spans = np.array([column.span or (math.inf, -math.inf) for column in table])
        self._span_low = np.where(self._is_listed, self._low, as_taken(spans[:, 0]))
        self._span_high = np.where(self._is_listed, self._high, as_taken(spans[:, 1]))

        # Complex numbers sort by their real part first, so one search serves all features.
        self._feature = np.arange(len(forest.columns)).repeat(np.diff(forest.first_cell))
        self._starts = _keys(self._feature, forest.start)
        self._ends = _keys(self._feature, forest.end)
        self._unordered = np.flatnonzero(~forest.ordered)
        bit = np.arange(forest.words * WORD_BITS)
        self._before = pack((bit > 0) & (bit <= bit[:, None]), forest.words)  # By cell.
        cell = forest.first_cell[self._unordered, None, None] + bit[:-1]
        self._listed = forest.start.take(cell, mode="clip"), forest.end.take(cell, mode="clip")

    def of(self, batch: Array) -> Array:
        """From the model's tensor."""
        return batch.reshape(len(batch), -1).T[self._forest.columns].astype(np.float64)

    def into(self, batch: Array, y: Array) -> Array:
        """A copy of the model's tensor, with these values."""
        changed = batch.reshape(len(batch), -1).copy()
        changed[:, self._forest.columns] = y.T
        return changed.reshape(batch.shape)

    def known(self, x: Array) -> Array:
        """The rows whose every value lies in a cell, or is a gap that the forest has a bit for."""
        low, high = self._range(x, x)
        return np.asarray(np.where(np.isnan(x), self._forest.words > 0, low == high).all(axis=0))

    def reach(self, x: Array, radius: Array) -> Boxes:
        """The cells within each row's finite `radius` in Linf."""
        step = np.where(self._category_cost <= radius, math.inf, self._unit * radius)
        least = np.maximum(x - step, np.minimum(self._low, x))
        most = np.minimum(x + step, np.maximum(self._high, x))
        bits = np.zeros((*x.shape, self._forest.words), np.uint64)
        if not self._forest.words:
            return Boxes(*self._range(least, most), bits)

        is_gap = np.isnan(x)
        swaps = self._missing_cost <= radius
        least = np.where(is_gap, np.where(swaps, self._span_low, math.inf), least)
        most = np.where(is_gap, self._span_high, most)
        low, high = self._range(least, most)
        has_range = (low <= high) & (least <= most)
        some = self._unordered
        first = self._forest.first_cell[some, None]
        inside = self._before[high[some] + 1 - first] & ~self._before[low[some] - first]
        bits[some] = inside * has_range[some, :, None]
        bits[..., 0] |= (is_gap | swaps) * GAP_BIT
        has_range &= self._forest.ordered[:, None]
        return Boxes(np.where(has_range, low, NO_CELL), np.where(has_range, high, -1), bits)

    def nearest(self, x: Array, boxes: Boxes) -> Array:
        """The cheapest row in each box, which lies within a `reach` of its row and is not empty."""
        forest = self._forest
        origin = np.where(np.isnan(x), self._span_low, x)
        start = forest.start.take(boxes.low, mode="clip")
        y = np.minimum(np.maximum(origin, start), forest.end.take(boxes.high, mode="clip"))
        if not boxes.bits.any():
            return np.asarray(y)

        has_value = boxes.low <= boxes.high
        if len(some := self._unordered):
            allowed = unpack(boxes.bits[some])[..., 1:]
            own = np.nan_to_num(origin[some, :, None])
            values = own.clip(*self._listed)
            best = np.where(allowed, np.abs(values - own), math.inf).argmin(axis=2, keepdims=True)
            y[some] = np.take_along_axis(values, best, axis=2)[..., 0]
            has_value[some] = allowed.any(axis=2)
        gap = np.full_like(x, math.nan)
        has_gap = boxes.bits[..., 0] & GAP_BIT != 0
        prefers_gap = has_gap & (self.costs(x, gap) < self.costs(x, y))
        return np.where(prefers_gap | ~has_value, gap, y)

    def costs(self, x: Array, y: Array, features: Array | slice = slice(None)) -> Array:
        """Of each feature's change, in the norm's units. `features` says which each line is."""
        with np.errstate(divide="ignore", invalid="ignore"):
            moved = np.abs(y - x) / self._unit[features]
        category_cost = self._category_cost[features]
        costs = np.where(np.isfinite(category_cost), category_cost, moved)
        is_gap, becomes_gap = np.isnan(x), np.isnan(y)
        costs = np.where(is_gap | becomes_gap, self._missing_cost[features], costs)
        return np.where((x == y) | (is_gap & becomes_gap), 0, costs)

    def distances(self, row: Array) -> Array:
        """For one row [features]: 0, and each radius at which it may reach another cell, rising."""
        x = row[self._feature, None]
        y = np.nan_to_num(x).clip(self._forest.start[:, None], self._forest.end[:, None])
        costs = np.concatenate([[[0]], self.costs(x, y, self._feature), self._missing_cost])
        return np.unique(costs[np.isfinite(costs)])

    def _range(self, least: Array, most: Array) -> tuple[Array, Array]:
        feature = np.arange(len(least))[:, None]
        low = self._ends.searchsorted(_keys(feature, least))
        high = self._starts.searchsorted(_keys(feature, most), side="right") - 1
        return low.astype(np.int32), high.astype(np.int32)


def _keys(feature: Array, values: Array) -> Array:
    keys = np.empty(values.shape, np.complex128)
    keys.real = feature
    keys.imag = np.fmin(values, math.inf)  # NaN would sort past every feature.
    return keys
