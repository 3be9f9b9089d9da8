"""Finding the table in a file, as people and spreadsheets save one."""

import csv
import io
import logging
import math
import re
from collections import Counter
from itertools import islice
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet

from calibration.data.reading import Reading
from calibration.data.tabular.columns import Table
from calibration.data.tabular.numbers import is_missing, is_number
from guard.errors import GuardError, one_line, quote

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 1 << 30
MAX_PARQUET_BYTES = 8 << 30  # Unpacked.
_DELIMITERS = "\t;|,"  # The comma is last, since it may be a decimal one.
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_SNIFFED_LINES = 200
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # The last is what Excel saves on Windows.


def read_parquet(path: Path) -> Table:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            about = file.metadata
            groups = [about.row_group(number) for number in range(about.num_row_groups)]
            values = sum(g.column(n).num_values for g in groups for n in range(g.num_columns))
            if max(8 * values, sum(g.total_byte_size for g in groups)) > MAX_PARQUET_BYTES:
                raise GuardError(
                    f"{path} unpacks to more than {MAX_PARQUET_BYTES >> 30} GiB; save a sample"
                )
            return Table.of_frame(file.read(use_pandas_metadata=True).to_pandas(), str(path))
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise GuardError(f"{path} is damaged ({one_line(error)}); copy or save it again") from error


def read_text(path: Path, reading: Reading) -> Table:
    """Every cell stays text here."""
    text = read_characters(path)
    try:
        delimiter, sniffed = _sniff(text)
        if not any(map(_filled, sniffed)):
            raise GuardError(f"{path} holds no table; give one or more rows")
        start = _first_line(sniffed)
        width = max(map(len, sniffed[start:]))
        cells = pd.read_csv(
            io.StringIO(text),
            sep=delimiter,
            header=None,
            names=range(max(map(len, sniffed))),
            index_col=False,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        raise GuardError(
            f"cannot read {path} ({one_line(error)}); mend that line, or save the file again"
        ) from error
    if titles := [row for row in sniffed[:start] if _filled(row)]:
        first = quote(" ".join(titles[0]).strip())
        log.warning("Taken as a title in %s: the first %d lines, from %s.", path, start, first)
    cells = cells.iloc[start:, :width].apply(lambda column: column.str.strip())
    cells.index += 1  # As lines are counted.
    filled = (cells != "").any(axis=1).to_numpy()
    if empty := int((~np.trim_zeros(filled, "b")).sum()):
        log.warning("Passed over in %s: %s empty rows.", path, f"{empty:,}")
    cells = cells[filled]

    names = None
    if _is_header(cells.iloc[0].tolist(), cells.iloc[1:_SNIFFED_LINES], reading):
        names, cells = cells.iloc[0].tolist(), cells.iloc[1:]
        if len(sniffed[start]) == width - 1 and len(cells) and (cells.iloc[:, -1] != "").all():
            names = ["", *names[:-1]]  # R gives the rows' names no heading.
        elif len(long := cells.index[(cells.iloc[:, len(sniffed[start]) :] != "").any(axis=1)]):
            raise GuardError(
                f"{path}, line {long[0]}: it has more cells than the header; put quotes around a "
                f"cell that holds {delimiter!r}"
            )
    if len(cells) > 1 and any(map(_TOTAL.fullmatch, cells.iloc[-1])):
        message = "The last row of %s, line %d, is read as data: remove it if it holds totals."
        log.warning(message, path, cells.index[-1])
    used = [n for n in range(width) if (names and names[n]) or (cells.iloc[:, n] != "").any()]
    columns = [cells.iloc[:, number] for number in used]
    headings = names and [names[number] for number in used]
    short = _short_lines(text, delimiter, cells, used)
    return Table(str(path), "line", headings, columns, delimiter=delimiter, short=short)


def _short_lines(text: str, delimiter: str, cells: pd.DataFrame, used: list[int]) -> dict[int, int]:
    """As in `Table`. pandas pads such a line, and a file that was cut off would pass for gaps."""
    if not used or (cells.iloc[:, used[-1]] != "").all():
        return {}
    widths = np.array([len(row) for row in csv.reader(io.StringIO(text), delimiter=delimiter)])
    widths = widths.take(cells.index.to_numpy() - 1, mode="clip")
    return {
        place: int((widths <= number).argmax())
        for place, number in enumerate(used)
        if widths.min(initial=number + 1) <= number
    }


def read_characters(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise GuardError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 30} GiB; save a sample, or Parquet"
        )
    # Names and numbers are no prose, so the order of the encodings decides, and not how they look.
    readings = charset_normalizer.from_bytes(
        path.read_bytes(), threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    first = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default="\0")
    text = io.StringIO(str(first), newline=None).read()
    if "\0" in text:
        raise GuardError(
            f"{path} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark; "
            "save it as CSV in UTF-8"
        )
    return text


def _sniff(text: str) -> tuple[str, list[list[str]]]:
    """The first delimiter that splits most lines, and the first lines as it splits them."""
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text[: 1 << 24]), delimiter=delimiter)
        rows = list(islice(reader, _SNIFFED_LINES))
        widths = [len(row) for row in rows if _filled(row)]
        if 2 * sum(width > 1 for width in widths) > len(widths):
            break
    return delimiter, rows


def _first_line(rows: list[list[str]]) -> int:
    """Of the table, below any title: the first that is about as full as most, or holds data."""
    ((usual, _),) = Counter(_filled(row) for row in reversed(rows) if _filled(row)).most_common(1)
    return next(
        number
        for number, row in enumerate(rows)
        if _filled(row) >= usual - (usual > 2) or 2 * sum(map(is_number, row)) > _filled(row)
    )


def _is_header(row: list[str], below: pd.DataFrame, reading: Reading) -> bool:
    """A row of data with a bad cell must not pass for one, or it would be lost in silence."""
    named = [
        reading.label_column,
        reading.id_column,
        *reading.drop_columns,
        *(reading.columns or ()),
    ]
    if any(name in row for name in named if name and not is_number(name)):
        return True
    if reading.columns and len(reading.columns) > 2 and set(row).issuperset(reading.columns):
        return max(map(len, reading.columns)) > 2  # Numbers such as wavelengths, and not places.
    numbers = [cell for cell in row if is_number(cell)]
    if len(numbers) > 2 and numbers == list(map(str, range(len(numbers)))):  # As pandas names them.
        return True
    numeric = [n for n in range(len(row)) if below.iloc[:, n].map(is_number).mean() > 0.5]
    over_numbers = [row[number] for number in numeric if not is_missing(row[number])] or row
    return 2 * sum(map(is_number, over_numbers)) < len(over_numbers) or not numbers


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
