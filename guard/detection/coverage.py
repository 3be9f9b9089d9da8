"""Uncovered rows: those about which the calibration says nothing. They are flagged and counted."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array, TensorSpec, all_finite

# Of a feature's range, or of its unit where a side is open. That is half a level of an 8-bit image,
# and more than a client loses by normalising in float16.
_ROUNDING = 2e-3
_ROUNDINGS_OF_THE_TENSOR = 4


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

    @property
    def label(self) -> str:
        return self.name.lower()

    def on(self, rows: ArrayLike) -> Array:
        """This reason for each row that is true."""
        return np.where(rows, np.uint8(self), np.uint8(0))


class Coverage:
    """The values that the model's input can have, if it was made as in calibration."""

    def __init__(self, tensor: TensorSpec, preprocessing: Preprocessing) -> None:
        low, high = (side.astype(np.float64) for side in preprocessing.limits())
        self._bounded = bool(np.isfinite(low).any() or np.isfinite(high).any())
        mean = preprocessing.broadcast(preprocessing.mean)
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

    def reasons(self, batch: Array) -> Array | None:
        """One for each row of the model's tensor, or None if all are covered."""
        if self._bounded:
            inside = batch >= self._low
            inside &= batch <= self._high
            if inside.all():
                return None
        elif all_finite(batch):
            return None
        else:
            inside = np.isfinite(batch)
        reasons = Reason.OUT_OF_BOUNDS.on(~inside.reshape(len(batch), -1).all(axis=1))
        reasons[np.isnan(batch).reshape(len(batch), -1).any(axis=1)] = Reason.MISSING_VALUE
        return reasons
