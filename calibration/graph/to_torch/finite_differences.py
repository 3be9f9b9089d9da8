"""The slopes of a function that can only be run, by central differences.

Inputs that share no output are moved together (Curtis, Powell and Reid, 1974). So a function of
each element takes one pair of runs, a local one a few, and only a dense one a pair for each input.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from guard.tensors import Array

# From [rows, ...] to [rows, outputs], in float32. No row depends on another.
RowFunction: TypeAlias = Callable[[Array], Array]

MAX_GROUPS = 1024
_MAX_PATTERN = 1 << 27  # Slices of the input, times outputs.
_TRIALS = 3
_WIDTHS = (1e-3, 4e-3, 0.015, 0.05, 0.15, 0.4, 1)  # Of the input's standard deviation.
_SMOOTH_WIDTH = 0.015
_CONVERGED = 0.1  # By how much a slope may change when its width is doubled.
_GROUPS_FOR_THE_WIDTH = 8


class TooDenseError(ValueError):
    """Raised where one gradient would take too many runs, or too much memory."""


class Differences:
    """Estimates a function's vector-Jacobian products.

    The Jacobian's sparsity and the width of a difference are found once, on the rows of `sample`.
    Each `function` that is given later must have the same structure.
    """

    def __init__(self, function: RowFunction, sample: Array) -> None:
        self._shape = sample.shape[1:]
        self._low = sample.min()
        self._high = sample.max()
        self._spread = float(sample.std()) or 1.0
        self._rng = np.random.default_rng(0)
        self._axes: list[list[tuple[Array, Array]]] | None = None
        if not self._is_elementwise(function, sample):
            self._axes = self._group_each_axis(function, sample)
        self._width = self._choose_width(function, sample)

    @property
    def jumps(self) -> bool:
        """Whether only a wide difference shows a slope."""
        return self._width > _SMOOTH_WIDTH

    def pull_back(self, function: RowFunction, x: Array, gradient: Array) -> Array:
        """The gradient at `x`, from the `gradient` at the function's outputs."""
        total: Array = np.zeros((len(x), math.prod(self._shape)), np.float32)
        for moved, sources in self._groups():
            change, span = self._difference(function, x, moved, self._width)
            change *= gradient
            if sources is None:
                total = change / span
            elif moved.sum() == 1:
                place = moved.argmax()
                total[:, place] = change.sum(axis=1) / span[:, place]
            else:
                (outputs,) = np.nonzero(sources >= 0)
                parts = change[:, outputs] / span[:, sources[outputs]]
                np.add.at(total.T, sources[outputs], parts.T)
        return np.nan_to_num(total, posinf=0, neginf=0).reshape(x.shape)

    def _difference(
        self, function: RowFunction, x: Array, moved: Array, width: float
    ) -> tuple[Array, Array]:
        """The change of the outputs, and that of the inputs, which is infinite in place of 0.

        The inputs stay within the range that was seen, since a table has no entries past its ends.
        """
        step = moved * np.float32(width * self._spread)
        above = np.minimum(x + step, np.maximum(x, self._high))
        below = np.maximum(x - step, np.minimum(x, self._low))
        span = (above - below).reshape(len(x), -1)
        span[span == 0] = np.inf
        with np.errstate(invalid="ignore"):
            return function(above) - function(below), span

    def _groups(self) -> Iterator[tuple[Array, Array | None]]:
        """Inputs that move together, and for each output the one that it depends on, or -1."""
        if self._axes is None:
            yield np.ones(self._shape, bool), None
            return
        for parts in itertools.product(*self._axes):
            members, owners = zip(*parts, strict=True)
            moved = np.zeros(self._shape, bool)
            moved[np.ix_(*members)] = True
            places = np.ravel_multi_index(owners, self._shape, mode="clip")
            yield moved, np.where(np.min(owners, axis=0) < 0, -1, places)

    def _changed(self, function: RowFunction, x: Array, base: Array, moved: Array) -> Array:
        """A mask of the outputs that depend on the `moved` inputs."""
        changed = np.zeros(base.shape[1], bool)
        for _ in range(_TRIALS):
            other = self._rng.uniform(self._low, self._high, x.shape).astype(np.float32)
            changed |= (function(np.where(moved, other, x)) != base).any(axis=0)
        return changed

    def _is_elementwise(self, function: RowFunction, x: Array) -> bool:
        base = function(x)
        if base.size != x.size:
            return False
        halves = self._rng.random((_TRIALS, *self._shape)) < 0.5
        return not any(
            (self._changed(function, x, base, moved) & ~moved.ravel()).any()
            for moved in (*halves, *~halves)
        )

    def _group_each_axis(self, function: RowFunction, x: Array) -> list[list[tuple[Array, Array]]]:
        base = function(x)
        if sum(self._shape) * max(base.shape[1], x[0].size) > _MAX_PATTERN:
            raise TooDenseError
        axes: list[list[tuple[Array, Array]]] = []
        grid: Sequence[Array] = np.indices(self._shape, sparse=True)
        for places in grid:
            reached = [self._changed(function, x, base, places == n) for n in range(places.size)]
            axes.append(_colour(reached))
            if math.prod(map(len, axes)) > MAX_GROUPS:
                raise TooDenseError
        return axes

    def _choose_width(self, function: RowFunction, x: Array) -> float:
        """The narrowest width at which the slopes converge, in standard deviations of the input.

        For a function with steps, that width spans several of them.
        """
        groups = [moved for moved, _ in itertools.islice(self._groups(), _GROUPS_FOR_THE_WIDTH)]

        def slopes(width: float) -> Array:
            changes = [self._difference(function, x, moved, width)[0] for moved in groups]
            found: Array = np.nan_to_num(np.concatenate(changes), posinf=0, neginf=0) / width
            return found

        errors = []
        for width in _WIDTHS:
            narrow, wide = slopes(width), slopes(2 * width)
            size = np.abs(wide).sum()
            errors.append(np.abs(narrow - wide).sum() / size if size else math.inf)
            if errors[-1] < _CONVERGED:
                return width
        return _WIDTHS[-1 - int(np.argmin(errors[::-1]))]


def _colour(reached: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Greedily group the indices that reach no output in common.

    Each group is its indices, and for each output the index that reaches it, or -1.
    """
    members: list[list[int]] = []
    owners: list[Array] = []
    for index, mask in enumerate(reached):
        outputs = np.flatnonzero(mask)
        free = (n for n, owner in enumerate(owners) if (owner[outputs] < 0).all())
        if (number := next(free, len(owners))) == len(owners):
            if number == MAX_GROUPS:
                raise TooDenseError
            members.append([])
            owners.append(np.full(len(mask), -1, np.int32))
        members[number].append(index)
        owners[number][outputs] = index
    return list(zip(map(np.array, members), owners, strict=True))
