"""Finding the table in a text file, as people and spreadsheets save one."""

import csv
import io
import logging
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from calibration.checks import Alarm, enforce
from calibration.data.characters import read_characters
from calibration.data.reading import Reading
from calibration.data.tabular.summaries import find_summaries
from guard.errors import GuardError, one_line, quote
from guard.rows.numbers import is_missing, is_number
from guard.rows.table import Table, TextFile, frame_table
from guard.tensors import Array

log = logging.getLogger(__name__)

_DELIMITERS = "\t;|,"  # The comma is last, since it may be a decimal one.
_SNIFFED_LINES = 200


def read_text(path: Path, reading: Reading) -> tuple[Table, tuple[str, ...]]:
    """The table without its title, empty rows and totals, and any checks that were accepted."""
    text, guessed_encoding = read_characters(path, reading.encoding)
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
        lines, widths = _lines(text, delimiter, cells)
    except (csv.Error, pd.errors.ParserError) as error:
        raise GuardError(
            f"cannot read {path} ({one_line(error)}); mend that line, or save the file again"
        ) from error
    if titles := [row for row in sniffed[:start] if _filled(row)]:
        first = quote(" ".join(titles[0]).strip())
        log.warning("Taken as a title in %s: the first %d lines, from %s.", path, start, first)
    cells = cells.iloc[start:, :width].apply(lambda column: column.str.strip())
    cells = cells[(cells != "").any(axis=1)]

    names = None
    if _is_header(cells.iloc[0].tolist(), cells.iloc[1:_SNIFFED_LINES], reading):
        names, cells = cells.iloc[0].tolist(), cells.iloc[1:]
        if len(sniffed[start]) == width - 1 and len(cells) and (cells.iloc[:, -1] != "").all():
            names = ["", *names[:-1]]  # R gives the rows' names no heading.
        elif len(long := cells.index[(cells.iloc[:, len(sniffed[start]) :] != "").any(axis=1)]):
            raise GuardError(
                f"{path}, line {lines[long[0]]}: it has more cells than the header; put quotes "
                f"around a cell that holds {delimiter!r}"
            )
    cells, accepted = _without_summaries(path, cells, lines, reading)
    used = [n for n in range(width) if (names and names[n]) or (cells.iloc[:, n] != "").any()]
    records = cells.index.to_numpy()
    # pandas pads a line that ends early, and a file that was cut off would pass for gaps.
    short = {
        place: lines[records[widths[records] <= number]]
        for place, number in enumerate(used)
        if widths[records].min(initial=width) <= number
    }
    first_record = start + (names is not None)
    skips_lines = bool(len(records)) and records[-1] - first_record >= len(records)
    table = replace(
        frame_table(cells.iloc[:, used], str(path)),
        names=names and [names[number] for number in used],
        places=lines[records],
        file=TextFile(delimiter, guessed_encoding, bool(skips_lines), short),
    )
    return table, accepted


def _lines(text: str, delimiter: str, cells: pd.DataFrame) -> tuple[Array, Array]:
    """The line on which each record begins, and its number of cells."""
    has_line_breaks = text.count("\n", 0, -1) >= len(cells)  # Inside a quoted cell.
    if not has_line_breaks and text.count(delimiter) == cells.size - len(cells) and '"' not in text:
        return np.arange(1, len(cells) + 1), np.full(len(cells), cells.shape[1])
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    ends, widths = np.array([(reader.line_num, len(row)) for row in reader]).T
    records = np.arange(len(cells))
    return np.append(1, ends + 1).take(records, mode="clip"), widths.take(records, mode="clip")


def _without_summaries(
    path: Path, cells: pd.DataFrame, lines: Array, reading: Reading
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    found, doubtful = find_summaries(cells, reading.decimal)
    accepted: tuple[str, ...] = ()
    if doubtful is not None:
        message = (
            f"{path}, line {lines[cells.index[doubtful]]}: it looks like a summary of the "
            "other rows, and its numbers are not their totals; remove it"
        )
        accepted = enforce([Alarm("totals", message)], reading.accept)
    if found:
        shown = ", ".join(map(str, lines[cells.index[found[:10]]])) + ", ..." * (len(found) > 10)
        log.warning("Taken as totals or notes in %s, and passed over: line %s.", path, shown)
        cells = cells.drop(index=cells.index[found])
    return cells, accepted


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
        reading.reference_column,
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
    numeric = [n for n in range(len(row)) if 2 * sum(map(is_number, below.iloc[:, n])) > len(below)]
    over_numbers = [row[number] for number in numeric if not is_missing(row[number])] or row
    return 2 * sum(map(is_number, over_numbers)) < len(over_numbers) or not numbers


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
