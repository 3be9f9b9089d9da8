"""A table's cells, wherever they are held: in a frame of any library, or in numpy arrays."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from guard.tensors import Array

if TYPE_CHECKING:
    from narwhals.stable.v2 import DataFrame


class Cells(Protocol):
    """A table's cells, whose columns are addressed by their number."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def take(self, rows: Array) -> Self: ...

    def is_numeric(self, column: int) -> bool:
        """Whether the column has a numeric type, so that `numbers` can read it."""

    def numbers(self, columns: Sequence[int]) -> Array:
        """The cells of `columns` as [rows, columns] of one type, with NaN for a missing value."""

    def plain_numbers(self, column: int, mark: str) -> Array | None:
        """A column of text as float64, or None unless each cell is missing or quick to parse.

        `mark` is the decimal mark, or empty if no cell may have one.
        """

    def values(self, column: int) -> list[Any]:
        """A column's cells as Python objects, with None for a missing value."""

    def categories(self, column: int) -> list[Any] | None:
        """A categorical column's values in the order of their codes, or None for another type."""


class FrameCells:
    """The cells of a frame of pandas, Polars or Arrow, or of any other that narwhals knows."""

    def __init__(self, frame: "DataFrame[Any]") -> None:
        self._frame = frame
        self.shape = frame.shape

    @cached_property
    def _types(self) -> list[Any]:
        return self._frame.schema.dtypes()

    def take(self, rows: Array) -> Self:
        return type(self)(self._frame[rows])

    def is_numeric(self, column: int) -> bool:
        return bool(self._types[column].is_float() or self._types[column].is_integer())

    def numbers(self, columns: Sequence[int]) -> Array:
        is_whole_frame = list(columns) == list(range(self.shape[1]))
        return (self._frame if is_whole_frame else self._frame[:, list(columns)]).to_numpy()

    def plain_numbers(self, column: int, mark: str) -> None:
        return None

    def values(self, column: int) -> list[Any]:
        series = self._frame[:, column]
        values: list[Any] = series.to_list()
        for row in np.flatnonzero(series.is_null().to_numpy()).tolist():
            values[row] = None
        return values

    def categories(self, column: int) -> list[Any] | None:
        import narwhals.stable.v2 as nw

        if self._types[column] not in (nw.Categorical, nw.Enum):
            return None
        return self._frame[:, column].cat.get_categories().to_list()


class ArrayCells:
    """The cells of one numpy array for each column."""

    def __init__(self, columns: Sequence[Array]) -> None:
        self._columns = columns
        self.shape = (len(columns[0]) if columns else 0, len(columns))

    def take(self, rows: Array) -> Self:
        return type(self)([column[rows] for column in self._columns])

    def is_numeric(self, column: int) -> bool:
        return self._columns[column].dtype.kind in "fiub"

    def numbers(self, columns: Sequence[int]) -> Array:
        return np.column_stack([self._columns[column] for column in columns])

    def plain_numbers(self, column: int, mark: str) -> None:
        return None

    def values(self, column: int) -> list[Any]:
        values = self._columns[column].tolist()
        return [each.decode(errors="replace") if type(each) is bytes else each for each in values]

    def categories(self, column: int) -> None:
        return None
