"""Uncovered rows: those about which the calibration says nothing. They are flagged and counted."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array, TensorSpec, all_finite, all_true
from guard.verification.tolerances import Tolerances

# The slack at a bound, as a share of the feature's range, or of its unit where a side is open.
# That is half a level of an 8-bit image, and more than a client loses by normalising in float16.
_ROUNDING = 2e-3
_ROUNDINGS_OF_THE_TENSOR = 4
_CATEGORY_ROUNDING = 1e-3  # In data units, where a client normalises the codes.
_FEW_ROWS = 128  # Up to here, sets of plain floats are quicker than a search in each column.


class Reason(IntEnum):
    """Why a row is uncovered. In an array of them, 0 is a covered row."""

    OUT_OF_BOUNDS = 1
    MISSING_VALUE = 2
    SHAPE = 3
    HELD_INPUT = 4
    NON_FINITE_LOGITS = 5
    STALE_MODEL = 6
    UNPROBED_VERSION = 7
    UNREADABLE = 8
    UNKNOWN_CATEGORY = 9
    REPLY_MISMATCH = 10
    FRACTION = 11
    BROKEN_RELATION = 12
    UNDEFINED_FORMULA = 13

    @property
    def label(self) -> str:
        return self.name.lower()

    def on(self, rows: ArrayLike) -> Array:
        """The reason's code for each row that is true, and 0 for the others."""
        return np.where(rows, np.uint8(self), np.uint8(0))


# The reasons that lie in a row's own values, which are those that `Coverage` finds.
OF_VALUES = (
    Reason.OUT_OF_BOUNDS,
    Reason.MISSING_VALUE,
    Reason.UNKNOWN_CATEGORY,
    Reason.FRACTION,
    Reason.BROKEN_RELATION,
    Reason.UNDEFINED_FORMULA,
)


class Coverage:
    """Finds the rows whose values are unlike any that calibration allowed for."""

    def __init__(self, tensor: TensorSpec, preprocessing: Preprocessing) -> None:
        low, high = (side.astype(np.float64) for side in preprocessing.limits())
        self._bounded = bool(np.isfinite(low).any() or np.isfinite(high).any())
        mean = preprocessing.centre
        std = preprocessing.broadcast(preprocessing.std)
        unit = std if preprocessing.scale is None else np.array(preprocessing.scale)
        slack = _ROUNDING * np.where(np.isfinite(high - low), high - low, unit)
        precision = np.finfo(np.float16 if tensor.datatype == "FP16" else np.float32)

        def limit(side: Array, outward: int) -> Array:
            normalised = (side + outward * slack - mean) / std
            rounding = _ROUNDINGS_OF_THE_TENSOR * float(precision.eps) * np.abs(normalised)
            finite = (normalised + outward * rounding).clip(precision.min, precision.max)
            # With an axis for rows, numpy need not broadcast it against a lone one.
            return np.broadcast_to(finite, (1, *tensor.row_shape)).astype(np.float32, order="C")

        if self._bounded:
            self._low = limit(low, -1)
            self._high = limit(high, 1)

        table = preprocessing.table or ()
        may_be_missing = np.array([column.has_missing for column in table], bool)
        self._may_be_missing = may_be_missing if may_be_missing.any() else None
        seen = [column.seen for column in table]
        self._categories = Categories(preprocessing, seen) if table else None
        self._whole = np.flatnonzero([column.inferred_integer for column in table])
        self._has_relations = preprocessing.relations is not None
        self._tolerances = None
        if self._has_relations or len(self._whole):
            self._tolerances = Tolerances(preprocessing, tensor.dtype)

    def reasons(self, batch: Array) -> Array | None:
        """Each row's `Reason`, or 0, for the model's tensor. None if all rows are covered."""
        reasons = self._of_numbers(batch)
        if self._categories is None:
            return reasons
        for reason, rows in self._of_a_table(batch, self._categories):
            theirs = reason.on(rows)
            reasons = theirs if reasons is None else np.where(reasons, reasons, theirs)
        return reasons

    def cells(self, batch: Array) -> dict[Reason, Array]:
        """A mask [rows, features] of the cells at fault, for each reason that lies in one cell."""
        missing = np.isnan(batch)
        inside = (
            (self._low <= batch) & (batch <= self._high) if self._bounded else np.isfinite(batch)
        )
        found = {Reason.OUT_OF_BOUNDS: ~inside & ~missing, Reason.MISSING_VALUE: missing}
        if self._may_be_missing is not None:
            found[Reason.MISSING_VALUE] = missing & ~self._may_be_missing
        if self._categories is not None and (cells := self._categories.unknown(batch)) is not None:
            found[Reason.UNKNOWN_CATEGORY] = cells
        if self._tolerances is not None:
            numbers = self._tolerances.rows(batch)[:, self._whole]
            found[Reason.FRACTION] = np.zeros(batch.shape, bool)
            found[Reason.FRACTION][:, self._whole] = numbers > np.floor(numbers)
        return found

    def _of_a_table(
        self, batch: Array, categories: "Categories"
    ) -> Iterator[tuple[Reason, ArrayLike]]:
        """Each reason that some rows have, with those rows."""
        if (unknown := categories.unknown(batch)) is not None:
            yield Reason.UNKNOWN_CATEGORY, unknown.any(axis=1)
        if self._tolerances is None:
            return
        x = self._tolerances.rows(batch)
        numbers = x.take(self._whole, 1)
        if (is_fraction := numbers > np.floor(numbers)).any():
            yield Reason.FRACTION, is_fraction.any(axis=1)
        if self._has_relations:
            broken = self._tolerances.broken(x)
            if (undefined := self._tolerances.undefined(x)).any():
                yield Reason.UNDEFINED_FORMULA, undefined
            if any(rows.any() for rows in broken.values()):
                yield Reason.BROKEN_RELATION, np.any([*broken.values()], axis=0)

    def _of_numbers(self, batch: Array) -> Array | None:
        if self._bounded:
            inside, below_high = self._low <= batch, batch <= self._high
            if all_true(inside) and all_true(below_high):
                return None
            inside &= below_high
        elif all_finite(batch):
            return None
        else:
            inside = np.isfinite(batch)
        missing = np.isnan(batch)
        if self._may_be_missing is not None:
            inside |= missing & self._may_be_missing
            if all_true(inside):
                return None
            missing &= ~self._may_be_missing
        reasons = Reason.OUT_OF_BOUNDS.on(~inside.reshape(len(batch), -1).all(axis=1))
        reasons[missing.reshape(len(batch), -1).any(axis=1)] = Reason.MISSING_VALUE
        return reasons


class Unanswerable:
    """Finds the cells on which a model's own encoder fails: unknown or missing categories."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        table = preprocessing.table or ()
        closed = [each.categories if each.closed else None for each in table]
        self._categories = Categories(preprocessing, closed)
        self._required = [
            place for place, each in enumerate(table) if each.closed and each.vocabulary
        ]

    def cells(self, batch: Array) -> Array | None:
        """A mask [rows, features] of such cells in the model's tensor, or None if it has none."""
        return self._categories.unknown(batch, self._required)


class Categories:
    """Finds unknown categories. `allowed` has each feature's values in data units, or None."""

    def __init__(
        self, preprocessing: Preprocessing, allowed: Sequence[Sequence[float] | None]
    ) -> None:
        listed = {place: values for place, values in enumerate(allowed) if values is not None}
        self._places = np.array([*listed], np.intp)
        self._allowed = [np.sort(np.array([*each, np.inf], np.float32)) for each in listed.values()]
        converts = preprocessing.normalises or preprocessing.origin is not None
        self._preprocessing = preprocessing if converts else None
        self._slack = np.float32(_CATEGORY_ROUNDING if preprocessing.normalises else 0)
        self._sets = [frozenset(each.tolist()) for each in self._allowed]

    def unknown(self, batch: Array, required: Sequence[int] = ()) -> Array | None:
        """A mask [rows, features] of the unknown values in the model's tensor, or None if none is.

        A missing value is unknown only in the `required` features, all of which must have a list.
        """
        if not self._allowed:
            return None
        rows = batch
        if self._preprocessing is not None:
            with np.errstate(all="ignore"):
                rows = self._preprocessing.denormalise(batch)
        columns = rows.take(self._places, 1).T
        if len(rows) <= _FEW_ROWS and all(map(frozenset.issuperset, self._sets, columns.tolist())):
            return None
        with np.errstate(all="ignore"):
            columns = columns.astype(np.float32, order="C")
            lows, highs = columns - self._slack, columns + self._slack
        unknown = np.zeros(rows.shape, bool)
        for place, allowed, low, high in zip(self._places, self._allowed, lows, highs, strict=True):
            unknown[:, place] = allowed.take(allowed.searchsorted(low), mode="clip") > high
        for place in required:
            unknown[:, place] |= np.isnan(rows[:, place])
        return unknown if unknown.any() else None
