"""A table's file, read as blocks of rows in Arrow's memory. Reading it whole joins its blocks.

A block names each of the table's columns by its number, and may lack those that nobody asked for.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from guard.rows.numbers import MISSING_WORDS
from guard.rows.table import Table
from guard.tensors import Array

Block: TypeAlias = Any  # A table of pyarrow, which has no annotations.

PLACE = "place"  # A block's column for `Table.places`.
INDEX = "index"  # The start of the names of its columns for an index of pandas.
_NUMERIC = (
    *(pa.types.is_floating, pa.types.is_integer),
    *(pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null),
)
_MISSING = sorted({case(word) for word in MISSING_WORDS for case in (str, str.upper, str.title)})


@dataclass(frozen=True)
class TableFile:
    """An open text or Parquet table, whose headings, types and row count are already known."""

    rows: int
    blocks: Callable[[Collection[int] | None], Iterator[Block]]  # Takes the columns, or None.
    table: Callable[[Block], Table]
    empty: Block  # A block with all columns and no rows.
    accepted: tuple[str, ...] = ()  # The checks that it failed, and that --accept let pass.
    index: Callable[[Block], Array | None] = lambda _: None  # The ids that pandas gave its rows.
    index_columns: Mapping[str, str] = field(default_factory=dict)  # A block's name for each.
    as_stored: Callable[[Block, str], Any] = lambda block, name: block[name]  # To copy a column.
    # By heading: what pandas noted of the column's type.
    pandas_types: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def whole(self) -> Block:
        return pa.concat_tables([*self.blocks(None)] or [self.empty])

    def tables(self, columns: Collection[int]) -> Iterator[Table]:
        return map(self.table, self.blocks(columns))


class ArrowCells:
    """A block's cells, as `Table` reads them. `categories` gives a column's for the whole file.

    `is_padded` says that the cells are text, with spaces around them that do not count.
    """

    def __init__(
        self,
        block: Block,
        width: int,
        categories: Callable[[int], list[Any] | None] = lambda _: None,
        is_padded: bool = False,
    ) -> None:
        self._block, self._categories, self._is_padded = block, categories, is_padded
        self.shape = (block.num_rows, width)

    def take(self, rows: Array) -> Self:
        return type(self)(self._block.take(rows), self.shape[1], self._categories, self._is_padded)

    def is_numeric(self, column: int) -> bool:
        kind = self._block.schema.field(str(column)).type
        return any(fits(kind) for fits in _NUMERIC)

    def numbers(self, columns: Sequence[int]) -> Array:
        return np.column_stack([_in_numpy(self._column(column)) for column in columns])

    def plain_numbers(self, column: int, mark: str) -> Array | None:
        cells = self._column(column)
        if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
            return None
        if mark != "." and pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        if (numbers := _as_floats(cells, mark)) is not None:
            return numbers
        return _as_floats(pc.if_else(pc.is_in(cells, pa.array(_MISSING)), None, cells), mark)

    def values(self, column: int) -> list[Any]:
        values: list[Any] = self._column(column).to_pylist()
        return values

    def categories(self, column: int) -> list[Any] | None:
        return self._categories(column)

    def _column(self, column: int) -> Any:
        cells = self._block[str(column)]
        if pa.types.is_dictionary(cells.type):
            return cells.cast(cells.type.value_type)
        return pc.utf8_trim_whitespace(cells) if self._is_padded else cells


def _in_numpy(cells: Any) -> Array:
    """A numeric Arrow column as a numpy array, with NaN for a null."""
    if pa.types.is_decimal(cells.type):  # Arrow's own conversion may miss the nearest float.
        cells = cells.cast(pa.string())
    if not (pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)):
        cells = cells.cast(pa.float64())
    return np.asarray(cells.to_numpy())


def _as_floats(cells: Any, mark: str) -> Array | None:
    """Text cells as float64, or None unless each is null or a plain number.

    A cell that Arrow reads as NaN gives None too, since Arrow accepts more spellings than we do.
    """
    try:
        numbers = (pc.replace_substring(cells, ",", ".") if mark == "," else cells).cast("float64")
    except pa.ArrowInvalid:
        return None
    return None if pc.any(pc.is_nan(numbers)).as_py() else np.asarray(numbers.to_numpy())


def chosen_rows(blocks: Iterable[Block], count: int, sample: Array | None) -> Iterator[Block]:
    """Yield blocks of the rows with the sorted numbers in `sample`, or else the first `count`."""
    start, end = 0, count if sample is None else sample[-1] + 1
    for block in blocks:
        if sample is None:
            yield block.slice(0, end - start)
        else:
            low, high = sample.searchsorted([start, start + block.num_rows])
            yield block.take(sample[low:high] - start)
        if (start := start + block.num_rows) >= end:
            return


def in_size(blocks: Iterable[Block], size: int) -> Iterator[Block]:
    """Regroup blocks into blocks of `size` rows. The last may have fewer."""
    held, count = [], 0
    for block in blocks:
        if block.num_rows:
            held.append(block)
            count += block.num_rows
        while count >= size:
            joined = pa.concat_tables(held)
            yield joined.slice(0, size)
            count -= size
            held = [joined.slice(size)] if count else []
    if count:
        yield pa.concat_tables(held)
