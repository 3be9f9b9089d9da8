"""An attack on tables that needs no gradients, and tries only rows that could occur.

Each round sets one column at a time to a few values, to see what that gains, and then tries the
best few changes together. A change that breaks a constraint is moved back until it keeps it. For a
linear model the gains add up, so one round finds an example if there is one, unless formulas tie
the columns. For others the next round starts from the best trial. Rows share the random numbers, so
what is found for one does not depend on the others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.perturbations import CLEARANCE, ORDERS, SHORTFALL
from guard.verification.repair import repaired
from guard.verification.slices import Work
from guard.verification.tolerances import Tolerances, same

_SHARES = (-1, -0.5, 0.5, 1)  # Of the way to each end of a number's range.
_ROUNDS = 4
_PLANS = 12
_RANDOM_PLANS = 64
_VALUES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class _Rows:
    """Some rows under attack, and the example that each has so far."""

    batch: Array
    x: Array
    radius: Array  # [rows, 1]
    ends: tuple[Array, Array]
    options: Array  # [rows, options]: the values to try. A row's own stands for one out of reach.
    decision: Array
    origin: Array
    clearance: Array
    found: Array
    example: Array


class ColumnSearch:
    """Coordinate search over a table's columns, from the row and `restarts` random points."""

    def __init__(
        self,
        logits: Callable[[Array], Array],
        spec: ModelSpec,
        preprocessing: Preprocessing,
        norm: str,
        restarts: int = 0,
    ) -> None:
        self.tolerances = tolerances = Tolerances(preprocessing, spec.input.dtype)
        self.logits = logits
        self.rule = spec.decision
        self._order = ORDERS[norm]
        self._restarts = restarts
        options = [o for place in range(len(tolerances.names)) for o in _options(tolerances, place)]
        place, self._share, self._value = np.array(options or [(0, 0, 0)]).T
        self._place = place.astype(int)
        self._free, self._starts = np.unique(self._place, return_index=True)
        self._column = self._free.searchsorted(self._place)
        most = min(tolerances.max_changed, len(self._free))
        self._sizes = np.unique(np.geomspace(1, most, _PLANS).round())
        self._width = max(len(tolerances.names), spec.decision.most_rivals(spec.classes))

    def seeking(self, batch: Array, logits: Array, eps: Array | float) -> Work[tuple[Array, Array]]:
        """Which rows have an example within their `eps`, and the batch with those rows replaced."""
        found, example = np.zeros(len(batch), bool), batch.copy()
        x, radius = self.tolerances.rows(batch), np.broadcast_to(eps, len(batch))
        usable = self.tolerances.covers(x) & np.isfinite(logits).all(axis=1)
        index = np.flatnonzero(usable & ~self.rule.exempt(self.rule.decide(logits)))
        size = max(1, _VALUES_AT_ONCE // (max(len(self._place), _RANDOM_PLANS) * self._width))
        for some in (index[start : start + size] for start in range(0, len(index), size)):
            rows = self._start(batch[some], x[some], logits[some], radius[some, None])
            yield from self._descend(rows, rows.x)
            for number in range(self._restarts):
                yield from self._restart(rows, number)
            found[some], example[some] = rows.found, rows.example
        return found, example

    def lengths(self, batch: Array, changed: Array) -> Array:
        """Float64 [rows]: the size of each change in the norm."""
        costs = self.tolerances.costs(*map(self.tolerances.rows, (batch, changed)))
        return np.asarray(np.linalg.norm(costs, self._order, axis=1))

    def _start(self, batch: Array, x: Array, logits: Array, radius: Array) -> _Rows:
        tolerances, place, scores = self.tolerances, self._place, self.rule.scores(logits)
        least, most = ends = tolerances.ends(x, radius)
        own, end = x[:, place], np.where(self._share < 0, least[:, place], most[:, place])
        partway = tolerances.on_steps(own, own + np.abs(self._share) * (end - own), place)
        numbers = np.where(np.abs(self._share) == 1, end, partway)
        is_reached = tolerances.costs(own, self._value, place) <= radius
        is_number = (least[:, place] <= self._value) & (self._value <= most[:, place])
        is_number &= tolerances.on_steps(own, self._value, place) == self._value
        is_reached &= is_number | tolerances.is_listed[place] | np.isnan(own + self._value)
        options = np.where(np.isnan(self._share), np.where(is_reached, self._value, own), numbers)
        clearance = CLEARANCE * np.abs(scores).max(axis=1).clip(2 if self.rule.cutoffs else 1e-3)
        decided = self.rule.decide(logits), self.rule.kind.origin(scores), clearance
        return _Rows(
            batch, x, radius, ends, options, *decided, np.zeros(len(x), bool), batch.copy()
        )

    def _restart(self, rows: _Rows, seed: int) -> Work[None]:
        """Try many rows at random, and descend from the best."""
        if not len(index := np.flatnonzero(~rows.found)):
            return
        rng, shape = np.random.default_rng(seed), (_RANDOM_PLANS, len(self._free))
        picked = rng.integers(self._starts, [*self._starts[1:], len(self._place)], shape)
        # Most examples lie at the ends of the numbers' ranges.
        picked += (self._share[picked] == 0.5).astype(int) - (self._share[picked] == -0.5)
        is_taken = rng.random(shape).argsort(axis=1) < self.tolerances.max_changed
        plans = self._assembled(rows, index, rows.options[index][:, picked], is_taken)
        yield
        best = self._try(rows, index, plans).argmin(axis=1)
        base = rows.x.copy()
        base[index] = plans[np.arange(len(index)), best]
        yield from self._descend(rows, base)

    def _descend(self, rows: _Rows, base: Array) -> Work[None]:
        """Run rounds from `base`, for as long as each brings a row nearer to another decision."""
        index = np.flatnonzero(~rows.found)
        base, lead = base[index], np.full(len(index), math.inf)
        for _ in range(_ROUNDS):
            if not len(index):
                return
            gains, gap = yield from self._gains(rows, index, base)
            plans = self._plans(rows, index, base, gains, gap)
            yield
            leads = self._try(rows, index, plans)
            best = np.arange(len(index)), leads.argmin(axis=1)
            goes_on = ~rows.found[index] & (leads[best] < lead)
            goes_on &= ~same(plans[best], base).all(axis=1)
            index, base, lead = index[goes_on], plans[best][goes_on], leads[best][goes_on]

    def _gains(self, rows: _Rows, index: Array, base: Array) -> Work[tuple[Array, Array]]:
        """What each option takes off each gap, beside the row's own value: [rows, options, rivals].

        Also the gaps that the rows themselves would have, if those gains added up.
        """
        options = rows.options[index]
        at_base = self._gaps(rows, index, self.tolerances.follow(rows.x[index], base))[0]
        gaps = at_base[:, None].repeat(len(self._place), axis=1)
        is_new = ~same(options, base[:, self._place])
        is_own = same(options, rows.x[index][:, self._place])
        is_new &= ~is_own | (self._share == 0)
        pairs, size = np.argwhere(is_new), max(1, _VALUES_AT_ONCE // self._width)
        for start in range(0, len(pairs), size):
            yield
            row, option = pairs[start : start + size].T
            trials = base[row]
            trials[np.arange(len(row)), self._place[option]] = options[row, option]
            trials = self.tolerances.follow(rows.x[index[row]], trials)
            gaps[row, option] = self._gaps(rows, index[row], trials)[0]
        taken_back = gaps[:, self._starts]
        gains = np.nan_to_num(taken_back[:, self._column] - gaps, False, 0, 0, 0)
        gains[is_own] = 0
        return gains, at_base + np.nan_to_num(taken_back - at_base[:, None], False, 0, 0, 0).sum(1)

    def _plans(self, rows: _Rows, index: Array, base: Array, gains: Array, gap: Array) -> Array:
        """The rows to try next, [rows, plans, columns].

        Each plan makes another number of the best changes toward the likeliest rival. The last is
        `base` with its one best change, for where gains do not add up.
        """
        tolerances, each = self.tolerances, np.arange(len(index))
        best = np.maximum.reduceat(gains, self._starts, axis=1)
        outlook = gap - np.sort(best, axis=1)[:, -tolerances.max_changed :].sum(axis=1)
        rival = outlook.argmin(axis=1)
        best, gains = best[each, :, rival], gains[each, :, rival]
        numbers = np.where(gains == best[:, self._column], np.arange(gains.shape[1]), math.inf)
        chosen = np.minimum.reduceat(numbers, self._starts, axis=1).astype(int)
        values = np.take_along_axis(rows.options[index], chosen, axis=1)
        rank = (-best).argsort(axis=1, kind="stable").argsort(axis=1)

        is_now = same(rows.options[index], base[:, self._place])
        now = np.maximum.reduceat(np.where(is_now, gains, -math.inf), self._starts, axis=1)
        more = np.where(np.isfinite(now), best - now, 0)
        is_best = np.arange(len(self._free)) == more.argmax(axis=1)[:, None]
        values = values[:, None].repeat(len(self._sizes) + 1, axis=1)
        values[:, -1] = np.where(is_best, values[:, -1], base[:, self._free])
        return self._assembled(
            rows, index, values, rank[:, None] < np.r_[self._sizes, math.inf][:, None]
        )

    def _assembled(self, rows: _Rows, index: Array, values: Array, is_taken: Array) -> Array:
        """Whole rows [rows, plans, columns] with the taken `values` [rows, plans, free columns]."""
        tolerances, row = self.tolerances, index.repeat(values.shape[1])
        x, plans = rows.x[row], rows.x[row]
        values = np.where(is_taken, values, rows.x[index][:, None, self._free])
        plans[:, self._free] = values.reshape(len(row), -1)
        if self._order != math.inf:
            plans = self._within_the_ball(x, plans, rows.radius[row])
        if tolerances.relations.has_formulas:
            low, high = (np.where(tolerances.is_derived, math.nan, end[row]) for end in rows.ends)
            plans = repaired(tolerances, x, plans, low, high)
        return plans.reshape(len(index), -1, plans.shape[1])

    def _within_the_ball(self, x: Array, y: Array, radius: Array) -> Array:
        """Shrink `y` into an L1 or L2 ball. Numbers share what changes of category leave of it."""
        tolerances, order = self.tolerances, self._order
        costs = tolerances.costs(x, y)
        is_number = ~tolerances.is_listed & ~np.isnan(x - y)
        spent, wanted = (
            (costs**order * m).sum(axis=1, keepdims=True) for m in (~is_number, is_number)
        )
        share = ((radius**order - spent).clip(0) / wanted.clip(1e-300)) ** (1 / order)
        cut = y.clip(*tolerances.ends(x, costs * share * SHORTFALL))
        return np.where(is_number & (share < 1), cut, y)

    def _try(self, rows: _Rows, index: Array, plans: Array) -> Array:
        """Keep each row's first plan that is an example. Returns the least gaps [rows, plans]."""
        row, y = index.repeat(plans.shape[1]), plans.reshape(-1, plans.shape[2])
        gaps, changed, logits = self._gaps(rows, row, y)
        is_allowed = self.tolerances.keeps(rows.x[row], y)
        if self._order != math.inf:
            is_allowed &= self.lengths(rows.batch[row], changed) <= rows.radius[row, 0]
        leads = np.where(is_allowed, gaps.min(axis=1), math.inf)
        flipped = self.rule.flipped(rows.decision[row], self.rule.decide(logits))
        flipped &= (leads < -rows.clearance[row]) | (leads == 0)  # An exact tie is no rounding.
        found, first = np.unique(row[flipped], return_index=True)
        rows.found[found], rows.example[found] = True, changed[flipped][first]
        return leads.reshape(len(index), -1)

    def _gaps(self, rows: _Rows, row: Array, y: Array) -> tuple[Array, Array, Array]:
        """Run the model on changed rows: their gaps, their tensor and their logits."""
        changed = self.tolerances.tensor(rows.batch[row], rows.x[row], y)
        logits = self.logits(changed)
        gaps = self.rule.kind.gaps(rows.origin[row], self.rule.scores(logits))
        return np.where(np.isfinite(logits).all(1, keepdims=True), gaps, math.inf), changed, logits


def _options(tolerances: Tolerances, place: int) -> list[tuple[int, float, float]]:
    """A column's options, its own value first. Each is a share of its range, or else a value."""
    column, (low, high) = tolerances.columns[place], tolerances.span[:, place]
    moves = tolerances.can_move[place]
    shares = _SHARES if moves and column.categories is None else ()
    values = []
    if moves or (column.category_cost, column.missing_cost) != (None, None):
        values = [value for value in column.categories or () if low <= np.float32(value) <= high]
    if shares and column.marker is not None:
        values.append(column.marker)
    if column.missing_cost is not None:
        has_span = column.categories is None and bool(low <= high)
        values += [
            math.nan,
            *[low, (low + high) // 2 if column.integer else (low + high) / 2, high] * has_span,
        ]
    others = [(place, s, 0.0) for s in shares] + [(place, math.nan, value) for value in values]
    return [(place, 0, 0), *others] if others else []
