"""The types and shapes of tensors, in the Open Inference Protocol's terms, and quick checks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guard.errors import GuardError, ShapeError, quote

Array: TypeAlias = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    "UINT8": np.dtype("u1"),
    "UINT16": np.dtype("<u2"),
    "UINT32": np.dtype("<u4"),
    "UINT64": np.dtype("<u8"),
    "INT8": np.dtype("i1"),
    "INT16": np.dtype("<i2"),
    "INT32": np.dtype("<i4"),
    "INT64": np.dtype("<i8"),
    "FP16": np.dtype("<f2"),
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
}
FLOAT32 = DTYPES["FP32"]
# Up to this many values, plain floats are quicker than a call of numpy, above all on cold caches.
FEW_VALUES = 64
_QUICK_TO_COPY = 1 << 16  # In bytes.
TEXT = "BYTES"  # The datatype of text, whose arrays hold `str`.
DATATYPES = {dtype: name for name, dtype in DTYPES.items()} | {np.dtype(object): TEXT}


@dataclass(frozen=True)
class TensorSpec:
    """A named tensor whose first axis counts rows."""

    name: str
    datatype: str
    row_shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.datatype not in DATATYPES.values():
            raise ValueError(f"unknown datatype {quote(self.datatype)}")
        if any(size < 1 for size in self.row_shape):
            raise ValueError(f"impossible shape {quote(self.row_shape)}")

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES.get(self.datatype, np.dtype(object))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def check_shape(self, shape: Sequence[int]) -> None:
        if len(shape) == 0 or shape[0] < 1 or tuple(shape[1:]) != self.row_shape:
            expected = ", ".join(["N", *map(str, self.row_shape)])
            raise ShapeError(
                f"input {self.name!r}: expected shape [{expected}] with N >= 1, "
                f"got {quote(list(shape))}"
            )

    def check_finite(self, batch: Array) -> None:
        if (row := first_non_finite_row(batch)) is not None:
            raise GuardError(
                f"input {self.name!r}: expected finite values, got NaN or infinity in row {row}"
            )

    def coerce(self, batch: Any) -> Array:
        """A Python caller's batch, checked for its shape and converted to this type."""
        array = np.asarray(batch)
        # Integers are most likely raw pixels, which would be scored without complaint, and wrongly.
        if array.dtype.kind != "f":
            raise GuardError(
                f"input {self.name!r}: expected the model's own {self.datatype} tensor, "
                f"got {array.dtype}; prepare(data) converts data to it"
            )
        self.check_shape(array.shape)
        if array.dtype != self.dtype or not array.flags.c_contiguous:
            with np.errstate(over="ignore"):
                array = np.ascontiguousarray(array, dtype=self.dtype)
        return array


def filled(batch: Array, rows: int) -> Array:
    """`batch` with exactly `rows` rows, by repeating its own or cutting it short."""
    return batch if len(batch) == rows else np.resize(batch, (rows, *batch.shape[1:]))


def all_finite(array: Array) -> bool:
    # A finite sum says so sooner, and this is on every request's path.
    if array.size <= FEW_VALUES:
        if math.isfinite(sum(array.ravel().tolist())):
            return True
    elif array.dtype is FLOAT32 and math.isfinite(np.vdot(array, array)):
        return True
    return all_true(np.isfinite(array))


def all_true(mask: Array) -> bool:
    """`mask.all()` for booleans, without the microseconds that numpy takes to start a reduction."""
    return 0 not in mask.tobytes() if mask.size <= _QUICK_TO_COPY else bool(mask.all())


def first_non_finite_row(batch: Array) -> int | None:
    if all_finite(batch):
        return None
    return int(np.isfinite(batch).reshape(len(batch), -1).all(axis=1).argmin())


def as_float32(value: float) -> float:
    """`value` rounded to float32, as numpy rounds it to compare it with a margin."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def softmax(values: Array, axis: int) -> Array:
    """Probabilities along `axis`, from logits."""
    odds = np.exp(values - values.max(axis=axis, keepdims=True))
    return np.asarray(odds / odds.sum(axis=axis, keepdims=True))
