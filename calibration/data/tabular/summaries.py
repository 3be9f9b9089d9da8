"""Finding the rows of a spreadsheet that are no data: totals, subtotals and notes below it.

A row counts as a total only if its numbers add up, since a word such as "Total" may also be a
category. One that looks like a total and does not add up is reported, for the check `totals`.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibration.data.tabular.blocks import PLACE, Block, chosen_rows
from calibration.data.tabular.records import RECORD, as_rows, stripped
from guard.rows.numbers import count_marks, is_number, joined, parse_columns, without_misfits
from guard.tensors import Array

_TOTAL = (
    r"(?:sub-?|zwischen|gesamt)?(?:total|totals|totale|totaal|sum|summe|somme|suma)|(?:ins)?gesamt"
)
_IS_TOTAL = rf"^(?:.* )?(?:{_TOTAL})(?:[ :].*)?$"
_IS_SUMMARY = re.compile(rf"(?:(?:grand )?(?:{_TOTAL})|average|avg|mean|median):?", re.IGNORECASE)
_LAST_ROWS = 5  # A summary among this many last rows needs no label.
_JUDGED_COLUMNS = 8  # A row is judged by up to this many columns of numbers.
_ROUNDING = 5e-3  # A sheet adds up its values before it rounds them.
EDGE_ROWS = 200  # This many rows at either end are held in memory.


class Sheet(NamedTuple):
    """A table's records, without the header and the empty ones."""

    blocks: Callable[[], Iterator[Block]]  # They are read only for a suspect row.
    width: int
    rows: int
    head: Block  # The first `EDGE_ROWS` or more.
    tail: Block  # The last `EDGE_ROWS`.
    has_totals: bool  # `labelled_totals` marks some row.


class Summaries(NamedTuple):
    """The line numbers of the summary rows that were found."""

    found: list[int]
    unexplained: int | None  # Labelled as a summary or below one, but it does not add up.


@dataclass(frozen=True)
class _Group:
    """Some rows' count, and each column's sum, to compare with a row that may be their total."""

    rows: int
    sums: Array
    counts: Array  # Of the cells that are numbers.
    largest: Array  # In size.

    @classmethod
    def of(cls, numbers: Array) -> Self:
        largest = np.abs(np.nan_to_num(numbers)).max(axis=0, initial=0)
        return cls(len(numbers), np.nansum(numbers, 0), (~np.isnan(numbers)).sum(0), largest)

    def plus(self, numbers: Array) -> Self:
        other = self.of(numbers)
        sums, counts = self.sums + other.sums, self.counts + other.counts
        largest = np.maximum(self.largest, other.largest)
        return type(self)(self.rows + other.rows, sums, counts, largest)

    def is_summed_by(self, own: Array, is_labelled: bool) -> bool:
        """Whether most of a row's numbers are the sums or means, and one is surely a sum."""
        if self.rows < (2 if is_labelled else 2 * _LAST_ROWS):
            return False
        means = self.sums / self.counts.clip(1)
        is_sum, is_mean = (np.isclose(own, each, _ROUNDING, 0) for each in (self.sums, means))
        tells = ~np.isnan(own) & (self.sums != 0)
        is_far = np.abs(own) > self.largest * (1 if is_labelled else 3)
        is_sure = is_sum & (is_far | (is_labelled & (own != np.rint(own))))
        needed = tells.sum() / 2 + (not is_labelled) / 2
        return bool(is_sure.any() and (tells & (is_sum | is_mean)).sum() >= needed)


def labelled_totals(block: Block, width: int) -> Array:
    """Whether each row has a word for a total in one of the first two columns."""
    first = (stripped(block, column) for column in range(min(2, width)))
    marked = [pc.match_substring_regex(each, _IS_TOTAL, ignore_case=True) for each in first]
    return np.asarray(np.any([each.to_numpy() for each in marked], axis=0))


def find_summaries(sheet: Sheet, decimal: str | None) -> Summaries:
    """Find the totals, subtotals and notes. Without `decimal`, each column shows its own mark."""
    count = _count_notes(sheet)
    end, tail = sheet.rows - count, sheet.tail.slice(0, sheet.tail.num_rows - count)
    notes = sheet.tail[PLACE].to_pylist()[tail.num_rows :]
    if end < 3:
        return Summaries(notes, None)
    head = sheet.head.slice(0, min(end, EDGE_ROWS))
    body = sheet._replace(
        blocks=lambda: chosen_rows(sheet.blocks(), end, None), rows=end, head=head, tail=tail
    )
    numbers = _Numbers(body, decimal)

    found: set[int] = set()
    if sheet.has_totals:
        # Unless most add up, the word is a category, and the few that do so match by chance.
        first = [adds_up for _, adds_up in islice(_subtotals(body, numbers), EDGE_ROWS)]
        if 2 * sum(first) > len(first):
            found = {line for line, adds_up in _subtotals(body, numbers) if adds_up}

    last = _last_rows(tail, min(_LAST_ROWS, end - 2))
    edges = pa.concat_tables([head.slice(0, 1), last])
    places = [0, *range(end - last.num_rows, end)]
    lines, rows = edges[PLACE].to_pylist(), as_rows(edges, sheet.width)
    own, labelled = numbers.of(edges), labelled_totals(edges, sheet.width)
    named = [_is_named(body, row) for row in rows]
    is_suspect = labelled | named | numbers.stand_out(own)
    if not is_suspect.any():
        return Summaries([*sorted(found), *notes], None)

    inner, passed_over = _Group.of(own[:0]), [*found, *lines]
    for block in body.blocks():
        inner = inner.plus(numbers.of(block)[~np.isin(block[PLACE].to_numpy(), passed_over)])
    unexplained, is_below_a_total = None, False
    for n, line in enumerate(lines):
        others = [m for m in (range(n) if n else range(1, len(lines))) if lines[m] not in found]
        if is_suspect[n] and inner.plus(own[others]).is_summed_by(own[n], labelled[n]):
            found.add(line)
            is_below_a_total = places[n] > 2 * _LAST_ROWS
        elif unexplained is None and line not in found and (is_below_a_total or named[n]):
            unexplained = line
    return Summaries([*sorted(found), *notes], unexplained)


class _Numbers:
    """Reads a table's first few columns of numbers, each with the decimal mark that it shows."""

    def __init__(self, sheet: Sheet, decimal: str | None) -> None:
        last = _last_rows(sheet.tail, min(_LAST_ROWS, sheet.rows - sheet.head.num_rows))
        self._edges = pa.concat_tables([sheet.head, last])
        self._marks: dict[int, str] = {}
        for column in range(sheet.width):
            filled = [cell for cell in stripped(sheet.head, column).to_pylist() if cell]
            if 2 * sum(map(is_number, filled)) > len(filled) and set(filled) != {"0"}:
                self._marks[column] = decimal or _mark(self._edges[str(column)].to_pylist())
            if len(self._marks) == _JUDGED_COLUMNS:
                break

    def of(self, block: Block) -> Array:
        """The block's numbers [rows, judged columns], with NaN for any cell that is no number."""
        numbers = np.empty((block.num_rows, len(self._marks)))
        for place, (column, mark) in enumerate(self._marks.items()):
            text, _ = without_misfits(joined(block[str(column)].to_pylist()), mark)
            numbers[:, place] = parse_columns({0: text}, mark).columns[0]
        return numbers

    def stand_out(self, rows: Array) -> Array:
        """Whether each row has a number far above most at either end, as a total would."""
        sizes = np.sort(np.nan_to_num(np.abs(self.of(self._edges))), axis=0)
        usual = sizes[max(0, len(sizes) - 1 - _LAST_ROWS)]
        with np.errstate(over="ignore"):
            return np.asarray(
                (np.abs(rows) > 3 * usual).any(axis=1) & (len(sizes) > 2 * _LAST_ROWS)
            )


def _mark(cells: list[str]) -> str:
    """The decimal mark that more cells show. Where none does, 1,234 and 1.234 are fractions."""
    counts = count_marks(text := joined(cells))
    if counts["."] == counts[","]:
        return "," if "," in text else "."
    return "." if counts["."] > counts[","] else ","


def _subtotals(sheet: Sheet, numbers: _Numbers) -> Iterable[tuple[int, bool]]:
    """Each labelled row's line, and whether it adds up the rows since the one before."""
    group = nothing = _Group.of(numbers.of(sheet.head.slice(0, 0)))
    for block in sheet.blocks():
        values, lines, start = numbers.of(block), block[PLACE].to_numpy(), 0
        for row in np.flatnonzero(labelled_totals(block, sheet.width)).tolist():
            yield int(lines[row]), group.plus(values[start:row]).is_summed_by(values[row], True)
            group, start = nothing, row + 1
        group = group.plus(values[start:])


def _count_notes(sheet: Sheet) -> int:
    """How many last rows are notes: words in the first cell alone, unlike that column's others."""
    rows, records = as_rows(sheet.tail, sheet.width), sheet.tail[RECORD].to_pylist()
    firsts, numbers = stripped(sheet.head, 0).to_pylist(), sheet.head[RECORD].to_pylist()
    for count in range(len(rows) - 1):
        first, *others = rows[-1 - count]
        if not others or any(others) or is_number(first) or " " not in first:
            return count
        column = firsts[: min(sheet.rows - 1 - count, EDGE_ROWS)]
        is_apart = records[-1 - count] - records[-2 - count] > 1 and numbers[1] - numbers[0] == 1
        if not is_apart and 2 * sum(" " in cell for cell in column) >= len(column):
            return count
    return max(0, len(rows) - 1)


def _is_named(sheet: Sheet, row: list[str]) -> bool:
    """Whether a cell is a word for a summary, which is no category of its column."""

    def is_alone(column: int, cell: str) -> bool:
        counts = (pc.sum(pc.equal(stripped(b, column), cell)).as_py() for b in sheet.blocks())
        return all(count <= 1 for count in accumulate(counts))

    return any(_IS_SUMMARY.fullmatch(cell) and is_alone(n, cell) for n, cell in enumerate(row))


def _last_rows(block: Block, count: int) -> Block:
    return block.slice(max(0, block.num_rows - count))
