"""A table's discrete perturbations: a change of category, or a value that vanishes or appears."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from guard.bundle.columns import Column
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.networks.network import Encoding

TERMS = 4  # A change within a one-hot group turns two levels off, and two on.
_NO_LEVEL = -1


@dataclass(frozen=True)
class DiscreteChanges:
    """The discrete changes that one row can afford. At most one happens in each column."""

    column: Array
    cost: Array
    places: Array  # [changes, TERMS]: the network's inputs that each alters.
    steps: Array  # [changes, TERMS]: by how much.
    known: bool  # Whether the `Network` still matches the model after every change.

    @classmethod
    def joined(cls, parts: Sequence["DiscreteChanges"]) -> "DiscreteChanges | None":
        if not parts:
            return None
        arrays = zip(*((p.column, p.cost, p.places, p.steps) for p in parts), strict=True)
        column, cost, places, steps = map(np.concatenate, arrays)
        return cls(column, cost, places, steps, all(part.known for part in parts))

    def gains(self, weights: Array) -> Array:
        """[changes, forms]: by how much each lowers forms with these weights on all inputs."""
        gains: Array = -np.einsum("ct,ctf->cf", self.steps, weights[self.places])
        return gains

    def widen(self, centre: Array, low: Array, high: Array) -> None:
        """Widen the box from `low` to `high` in place, to hold `centre` after each change."""
        after = centre[self.places] + self.steps
        np.minimum.at(low, self.places, after)
        np.maximum.at(high, self.places, after)


class DiscreteTable:
    """Lists every value that a column of a table can take by a discrete change."""

    def __init__(self, encoding: Encoding, preprocessing: Preprocessing, dtype: np.dtype) -> None:
        table = preprocessing.table or ()
        low, high = (np.broadcast_to(side, len(encoding.listed)) for side in preprocessing.limits())
        pairs = [
            (place, value)
            for place, column in enumerate(table)
            for value in _destinations(column, low[place], high[place])
        ]
        self._encoding = encoding
        self._column = np.array([place for place, _ in pairs], int)
        self._data = np.array([value for _, value in pairs])
        if not pairs:
            return
        columns = [table[place] for place in self._column]
        self._category_cost = np.array([each.category_cost for each in columns], float)
        self._missing_cost = np.array([each.missing_cost for each in columns], float)
        is_category = np.array([each.categories is not None for each in columns])
        self._scale = (
            np.array(preprocessing.scale or [1.0] * len(table))[self._column] * is_category
        )

        values = as_taken(preprocessing, self._column, self._data, dtype)
        levels = map(encoding.level, self._column, values)
        self._level = np.array([_NO_LEVEL if level is None else level for level in levels])
        is_number = np.isfinite(values) & ~encoding.listed[self._column]
        self._number = np.where(is_number, values, 0)
        self._moves = {n: np.array(c.moves) @ [1, 1j] for n, c in enumerate(table) if c.moves}
        self._known = is_number | (self._level != _NO_LEVEL)

    def within(
        self, centre: Array, data: Array, error: Array, eps: float
    ) -> DiscreteChanges | None:
        """The changes that one row can afford within `eps`, or None if there are none.

        `centre` is the row as the network takes it. `data` is the row in data units, and `error`
        bounds the rounding of that.
        """
        if not len(self._column):
            return None
        now = data[self._column]
        with np.errstate(divide="ignore", invalid="ignore"):  # A cost of NaN forbids the change.
            distance = (np.abs(self._data - now) - error[self._column]) / self._scale
        cost = np.where(np.isnan(self._category_cost), distance, self._category_cost)
        for place, moves in self._moves.items():
            is_near = np.abs(moves.real - data[place]) <= error[place]
            cost[(self._column == place) & ~np.isin(self._data, moves.imag[is_near])] = np.nan
        cost = np.where(np.isnan(now) | np.isnan(self._data), self._missing_cost, cost)
        held = np.flatnonzero(centre[len(data) :])
        level_now = np.full(len(data), _NO_LEVEL)
        level_now[self._encoding.column[held]] = len(data) + held
        stays = (self._level == level_now[self._column]) & (self._number == centre[self._column])
        chosen = (cost <= eps) & (cost > -np.inf) & ~(stays & self._known)
        if not chosen.any():
            return None
        column = self._column[chosen]
        leaves, enters = level_now[column], self._level[chosen]
        # A level that stays as it is, or that there is none of, gets a step of 0.
        off, on = ((level != _NO_LEVEL) & (leaves != enters) for level in (leaves, enters))
        steps = np.column_stack([self._number[chosen] - centre[column], -1.0 * off, on, 0 * column])
        places = np.column_stack([column, leaves, enters, column])
        cost = cost[chosen].clip(1e-9 * eps)
        return DiscreteChanges(column, cost, places, steps, bool(self._known[chosen].all()))


def as_taken(preprocessing: Preprocessing, columns: Array, data: Array, dtype: np.dtype) -> Array:
    """Convert values of these columns of a table from data units to the model's."""
    count = preprocessing.row_shape[0]
    mean, std = (
        np.broadcast_to(values, count)[columns]
        for values in (preprocessing.centre, preprocessing.broadcast(preprocessing.std))
    )
    taken: Array = ((data.astype(np.float32) - mean) / std).astype(dtype)
    return taken


def _destinations(column: Column, low: float, high: float) -> Iterator[float]:
    """The values that a column may change to.

    A linear form is lowest at an end of a span, so the two ends stand for all of it.
    """
    yield from (value for value in column.categories or () if low <= np.float32(value) <= high)
    if column.missing_cost is not None:
        yield math.nan
        if column.categories is None:
            yield from column.span or (low, high)
