"""Splitting a text file into records of cells, a block at a time."""

import csv
import io
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from calibration.data.tabular.blocks import PLACE, Block
from calibration.data.text_encoding import Characters
from guard.errors import GuardError, one_line
from guard.tensors import Array

# A block's columns beside the cells. `PLACE` is the line on which the record begins.
RECORD = "record"  # The record's number from 0, counting empty records too.
WIDTH = "width"  # How many cells it has.
FILLED = "filled"  # How many cells it has, up to its last that is not empty.
BLOCK_CHARACTERS = 1 << 21


def read_records(characters: Characters, delimiter: str, width: int, start: int) -> Iterator[Block]:
    """The records from number `start` on that are not empty, cut or padded to `width` cells."""
    line, record = 1, 0
    try:
        with characters.open() as file:
            while text := file.read(BLOCK_CHARACTERS) + file.readline():
                if (block := _regular(text, delimiter, width)) is None:
                    block, lengths = _irregular(text, file, delimiter, width, line)
                else:
                    lengths = np.ones(block.num_rows, int)
                numbers = np.arange(record, record := record + block.num_rows)
                block = block.append_column(PLACE, [line + lengths.cumsum() - lengths])
                block = block.append_column(RECORD, [numbers])
                line += int(lengths.sum())
                is_kept = (numbers >= start) & (block[FILLED].to_numpy() > 0)
                if is_kept.any():
                    yield block if is_kept.all() else block.filter(is_kept)
    except (csv.Error, OSError, UnicodeError) as error:
        raise unreadable(characters, error) from error


def unreadable(characters: Characters, error: Exception) -> GuardError:
    return GuardError(
        f"cannot read {characters.path} ({one_line(error)}); mend that line, or save the file again"
    )


def stripped(block: Block, column: int) -> Any:
    """A column's cells without the white space around them."""
    return pc.utf8_trim_whitespace(block[str(column)])


def is_filled(block: Block, column: int) -> Array:
    return np.asarray(pc.binary_length(stripped(block, column)).to_numpy() > 0)


def as_rows(block: Block, width: int) -> list[list[str]]:
    columns = (stripped(block, column).to_pylist() for column in range(width))
    return list(map(list, zip(*columns, strict=True)))


def _regular(text: str, delimiter: str, width: int) -> Block | None:
    """The records of `text` if each is one line and all have as many cells, or else None.

    Arrow splits those several times as fast as `csv` does.
    """
    try:
        own = len(next(csv.reader([text.partition("\n")[0]], delimiter=delimiter)))
    except csv.Error:
        return None
    if not 0 < own <= width or text.startswith("\ufeff"):  # Arrow would drop a byte-order mark.
        return None
    content = (text if text.endswith("\n") else f"{text}\n").encode()
    rows = np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n"))
    names = list(map(str, range(own)))
    try:
        block = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content), column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if block.num_rows != rows or "\n" in block[names[-1]][-1].as_py():
        return None
    filled = np.zeros(rows, int)
    for column in reversed(range(own)):
        filled[(filled == 0) & is_filled(block, column)] = column + 1
        if filled.all():
            break
    for column in range(own, width):
        block = block.append_column(str(column), pa.repeat("", rows))
    return block.append_column(WIDTH, [np.full(rows, own)]).append_column(FILLED, [filled])


def _irregular(
    text: str, rest: TextIO, delimiter: str, width: int, first_line: int
) -> tuple[Block, Array]:
    """The records that begin in `text`, and their line counts. The last may go on in `rest`."""

    def unclosed() -> str:
        raise csv.Error("a quote is never closed")

    lines, rows, ends = io.StringIO(text).readlines(), [], [0]
    reader = csv.reader(chain(lines, rest, iter(unclosed, None)), delimiter=delimiter)
    while reader.line_num < len(lines):
        try:
            rows.append(next(reader))
        except csv.Error as error:
            raise csv.Error(f"line {first_line + ends[-1]}: {error}") from error
        ends.append(reader.line_num)
    columns = zip_longest([""] * width, *(row[:width] for row in rows), fillvalue="")
    block = {str(number): pa.array(cells[1:], pa.string()) for number, cells in enumerate(columns)}
    sizes = {WIDTH: np.array([*map(len, rows)]), FILLED: np.array([*map(_filled, rows)])}
    return pa.table(block | sizes), np.diff(ends)


def _filled(row: list[str]) -> int:
    count = len(row)
    while count and not row[count - 1].strip():
        count -= 1
    return count
