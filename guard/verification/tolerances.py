"""A table's threat model as arithmetic on rows, which attacks, proofs and the server all share.

Rows `x` and their changed copies `y` are float64 [..., columns] in the user's own units, with NaN
for a missing value. A one-hot group that may change is one category: its first column holds the
category's number, and its others hold 0.

A radius multiplies each column's amounts and percents. It does not scale steps, bounds or
`max_changed`.
"""

import math
from collections.abc import Mapping

import numpy as np

from guard.bundle.columns import Column
from guard.bundle.formulas import Formula, Interval
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import OneHot, Relations
from guard.tensors import Array
from guard.verification.perturbations import CONVERSION_ERROR, as_typed

_DIRECTIONS = (-1.0, 1.0)
_LEAST_CHANGE = 1e-30  # A smaller change costs as much as this one, so that none is free.
_WHOLE_STEPS = 1e-9  # A tolerance of 0.3 is three steps of 0.1.
_CODE_ROUNDING = 1e-3  # The error allowed in a count or a code that a client has normalised.
_FORMULA_ROUNDING = 1e-5  # The relative error of a derived value that has six digits.


class Tolerances:
    """The threat model of a `Preprocessing` with flat rows, for a model that takes `dtype`."""

    def __init__(self, preprocessing: Preprocessing, dtype: np.dtype[np.floating]) -> None:
        (count,) = preprocessing.row_shape
        self._preprocessing, self._dtype = preprocessing, dtype
        self.relations = relations = preprocessing.relations or Relations()
        self.names = list(map(preprocessing.feature_name, range(count)))
        self._places = {name: place for place, name in enumerate(self.names)}
        self.origin = np.array(preprocessing.origin or np.zeros(count))
        self._mean, self._std = (
            np.broadcast_to(preprocessing.broadcast(each), count).astype(np.float64)
            for each in (preprocessing.mean, preprocessing.std)
        )
        self._normalises = preprocessing.normalises
        self.low, self.high = (side + self.origin for side in preprocessing.limits())
        self.columns = table = list(preprocessing.table or (Column(),) * count)
        scale = np.array(preprocessing.scale or np.ones(count))

        groups = [(group, self.places(group.columns)) for group in relations.one_hot]
        self.groups = [pair for pair in groups if pair[0].cost is not None]
        self._fixed_groups = [pair for pair in groups if pair[0].cost is None]
        self._is_code = np.array([c.integer or c.categories is not None for c in table])
        for group, places in self.groups:
            scale[places], self.low[places], self.high[places] = 0, -math.inf, math.inf
            self._is_code[places] = True
            for place in places:
                table[place] = Column()
            table[places[0]], self.names[places[0]] = _as_column(group), group.name

        self.is_derived = np.zeros(count, bool)
        self.is_derived[self.places(relations.formulas)] = True
        formulas = (*relations.conditions, *relations.formulas.values())
        self.in_formulas = self.is_derived.copy()
        self.in_formulas[self.places([name for each in formulas for name in each.names])] = True
        self.max_changed = relations.max_changed or count

        scale[self.is_derived] = 0
        sizes = np.array([_sizes(*pair) for pair in zip(table, scale, strict=True)])
        self._amounts, self._shares = sizes.T.reshape(2, 2, count)
        self.can_move = np.asarray((sizes > 0).any(axis=1))  # Its number may rise or fall.
        self.is_whole = np.array([column.integer for column in table])
        self.is_listed = np.array([column.categories is not None for column in table])
        self.step = np.array([column.step or float(column.integer) for column in table])
        self._has_step = self.step > 0
        # Whether some column moves by other steps than its whole numbers.
        self.has_long_steps = bool((self.step != self.is_whole).any())
        self._step = np.where(self._has_step, self.step, 1)
        self.category_cost, self.missing_cost = (
            np.array([math.inf if cost is None else cost for cost in costs])
            for costs in zip(*((c.category_cost, c.missing_cost) for c in table), strict=True)
        )
        is_discrete = np.isfinite(np.minimum(self.category_cost, self.missing_cost))
        self.may_change = self.can_move | is_discrete | self.is_derived
        # Complex numbers stand for pairs, which numpy can then look up.
        self._pairs = {n: np.array(c.moves) @ [1, 1j] for n, c in enumerate(table) if c.moves}
        # [2, columns]: the range of the categories, or of the numbers that may replace a NaN.
        spans = np.array(list(map(_span, table))).T + self.origin
        self.span = np.array([np.maximum(spans[0], self.low), np.minimum(spans[1], self.high)])

    def places(self, names: Mapping[str, object] | tuple[str, ...] | list[str]) -> list[int]:
        return [self._places[name] for name in names]

    # Between the model's tensor and rows

    def rows(self, batch: Array) -> Array:
        """The rows `x` in the model's tensor. An invalid one-hot group gets the category -1."""
        x = batch.astype(np.float64)
        if self._normalises:
            x = x * self._std + self._mean
            whole = np.rint(x)
            x = np.where(self._is_code & (np.abs(x - whole) < _CODE_ROUNDING), whole, x)
        for group, places in self.groups:
            x[:, places[0]], x[:, places[1:]] = _category(group, x[:, places]), 0
        return x

    def tensor(self, batch: Array, x: Array, y: Array) -> Array:
        """The model's tensor for `y`, with the values of `batch` wherever `y` is as `x`."""
        kept, y = same(x, y), y.copy()
        for _, places in self.groups:
            kept[..., places] = kept[..., places[:1]]
            y[..., places] = y[..., places[:1]] == np.arange(len(places))
        if self._normalises:
            y = self._preprocessing.normalise((y - self.origin).astype(np.float32))
        return np.where(kept, batch, y.astype(batch.dtype))

    def cell(self, place: int, value: float) -> str:
        """One value as the user would write it. A number has every digit that the model reads."""
        if math.isnan(value):
            return "missing"
        if self.columns[place].vocabulary is not None:
            return self.columns[place].text(value)
        is_narrow = (self._normalises or self._dtype.itemsize < 8) and not self.origin[place]
        return np.format_float_positional(np.float32(value) if is_narrow else value, trim="-")

    # Each column by itself

    def ends(self, x: Array, radius: Array, rounded: bool = False) -> Interval:
        """The least and the greatest number that each column can move to, within its bounds.

        `radius` is [..., 1]. If `rounded`, the ends include all that such a number is rounded to.
        """
        typed, error = self._typed(x), self._error(x)
        # Moves start from a value's decimals, which may lie farther from a bound than the value
        # does. So they may pass the bound by that much, and are cut back to it at the end.
        past_bound = np.abs(np.spacing(x.astype(np.float32))) * ~(self.is_whole | self._normalises)
        ends = []
        for sign, unit, limit in zip(
            _DIRECTIONS, self._units(typed), (self.low, self.high), strict=True
        ):
            room = np.maximum(sign * (limit - x), 0)
            room = np.minimum(radius * unit, room + past_bound * (room > 0))
            # A bound is float32 too, so a step that ends on it may seem to pass it.
            leeway = error + CONVERSION_ERROR * np.abs(x + sign * room) * (room < radius * unit)
            steps = np.floor((room + leeway * ~self.is_whole) / self._step + _WHOLE_STEPS)
            if rounded:  # Of a value with more digits, we know only where it was rounded to.
                spacing = np.abs(np.spacing(x.astype(self._dtype))) * np.isnan(as_typed(x))
                free = (room + error + spacing / 2) * (room > 0)
            else:
                free = np.maximum(room - error, 0)
            room = np.where(self._has_step, steps * self._step, free)
            end = self._stored(_moved(typed, sign * room))
            if not rounded:
                is_past = ~self._has_step & (sign * (self._typed(end) - typed) > room * (1 + 1e-12))
                back = np.nextafter(end.astype(self._dtype), self._dtype.type(-sign * math.inf))
                end = np.where(is_past, back, end)
            ends.append(np.where(room > 0, end, x))
        least, most = np.maximum(ends[0], self.low), np.minimum(ends[1], self.high)
        return np.minimum(least, x), np.maximum(most, x)

    def bounding_box(self, x: Array, radius: Array, rounded: bool) -> tuple[Array, Array, Array]:
        """The least and greatest value that each column may take, and where it may be missing.

        The least is above the greatest where a column can only be missing.
        """
        least, most = self.ends(x, radius, rounded)
        is_missing, swaps = np.isnan(x), self.missing_cost <= radius
        is_anywhere = np.where(is_missing, swaps, self.category_cost <= radius)
        least = np.fmin(np.where(is_anywhere, self.span[0], math.inf), least)
        most = np.fmax(np.where(is_anywhere, self.span[1], -math.inf), most)
        box = least, most, is_missing | swaps
        return self.ranges(x, *box) if self.relations.derived else box

    def on_steps(self, x: Array, y: Array, places: Array | slice = slice(None)) -> Array:
        """Round each of `y` away from `x`, to the nearest value that `x` can step to."""
        step, has_step = self._step[places], self._has_step[places]
        if not has_step.any():
            return self._stored(y)
        typed, sign = self._typed(x), np.sign(y - x)
        steps = np.rint(np.abs(y - typed) / step)
        steps += sign * (self._stored(_moved(typed, sign * steps * step)) - y) < 0
        stepped = self._stored(_moved(typed, sign * np.maximum(steps, 1) * step))
        y = np.where(self.is_whole[places] & np.isnan(x), np.rint(y), self._stored(y))
        return np.where(has_step & (np.abs(sign) > 0), stepped, y)

    def costs(self, x: Array, y: Array, places: Array | slice = slice(None)) -> Array:
        """The least radius that allows each change. `places` says which columns the last axis has.

        It is infinite for a change that is never allowed, and 0 for a derived column's.
        """
        x, y = np.broadcast_arrays(x, y)
        typed, step = self._typed(x), self._step[places]
        size = np.abs(self._typed(y) - typed)
        size = np.where(self._has_step[places], np.rint(size / step) * step, size)
        with np.errstate(divide="ignore", invalid="ignore"):
            costs = size.clip(_LEAST_CHANGE) / np.where(y < x, *self._units(typed, places))
        category_cost = self.category_cost[places]
        costs = np.where(np.isfinite(category_cost), category_cost, costs)
        for place, pairs in self._pairs.items():
            is_own = np.arange(len(self.names))[places] == place
            is_allowed = np.isin(x[..., is_own] + 1j * y[..., is_own], pairs)
            costs[..., is_own] = np.where(is_allowed, costs[..., is_own], math.inf)
        costs = np.where(np.isnan(x) | np.isnan(y), self.missing_cost[places], costs)
        return np.where(same(x, y) | self.is_derived[places], 0, costs)

    def resolution(self, x: Array) -> Array:
        """[rows]: a radius that covers the rounding of all of a row's continuous values.

        Two ways to measure one change, as from decimals and from float32, may differ by as much.
        """
        rounding = 2 * np.abs(np.spacing(x.astype(np.float32))) + self._error(x) + _LEAST_CHANGE
        units = np.array(self._units(x))
        counts = (units > 0) & ~self._has_step & ~np.isnan(x)
        radii = np.divide(rounding, units, out=np.zeros_like(units), where=counts)
        return np.asarray(radii.max(axis=0).sum(axis=1))

    def _units(self, x: Array, places: Array | slice = slice(None)) -> list[Array]:
        """How far each column may fall, and rise, at a radius of 1."""
        pairs = zip(self._amounts[:, places], self._shares[:, places], strict=True)
        return [np.fmax(amount, share * np.abs(x)) for amount, share in pairs]

    def _typed(self, x: Array) -> Array:
        typed = as_typed(x)
        return np.where(np.isnan(typed), x, typed)

    def _stored(self, x: Array) -> Array:
        """These values rounded to the model's type, unless the model takes them normalised."""
        with np.errstate(over="ignore"):
            return x if self._normalises else x.astype(self._dtype).astype(np.float64)

    def _error(self, x: Array) -> Array:
        """By how much normalising may have misplaced each value."""
        return np.asarray(CONVERSION_ERROR * self._normalises * (np.abs(x) + np.abs(self._mean)))

    # Columns together

    def changed(self, x: Array, y: Array) -> Array:
        """Bool [..., columns]: the changes that count toward `max_changed`."""
        return np.asarray(~same(x, y) & ~self.is_derived)

    def follow(self, x: Array, y: Array) -> Array:
        """`y` with each derived column worked out again, wherever one of its parts has changed."""
        if not self.relations.derived:
            return y
        y = y.copy()
        for name, formula in self.relations.formulas.items():
            place, parts = self._places[name], self.places(formula.names)
            is_same = same(x[..., parts], y[..., parts]).all(axis=-1)
            y[..., place] = np.where(is_same, x[..., place], self._stored(self._value(formula, y)))
        return y

    def slacks(self, x: Array, y: Array) -> list[Array]:
        """For each constraint: a value that is negative where `y` breaks it.

        One that `x` keeps only by rounding is kept by any row that is no further from it.
        """
        slacks = []
        for formula in self.relations.conditions:
            slack = self._value(formula, y) - np.fmin(self._value(formula, x), 0)
            slack = np.where(np.isnan(slack), -math.inf, slack)
            slacks.append(np.where(self._reads_missing(formula, y), 0, slack))
        return slacks

    def keeps(self, x: Array, y: Array) -> Array:
        """Whether each of `y`, whose derived columns `follow`, keeps every relation."""
        keeps = np.asarray(self.changed(x, y).sum(axis=-1) <= self.max_changed)
        for slack in self.slacks(x, y):
            keeps &= slack >= 0
        for name, formula in self.relations.formulas.items():
            value = y[..., self._places[name]]
            is_valid = np.isfinite(value) & ~(self.is_whole[self._places[name]] & (value % 1 > 0))
            keeps &= is_valid | self._reads_missing(formula, y)
        return keeps

    def ranges(
        self, x: Array, low: Array, high: Array, missing: Array
    ) -> tuple[Array, Array, Array]:
        """Copies of `low`, `high` and `missing`, with the derived columns' worked out.

        Each column lies between `low` and `high`, or may be missing where `missing` is set.
        """
        low, high, missing = low.copy(), high.copy(), missing.copy()
        for name, formula in self.relations.formulas.items():
            place, parts = self._places[name], self.places(formula.names)
            own, theirs = x[..., place], x[..., parts]
            least, most = _widened(*self._range(formula, low, high), CONVERSION_ERROR)
            is_open = (low[..., parts] <= high[..., parts]).all(axis=-1)
            is_open &= ~((low[..., parts] == theirs) & (high[..., parts] == theirs)).all(axis=-1)
            may_stay = ((low[..., parts] <= theirs) & (theirs <= high[..., parts])).all(axis=-1)
            own = np.where(may_stay, own, math.nan)
            low[..., place] = np.fmin(np.where(is_open, least, math.inf), own)
            high[..., place] = np.fmax(np.where(is_open, most, -math.inf), own)
            missing[..., place] = missing[..., parts].any(axis=-1)
        return low, high, missing

    def may_keep(self, low: Array, high: Array, missing: Array) -> Array:
        """Whether each box may hold a row that keeps the constraints. False is certain."""
        may_keep = np.ones(low.shape[:-1], bool)
        for formula in self.relations.conditions:
            may_be_missing = missing[..., self.places(formula.names)].any(axis=-1)
            may_keep &= may_be_missing | (self._range(formula, low, high)[1] >= 0)
        return may_keep

    def undefined(self, x: Array) -> Array:
        """The rows for which a formula has no value though its parts have, as in 1 / 0."""
        undefined = np.zeros(len(x), bool)
        for formula in (*self.relations.conditions, *self.relations.formulas.values()):
            undefined |= np.isnan(self._value(formula, x)) & ~self._reads_missing(formula, x)
        return undefined

    def broken(self, x: Array) -> dict[tuple[str, str], Array]:
        """The rows that break each relation by more than rounding, by its kind and its name.

        The kinds are `constraints`, `derived` and `one_hot`. An `undefined` formula breaks nothing.
        """
        broken = {}
        for formula in self.relations.conditions:
            is_broken = self._range(formula, x, x)[1] < 0
            broken["constraints", formula.text] = is_broken & ~np.isnan(self._value(formula, x))
        for name, formula in self.relations.formulas.items():
            least, most = _widened(*self._range(formula, x, x), _FORMULA_ROUNDING)
            own, error = (each[:, self._places[name]] for each in (x, self._error(x)))
            is_off = ~((least - error <= own) & (own <= most + error))
            is_off &= ~np.isnan(self._value(formula, x))
            broken["derived", name] = is_off | (self._reads_missing(formula, x) & ~np.isnan(own))
        for group, places in self.groups:
            broken["one_hot", group.name] = x[:, places[0]] < 0
        for group, places in self._fixed_groups:
            broken["one_hot", group.name] = _category(group, x[:, places]) < 0
        return broken

    def covers(self, x: Array) -> Array:
        """Bool [rows]: the row is valid itself, so that this threat model applies to it."""
        has_fraction = (x[:, self.is_whole] % 1 > 0).any(axis=1)
        return np.asarray(~np.any([has_fraction, self.undefined(x), *self.broken(x).values()], 0))

    def _value(self, formula: Formula, x: Array) -> Array:
        parts = np.moveaxis(self._typed(x[..., self.places(formula.names)]), -1, 0)
        return formula.value(dict(zip(formula.names, parts, strict=True)))

    def _range(self, formula: Formula, low: Array, high: Array) -> Interval:
        """A formula's range over a box.

        A whole number is exact. Any other end stands for all numbers that would be rounded to it.
        """
        parts = self.places(formula.names)
        sides = []
        for sign, side in zip(_DIRECTIONS, (low[..., parts], high[..., parts]), strict=True):
            size = np.abs(side) + np.abs(self._mean[parts])
            is_exact = (side == np.rint(side)) & (size < 2**24) | np.isinf(side)
            sides.append(
                np.moveaxis(side + sign * CONVERSION_ERROR * np.where(is_exact, 0, size), -1, 0)
            )
        return formula.range(dict(zip(formula.names, zip(*sides, strict=True), strict=True)))

    def _reads_missing(self, formula: Formula, x: Array) -> Array:
        return np.asarray(np.isnan(x[..., self.places(formula.names)]).any(axis=-1))


def same(x: Array, y: Array | float) -> Array:
    """Equality, under which a missing value equals another."""
    return np.asarray((x == y) | (np.isnan(x) & np.isnan(y)))


def _sizes(column: Column, scale: float) -> tuple[float, float, float, float]:
    """The amounts by which a column may fall and rise, then the shares of its own value."""
    if column.tolerance is None or not scale:
        return scale, scale, 0, 0
    each = column.tolerance
    return each.down, each.up, each.down_share, each.up_share


def _span(column: Column) -> tuple[float, float]:
    if column.categories:
        return float(np.float32(min(column.categories))), float(np.float32(max(column.categories)))
    return column.span or (math.inf, -math.inf)


def _as_column(group: OneHot) -> Column:
    numbers = tuple(map(float, range(len(group.labels))))
    return Column(
        vocabulary=group.labels, categories=numbers, category_cost=group.cost, moves=group.moves
    )


def _category(group: OneHot, members: Array) -> Array:
    """The number of each row's category, or -1."""
    ones = (members == 1).sum(axis=1)
    is_valid = (ones + (members == 0).sum(axis=1) == len(group.columns)) & (ones <= 1)
    is_valid &= (ones == 1) | group.may_be_empty
    return np.where(is_valid, np.where(ones, members.argmax(axis=1), len(group.columns)), -1)


def _widened(low: Array, high: Array, share: float) -> Interval:
    return low * (1 - share * np.sign(low)), high * (1 + share * np.sign(high))


def _moved(typed: Array, change: Array) -> Array:
    """The sum of two decimals, which is exactly 0 where they cancel.

    In float64, 0.9 less three steps of 0.3 is 1e-16, and LightGBM tells that from 0.
    """
    total = typed + change
    return np.where(np.abs(total) <= 1e-12 * np.abs(typed), 0, total)
