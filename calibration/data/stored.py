"""Rows that are read lazily, since they may be too many for memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from guard.bundle.preprocessing import AS_THEY_ARE
from guard.rows.arrays import check_rows, in_units
from guard.rows.images import ImageSource
from guard.tensors import Array

# As float32 this is 2 MiB: half of the message size that gRPC servers accept by default.
_CHUNK_VALUES = 1 << 19
_CHUNK_ROWS = 4096


def rows_in_a_chunk(values_in_a_row: int) -> int:
    return min(_CHUNK_ROWS, max(1, _CHUNK_VALUES // values_in_a_row))


@dataclass(frozen=True)
class StoredRows:
    """A lazy array [rows, ...], which reads only the rows that are asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Array], Array]  # From row numbers to a copy of those rows.
    white: int | None = None  # For pixels that are floats here: the level that was read as 1.
    source: Callable[[int], ImageSource] | None = None  # A row's image, before its resize and crop.

    @classmethod
    def of(cls, array: Array) -> Self:
        check_rows(array)
        return cls(array.shape, array.dtype, array.__getitem__)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | Array) -> Array:
        return self.read(
            np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        )

    def in_units(self, white: int | None) -> Self:
        """These rows in the units of a bundle with that `white`, still unread."""
        dtype = in_units(np.zeros(1, self.dtype), white).dtype
        if white is None or dtype == self.dtype:
            return self
        return replace(
            self,
            dtype=dtype,
            read=lambda some: in_units(self.read(some), white),
            white=white if white > AS_THEY_ARE else None,
        )

    def take(self, index: Array) -> Self:
        """The rows at `index`, still unread."""
        shape = (len(index), *self.shape[1:])
        taken = replace(self, shape=shape, read=lambda some: self.read(index[some]))
        if (source := self.source) is None:
            return taken
        return replace(taken, source=lambda row: source(int(index[row])))

    def chunks(self) -> Iterator[Array]:
        """All rows, in pieces small enough to convert or to send."""
        step = rows_in_a_chunk(math.prod(self.shape[1:]))
        return (self[start : start + step] for start in range(0, len(self), step))
