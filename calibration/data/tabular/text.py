"""Finding the table in a text file, as people and spreadsheets save one.

The delimiter is a tab, a semicolon, a bar or a comma, and the header is optional. A title above the
table, empty rows, totals that add up and notes below it are passed over. All but the empty rows get
a warning that says where they are.
"""

import csv
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibration.checks import Alarm, enforce
from calibration.data.reading import Reading
from calibration.data.tabular.blocks import PLACE, ArrowCells, Block, TableFile, chosen_rows
from calibration.data.tabular.records import (
    FILLED,
    RECORD,
    WIDTH,
    as_rows,
    is_filled,
    read_records,
    unreadable,
)
from calibration.data.tabular.summaries import EDGE_ROWS, Sheet, find_summaries, labelled_totals
from calibration.data.text_encoding import Characters, check_size, find_encoding
from guard.errors import GuardError, quote
from guard.rows.numbers import is_missing, is_number
from guard.rows.table import Table, TextFile
from guard.tensors import Array

log = logging.getLogger(__name__)

_DELIMITERS = "\t;|,"  # The comma is last, since it may be a decimal one.
_SNIFFED_LINES = 200


@dataclass(frozen=True)
class _Survey:
    """What one pass over the records below the header finds."""

    rows: int
    tail: Block  # The last few.
    ends: Counter[int]  # How many records have their last filled cell at each place, from 1.
    is_used: Array  # By column: whether a cell is filled.
    has_totals: bool  # Some record is labelled as one.


def read_text(path: Path, reading: Reading) -> tuple[Table, tuple[str, ...]]:
    """The whole table of `open_text`, and any checks that were accepted."""
    check_size(path)
    file = open_text(path, reading)
    table = file.table(file.whole())
    for line in table.file.long[:1] if table.file is not None else ():
        raise table.refuse_long(line)
    return table, file.accepted


def open_text(path: Path, reading: Reading) -> TableFile:
    """Open the table in a text file, without its title, empty rows and totals."""
    characters = find_encoding(path, reading.encoding)
    delimiter, sniffed = _sniff(characters)
    if not any(map(_filled, sniffed)):
        raise GuardError(f"{path} holds no table; give one or more rows")
    start = _first_line(sniffed)
    if titles := [row for row in sniffed[:start] if _filled(row)]:
        first = quote(" ".join(titles[0]).strip())
        log.warning("Taken as a title in %s: the first %d lines, from %s.", path, start, first)
    width, heading_width = max(map(len, sniffed[start:])), len(sniffed[start])
    records = partial(read_records, characters, delimiter, width)
    head = pa.concat_tables(chosen_rows(records(start), EDGE_ROWS + 1, None))
    top, *below = as_rows(head, width)
    names = top if _is_header(top, below[: _SNIFFED_LINES - 1], reading) else None
    if names is not None:
        start, head = start + 1, head.slice(1)
    survey = _survey(records(start), head.slice(0, 0), width)

    columns = width
    if names is None and reading.marks_bad_rows:  # One long line must not make all others short.
        ((columns, _),) = Counter(head[WIDTH].to_pylist()).most_common(1)
    elif names is not None:
        odd = survey.rows // 100 if reading.marks_bad_rows else 0  # Lines that may be ragged.
        has_one_more = width == heading_width + 1 or (odd > 0 and width > heading_width)
        has_row_names = has_one_more and survey.ends[heading_width + 1] >= survey.rows - odd
        names = [""] * has_row_names + names[:heading_width]  # R gives those no heading.
        columns = len(names)
    used = [n for n in range(columns) if (names and names[n]) or survey.is_used[n]]

    sheet = Sheet(partial(records, start), width, survey.rows, head, survey.tail, survey.has_totals)
    passed_over, accepted = _summaries(path, sheet, reading)
    rows = survey.rows - len(passed_over)
    last = survey.tail.filter(~np.isin(survey.tail[PLACE].to_numpy(), passed_over))[RECORD]
    skips_lines = bool(rows) and (not len(last) or last[-1].as_py() - start >= rows)
    guessed = characters.encoding if characters.is_guess else None

    def renamed(block: Block, wanted: Collection[int] | None = None) -> Block:
        numbers = range(len(used)) if wanted is None else wanted
        own = {str(number): block[str(used[number])] for number in numbers}
        return pa.table(own | {name: block[name] for name in (PLACE, WIDTH, FILLED)})

    def blocks(wanted: Collection[int] | None) -> Iterator[Block]:
        for block in records(start):
            is_data = ~np.isin(block[PLACE].to_numpy(), passed_over)
            yield renamed(block if is_data.all() else block.filter(is_data), wanted)

    def table(block: Block) -> Table:
        lines, widths, filled = (block[name].to_numpy() for name in (PLACE, WIDTH, FILLED))
        # Short lines are noted, or the padding of a file that was cut off would pass for missing
        # values.
        least = widths.min(initial=width)
        short = {place: lines[widths <= n] for place, n in enumerate(used) if least <= n}
        file = TextFile(delimiter, guessed, skips_lines, short, lines[filled > columns].tolist())
        cells = ArrowCells(block, len(used), is_padded=True)
        return Table(str(path), names and [names[n] for n in used], cells, lines, file)

    return TableFile(rows, blocks, table, renamed(head.slice(0, 0)), accepted, as_stored=_as_stored)


def _as_stored(block: Block, name: str) -> Any:
    """A column of text as it is written, with null for an empty cell."""
    return pc.if_else(pc.equal(block[name], ""), None, block[name])


def _survey(blocks: Iterable[Block], tail: Block, width: int) -> _Survey:
    rows, ends, is_used, has_totals = 0, Counter[int](), np.zeros(width, bool), False
    for block in blocks:
        rows += block.num_rows
        tail = pa.concat_tables([tail, block])
        tail = tail.slice(max(0, tail.num_rows - EDGE_ROWS))
        ends.update(block[FILLED].to_pylist())
        for column in np.flatnonzero(~is_used).tolist():
            is_used[column] = is_filled(block, column).any()
        has_totals = has_totals or bool(labelled_totals(block, width).any())
    return _Survey(rows, tail, ends, is_used, has_totals)


def _summaries(path: Path, sheet: Sheet, reading: Reading) -> tuple[Array, tuple[str, ...]]:
    """The lines to pass over, and any checks that were accepted."""
    found, unexplained = find_summaries(sheet, reading.decimal)
    accepted: tuple[str, ...] = ()
    if unexplained is not None:
        message = (
            f"{path}, line {unexplained}: it looks like a summary of the other rows, and its "
            "numbers are not their totals; remove it"
        )
        accepted = enforce([Alarm("totals", message)], reading.accept)
    if found:
        shown = ", ".join(map(str, found[:10])) + ", ..." * (len(found) > 10)
        log.warning("Taken as totals or notes in %s, and passed over: line %s.", path, shown)
    return np.array(found, int), accepted


def _sniff(characters: Characters) -> tuple[str, list[list[str]]]:
    """The first delimiter that splits most lines, and the first lines as it splits them."""
    failure = None
    for delimiter in _DELIMITERS:
        try:
            with characters.open() as file:
                rows = list(islice(csv.reader(file, delimiter=delimiter), _SNIFFED_LINES))
        except csv.Error as error:  # A cell is too long, as a wide line is by another delimiter.
            failure = error
            continue
        widths = [len(row) for row in rows if _filled(row)]
        if 2 * sum(width > 1 for width in widths) > len(widths):
            return delimiter, rows
    if failure is not None:
        raise unreadable(characters, failure) from failure
    return delimiter, rows


def _first_line(rows: list[list[str]]) -> int:
    """The index of the first row below any title: it is about as full as most, or holds data."""
    ((usual, _),) = Counter(_filled(row) for row in reversed(rows) if _filled(row)).most_common(1)
    return next(
        number
        for number, row in enumerate(rows)
        if _filled(row) >= usual - (usual > 2) or 2 * sum(map(is_number, row)) > _filled(row)
    )


def _is_header(row: list[str], below: list[list[str]], reading: Reading) -> bool:
    """Whether `row` holds the headings of the rows `below` it.

    A row of data with a bad cell must not pass for a header, or it would be lost in silence.
    """
    named = [
        reading.label_column,
        reading.id_column,
        reading.reference_column,
        *reading.drop_columns,
        *reading.keep_columns,
        *(reading.columns or ()),
    ]
    if any(name in row for name in named if name and not is_number(name)):
        return True
    if reading.columns and len(reading.columns) > 2 and set(row).issuperset(reading.columns):
        return max(map(len, reading.columns)) > 2  # Numbers such as wavelengths, and not places.
    numbers = [cell for cell in row if is_number(cell)]
    if len(numbers) > 2 and numbers == list(map(str, range(len(numbers)))):  # As pandas names them.
        return True
    numeric = [n for n in range(len(row)) if 2 * sum(is_number(r[n]) for r in below) > len(below)]
    over_numbers = [row[number] for number in numeric if not is_missing(row[number])] or row
    return 2 * sum(map(is_number, over_numbers)) < len(over_numbers) or not numbers


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
