"""The threat model on a forest's cells: which cells a row can reach, and at what cost."""

import math

import numpy as np

from guard.bundle.columns import Column
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.perturbations import CONVERSION_ERROR, as_typed
from guard.verification.trees.boxes import MISSING_BIT, NO_CELL, WORD_BITS, Boxes, pack, unpack
from guard.verification.trees.forest import Forest

_MANY_VALUES = 2048
_TINY = 1e-30  # The least size of a change.
_DIRECTIONS = np.array([-1.0, 1.0]).reshape(2, 1, 1)


class Edges:
    """An index of the cells' edges, which finds the cells that a range of values meets.

    Ranges are given *mirrored*, as [2, features, rows]: the negative of each least value, and then
    each greatest value. Both ends then grow outward, so one search serves both.
    """

    def __init__(self, forest: Forest) -> None:
        features, cells = len(forest.columns), len(forest.start)
        first, past = forest.first_cell[:-1, None], forest.first_cell[1:, None]
        # A run of rising edges for each side of each feature, from the last one's left side on.
        self._edges = np.concatenate([-forest.end[::-1], forest.start])
        self._firsts = np.array([cells - past, cells + first])
        self._run = features + np.array([-1 - np.arange(features), np.arange(features)])[..., None]
        sizes = np.diff(forest.first_cell)
        self._keys = _keys(np.arange(2 * features).repeat([*sizes[::-1], *sizes]), self._edges)
        # By rank: the next edge outward, or NaN past a feature's last.
        self.following = np.append(self._edges, math.nan)
        self.following[self._firsts] = math.nan
        self._cells, self._halves = cells, []
        while sizes.max() > 1:
            self._halves.append(sizes[:, None] // 2)
            sizes = sizes - sizes // 2

    def cells(self, mirrored: Array, features: Array | slice = slice(None)) -> tuple[Array, Array]:
        """The first and the last cell that each range meets.

        The first is past the last where no cell meets the range, as where it is NaN.
        """
        return self.as_cells(self.ranks(mirrored, features))

    def ranks(self, mirrored: Array, features: Array | slice = slice(None)) -> Array:
        """For each end of the mirrored ranges, the index of the first edge beyond it."""
        values = np.fmax(mirrored, -math.inf)  # NaN would sort past every run.
        if values.size < _MANY_VALUES:
            return self._keys.searchsorted(_keys(self._run[:, features], values), "right")
        # Bisecting all at once has no branch to mispredict, which makes it three times as quick.
        place = self._firsts[:, features].repeat(values.shape[2], 2)
        for half in (each[features] for each in self._halves):
            place += half * (values >= self._edges.take(place + half))
        return np.asarray(place + (values >= self._edges.take(place)))

    def as_cells(self, ranks: Array) -> tuple[Array, Array]:
        """Convert `ranks` to the first and the last cell of each range."""
        return self._cells - ranks[0], ranks[1] - (self._cells + 1)


def _keys(run: Array, values: Array) -> Array:
    """Keys that sort by `run` and then by value, as complex numbers do."""
    keys = np.empty(values.shape, np.complex128)
    keys.real, keys.imag = run, values
    return keys


class Cells:
    """Converts between rows, radii and boxes for one forest and threat model.

    Rows `x` and their changed copies `y` are float64 [features, rows] in the model's units, with
    NaN for a missing value.

    A change of exactly the radius is within it, in the decimals that the user typed. At a radius of
    0.1, the value 0.3 reaches a split at 0.4, however the three numbers round.
    """

    def __init__(
        self, forest: Forest, preprocessing: Preprocessing, dtype: np.dtype[np.floating]
    ) -> None:
        self.forest = forest
        self._dtype = dtype  # Of the model's input.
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
        # Normalising rounds. Otherwise a fraction is the float nearest to the user's decimals.
        self._mean = np.abs(as_taken(np.zeros(1))) if preprocessing.normalises else None
        self._is_whole = each([column.integer for column in table]) > 0
        self._low, self._high = map(as_taken, preprocessing.limits())
        self._category_cost = costs([column.category_cost for column in table])
        self._missing_cost = costs([column.missing_cost for column in table])
        self._is_listed = each([column.categories is not None for column in table]) > 0
        spans = np.array([column.span or (math.inf, -math.inf) for column in table])
        self._span_low = np.where(self._is_listed, self._low, as_taken(spans[:, 0]))
        self._span_high = np.where(self._is_listed, self._high, as_taken(spans[:, 1]))

        self._feature = np.arange(len(forest.columns)).repeat(np.diff(forest.first_cell))
        self._edges = Edges(forest)
        is_limited = forest.end[forest.first_cell[1:] - 1] < np.finfo(dtype).max
        self._limited = np.flatnonzero(is_limited & ~self._is_listed[:, 0])
        self._unordered = np.flatnonzero(~forest.ordered)
        first, last = forest.first_cell[:-1], forest.first_cell[1:] - 1
        self._least, self._most = forest.start[first, None], forest.end[last, None]
        is_inner = self._feature[1:] == self._feature[:-1]
        ends, starts = forest.end[:-1][is_inner], forest.start[1:][is_inner]
        is_hole = np.nextafter(ends.astype(dtype), dtype.type(math.inf)) < starts
        self._with_holes = np.unique(self._feature[1:][is_inner][is_hole])
        coarsest = np.finfo(np.float16 if dtype == np.float16 else np.float32)
        self._rounding = 8 * float(coarsest.eps) * (~self._is_whole | preprocessing.normalises)
        self._rounding *= self._unit > 0
        self._centre = float(coarsest.tiny) + (0 if self._mean is None else self._mean)
        self.changes_categories = bool(np.isfinite(self._category_cost).any())
        bounds = _DIRECTIONS * [self._low, self._high]
        self._bounds = bounds if np.isfinite(bounds).any() else None
        bit = np.arange(forest.words * WORD_BITS)
        self._before = pack((bit > 0) & (bit <= bit[:, None]), forest.words)  # By cell.
        cell = forest.first_cell[self._unordered, None, None] + bit[:-1]
        self._listed = forest.start.take(cell, mode="clip"), forest.end.take(cell, mode="clip")

    @property
    def has_limits(self) -> bool:
        """Whether `stays_known` can be false."""
        return len(self._limited) > 0

    def of(self, batch: Array) -> Array:
        """The rows `x` in the model's tensor."""
        return batch.reshape(len(batch), -1).T.take(self.forest.columns, 0).astype(np.float64)

    def into(self, batch: Array, y: Array) -> Array:
        """A copy of the model's tensor `batch`, with its features set to `y`."""
        changed = batch.reshape(len(batch), -1).copy()
        changed.T[self.forest.columns] = y
        return changed.reshape(batch.shape)

    def known(self, x: Array) -> Array:
        """Bool [rows]: every value lies in a cell, or is missing where the forest allows that."""
        is_known = (self._least <= x) & (x <= self._most)
        if len(some := self._with_holes):
            low, high = self._edges.cells(_DIRECTIONS * x[some], some)
            is_known[some] = low == high
        if self.forest.words:
            is_known |= np.isnan(x)
        return np.asarray(np.logical_and.reduce(is_known))

    def stays_known(self, x: Array, radius: Array) -> Array:
        """Bool [rows]: no change within `radius` takes a value past its last cell.

        A feature's cells end early where, for example, a cast to an integer would overflow.
        """
        forest, some = self.forest, self._limited
        least, most = (side[some] for side in self._ends(x, radius))
        first, last = forest.first_cell[some, None], forest.first_cell[some + 1, None] - 1
        return np.asarray(~((least < forest.start[first]) | (most > forest.end[last])).any(axis=0))

    def bounding_boxes(self, x: Array, radius: Array, rounded: bool = False) -> Boxes:
        """The box of the cells within each row's finite `radius` in Linf.

        If `rounded`, the box also has the cells into which the model's type would round a value
        just within the radius.
        """
        each = radius
        if self.changes_categories:
            each = np.where(self._category_cost <= radius, math.inf, radius)
        # Decimals and rounding move an end a little, which seldom takes it into another cell.
        step, outward = self._steps(each), _DIRECTIONS * x
        rounding = (np.abs(x) + step + self._centre) * self._rounding
        ends = self._bounded(outward, outward + step)
        ranks = self._edges.ranks(ends)
        is_unsure = self._bounded(outward, ends + rounding) >= self._edges.following[ranks]
        if np.count_nonzero(is_unsure):
            some = np.flatnonzero(is_unsure.any(axis=(0, 1)))
            ends[..., some] = _DIRECTIONS * self._ends(x[:, some], each[..., some], rounded)
            ranks[..., some] = self._edges.ranks(ends[..., some])
        low, high = self._edges.as_cells(ranks)
        if not self.forest.words:
            return Boxes(low, high, np.zeros((*x.shape, 0), np.uint64))
        swaps, has_range = self._missing_cost <= radius, -ends[0] <= ends[1]
        if np.count_nonzero(is_filled := (is_missing := np.isnan(x)) & swaps):
            span = self._range(self._span_low, self._span_high)
            low, high = np.where(is_filled, span[0], low), np.where(is_filled, span[1], high)
            has_range |= is_filled & (self._span_low <= self._span_high)
        return self._with_bits(low, high, has_range, is_missing | swaps)

    def boxes(self, least: Array, most: Array, missing: Array) -> Boxes:
        """The boxes from `least` to `most`, with a missing value where `missing` is set."""
        if not self.forest.words:
            return Boxes(*self._range(least, most), np.zeros((*least.shape, 0), np.uint64))
        return self._with_bits(*self._range(least, most), least <= most, missing)

    def nearest(self, x: Array, boxes: Boxes) -> Array:
        """The point of each box that is cheapest for its row of `x` to change to.

        No box may be empty, and each must lie within some radius of its row.
        """
        forest = self.forest
        origin = np.where(np.isnan(x), self._span_low, x) if forest.words else x
        start = forest.start.take(boxes.low, mode="clip")
        y = np.minimum(np.maximum(origin, start), forest.end.take(boxes.high, mode="clip"))
        y = self._on_steps(x, y)
        if not np.count_nonzero(boxes.bits):
            return y

        has_value = boxes.low <= boxes.high
        if len(some := self._unordered):
            allowed = unpack(boxes.bits[some])[..., 1:]
            own = np.nan_to_num(origin[some, :, None])
            values = own.clip(*self._listed)
            values, allowed = self._listed_on_steps(x[some], values, allowed)
            best = np.where(allowed, np.abs(values - own), math.inf).argmin(axis=2, keepdims=True)
            y[some] = np.take_along_axis(values, best, axis=2)[..., 0]
            has_value[some] = allowed.any(axis=2)
        has_missing = boxes.bits[..., 0] & MISSING_BIT != 0
        return np.where(self._prefers_missing(x, y, has_missing) | ~has_value, math.nan, y)

    def costs(self, x: Array, y: Array, features: Array | slice = slice(None)) -> Array:
        """The size of each feature's change from `x` to `y`, in the norm's units.

        `features` says which features the first axis holds.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            moved = self._moves(x, y, features) / self._unit[features]
        category_cost = self._category_cost[features]
        costs = np.where(np.isfinite(category_cost), category_cost, moved)
        is_missing, goes_missing = np.isnan(x), np.isnan(y)
        costs = np.where(is_missing | goes_missing, self._missing_cost[features], costs)
        return np.where((x == y) | (is_missing & goes_missing), 0, costs)

    def distances(self, row: Array) -> Array:
        """The candidates for the Linf margin of one row [features], ascending.

        They are 0, and each radius at which the row may reach another cell.
        """
        x = row[self._feature, None]
        y = np.nan_to_num(x).clip(self.forest.start[:, None], self.forest.end[:, None])
        costs = np.concatenate([[[0]], self.costs(x, y, self._feature), self._missing_cost])
        return np.unique(costs[np.isfinite(costs)])

    def _on_steps(self, x: Array, y: Array) -> Array:
        """The nearest values to `y` that are at least as far, and that `x` can be changed to."""
        return y

    def _listed_on_steps(self, x: Array, values: Array, allowed: Array) -> tuple[Array, Array]:
        """`_on_steps` for the unordered features' cells, and the cells that stay allowed."""
        return values, allowed

    def _prefers_missing(self, x: Array, y: Array, has_missing: Array) -> Array:
        return np.asarray(
            has_missing & (self.costs(x, np.full_like(x, math.nan)) < self.costs(x, y))
        )

    def _with_bits(self, low: Array, high: Array, has_range: Array, missing: Array) -> Boxes:
        bits = np.zeros((*low.shape, self.forest.words), np.uint64)
        has_range = has_range & (low <= high)
        if len(some := self._unordered):
            first = self.forest.first_cell[some, None]
            inside = self._before[high[some] + 1 - first] & ~self._before[low[some] - first]
            bits[some] = inside * has_range[some, :, None]
            has_range[some] = False
        bits[..., 0] |= missing * MISSING_BIT
        return Boxes(np.where(has_range, low, NO_CELL), np.where(has_range, high, -1), bits)

    def _steps(self, radius: Array) -> Array:
        if not self.changes_categories:
            return np.asarray(self._unit * radius)
        with np.errstate(invalid="ignore"):
            return np.where(np.isinf(radius), math.inf, self._unit * radius)

    def _bounded(self, outward: Array, ends: Array) -> Array:
        """Clip mirrored `ends` to the bounds, or to the mirrored row where it is outside them."""
        if self._bounds is None:
            return ends
        return np.asarray(np.minimum(ends, np.maximum(self._bounds, outward)))

    def _ends(self, x: Array, radius: Array, rounded: bool = False) -> Array:
        """The least and the greatest value within `radius` of each, and within the bounds."""
        with np.errstate(invalid="ignore", over="ignore"):
            step, sign = self._steps(radius), _DIRECTIONS
            if self._mean is not None:
                ends = x + sign * (step + CONVERSION_ERROR * (np.abs(x) + self._mean) * (step > 0))
            else:
                typed = np.where(self._is_whole | (step == 0), math.nan, as_typed(x))
                if rounded:  # Of a value with more digits, we know only where it was rounded to.
                    typed = np.where(np.isnan(typed), x + sign * self._half_step(x, step), typed)
                moved = (typed + sign * step).astype(self._dtype).astype(np.float64)
                if not rounded:
                    moved[~(np.abs(as_typed(moved) - typed) <= step)] = math.nan
                ends = sign * np.fmax(sign * x + step, sign * moved)
        return np.asarray(sign * self._bounded(sign * x, sign * ends))

    def _half_step(self, x: Array, step: Array) -> Array:
        moves = ~self._is_whole & (step > 0)
        return np.where(moves, np.abs(np.spacing(x.astype(self._dtype))) / 2, math.nan)

    def _moves(self, x: Array, y: Array, features: Array | slice) -> Array:
        """The least step at which `_ends` reaches y from x."""
        plain = np.abs(y - x)
        if self._mean is not None:
            slack = CONVERSION_ERROR * (np.abs(x) + self._mean[features])
            return np.asarray((plain - slack).clip(_TINY))
        typed = np.abs(as_typed(y) - as_typed(x))
        return np.asarray(np.where(self._is_whole[features], plain, np.fmin(plain, typed)))

    def _range(self, least: Array, most: Array) -> tuple[Array, Array]:
        return self._edges.cells(np.array([-least, most]))
