"""The region of a network's input that a table's tolerances allow.

It leaves out the constraints, and lets each derived column move freely within its range, so it may
hold more than they allow.
"""

import math
from collections.abc import Iterator

import numpy as np

from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.networks.discrete import TERMS, DiscreteChanges
from guard.verification.networks.encoding import Encoding
from guard.verification.networks.region import Region, Regions
from guard.verification.reach import CONVERSION_ERROR
from guard.verification.tolerances import Tolerances


class RuledRegions(Regions):
    """`Regions` for a table that `has_rules`, in Linf."""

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
        (least,), (most,), (gaps,) = tolerances.reach(x, np.array([[eps]]), rounded=True)
        moves = tolerances.can_move | tolerances.is_derived
        down, up = (np.fmax(room, 0) * moves for room in (x[0] - least, most - x[0]))
        if (moves & self._encoding.listed).any() or not np.isfinite(down + up).all():
            return None

        data = features.in_data_units(row.astype(np.float64))
        error = np.nan_to_num(features.error(data, 0) + CONVERSION_ERROR * (down + up))
        parts = [
            self._discrete.within(centre, data, error, eps),
            *self._of_groups(x[0], eps),
            *self._of_derived(centre, x[0], least, most, gaps),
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
        self, centre: Array, x: Array, least: Array, most: Array, gaps: Array
    ) -> Iterator[DiscreteChanges]:
        """A derived column vanishes or appears with its parts."""
        features = self._features
        for place in np.flatnonzero(self._tolerances.is_derived & gaps & (least <= most)).tolist():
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
