"""All that the network's input can become within eps of a row, and linear forms' minima there."""

import math
from dataclasses import dataclass

import numpy as np

from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.networks.discrete import DiscreteChanges, DiscreteTable
from guard.verification.networks.encoding import Encoding
from guard.verification.networks.forms import Forms
from guard.verification.reach import CONVERSION_ERROR, ORDERS, Features, steepest_move

_BISECTIONS = 40


@dataclass(frozen=True)
class Region:
    """Each array has a value for each of the network's inputs. A move is in units of the norm."""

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
        """[inputs, forms]: about where each is lowest. It guides a search, and proves nothing."""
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
        """One at which no more than the budget is spent."""
        if self._power == 1:
            price: Array = self._rate.max(axis=0, initial=0)
        else:
            price = np.linalg.norm(self._rate, axis=0) / 2
        if self._discrete is None:
            return price
        ample: Array = np.maximum(price, (self._change_gain / self._change_share).max(axis=0))
        return ample

    def at(self, price: Array) -> tuple[Array, Array]:
        """Where the whole budget costs `price`: the profit of all, and the share they spend."""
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
    """A threat model, on a network's input."""

    def __init__(
        self, encoding: Encoding, preprocessing: Preprocessing, norm: str, dtype: np.dtype
    ) -> None:
        self._encoding = encoding
        self._features = Features.of(preprocessing, np.float64)
        self._discrete = DiscreteTable(encoding, preprocessing, dtype)
        self._order = ORDERS[norm]
        # The model may cast these to integers, which the network takes to change nothing.
        self._truncated = self._features.whole & (not preprocessing.normalises)

    def around(self, row: Array, eps: float) -> Region | None:
        """For a flat row of the model's input. None if the network is unknown somewhere in it."""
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
