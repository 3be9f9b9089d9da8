"""What a table's rows say of its columns: ranges, whole numbers, dummies and one-hot groups."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibration.data.dataset import Dataset
from calibration.data.tabular.columns import are_named_as_pixels
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import OneHot
from guard.errors import quote
from guard.tensors import Array

ENOUGH_VALUES = 30  # From fewer, nothing is inferred.
EXACT_WHOLE_NUMBERS = 1 << 24  # In float32, which rows are measured in.
_SEPARATOR = re.compile(r"(?<=.)[_=.:\- ](?=.)", re.DOTALL)
# Independent indicators that should meet this often never do so in one sample of a thousand.
_EXPECTED_OVERLAPS = 7


@dataclass(frozen=True)
class Values:
    """A summary of one column over all rows, in the user's units."""

    low: float
    high: float
    count: int  # Of the values that are not missing.
    has_missing: bool
    whole: bool
    size: float  # The mean of their absolute values.

    @property
    def are_enough(self) -> bool:
        return self.count >= ENOUGH_VALUES

    @property
    def is_binary(self) -> bool:
        """Whether the column holds nothing but 0 and 1. It need not hold both."""
        return self.whole and self.low >= 0 and self.high <= 1

    @property
    def is_dummy(self) -> bool:
        return self.are_enough and self.is_binary and self.low < self.high

    @property
    def is_count(self) -> bool:
        """Whether the column is whole numbers, and not merely too large for float32's fractions."""
        return self.are_enough and self.whole and self.high - self.low < EXACT_WHOLE_NUMBERS


class Survey:
    """Facts about the columns of a dataset with flat rows. Each is read when it is first needed."""

    def __init__(self, preprocessing: Preprocessing, dataset: Dataset) -> None:
        self.preprocessing, self.dataset = preprocessing, dataset
        self.names = list(map(preprocessing.feature_name, range(preprocessing.row_shape[0])))
        self.places = {name: place for place, name in enumerate(self.names)}
        self.vocabularies = dataset.vocabularies or (None,) * len(self.names)

    @cached_property
    def has_defaults(self) -> bool:
        """Whether defaults follow this data: its columns have names, and are no pixels."""
        is_pixels = are_named_as_pixels(self.names) or self.preprocessing.bounds is not None
        return self.preprocessing.columns is not None and not is_pixels

    def rows(self, stored: Array) -> Array:
        """Float64 [rows, columns] in the user's units, with the digits that are measured."""
        rows = self.preprocessing.arrange(stored).astype(np.float64)
        return np.asarray(rows + np.array(self.preprocessing.origin or 0))

    def chunks(self) -> Iterator[Array]:
        return map(self.rows, self.dataset.chunks())

    @cached_property
    def values(self) -> list[Values]:
        low, high = np.full((2, len(self.names)), np.nan)
        counts, sizes, fractions = np.zeros((3, len(self.names)))
        for stored in self.dataset.chunks():
            rows = self.rows(stored)
            low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
            counts += (~np.isnan(rows)).sum(axis=0)
            sizes += np.nansum(np.abs(rows), axis=0)
            # A table is float64 only for a model that reads all those digits.
            sent = stored if self.dataset.columns and stored.dtype == np.float64 else rows
            fractions += (sent > np.floor(sent)).sum(axis=0)
        facts = (low, high, counts.astype(int), counts < len(self.dataset), fractions == 0)
        return list(map(Values, *(each.tolist() for each in (*facts, sizes / counts.clip(1)))))

    def distinct(self, places: Iterable[int]) -> dict[int, tuple[float, ...]]:
        """The values of some columns, in rising order."""
        found: dict[int, Array] = {place: np.empty(0) for place in places}
        for rows in self.chunks() if found else ():
            found = {place: np.union1d(seen, rows[:, place]) for place, seen in found.items()}
        return {place: tuple(seen[~np.isnan(seen)].tolist()) for place, seen in found.items()}

    def is_dummy(self, place: int) -> bool:
        return self.vocabularies[place] is None and self.values[place].is_dummy

    def row_name(self, row: int) -> str:
        """A row's description in an error message, by its line, id or number."""
        if (lines := self.dataset.identifiers.get("line")) is not None:
            return f"line {lines[row]} of the data"
        has_id = self.dataset.ids is not None
        known_by = f"its id is {quote(self.dataset.identifiers['id'][row])}" if has_id else "from 0"
        return f"row {self.dataset.numbers[row]} of the data ({known_by})"

    def ones(self, groups: Sequence[Collection[int]]) -> list[tuple[int, int]]:
        """The fewest and the most columns that are 1 in a row, for each group of places."""
        fewest, most = np.full(len(groups), len(self.names)), np.zeros(len(groups), int)
        for rows in self.chunks() if groups else ():
            is_one = np.ascontiguousarray((rows == 1).T)
            ones = np.array([is_one[list(places)].sum(axis=0) for places in groups])
            fewest, most = np.minimum(fewest, ones.min(axis=1)), np.maximum(most, ones.max(axis=1))
        return list(zip(fewest.tolist(), most.tolist(), strict=True))

    @cached_property
    def groups(self) -> list[OneHot]:
        """The one-hot groups: dummies that share the stem of their names and exclude each other.

        Each is fixed. Dummies of which some rows have none count only if they are so common that
        independent ones would have been 1 together.
        """
        by_stem: dict[str, list[int]] = {}
        for place, values in enumerate(self.values if self.has_defaults else ()):
            is_zero = values.low == values.high == 0 and self.vocabularies[place] is None
            if (self.is_dummy(place) or is_zero) and not values.has_missing:
                for mark in _SEPARATOR.finditer(self.names[place]):
                    by_stem.setdefault(self.names[place][: mark.end()], []).append(place)
        # The same columns go by their longest stem, as in marital_status.
        stems = {
            tuple(places): stem
            for stem, places in sorted(by_stem.items())
            if sum(map(self.is_dummy, places)) > 1
        }
        groups: dict[str, OneHot] = {}
        taken: set[int] = set()
        for (places, stem), (fewest, most) in zip(stems.items(), self.ones([*stems]), strict=True):
            if most == 1 and taken.isdisjoint(places) and (fewest or self._would_meet(places)):
                name = f"{stem}*" if stem[:-1] in self.places or stem[:-1] in groups else stem[:-1]
                groups[name] = OneHot(name, tuple(self.names[n] for n in places), not fewest)
                taken.update(places)
        return sorted(groups.values(), key=lambda group: self.places[group.columns[0]])

    def _would_meet(self, places: Iterable[int]) -> bool:
        """Whether independent indicators, as common as these, would be 1 together in some row."""
        shares = np.array([self.values[place].size for place in places])
        pairs = (shares.sum() ** 2 - (shares**2).sum()) / 2
        return bool(pairs * len(self.dataset) >= _EXPECTED_OVERLAPS)
