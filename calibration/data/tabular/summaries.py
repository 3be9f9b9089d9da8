"""The rows of a spreadsheet that sum up the others: totals, subtotals and notes below the table."""

import re
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from guard.rows.numbers import CellError, is_number, joined, parse_columns
from guard.tensors import Array

_TOTAL = (
    r"(?:sub-?|zwischen|gesamt)?(?:total|totals|totale|totaal|sum|summe|somme|suma)|(?:ins)?gesamt"
)
_IS_TOTAL = rf"(?:.* )?(?:{_TOTAL})(?:[ :].*)?"
_IS_SUMMARY = re.compile(rf"(?:(?:grand )?(?:{_TOTAL})|average|avg|mean|median):?", re.IGNORECASE)
_EDGE_ROWS = 5  # At the end, among which a summary needs no label.
_COLUMNS = 8  # Of numbers, by which a row is judged.
_SNIFFED_ROWS = 200
_ROUNDING = 5e-3  # A sheet adds up its values before it rounds them.


class Summaries(NamedTuple):
    """Rows by their place in the table."""

    found: list[int]
    doubtful: int | None  # It is labelled as one or lies below one, and does not add up.


def find_summaries(cells: pd.DataFrame, decimal: str | None) -> Summaries:
    """`cells` are text, without the header and the empty rows. Their index still counts those."""
    end = len(cells)
    while end > 1 and _is_note(cells, end - 1):
        end -= 1
    notes, sheet = list(range(end, len(cells))), _Sheet(cells.iloc[:end], decimal)
    if end < 3:
        return Summaries(notes, None)

    is_data = np.ones(end, bool)
    labelled = sheet.labelled_totals()

    def is_subtotal(pair: tuple[int, int]) -> bool:
        return sheet.adds_up(pair[1], slice(pair[0] + 1, pair[1]), is_data, is_labelled=True)

    # Unless most add up, the word is a category, and the few that do so match by chance.
    pairs = list(pairwise([-1, *labelled]))
    if 2 * sum(map(is_subtotal, pairs[:_SNIFFED_ROWS])) > len(pairs[:_SNIFFED_ROWS]):
        is_data[[row for _, row in filter(is_subtotal, pairs)]] = False

    doubtful, is_below_a_total = None, False
    for row in (0, *range(max(2, end - _EDGE_ROWS), end)):
        others, is_labelled = slice(0, row) if row else slice(1, None), row in labelled
        if (is_labelled or sheet.stands_out(row)) and sheet.adds_up(
            row, others, is_data, is_labelled
        ):
            is_data[row], is_below_a_total = False, row > 2 * _EDGE_ROWS
        elif doubtful is None and is_data[row] and (is_below_a_total or sheet.is_named(row)):
            doubtful = row
    return Summaries([*np.flatnonzero(~is_data).tolist(), *notes], doubtful)


def _is_note(cells: pd.DataFrame, row: int) -> bool:
    """Whether a row is words in its first cell alone, unlike that column's other cells."""
    first, *others = cells.iloc[row].tolist()
    if not others or any(others) or is_number(first):
        return False
    column = cells.iloc[: min(row, _SNIFFED_ROWS), 0].tolist()
    is_apart = cells.index[row] - cells.index[row - 1] > 1 and cells.index[1] - cells.index[0] == 1
    return " " in first and (is_apart or 2 * sum(" " in cell for cell in column) < len(column))


class _Sheet:
    """A table's first few columns of numbers, which are parsed in full only for a suspect row."""

    def __init__(self, cells: pd.DataFrame, decimal: str | None) -> None:
        self._cells = cells
        self._decimal = decimal
        first = cells.iloc[:_SNIFFED_ROWS]
        self._edges = pd.concat([first, cells.iloc[max(len(first), len(cells) - _EDGE_ROWS) :]])
        self._numeric = []
        for column in range(cells.shape[1]):
            filled = [cell for cell in first.iloc[:, column].tolist() if cell]
            if 2 * sum(map(is_number, filled)) > len(filled) and set(filled) != {"0"}:
                self._numeric.append(column)
            if len(self._numeric) == _COLUMNS:
                break

    def labelled_totals(self) -> list[int]:
        """The rows with a word for a total in one of the first two columns."""
        first = (column for _, column in self._cells.iloc[:, :2].items())
        marked = [column.str.fullmatch(_IS_TOTAL, case=False) for column in first]
        return np.flatnonzero(np.any(marked, axis=0)).tolist()

    def is_named(self, row: int) -> bool:
        """Whether a cell is a word for a summary, which is no category of its column."""
        return any(
            _IS_SUMMARY.fullmatch(cell) and (self._cells.iloc[:, column] == cell).sum() == 1
            for column, cell in enumerate(self._cells.iloc[row].tolist())
        )

    def stands_out(self, row: int) -> bool:
        """Whether a row at either end has a number far above most, as a total would."""
        sizes = np.abs(self._edge_numbers)
        own = sizes[row if row < _SNIFFED_ROWS else row - len(self._cells)]
        usual = np.sort(np.nan_to_num(sizes), axis=0)[max(0, len(sizes) - 1 - _EDGE_ROWS)]
        return (len(sizes) > 2 * _EDGE_ROWS and bool((own > 3 * usual).any())) or self.is_named(row)

    def adds_up(self, row: int, group: slice, is_data: Array, is_labelled: bool) -> bool:
        """Whether most of a row's numbers are a group's sums or means, and one is surely a sum."""
        own, values = self._numbers[row], self._numbers[group][is_data[group]]
        if len(values) < (2 if is_labelled else 2 * _EDGE_ROWS):
            return False
        sums, counts = np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0).clip(1)
        is_sum, is_mean = (np.isclose(own, each, _ROUNDING, 0) for each in (sums, sums / counts))
        tells = ~np.isnan(own) & (sums != 0)
        is_far = np.abs(own) > np.abs(np.nan_to_num(values)).max(axis=0) * (1 if is_labelled else 3)
        is_sure = is_sum & (is_far | (is_labelled & (own != np.rint(own))))
        needed = tells.sum() / 2 + (not is_labelled) / 2
        return bool(is_sure.any() and (tells & (is_sum | is_mean)).sum() >= needed)

    @cached_property
    def _numbers(self) -> Array:
        return self._parsed(self._cells)

    @cached_property
    def _edge_numbers(self) -> Array:
        return self._parsed(self._edges)

    def _parsed(self, cells: pd.DataFrame) -> Array:
        """[rows, some columns], with NaN for any cell that is no number."""
        numbers = np.full((len(cells), len(self._numeric)), np.nan)
        for place, column in enumerate(self._numeric):
            kept = [cell if is_number(cell) else "" for cell in cells.iloc[:, column].tolist()]
            for mark in [self._decimal] if self._decimal else [None, ","]:
                try:
                    numbers[:, place] = parse_columns({0: joined(kept)}, mark).columns[0]
                    break
                except CellError:  # Reading the features names the cell.
                    continue
        return numbers
