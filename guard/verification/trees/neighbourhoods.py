"""The set of rows that each row may be changed to, as branch and bound queries it.

A box can only approximate that set under L1, L2 or a table's tolerances. These classes narrow a box
toward it, and find allowed points in a box. Tolerances are kept as follows:

- Values that no step or allowed move reaches are left out of the bound.
- A one-hot group becomes one categorical feature.
- Under `max_changed`, a leaf that needs more changes is dropped, and the columns share a budget.
- A derived column's range in each box comes from interval arithmetic.
- A box in which the constraints cannot hold is dropped.

The last two keep more than the tolerances allow, so with formulas a row may stay undecided.
"""

import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.repair import repaired
from guard.verification.tolerances import Tolerances
from guard.verification.trees.boxes import MISSING_BIT, WORD_BITS, Boxes, pack, unpack
from guard.verification.trees.cells import Cells
from guard.verification.trees.forest import Forest
from guard.verification.trees.relaxation import Budget
from guard.verification.trees.walk import ChangeLimit


class Ball:
    """A norm's ball around each row of `x` [features, rows].

    The methods take `row` [boxes], the number of the row that each box belongs to.
    """

    tied: Array | None = None  # The features that formulas tie together.

    def __init__(self, cells: Cells, x: Array, radius: Array, rounded: bool, order: float) -> None:
        self._cells, self._x, self._radius = cells, x, radius
        self._rounded, self._order = rounded, order

    def boxes(self, row: Array) -> Boxes:
        """The smallest boxes that hold these rows' balls."""
        return self._cells.bounding_boxes(self._x.take(row, 1), self._radius[row], self._rounded)

    def narrowed(self, row: Array, boxes: Boxes) -> tuple[Boxes, Array | bool]:
        """The boxes cut down toward their allowed points, and whether each may still have one."""
        if self._order == math.inf:
            return boxes, True
        return boxes, self.points(row, boxes)[1]

    def limit(self, row: Array, boxes: Boxes) -> ChangeLimit | None:
        """The limit on how many features may change, or None if all may."""
        return None

    def budget(self, row: Array, boxes: Boxes) -> Budget | None:
        """The budget that the features of these boxes share, or None if they are independent."""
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


class ToleranceCells(Cells):
    """`Cells` for a table whose tolerances go beyond plain amounts, in Linf.

    Its features are all of the table's columns, and its rows are as `Tolerances` has them.
    """

    def __init__(
        self, forest: Forest, preprocessing: Preprocessing, dtype: np.dtype[np.floating]
    ) -> None:
        self.tolerances = tolerances = Tolerances(preprocessing, dtype)
        largest = float(np.finfo(dtype).max)
        super().__init__(regrouped(forest, tolerances, largest), preprocessing, dtype)
        self._takes_missing = forest.words > 0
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
        return np.asarray(known & (self._takes_missing | ~np.isnan(x).any(axis=0)))

    def within(self, x: Array, least: Array, most: Array, missing: Array) -> Boxes:
        """The cells of `Tolerances.bounding_box`, less the categories that `x` cannot move to."""
        boxes = self.boxes(least, most, missing)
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

    def _prefers_missing(self, x: Array, y: Array, has_missing: Array) -> Array:
        """Where to choose a missing value: to keep one, or since a step may overshoot its box."""
        if not self.tolerances.has_long_steps:
            return np.asarray(has_missing & np.isnan(x))
        return np.asarray(has_missing & (y != x))

    def _ends(self, x: Array, radius: Array, rounded: bool = False) -> Array:
        least, most, _ = self.tolerances.bounding_box(x.T, radius[:, None], rounded)
        return np.array([least.T, most.T])


class ToleranceBox(Ball):
    """The neighbourhood that a table's tolerances allow around each row."""

    _cells: ToleranceCells

    def __init__(self, cells: ToleranceCells, x: Array, radius: Array, rounded: bool) -> None:
        super().__init__(cells, x, radius, rounded, math.inf)
        self._tolerances = cells.tolerances
        self._has_formulas = cells.tolerances.relations.has_formulas
        self.tied = cells.tolerances.in_formulas if self._has_formulas else None
        self._box = [
            side.T for side in cells.tolerances.bounding_box(x.T, radius[:, None], rounded)
        ]

    @cached_property
    def own(self) -> Boxes:
        """Each row's own cells."""
        return self._cells_of(self._x)

    def boxes(self, row: Array) -> Boxes:
        return self._cells.within(self._x[:, row], *(side[:, row] for side in self._box))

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
        missing = (boxes.bits[..., :1] & MISSING_BIT != 0).any(axis=2).T
        x, stays = self._x[:, row].T, self._staying(row, boxes)
        parts = (np.where(stays, *pair) for pair in ((x, low), (x, high), (np.isnan(x), missing)))
        least, most, may_be_missing = tolerances.ranges(np.broadcast_to(x, stays.shape), *parts)
        least, most = np.maximum(least, low), np.minimum(most, high)
        has_value = (least <= most) | (missing & may_be_missing)
        is_possible = has_value[..., tolerances.is_derived].all(axis=2)
        is_possible &= tolerances.may_keep(least, most, may_be_missing)
        meets &= is_possible.any(axis=0)
        counts = is_possible[..., None] & (least <= most)
        least = least.min(axis=0, where=counts, initial=math.inf)
        most = most.max(axis=0, where=counts, initial=-math.inf)
        may_be_missing = np.asarray(may_be_missing.any(axis=0))
        is_cut = tolerances.is_derived & self._cells.forest.ordered
        if is_cut.any():
            cells = self._cells.boxes(least.T, most.T, may_be_missing.T) & boxes
            boxes = cells.where(is_cut[:, None], boxes)
        return boxes, meets & boxes.nonempty().all(axis=0)

    def limit(self, row: Array, boxes: Boxes) -> ChangeLimit | None:
        if (most := self._tolerances.relations.max_changed) is None:
            return None
        is_counted = ~self._tolerances.is_derived
        return ChangeLimit(most, self.own.take(row), self._forced(row, boxes), is_counted)

    def budget(self, row: Array, boxes: Boxes) -> Budget | None:
        """A budget in which each change takes a share of `max_changed`.

        It also bars any range of values that lies between two steps.
        """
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
        least, most, missing = (side[:, row] for side in self._box)
        is_reached = np.where(np.isnan(y), missing, (least <= y) & (y <= most))
        return np.asarray(is_reached[~self._tolerances.is_derived].all(axis=0))

    def _is_inside(self, y: Array, boxes: Boxes, features: Array | slice = slice(None)) -> Array:
        return np.asarray((self._cells_of(y) & boxes).nonempty()[features].all(axis=0))

    def _cells_of(self, x: Array) -> Boxes:
        return self._cells.boxes(x, x, np.isnan(x))

    def _numbers(self, row: Array, boxes: Boxes) -> tuple[Array, Array]:
        """[boxes, columns]: the least and the greatest number that a row can have in each box."""
        forest, (least, most) = self._cells.forest, (side[:, row] for side in self._box[:2])
        is_range, is_ordered = boxes.low <= boxes.high, forest.ordered[:, None]
        start = np.where(is_range, forest.start.take(boxes.low, mode="clip"), math.inf)
        end = np.where(is_range, forest.end.take(boxes.high, mode="clip"), -math.inf)
        low = np.where(is_ordered, np.maximum(least, start), least)
        return low.T, np.where(is_ordered, np.minimum(most, end), most).T


def regrouped(forest: Forest, tolerances: Tolerances, largest: float) -> Forest:
    """The same trees over all columns of `tolerances`, with each one-hot group as one category.

    A column that the trees do not read gets one cell, from `-largest` to `largest`.
    """
    everything = np.array([-largest]), np.array([largest])
    cells = dict.fromkeys(range(len(tolerances.names)), everything)
    ordered = np.ones(len(cells), bool)
    ordered[forest.columns] = forest.ordered
    for feature, place in enumerate(forest.columns.tolist()):
        own = slice(*forest.first_cell[feature : feature + 2])
        cells[place] = forest.start[own], forest.end[own]

    widths = (1 + len(group.labels) for group, _ in tolerances.groups)
    words = max(forest.words, math.ceil(max(widths, default=0) / WORD_BITS))
    left_bits = np.pad(forest.left_bits, ((0, 0), (0, words - forest.words)))
    place = forest.columns[forest.feature]
    is_split = forest.left != np.arange(len(forest.left))
    for group, members in tolerances.groups:
        numbers = np.arange(len(group.labels))
        for number, member in enumerate(members):
            nodes = np.flatnonzero(is_split & (forest.columns[forest.feature] == member))
            if len(nodes):
                off, on = (_goes_left(forest, nodes, value)[:, None] for value in (0, 1))
                is_left = np.where(numbers == number, on, off)
                left_bits[nodes] = pack(np.pad(is_left, ((0, 0), (1, 0))), words)
                place[nodes] = members[0]
            cells[member], ordered[member] = everything, True
        cells[members[0]], ordered[members[0]] = (numbers, numbers), False

    starts, ends = zip(*cells.values(), strict=True)
    first_cell = np.cumsum([0, *map(len, starts)])
    cut = forest.cut - forest.first_cell[forest.feature] + first_cell[place]
    return replace(
        forest,
        columns=np.arange(len(cells)),
        ordered=ordered,
        first_cell=first_cell,
        start=np.concatenate(starts, dtype=np.float64),
        end=np.concatenate(ends, dtype=np.float64),
        feature=place.astype(np.int32),
        cut=np.where(ordered[place], cut, 0).astype(np.int32),
        left_bits=left_bits,
    )


def _goes_left(forest: Forest, nodes: Array, value: float) -> Array:
    """Whether `value` goes left at each of `nodes`, which all split on one feature."""
    feature = forest.feature[nodes[0]]
    first, past = forest.first_cell[feature : feature + 2]
    cell = min(int(forest.end[first:past].searchsorted(value)), past - first - 1)
    if forest.ordered[feature]:
        return np.asarray(first + cell <= forest.cut[nodes])
    return unpack(forest.left_bits[nodes])[:, 1 + cell]
