"""Maps between a model's own inputs and the one tensor, the batch, that the guard works on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice, starmap
from typing import Any

import numpy as np

from guard.bundle.columns import Column, Vocabulary
from guard.errors import GuardError
from guard.tensors import DTYPES, TEXT, Array, TensorSpec, all_finite, all_true

ROWS = -1  # In a shape: the number of rows.

_Texts = Sequence[tuple[str, ...] | None]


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
    """The inputs that clients send, where they differ from the batch. It is stored as `wiring`."""

    columns: tuple[str, ...] = ()  # Inputs of shape [rows, 1], which side by side are the batch.
    held: tuple[HeldInput, ...] = ()
    # Each input's type and width, where those are not implied: for `columns` of other types than
    # the batch's, for inputs of several columns each, and for a single input of integers.
    typed: tuple[TensorSpec, ...] = ()
    texts: tuple[tuple[str, ...] | None, ...] = ()  # Each column's vocabulary, or None.

    @property
    def is_joined(self) -> bool:
        """Whether the batch is several inputs side by side."""
        return bool(self.columns or self.typed[1:])

    @cached_property
    def levels(self) -> tuple[int, int] | None:
        """The range of the input's type, if the one input is integers and no table. Else None."""
        if len(self.typed) != 1:
            return None
        (part,) = self.typed
        if len(part.row_shape) == 1 and part.dtype.itemsize > 2:
            return None
        limits = np.iinfo(part.dtype)
        return limits.min, limits.max

    def rounded(self, batch: Array) -> Array:
        """`batch` rounded and clipped to the `levels`, if there are any."""
        return batch if self.levels is None else np.rint(batch).clip(*self.levels)

    def prepared(self, tensor: TensorSpec, batch: Array) -> Array:
        """A normalised batch, in the type that a caller holds it in."""
        dtype = tensor.dtype if self.levels is None else self.typed[0].dtype
        return self.rounded(batch).astype(dtype, copy=False)

    def coerce(self, tensor: TensorSpec, batch: Any) -> Array:
        """Check and convert a Python caller's batch, which may have the model's integer type."""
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
        numbers = list(map(_as_numbers, arrays, self._vocabularies))
        return np.concatenate(numbers, axis=1, dtype=tensor.dtype)

    def inputs(self, tensor: TensorSpec, batch: Array) -> dict[str, Array]:
        """All that the user's own model takes for this batch, by name."""
        parts = self.parts(tensor)
        arrays = _split(batch, parts)
        if self.typed:
            self.check_whole(batch)
            arrays = list(map(_as_sent, arrays, parts, self._texts_by_part()))
        carried = {part.name: array for part, array in zip(parts, arrays, strict=True)}
        return carried | {each.name: each.filled(len(batch)) for each in self.held}

    def as_one(self, tensor: TensorSpec, batch: Array) -> Array:
        """The batch as one tensor for a client, with several inputs side by side.

        If one input is text, all become text.
        """
        if self.is_joined and not any(texts is not None for texts in self.texts):
            return batch
        inputs = self.inputs(tensor, batch)
        arrays = [inputs[part.name] for part in self.parts(tensor)]
        if len(arrays) == 1:
            return arrays[0]
        return np.hstack([a if a.dtype.hasobject else a.astype(str).astype(object) for a in arrays])

    def from_one(self, tensor: TensorSpec, sent: Array) -> Array:
        """The inverse of `as_one`."""
        if not sent.dtype.hasobject:
            return sent
        parts = zip(_split(sent, self.typed), self.typed, strict=True)
        return self.join(tensor, [v if p.datatype == TEXT else v.astype(float) for v, p in parts])

    def not_whole(self, batch: Array) -> Array | None:
        """A mask of the values that an integer input could not hold, or None if there are none."""
        if not len(places := self._whole_places):
            return None
        values = batch if len(places) == batch.shape[1] else batch.take(places, 1)
        whole = values == self.rounded(np.trunc(values))
        return None if all_true(whole) and all_finite(values) else ~whole | ~np.isfinite(values)

    def check_whole(self, batch: Array) -> None:
        """Refuse a batch that an integer input could not hold."""
        if (found := self.not_whole(batch)) is None:
            return
        place, row = np.argwhere(found.swapaxes(0, 1))[0, :2]
        part = self._owners[self._whole_places[place]]
        raise GuardError(
            f"input {part.name!r}: expected whole numbers, got NaN, a fraction or "
            f"one past {part.datatype} in row {row}"
        )

    @cached_property
    def _owners(self) -> list[TensorSpec]:
        """For each place along the batch's second axis, the one of `typed` that holds it."""
        return [part for part in self.typed for _ in range(part.row_shape[0])]

    @cached_property
    def _whole_places(self) -> Array:
        return np.flatnonzero([part.dtype.kind in "iub" for part in self._owners])

    @cached_property
    def _vocabularies(self) -> list[list[Vocabulary]]:
        """For each of `typed`: a vocabulary for each column, or none if it holds numbers."""
        return [
            [Vocabulary(each or ()) for each in texts] if texts and texts[0] is not None else []
            for texts in self._texts_by_part()
        ]

    def _texts_by_part(self) -> Iterator[_Texts]:
        texts = iter(self.texts)
        return (tuple(islice(texts, part.row_shape[0])) for part in self.typed)


def _split(batch: Array, parts: Sequence[TensorSpec]) -> list[Array]:
    ends = list(accumulate(part.row_shape[0] for part in parts[:-1]))
    return np.hsplit(batch, ends) if ends else [batch]


def _as_numbers(sent: Array, vocabularies: Sequence[Vocabulary]) -> Array:
    if not vocabularies:
        return sent
    columns = zip(vocabularies, sent.T.tolist(), strict=True)
    return np.array(list(starmap(Vocabulary.encode, columns))).T


def _as_sent(values: Array, part: TensorSpec, texts: _Texts) -> Array:
    if part.datatype != TEXT:
        return values.astype(part.dtype)
    columns = [Column(vocabulary=each) for each in texts]
    return np.array([list(map(Column.text, columns, row)) for row in values.tolist()], object)
