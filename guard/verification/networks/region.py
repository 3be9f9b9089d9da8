"""The set of a network's inputs within eps of a row, and the minima of linear forms over it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.networks.discrete import TERMS, DiscreteChanges, DiscreteTable
from guard.verification.networks.layers import Forms
from guard.verification.networks.network import Encoding
from guard.verification.perturbations import CONVERSION_ERROR, ORDERS, FeatureLimits, steepest_move
from guard.verification.tolerances import Tolerances

_BISECTIONS = 40


@dataclass(frozen=True)
class Region:
    """The inputs within eps of one row.

    Each array has a value for each of the network's inputs. A move is in units of the norm.
    """

    centre: Array
    unit: Array  # What a move of 1 adds.
    down: Array  # The longest moves.
    up: Array
    error: Array  # What rounding may add on top.
    discrete: DiscreteChanges | None
    eps: float
    order: float
    # In Linf: the inputs that count as changes, and how many of them may change, if not all.
    limit: tuple[Array, int] | None = None

    @property
    def is_box(self) -> bool:
        return self.order == math.inf and self.discrete is None and self.limit is None

    def box(self) -> tuple[Array, Array]:
        ends = (self.centre - self.down * self.unit, self.centre + self.up * self.unit)
        low, high = np.minimum(*ends), np.maximum(*ends)
        if self.discrete is not None:
            self.discrete.widen(self.centre, low, high)
        return low - self.error, high + self.error

    def lowest(self, forms: Forms, tight: bool = False) -> Array:
        """A lower bound for each form, which in Linf is its minimum.

        In L2 and L1, a price on the budget lets each feature choose alone, and any price gives a
        bound (Lagrangian duality). `tight` finds the best one, which is exact for continuous
        features. Otherwise it is as good as the box, and as the dual norm.
        """
        places, weights = forms
        if self.is_box:
            middle = self.centre + (self.up - self.down) * self.unit / 2
            radius = (self.up + self.down) * np.abs(self.unit) / 2 + self.error
            in_box: Array = middle[places] @ weights - radius[places] @ np.abs(weights)
            return in_box
        start: Array = self.centre[places] @ weights - self.error[places] @ np.abs(weights)
        choices = _Choices(self, forms)
        fall, _ = choices.at(np.zeros(weights.shape[1]))
        if self.order == math.inf:
            return start - fall
        low, high = np.zeros_like(fall), choices.ample_price()
        price = high
        for _ in range(_BISECTIONS if tight else 1):
            profit, spent = choices.at(price)
            fall = np.minimum(fall, profit + price)
            low = np.where(spent > 1, price, low)
            high = np.where(spent > 1, high, price)
            price = (low + high) / 2
        return start - fall

    def corner(self, forms: Forms) -> Array:
        """[inputs, forms]: about where each form is lowest. It only guides a search."""
        slope = forms.spread(len(self.centre)) * self.unit[:, None]
        room = np.where(slope > 0, self.down[:, None], self.up[:, None])
        move = steepest_move(np.abs(slope).T, room.T, self.eps, self.order).T
        corner: Array = self.centre[:, None] - np.sign(slope) * move * self.unit[:, None]
        return corner


class _Choices:
    """By how much each feature can lower each form, and what share of the budget that takes."""

    def __init__(self, region: Region, forms: Forms) -> None:
        places, weights = forms
        self._discrete = region.discrete
        self._power = 1.0 if region.order == math.inf else region.order
        if self._discrete is not None:
            places, weights = np.arange(len(region.centre)), forms.spread(len(region.centre))
            self._change_gain = self._discrete.gains(weights)
            self._change_share = (self._discrete.cost[:, None] / region.eps) ** self._power
        self._limit = region.limit and (region.limit[0][places], region.limit[1])
        slope = weights * region.unit[places, None]
        self._room = np.where(slope > 0, region.down[places, None], region.up[places, None])
        self._room /= region.eps
        self._rate = np.abs(slope) * region.eps * (self._room > 0)

    def ample_price(self) -> Array:
        """For each form, a price at which the features spend no more than the budget."""
        if self._power == 1:
            price: Array = self._rate.max(axis=0, initial=0)
        else:
            price = np.linalg.norm(self._rate, axis=0) / 2
        if self._discrete is None:
            return price
        ample: Array = np.maximum(price, (self._change_gain / self._change_share).max(axis=0))
        return ample

    def at(self, price: Array) -> tuple[Array, Array]:
        """The features' total profit and the share that they spend, at this `price`."""
        if self._power == 1:
            move = self._room * (self._rate > price)
        else:
            move = np.minimum(self._room, self._rate / np.maximum(2 * price, 1e-200))
        share = move**self._power
        profit = self._rate * move - price * share
        if self._discrete is not None:
            column = self._discrete.column
            theirs = self._change_gain - price * self._change_share
            np.maximum.at(profit, column, theirs)
            change, form = np.nonzero(theirs == profit[column])
            share[column[change], form] = self._change_share[change, 0]
        if self._limit is not None:
            is_counted, most = self._limit
            profit = np.vstack([np.sort(profit[is_counted], axis=0)[-most:], profit[~is_counted]])
        return profit.sum(axis=0), share.sum(axis=0)


class Regions:
    """Makes the `Region` around each row, for a threat model that is a norm's ball."""

    def __init__(
        self, encoding: Encoding, preprocessing: Preprocessing, norm: str, dtype: np.dtype
    ) -> None:
        self._encoding = encoding
        self._features = FeatureLimits.of(preprocessing, np.float64)
        self._discrete = DiscreteTable(encoding, preprocessing, dtype)
        self._order = ORDERS[norm]
        # The model may cast these to integers, which the network takes to change nothing.
        self._truncated = self._features.whole & (not preprocessing.normalises)

    def around(self, row: Array, eps: float) -> Region | None:
        """The region around a flat row, or None if the network does not model all of it."""
        features = self._features
        centre = self._encoding.encode(row)
        if centre is None or (row[self._truncated] % 1 > 0).any():
            return None
        eps = max(eps, 1e-30) * (1 + CONVERSION_ERROR)  # Others measure lengths in float32.
        data = features.in_data_units(row.astype(np.float64))
        error = np.nan_to_num(features.error(data, eps))
        discrete = self._discrete.within(centre, data, error, eps)
        down, up = (
            np.where(features.whole, np.floor(room + error), room)
            for room in features.room(data, eps)
        )
        moves = features.scale > 0
        if (discrete is not None and not discrete.known) or (moves & self._encoding.listed).any():
            return None

        def padded(values: Array) -> Array:
            return np.concatenate([values, np.zeros(len(centre) - len(values))])

        per_scale = moves / np.where(moves, features.scale, 1)
        return Region(
            centre,
            padded(features.scale / features.std),
            padded(down * per_scale),
            padded(up * per_scale),
            padded(error * moves / np.abs(features.std)),
            discrete,
            eps,
            self._order,
        )


class ToleranceRegions(Regions):
    """`Regions` for a table whose tolerances go beyond plain amounts, in Linf.

    A range ends on a step, only the allowed moves count, and a one-hot group turns one column off
    and another on. Under `max_changed`, only the best few columns count. The constraints are left
    out, and each derived column moves freely within its range, so with formulas a region may hold
    more than the tolerances allow.
    """

    def __init__(
        self, encoding: Encoding, preprocessing: Preprocessing, norm: str, dtype: np.dtype
    ) -> None:
        super().__init__(encoding, preprocessing, norm, dtype)
        self._tolerances = tolerances = Tolerances(preprocessing, dtype)
        self._limit = None
        if (most := tolerances.relations.max_changed) is not None:
            self._limit = ~np.pad(tolerances.is_derived, (0, len(encoding.column))), most
        # For each group: the levels of 0 and 1 in each of its columns, or NaN where there is none.
        self._switches = []
        for _, members in tolerances.groups:
            values = preprocessing.normalise(np.indices((2, len(encoding.listed)), np.float32)[0])
            levels = [[encoding.level(n, v) for v in values[:, n].astype(dtype)] for n in members]
            self._switches.append(np.array(levels, float))

    def around(self, row: Array, eps: float) -> Region | None:
        tolerances, features = self._tolerances, self._features
        centre, x = self._encoding.encode(row), tolerances.rows(row[None])
        if centre is None or not tolerances.covers(x)[0]:
            return None
        eps = max(eps, 1e-30) * (1 + CONVERSION_ERROR)
        (least,), (most,), (missing,) = tolerances.bounding_box(x, np.array([[eps]]), rounded=True)
        moves = tolerances.can_move | tolerances.is_derived
        down, up = (np.fmax(room, 0) * moves for room in (x[0] - least, most - x[0]))
        if (moves & self._encoding.listed).any() or not np.isfinite(down + up).all():
            return None

        data = features.in_data_units(row.astype(np.float64))
        error = np.nan_to_num(features.error(data, 0) + CONVERSION_ERROR * (down + up))
        parts = [
            self._discrete.within(centre, data, error, eps),
            *self._of_groups(x[0], eps),
            *self._of_derived(centre, x[0], least, most, missing),
        ]
        discrete = DiscreteChanges.joined([part for part in parts if part is not None])
        if discrete is not None and not discrete.known:
            return None
        sizes = (1 / features.std, down, up, error * (down + up > 0) / np.abs(features.std))
        unit, down, up, error = (np.pad(each, (0, len(centre) - len(row))) for each in sizes)
        return Region(centre, unit, down, up, error, discrete, eps, math.inf, self._limit)

    def _of_groups(self, x: Array, eps: float) -> Iterator[DiscreteChanges]:
        for (group, members), switches in zip(self._tolerances.groups, self._switches, strict=True):
            place, numbers = np.array(members[:1]), np.arange(len(group.labels), dtype=float)
            costs = self._tolerances.costs(x[place], numbers[:, None], place)[:, 0]
            if len(others := np.flatnonzero((costs > 0) & (costs <= eps))):
                own = np.full_like(others, x[members[0]])
                levels = np.vstack([np.nan_to_num(switches), [0, 0]]).astype(int)
                # The category that has no column switches nothing.
                off, on = (each[:, None] < len(members) for each in (own, others))
                yield DiscreteChanges(
                    place.repeat(len(others)),
                    costs[others],
                    np.hstack([levels[own], levels[others]]),
                    np.hstack([off * [1.0, -1.0], on * [-1.0, 1.0]]),
                    not np.isnan(switches).any() and self._encoding.listed[members].all().item(),
                )

    def _of_derived(
        self, centre: Array, x: Array, least: Array, most: Array, missing: Array
    ) -> Iterator[DiscreteChanges]:
        """The changes in which a derived column vanishes or appears with its parts."""
        features = self._features
        for place in np.flatnonzero(
            self._tolerances.is_derived & missing & (least <= most)
        ).tolist():
            level = self._encoding.level(place, math.nan)
            if np.isnan(x[place]):
                ends = np.array([least[place], most[place]]) - self._tolerances.origin[place]
                numbers, switch = (ends - features.mean[place]) / features.std[place], -1
            else:
                numbers, switch = -centre[place : place + 1], 1
            places, steps = np.full((len(numbers), TERMS), place), np.zeros((len(numbers), TERMS))
            places[:, 1], steps[:, 0], steps[:, 1] = level or 0, numbers, switch
            is_known = level is not None and bool(np.isfinite(numbers).all())
            yield DiscreteChanges(places[:, 0], np.ones(len(numbers)), places, steps, is_known)
