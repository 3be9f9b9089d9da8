"""All that some rows may become, as branch and bound asks it: in boxes, and at points of them."""

import math
from functools import cached_property, partial

import numpy as np

from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.repair import repaired
from guard.verification.tolerances import Tolerances
from guard.verification.trees.boxes import GAP_BIT, Boxes, pack
from guard.verification.trees.cells import Cells
from guard.verification.trees.choices import Budget
from guard.verification.trees.forest import Forest
from guard.verification.trees.regrouping import regrouped
from guard.verification.trees.walk import ChangeLimit


class Ball:
    """A norm's ball around each row of `x` [features, rows]. A `row` says whose each box is."""

    tied: Array | None = None  # The features that formulas tie together.

    def __init__(self, cells: Cells, x: Array, radius: Array, rounded: bool, order: float) -> None:
        self._cells, self._x, self._radius = cells, x, radius
        self._rounded, self._order = rounded, order

    def boxes(self, row: Array) -> Boxes:
        """The least boxes that hold these rows' balls."""
        return self._cells.reach(self._x.take(row, 1), self._radius[row], self._rounded)

    def narrowed(self, row: Array, boxes: Boxes) -> tuple[Boxes, Array | bool]:
        """These boxes without some points that are not allowed, and False for any that has none."""
        if self._order == math.inf:
            return boxes, True
        return boxes, self.points(row, boxes)[1]

    def limit(self, row: Array, boxes: Boxes) -> ChangeLimit | None:
        """How many features may change, if not all."""
        return None

    def budget(self, row: Array, boxes: Boxes) -> Budget | None:
        """What ties the features of these boxes together, if anything does."""
        if self._order == math.inf:
            return None
        x = self._x[:, row]
        costs = self._cells.costs(x, self._cells.nearest(x, boxes))
        return Budget(self._of_the_radius(costs, row), partial(self._share, row))

    def points(self, row: Array, boxes: Boxes) -> tuple[Array, Array, Array | bool]:
        """A point for each box, whether it is an allowed one, and whether it lies in the box."""
        x = self._x.take(row, 1)
        y = self._cells.nearest(x, boxes)
        if self._order == math.inf:
            return y, np.ones(len(row), bool), True
        lengths = np.linalg.norm(self._cells.costs(x, y), self._order, axis=0)
        return y, lengths <= self._radius[row], True

    def _share(self, row: Array, box: Array, feature: Array, start: Array, end: Array) -> Array:
        x = self._x[feature, row[box]]
        y = np.nan_to_num(x).clip(start, end)
        costs = self._cells.costs(x[:, None], y[:, None], feature)[:, 0]
        return self._of_the_radius(costs, row[box])

    def _of_the_radius(self, costs: Array, row: Array) -> Array:
        return np.where(costs > 0, (costs / self._radius[row]) ** self._order, 0)


class RuledCells(Cells):
    """`Cells` for a table that `has_rules`, in Linf. Its features are all the columns."""

    def __init__(
        self, forest: Forest, preprocessing: Preprocessing, dtype: np.dtype[np.floating]
    ) -> None:
        self.tolerances = tolerances = Tolerances(preprocessing, dtype)
        largest = float(np.finfo(dtype).max)
        super().__init__(regrouped(forest, tolerances, largest), preprocessing, dtype)
        self._has_gaps = forest.words > 0
        self.changes_categories = bool(np.isfinite(tolerances.category_cost).any())
        self._span_low = np.where(tolerances.is_listed, -math.inf, tolerances.span[0])[:, None]
        self._missing_cost = tolerances.missing_cost[:, None]
        self._limited = self._limited[~tolerances.is_listed[self._limited]]
        self._destinations = {}  # For a feature with moves: the bits that each cell can reach.
        for place in self._unordered.tolist():
            if tolerances.columns[place].moves:
                values = self.forest.start[slice(*self.forest.first_cell[place : place + 2])]
                costs = tolerances.costs(values[:, None, None], values[:, None], np.array([place]))
                is_reached = np.isfinite(costs[..., 0])
                members = np.pad(is_reached, ((0, 0), (1, 0)), constant_values=True)
                self._destinations[place] = pack(members, self.forest.words)

    def of(self, batch: Array) -> Array:
        return self.tolerances.rows(batch).T

    def into(self, batch: Array, y: Array) -> Array:
        return self.tolerances.tensor(batch, self.tolerances.rows(batch), y.T)

    def known(self, x: Array) -> Array:
        known = super().known(x) & self.tolerances.covers(x.T)
        return np.asarray(known & (self._has_gaps | ~np.isnan(x).any(axis=0)))

    def within(self, x: Array, least: Array, most: Array, gaps: Array) -> Boxes:
        """The cells of `Tolerances.reach`, as far as the allowed moves lead from `x`."""
        boxes = self.boxes(least, most, gaps)
        for place, destinations in self._destinations.items():
            first, past = self.forest.first_cell[place : place + 2]
            cell = self.forest.end[first:past].searchsorted(x[place])
            has_value = cell < len(destinations)
            boxes.bits[place, has_value] &= destinations[cell[has_value]]
        return boxes

    def costs(self, x: Array, y: Array, features: Array | slice = slice(None)) -> Array:
        y = self._on_steps(x, y, features)
        return self.tolerances.costs(x.T, y.T, features).T

    def _on_steps(self, x: Array, y: Array, features: Array | slice = slice(None)) -> Array:
        if not self.tolerances.has_long_steps:  # The cells of whole numbers end on whole numbers.
            return y
        return self.tolerances.on_steps(x.T, y.T, features).T

    def _listed_on_steps(self, x: Array, values: Array, allowed: Array) -> tuple[Array, Array]:
        if self.tolerances.has_long_steps:
            values = self.tolerances.on_steps(x.T[None], values.T, self._unordered).T
            allowed = allowed & (self._listed[0] <= values) & (values <= self._listed[1])
        return values, allowed

    def _prefers_gap(self, x: Array, y: Array, has_gap: Array) -> Array:
        """Any change is as good as another, if it is allowed. A step may overshoot its box."""
        if not self.tolerances.has_long_steps:
            return np.asarray(has_gap & np.isnan(x))
        return np.asarray(has_gap & (y != x))

    def _ends(self, x: Array, radius: Array, rounded: bool = False) -> Array:
        least, most, _ = self.tolerances.reach(x.T, radius[:, None], rounded)
        return np.array([least.T, most.T])


class RuledBox(Ball):
    """What a table's tolerances allow around each row."""

    _cells: RuledCells

    def __init__(self, cells: RuledCells, x: Array, radius: Array, rounded: bool) -> None:
        super().__init__(cells, x, radius, rounded, math.inf)
        self._tolerances = cells.tolerances
        self._has_formulas = cells.tolerances.relations.has_formulas
        self.tied = cells.tolerances.in_formulas if self._has_formulas else None
        self._reach = [side.T for side in cells.tolerances.reach(x.T, radius[:, None], rounded)]

    @cached_property
    def own(self) -> Boxes:
        """Each row's own cells."""
        return self._cells_of(self._x)

    def boxes(self, row: Array) -> Boxes:
        return self._cells.within(self._x[:, row], *(side[:, row] for side in self._reach))

    def narrowed(self, row: Array, boxes: Boxes) -> tuple[Boxes, Array | bool]:
        meets: Array | bool = True
        if (most_changed := self._tolerances.relations.max_changed) is not None:
            meets = self._forced(row, boxes).sum(axis=0) <= most_changed
        if self._tolerances.has_long_steps:  # A box may lie between two steps.
            y = self._cells.nearest(self._x[:, row], boxes)
            meets &= self._is_reached(row, y) & self._is_inside(y, boxes, self._tolerances.step > 0)
        if not self._has_formulas:
            return boxes, meets
        tolerances = self._tolerances
        low, high = self._numbers(row, boxes)
        gaps = (boxes.bits[..., :1] & GAP_BIT != 0).any(axis=2).T
        x, stays = self._x[:, row].T, self._staying(row, boxes)
        parts = (np.where(stays, *pair) for pair in ((x, low), (x, high), (np.isnan(x), gaps)))
        least, most, may_be_gap = tolerances.ranges(np.broadcast_to(x, stays.shape), *parts)
        least, most = np.maximum(least, low), np.minimum(most, high)
        has_value = (least <= most) | (gaps & may_be_gap)
        is_possible = has_value[..., tolerances.is_derived].all(axis=2)
        is_possible &= tolerances.may_keep(least, most, may_be_gap)
        meets &= is_possible.any(axis=0)
        counts = is_possible[..., None] & (least <= most)
        least = least.min(axis=0, where=counts, initial=math.inf)
        most = most.max(axis=0, where=counts, initial=-math.inf)
        may_be_gap = np.asarray(may_be_gap.any(axis=0))
        is_cut = tolerances.is_derived & self._cells.forest.ordered
        if is_cut.any():
            cells = self._cells.boxes(least.T, most.T, may_be_gap.T) & boxes
            boxes = cells.where(is_cut[:, None], boxes)
        return boxes, meets & boxes.nonempty().all(axis=0)

    def limit(self, row: Array, boxes: Boxes) -> ChangeLimit | None:
        if (most := self._tolerances.relations.max_changed) is None:
            return None
        is_counted = ~self._tolerances.is_derived
        return ChangeLimit(most, self.own.take(row), self._forced(row, boxes), is_counted)

    def budget(self, row: Array, boxes: Boxes) -> Budget | None:
        """Each change is a share of `max_changed`, and a range between two steps is barred."""
        tolerances = self._tolerances
        if tolerances.relations.max_changed is None and not tolerances.has_long_steps:
            return None
        return Budget(self._forced(row, boxes) / tolerances.max_changed, partial(self._share, row))

    def points(self, row: Array, boxes: Boxes) -> tuple[Array, Array, Array | bool]:
        tolerances, x = self._tolerances, self._x[:, row]
        y = self._cells.nearest(x, boxes)
        if self._has_formulas:
            is_range = (boxes.low <= boxes.high).T
            low, high = (np.where(is_range, side, y.T) for side in self._numbers(row, boxes))
            y = repaired(tolerances, x.T, y.T, low, high).T
        elif not tolerances.has_long_steps:
            return y, tolerances.keeps(x.T, y.T), True
        return y, self._is_reached(row, y) & tolerances.keeps(x.T, y.T), self._is_inside(y, boxes)

    def _share(self, row: Array, box: Array, feature: Array, start: Array, end: Array) -> Array:
        tolerances, x = self._tolerances, self._x[feature, row[box]]
        is_own = ((start <= x) & (x <= end)) | (np.isnan(x) & np.isnan(start))
        share = (~is_own & ~tolerances.is_derived[feature]) / tolerances.max_changed
        if tolerances.has_long_steps:
            y = tolerances.on_steps(x, x.clip(start, end), feature)
            share[((y < start) | (y > end)) & ~tolerances.is_derived[feature]] = math.inf
        return np.asarray(share)

    def _forced(self, row: Array, boxes: Boxes) -> Array:
        """[columns, boxes]: the changes that count toward `max_changed`, and that a box needs."""
        stays = (boxes & self.own.take(row)).nonempty()
        return np.asarray(~stays & ~self._tolerances.is_derived[:, None])

    def _staying(self, row: Array, boxes: Boxes) -> Array:
        """[cases, boxes, columns]: the columns that `max_changed` holds still.

        Where one more may change, there is a case for each that formulas read.
        """
        tolerances = self._tolerances
        is_counted, most = ~tolerances.is_derived, tolerances.relations.max_changed
        if most is None:
            return np.zeros((1, len(row), len(is_counted)), bool)
        is_forced = self._forced(row, boxes).T
        left = most - is_forced.sum(axis=1, keepdims=True)
        is_chosen = np.flatnonzero(tolerances.in_formulas & is_counted)[:, None, None]
        is_chosen = is_chosen == np.arange(len(is_counted))
        return np.asarray(~is_forced & ((left < 1) | ((left == 1) & ~is_chosen)))

    def _is_reached(self, row: Array, y: Array) -> Array:
        least, most, gaps = (side[:, row] for side in self._reach)
        is_reached = np.where(np.isnan(y), gaps, (least <= y) & (y <= most))
        return np.asarray(is_reached[~self._tolerances.is_derived].all(axis=0))

    def _is_inside(self, y: Array, boxes: Boxes, features: Array | slice = slice(None)) -> Array:
        return np.asarray((self._cells_of(y) & boxes).nonempty()[features].all(axis=0))

    def _cells_of(self, x: Array) -> Boxes:
        return self._cells.boxes(x, x, np.isnan(x))

    def _numbers(self, row: Array, boxes: Boxes) -> tuple[Array, Array]:
        """[boxes, columns]: the least and the greatest number that a row can have in each box."""
        forest, (least, most) = self._cells.forest, (side[:, row] for side in self._reach[:2])
        is_range, is_ordered = boxes.low <= boxes.high, forest.ordered[:, None]
        start = np.where(is_range, forest.start.take(boxes.low, mode="clip"), math.inf)
        end = np.where(is_range, forest.end.take(boxes.high, mode="clip"), -math.inf)
        low = np.where(is_ordered, np.maximum(least, start), least)
        return low.T, np.where(is_ordered, np.minimum(most, end), most).T
