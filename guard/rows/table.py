"""A table: cells, the names of their columns, and where each row came from."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from guard.errors import GuardError, one_line, quote
from guard.rows.cells import ArrayCells, Cells, FrameCells
from guard.rows.records import missing_key, on_nearest
from guard.tensors import Array

_INDEX = re.compile(r"|Unnamed: 0")  # As pandas writes its index, and reads that back.
_ID = re.compile(r"(.*[ _.-])?id|index|row|file(name)?|name|#", re.IGNORECASE)


@dataclass(frozen=True)
class TextFile:
    """How a table was saved as text."""

    delimiter: str
    guessed_encoding: str | None = None  # Where it is not Unicode, and nobody has named one.
    skips_lines: bool = False  # Not every line from the first row to the last is a row.
    short: Mapping[int, Array] = field(default_factory=dict)  # By column: lines that end before it.
    long: Sequence[int] = ()  # The lines that have more cells than the table has columns.


@dataclass(frozen=True)
class Table:
    title: str
    names: list[str] | None  # None where there is no header.
    cells: Cells
    places: Array  # Each row's line in a text file, or else its number from 0.
    file: TextFile | None = None

    @classmethod
    def of(cls, title: str, names: list[str] | None, cells: Cells) -> Self:
        return cls(title, names, cells, np.arange(cells.shape[0]))

    def __len__(self) -> int:
        return len(self.places)

    @property
    def headings(self) -> list[str]:
        """The names of the columns. Without a header, they are their numbers from 0."""
        return self.names or list(map(str, range(self.cells.shape[1])))

    @property
    def may_group_by_points(self) -> bool:
        """Whether points may separate thousands, which they cannot in a file that commas split."""
        return self.file is not None and self.file.delimiter != ","

    def take(self, rows: Array) -> Self:
        return replace(self, cells=self.cells.take(rows), places=self.places[rows])

    def is_index(self, column: int) -> bool:
        return column == 0 and self.names is not None and bool(_INDEX.fullmatch(self.names[0]))

    def is_named_as_id(self, column: int) -> bool:
        return self.names is not None and bool(_ID.fullmatch(self.names[column]))

    def refuse_long(self, line: int) -> GuardError:
        """The error for a line of a text file that has too many cells."""
        delimiter = "," if self.file is None else self.file.delimiter
        return GuardError(
            f"{self.title}, line {line}: it has more cells than the "
            f"{'others' if self.names is None else 'header'}; put quotes around a cell that holds "
            f"{delimiter!r}"
        )

    def refuse(self, column: int, row: int, cause: str) -> GuardError:
        """The error for one cell. `cause` follows the cell in a sentence."""
        (value,) = self.cells.take(np.array([row])).values(column)
        shown = quote(value)
        if self.file is not None and self.places[row] in self.file.short.get(column, ()):
            shown, cause = "the line", "ends before this column; give it a cell for each"
        elif value in (None, ""):
            shown, cause = "the cell", "is empty; fill it in, or remove that row"
        place = f"{'row' if self.file is None else 'line'} {self.places[row]}"
        name = quote(self.headings[column])
        return GuardError(f"{self.title}, {place}, column {name}: {shown} {cause}")


def is_frame(data: object) -> bool:
    return hasattr(type(data), "columns") or (
        hasattr(type(data), "schema") and hasattr(data, "__arrow_c_stream__")
    )


def as_table(
    data: Any, title: str = "the table", wanted: Sequence[str] | None = None
) -> Table | None:
    """A table of `data`, if that is a frame, records with names, or rows that hold text.

    Records may differ in the keys that are not `wanted`.
    """
    if is_frame(data):
        return frame_table(data, title)
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        return _of_records(data, title, wanted)
    if isinstance(data, list) and data and isinstance(data[0], list | tuple):
        data = _with_objects(data)
    if not isinstance(data, np.ndarray):
        return None
    if data.dtype.names and data.ndim == 1:
        columns = [data[name] for name in data.dtype.names]
        if all(column.ndim == 1 for column in columns):
            return Table.of(title, list(data.dtype.names), ArrayCells(columns))
    if data.dtype.kind in "OUST" and data.ndim == 2:
        return Table.of(title, None, ArrayCells(list(data.T)))
    return None


def frame_table(data: Any, title: str) -> Table:
    """The table in a frame of pandas, Polars or Arrow. Errors call it `title`."""
    import narwhals.stable.v2 as nw

    names = None
    if hasattr(data, "set_axis") and not data.columns.is_unique:  # Only those in use must differ.
        names, data = list(data.columns), data.set_axis(range(data.shape[1]), axis=1)
    try:
        frame = nw.from_native(data, eager_only=True, pass_through=True)
        if not isinstance(frame, nw.DataFrame):
            frame = nw.from_arrow(data, backend="pyarrow")
    except (TypeError, ImportError, nw.exceptions.NarwhalsError) as error:
        raise GuardError(
            f"cannot read a {type(data).__name__} ({one_line(error)[:200]}); give a frame of "
            "pandas, Polars or Arrow that is in memory, such as by its collect()"
        ) from error
    return Table.of(title, list(map(str, names or frame.columns)), FrameCells(frame))


def _of_records(records: Sequence[Any], title: str, wanted: Sequence[str] | None) -> Table:
    names = list(records[0])
    if is_chosen := bool(wanted) and not all(str(name).isdecimal() for name in names):
        places = _places(wanted or (), list(map(str, names)))
        names = [names[n] if n >= 0 else name for n, name in zip(places, wanted or (), strict=True)]
    keys = set(names)
    for row, record in enumerate(records):
        if is_chosen and isinstance(record, Mapping):
            if not record.keys() >= keys:
                absent = next(name for name in names if name not in record)
                raise GuardError(missing_key(row, absent, record, keys))
        elif not isinstance(record, Mapping) or record.keys() != keys:
            raise GuardError(
                f"row {row} does not have the keys of row 0, {quote(names)}; give each row the "
                "same keys, with None for a missing value"
            )
    columns = [np.fromiter((record[name] for record in records), object) for name in names]
    return Table.of(title, list(map(str, names)), ArrayCells(columns))


def _with_objects(rows: list[Any]) -> Array | None:
    """Flat rows as an array of objects, unless each cell is a number."""
    if isinstance(next(iter(rows[0]), []), list | tuple | np.ndarray):
        return None
    if not all(isinstance(row, list | tuple) and len(row) == len(rows[0]) for row in rows):
        return None
    has_others = any(cell is None or isinstance(cell, str) for row in rows for cell in row)
    return np.array(rows, object) if has_others else None


def find_columns(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """The place of each among `names`. Case and punctuation count only to tell two apart.

    An exporter turns the column "petal width (cm)" into the input petal_width__cm_, and
    "1st" into _1st.
    """
    places = _places(wanted, names)
    if -1 in places:
        absent = wanted[places.index(-1)]
        raise GuardError(
            f"the data has no column {quote(absent)}, only {quote(list(names))}; check its header"
            f"{on_nearest(absent, names, wanted)}, or list the model's columns in their order with "
            "--columns"
        )
    return places


def _places(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """As `find_columns`, with -1 for a name that is not there."""
    exact = {name: place for place, name in enumerate(names)}
    if all(name in exact for name in wanted):
        return [exact[name] for name in wanted]

    def plain(name: str) -> str:
        return re.sub(r"\W", "_", name.strip()).lstrip("_").casefold()

    plains = Counter(map(plain, names))
    loose = {plain(name): place for place, name in enumerate(names) if plains[plain(name)] == 1}
    return [exact.get(name, loose.get(plain(name), -1)) for name in wanted]
