"""Finding the cells that a range of values meets."""

import math

import numpy as np

from guard.tensors import Array
from guard.verification.trees.forest import Forest

_MANY_VALUES = 2048


class Edges:
    """Ranges are *mirrored*: [2, features, rows] has the negative of each least value, and each
    greatest. Both then grow outward, and one search finds how many cells each has entered.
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
        """The place of the first edge past each end."""
        values = np.fmax(mirrored, -math.inf)  # NaN would sort past every run.
        if values.size < _MANY_VALUES:
            return self._keys.searchsorted(_keys(self._run[:, features], values), "right")
        # Bisecting all at once has no branch to mispredict, which makes it three times as quick.
        place = self._firsts[:, features].repeat(values.shape[2], 2)
        for half in (each[features] for each in self._halves):
            place += half * (values >= self._edges.take(place + half))
        return np.asarray(place + (values >= self._edges.take(place)))

    def as_cells(self, ranks: Array) -> tuple[Array, Array]:
        return self._cells - ranks[0], ranks[1] - (self._cells + 1)


def _keys(run: Array, values: Array) -> Array:
    """Complex numbers sort by their real part first, so one search serves all runs."""
    keys = np.empty(values.shape, np.complex128)
    keys.real, keys.imag = run, values
    return keys
