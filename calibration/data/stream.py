"""Reading data of any size as a stream of chunks, for `guard score` and `guard predict`.

A row that cannot be read is marked with a `Fault`, and the run goes on. Once a fault is in more
than its tolerated share of the rows, the data is wrong as a whole, and `FaultCounts` stops the run.

The chunks depend on the data alone, so the output is the same for any number of workers. A text
file is read more than once, since its encoding, its rows of totals and its decimal mark are decided
for the whole file before any row is scored.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from calibration.data.dataset import TableOnDisk, check_flags, open_path, resized
from calibration.data.reading import Reading, Source, as_name, text_array
from calibration.data.stored import rows_in_a_chunk
from calibration.data.tabular.columns import (
    Roles,
    find_roles,
    may_be_pixels,
    naming_the_encoding,
    no_rows,
    read_ids,
)
from calibration.data.tabular.number_format import are_whole, decimal_mark, stored_type
from guard.bundle.preprocessing import WHITE
from guard.errors import GuardError, needs_extra, one_line
from guard.rows.arrays import in_units
from guard.rows.features import Flaw, Flawed, read_features
from guard.rows.images import ImageSource
from guard.rows.table import Table
from guard.tensors import Array

log = logging.getLogger(__name__)

# Even a few thousand rows come in several chunks, so that a slow model's are shared among cores.
_FEWEST_CHUNKS, _FEWEST_ROWS = 16, 256
_MOST_IMAGES = 32
# Each flaw's reason in a score file, and the share of rows that may have it in one column. Cells
# with the other decimal mark suggest that their neighbours are misread too, so few are tolerated.
_FLAWS = {
    Flaw.SHORT_LINE: ("short_line", 0.5),
    Flaw.LONG_LINE: ("long_line", 0.5),
    Flaw.NO_NUMBER: ("not_a_number", 0.5),
    Flaw.OTHER_MARK: ("not_a_number", 0.01),
}
_MOST_WARNINGS = 5


class Fault(NamedTuple):
    """Rows of one chunk that cannot be judged, for one cause."""

    reason: str  # For the score file's column of that name.
    rows: Array  # Their places in the chunk.
    message: str  # The cause and the remedy, for the first of them.
    tolerated: float = 0.5  # The share of all rows that may have this fault.
    cause: Hashable = None  # Tells apart faults with the same reason, such as by their column.


class FaultCounts:
    """Counts the rows with each fault, over a run on that many `rows`."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._counts = Counter[Hashable]()
        self._messages: dict[Hashable, str] = {}

    def add(self, faults: Iterable[Fault]) -> None:
        """Count faults, and raise `GuardError` if one passes its share. One row never does."""
        for fault in faults:
            key = fault.reason, fault.cause
            message = self._messages.setdefault(key, fault.message)
            self._counts[key] += len(fault.rows)
            if (count := self._counts[key]) > max(1, fault.tolerated * self._rows):
                raise GuardError(f"{message} (at least {count:,} of {self._rows:,} rows are so)")

    def warn(self) -> None:
        """Log a warning for each of the commonest faults, with the place of its first row."""
        for key, count in self._counts.most_common(_MOST_WARNINGS):
            rows = "1 row is" if count == 1 else f"{count:,} rows are"
            log.warning("%s uncovered for this: %s.", rows, one_line(self._messages[key]))


@dataclass(frozen=True)
class Rows:
    """Consecutive rows for the model, in a form that can be sent to another process."""

    values: Array | dict[int, ImageSource]  # As they are stored, or images by their row's number.
    is_resized: bool = False
    faults: list[Fault] = field(default_factory=list)  # The values of those rows mean nothing.

    def __len__(self) -> int:
        return len(self.values)

    def without_paths(self) -> Self:
        """A copy to send to another machine, with each image file's bytes in place of its path."""
        if not isinstance(self.values, dict):
            return self
        return replace(self, values={n: _content(each) for n, each in self.values.items()})


class Chunk(NamedTuple):
    """Some rows for the model, with the columns that pass straight to the output."""

    rows: Rows
    identifiers: Mapping[str, Array]  # As in `Dataset`.
    kept: Mapping[str, Any]  # The columns of --keep-columns as Arrow arrays, by heading.


class Stream(NamedTuple):
    """The number of rows to score, and an iterator over their chunks."""

    rows: int
    chunks: Iterator[Chunk]  # Their sizes depend on the data alone.
    pandas_types: Mapping[str, Mapping[str, Any]] = {}  # As in `TableFile`.


@dataclass(frozen=True)
class _Selection:
    """The rows that --limit or --sample leave, and how many make a chunk."""

    count: int
    sample: Array | None
    size: int

    @classmethod
    def of(cls, rows: int, limit: int | None, reading: Reading, may_sample: bool) -> Self:
        count = min(limit or reading.sample or rows, rows)
        size = min(
            rows_in_a_chunk(reading.features or 1), max(_FEWEST_ROWS, count // _FEWEST_CHUNKS)
        )
        return cls(count, reading.sampled(rows) if may_sample else None, size)

    def numbers(self) -> Iterator[Array]:
        """Yield each chunk's row numbers in DATA."""
        for start in range(0, self.count, self.size):
            places = np.arange(start, min(start + self.size, self.count))
            yield places if self.sample is None else self.sample[places]


class _Piece(NamedTuple):
    """One chunk of a table."""

    table: Table
    index_ids: Callable[[], Array | None]
    kept: Callable[[], dict[str, Any]]


def open_stream(path: Path, limit: int | None, reading: Reading) -> Stream:
    """Open DATA as a stream of all its rows, the first `limit`, or the sample of `reading`.

    `reading` comes from `Reading.for_bundle`.
    """
    reading = replace(reading, marks_bad_rows=True, takes_missing=True)
    found = open_path(path, reading, limit or reading.sample)
    if isinstance(found, TableOnDisk):
        check_flags(reading, is_table=True, is_capture=False)
        return _of_file(path, found, limit, reading)
    check_flags(reading, found.is_table, found.capture is not None)
    # A capture's rows are shuffled already, so its first ones are a sample.
    selection = _Selection.of(found.rows, limit, reading, may_sample=found.capture is None)
    if found.table is not None:
        return _of_table(found.table, found.ids, selection, reading)
    if found.images is not None:
        most = _MOST_IMAGES
    else:  # Images may be stored far larger than the model takes them.
        most = rows_in_a_chunk(math.prod(found.take(np.arange(1)).x.shape[1:]))
    selection = replace(selection, size=min(selection.size, most))
    chunks = (_chunk(found, numbers, selection, reading) for numbers in selection.numbers())
    return Stream(selection.count, chunks)


def _chunk(source: Source, numbers: Array, selection: _Selection, reading: Reading) -> Chunk:
    ids = None
    if source.images is not None:
        rows = Rows({number: source.images[number] for number in numbers.tolist()})
        if source.ids is not None:
            ids = text_array(as_name(source.ids[number]) for number in numbers.tolist())
    else:
        part = source.take(numbers)
        x, resize_crop = resized(part.x, source, reading)
        rows, ids = Rows(x[:], resize_crop is not None), part.ids
    places = {} if selection.sample is None else {"row": numbers}
    return Chunk(rows, places if ids is None else {"id": ids}, {})


def _of_file(path: Path, found: TableOnDisk, limit: int | None, reading: Reading) -> Stream:
    """A stream over a text file or Parquet parts, which reads only the columns that it needs."""
    with needs_extra("data"):
        from calibration.data.tabular.blocks import chosen_rows, in_size
        from calibration.data.tabular.parquet import open_parquet
        from calibration.data.tabular.text import open_text

    file = open_text(path, reading) if found.parts is None else open_parquet(path, found.parts)
    empty = file.table(file.empty)
    if not file.rows:
        raise no_rows(empty)
    selection = _Selection.of(file.rows, limit, reading, may_sample=True)
    of_index = {n: file.index_columns[n] for n in reading.keep_columns if n in file.index_columns}
    others = tuple(name for name in reading.keep_columns if name not in of_index)
    roles = find_roles(empty, replace(reading, keep_columns=others), file.tables)
    is_index_kept = len(file.index_columns) == 1 and any(map(_stands_for_ids, of_index))
    keys = of_index | {empty.headings[number]: str(number) for number in roles.kept}

    def piece(block: Any) -> _Piece:
        return _Piece(
            file.table(block),
            lambda: None if is_index_kept else file.index(block),
            lambda: {name: file.as_stored(block, key) for name, key in keys.items()},
        )

    def pieces(columns: Collection[int]) -> Iterator[_Piece]:
        blocks = chosen_rows(file.blocks(columns), selection.count, selection.sample)
        return map(piece, in_size(blocks, selection.size))

    chunks = _table_chunks(empty, pieces, roles, selection, reading)
    return Stream(selection.count, chunks, file.pandas_types)


def _of_table(table: Table, index: Any, selection: _Selection, reading: Reading) -> Stream:
    """A stream over a table in memory: a structured array, or inputs that were kept for review."""
    roles = find_roles(table, reading, lambda _: [table])
    kept = {table.headings[number]: _in_arrow(table, number) for number in roles.kept}

    def piece(rows: Array) -> _Piece:
        return _Piece(
            table.take(rows),
            lambda: None if index is None else index[rows],
            lambda: {name: column.take(rows) for name, column in kept.items()},
        )

    empty = table.take(np.arange(0))
    chunks = _table_chunks(
        empty, lambda _: map(piece, selection.numbers()), roles, selection, reading
    )
    return Stream(selection.count, chunks)


def _in_arrow(table: Table, column: int) -> Any:
    with needs_extra("data"):
        import pyarrow as pa

    cells = table.cells
    try:
        return pa.array(cells.numbers([column])[:, 0])
    except pa.ArrowException:  # Its cells are of several types.
        return pa.array([None if each is None else str(each) for each in cells.values(column)])


def _table_chunks(
    empty: Table,
    pieces: Callable[[Collection[int]], Iterator[_Piece]],
    roles: Roles,
    selection: _Selection,
    reading: Reading,
) -> Iterator[Chunk]:
    """A table's chunks, with its decimal mark and its units decided first for all rows.

    `empty` is the table without its rows, and `pieces` yields the rows with the given columns.
    """
    features = roles.features
    text_columns = [
        features[place] for place, known in enumerate(reading.vocabularies) if known is not None
    ]
    written = [n for n in features if n not in text_columns and not empty.cells.is_numeric(n)]

    def tables() -> Iterator[Table]:
        return (piece.table for piece in (pieces(written) if written else ()))

    with naming_the_encoding(empty):
        decimal = reading.decimal or decimal_mark(tables(), written)
    # Whether whole numbers are an image's levels cannot be left to each chunk's own cells.
    white, dtype = None, stored_type(empty, features)
    names = [empty.headings[number] for number in features]
    if not text_columns and may_be_pixels(dtype, names, reading) and are_whole(tables(), written):
        in_units(np.zeros(1, dtype), reading.white)  # It refuses levels of another depth.
        white = reading.white or WHITE

    are_ids_kept = any(
        n == roles.identity and _stands_for_ids(empty.headings[n]) for n in roles.kept
    )

    def chunk(piece: _Piece, numbers: Array) -> Chunk:
        table, flawed = piece.table, list[Flawed]()
        with naming_the_encoding(table):
            x = read_features(table, features, reading, decimal, flawed).x
        x = x.astype(np.float64 if reading.in_float64 else np.float32, copy=False)
        rows = Rows(x if white is None else x / np.float32(white), faults=[*map(_fault, flawed)])
        identifiers = {} if selection.sample is None else {"row": numbers}
        if table.file is not None and (identifiers or table.file.skips_lines):
            identifiers = {"line": table.places}
        ids = None
        if not are_ids_kept:
            ids = read_ids(table, roles, piece.index_ids() if roles.identity is None else None)
        return Chunk(rows, identifiers if ids is None else {"id": ids}, piece.kept())

    needed = sorted({n for n in (*features, *roles.kept, roles.identity) if n is not None})
    return map(chunk, pieces(needed), selection.numbers())


def _stands_for_ids(heading: str) -> bool:
    """Whether a kept column of ids with this heading replaces the score file's own `id`."""
    return heading.casefold() == "id"


def _content(image: ImageSource) -> ImageSource:
    """An image file's bytes. One that cannot be read is empty, and so counts as damaged."""
    if not isinstance(image, Path):
        return image
    with suppress(OSError):
        return image.read_bytes() if image.is_file() else b""
    return b""


def _fault(flawed: Flawed) -> Fault:
    reason, tolerated = _FLAWS[flawed.flaw]
    return Fault(reason, flawed.rows, str(flawed.error), tolerated, (flawed.flaw, flawed.column))
