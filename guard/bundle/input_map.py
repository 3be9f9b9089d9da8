"""Models that take several inputs. The guard measures and runs them on one batch all the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from guard.bundle.columns import Column, encode_texts
from guard.errors import GuardError
from guard.tensors import DTYPES, TEXT, Array, TensorSpec

ROWS = -1  # In a shape: the number of rows.


@dataclass(frozen=True)
class HeldInput:
    """An input that calibration kept at one value. `value` is None if the model ignores it."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    value: float | None

    def __post_init__(self) -> None:
        if self.datatype not in DTYPES:
            raise ValueError(f"input {self.name!r} has an unknown datatype")

    def filled(self, rows: int) -> Array:
        shape = [rows if size == ROWS else size for size in self.shape]
        return np.full(shape, self.value or 0, DTYPES[self.datatype])


@dataclass(frozen=True)
class InputMap:
    """The inputs that clients send, where they are not just the calibrated one."""

    columns: tuple[str, ...] = ()  # Inputs of shape [rows, 1], which side by side are the batch.
    held: tuple[HeldInput, ...] = ()
    # Those inputs again, where they are not all of the batch's type. Or one of whole numbers.
    typed: tuple[TensorSpec, ...] = ()
    texts: tuple[
        tuple[str, ...] | None, ...
    ] = ()  # For each of those that is text, as in `Column`.

    @property
    def levels(self) -> tuple[int, int] | None:
        """The least and the greatest, where the one input is whole numbers and no table."""
        if len(self.typed) != 1:
            return None
        (part,) = self.typed
        if len(part.row_shape) == 1 and part.dtype.itemsize > 2:
            return None
        limits = np.iinfo(part.dtype)
        return limits.min, limits.max

    def rounded(self, batch: Array) -> Array:
        """To the nearest `levels`, if it has any."""
        return batch if self.levels is None else np.rint(batch).clip(*self.levels)

    def prepared(self, tensor: TensorSpec, batch: Array) -> Array:
        """A normalised batch, in the type that a caller holds it in."""
        dtype = tensor.dtype if self.levels is None else self.typed[0].dtype
        return self.rounded(batch).astype(dtype, copy=False)

    def coerce(self, tensor: TensorSpec, batch: Any) -> Array:
        """A Python caller's batch, which may have the model's own integer type."""
        array = np.asarray(batch)
        is_own = len(self.typed) == 1 and array.dtype == self.typed[0].dtype
        return tensor.coerce(array.astype(tensor.dtype) if is_own else array)

    def parts(self, tensor: TensorSpec) -> list[TensorSpec]:
        """The inputs that carry the rows."""
        alike = [TensorSpec(name, tensor.datatype, (1,)) for name in self.columns]
        return list(self.typed) or alike or [tensor]

    def join(self, tensor: TensorSpec, arrays: Sequence[Array]) -> Array:
        """The batch, from an array for each of the `parts`."""
        if not self.typed:
            return arrays[0] if len(arrays) == 1 else np.hstack(arrays)
        numbers = [
            array if texts is None else encode_texts(array.ravel().tolist(), texts)[:, None]
            for array, texts in zip(arrays, self.texts, strict=True)
        ]
        return np.hstack(numbers, dtype=tensor.dtype)

    def inputs(self, tensor: TensorSpec, batch: Array) -> dict[str, Array]:
        """All that the user's own model takes for this batch, by name."""
        parts = self.parts(tensor)
        arrays = np.hsplit(batch, len(parts)) if self.columns else [batch]
        if self.typed:
            self.check_whole(batch)
            arrays = list(map(_as_sent, arrays, parts, self.texts))
        carried = {part.name: array for part, array in zip(parts, arrays, strict=True)}
        return carried | {each.name: each.filled(len(batch)) for each in self.held}

    def as_one(self, tensor: TensorSpec, batch: Array) -> Array:
        """As one tensor for a client. Several inputs lie side by side: all as text, if one is."""
        if self.columns and not any(texts is not None for texts in self.texts):
            return batch
        inputs = self.inputs(tensor, batch)
        arrays = [inputs[part.name] for part in self.parts(tensor)]
        if len(arrays) == 1:
            return arrays[0]
        return np.hstack([array.astype(str).astype(object) for array in arrays])

    def from_one(self, tensor: TensorSpec, sent: Array) -> Array:
        """The inverse of `as_one`."""
        if not sent.dtype.hasobject:
            return sent
        columns = zip(np.hsplit(sent, len(self.texts)), self.texts, strict=True)
        return self.join(tensor, [c.astype(float) if texts is None else c for c, texts in columns])

    def check_whole(self, batch: Array) -> None:
        """Refuse a batch that an integer input could not hold."""
        for part, values in zip(self.typed, np.hsplit(batch, len(self.typed) or 1), strict=False):
            if part.dtype.kind in "iub":
                wrong = ~np.isfinite(values) | (values != self.rounded(np.trunc(values)))
                if wrong.any():
                    raise GuardError(
                        f"input {part.name!r}: expected whole numbers, got a gap, a fraction or "
                        f"one past {part.datatype} in row {np.argwhere(wrong)[0, 0]}"
                    )


def _as_sent(values: Array, part: TensorSpec, texts: tuple[str, ...] | None) -> Array:
    if part.datatype != TEXT:
        return values.astype(part.dtype)
    column = Column(texts=texts)
    return np.array([[column.text(value)] for value in values.ravel().tolist()], object)
