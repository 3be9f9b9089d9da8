"""Uncovered rows: those about which the calibration says nothing. They are flagged and counted."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array, TensorSpec, all_finite

# Of a feature's range, or of its unit where a side is open. That is half a level of an 8-bit image,
# and more than a client loses by normalising in float16.
_ROUNDING = 2e-3
_ROUNDINGS_OF_THE_TENSOR = 4
_CATEGORY_ROUNDING = 1e-3  # In data units, where a client normalises the codes.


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

    @property
    def label(self) -> str:
        return self.name.lower()

    def on(self, rows: ArrayLike) -> Array:
        """The reason's code for each row that is true, and 0 for the others."""
        return np.where(rows, np.uint8(self), np.uint8(0))


class Coverage:
    """The values that the model's input can have, if it was made as in calibration."""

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
            return np.broadcast_to(finite, tensor.row_shape).astype(np.float32, order="C")

        if self._bounded:
            self._low = limit(low, -1)
            self._high = limit(high, 1)

        table = preprocessing.table or ()
        gaps = np.array([column.gaps for column in table], bool)
        self._gaps = gaps if gaps.any() else None
        self._categories = Categories(preprocessing, [column.seen for column in table])

    def reasons(self, batch: Array) -> Array | None:
        """One for each row of the model's tensor, or None if all are covered."""
        reasons = self._of_numbers(batch)
        unknown = self._categories.unknown(batch)
        if unknown is None:
            return reasons
        theirs = Reason.UNKNOWN_CATEGORY.on(unknown.any(axis=1))
        return theirs if reasons is None else np.where(reasons, reasons, theirs)

    def _of_numbers(self, batch: Array) -> Array | None:
        if self._bounded:
            inside = batch >= self._low
            inside &= batch <= self._high
            if inside.all():
                return None
        elif all_finite(batch):
            return None
        else:
            inside = np.isfinite(batch)
        missing = np.isnan(batch)
        if self._gaps is not None:
            inside |= missing & self._gaps
            missing &= ~self._gaps
            if inside.all():
                return None
        reasons = Reason.OUT_OF_BOUNDS.on(~inside.reshape(len(batch), -1).all(axis=1))
        reasons[missing.reshape(len(batch), -1).any(axis=1)] = Reason.MISSING_VALUE
        return reasons


class Categories:
    """For each feature, the values in data units that it may have, or None for any."""

    def __init__(
        self, preprocessing: Preprocessing, allowed: Sequence[Sequence[float] | None]
    ) -> None:
        self._preprocessing = preprocessing
        self._allowed = {
            place: np.sort(np.array([*values, np.inf], np.float32))
            for place, values in enumerate(allowed)
            if values is not None
        }
        self._slack = np.float32(_CATEGORY_ROUNDING if preprocessing.normalises else 0)

    def unknown(self, batch: Array, gaps: Sequence[int] = ()) -> Array | None:
        """[rows, features] for the model's tensor, or None if there is none.

        A gap is unknown only in the features at `gaps`.
        """
        if not self._allowed:
            return None
        rows = self._preprocessing.denormalise(batch)
        unknown = np.zeros(rows.shape, bool)
        for place, allowed in self._allowed.items():
            values = rows[:, place]
            next_up = allowed.take(allowed.searchsorted(values - self._slack), mode="clip")
            unknown[:, place] = next_up > values + self._slack
        for place in gaps:
            unknown[:, place] |= np.isnan(rows[:, place])
        return unknown if unknown.any() else None
