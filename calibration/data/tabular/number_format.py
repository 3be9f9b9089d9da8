"""How a table writes its numbers, which is decided for all its rows before any is read."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from guard.errors import GuardError
from guard.rows.features import as_written
from guard.rows.numbers import CellError, count_marks, refuse_ambiguous, without_misfits
from guard.rows.table import Table

_ENOUGH_CELLS = 100  # The search stops once this many cells show one decimal mark.
_CLEAR_LEAD = 5  # A mark wins if this many times as many cells show it as show the other.


def decimal_mark(tables: Iterable[Table], columns: Sequence[int]) -> str:
    """The decimal mark, `.` or `,`, that clearly more cells of these columns show.

    If neither clearly leads, a cell such as `1,234` could be read in two ways, and raises
    `GuardError`. So does `1.234`, if the table may group digits by points.
    """
    counts, may_group_by_points = Counter[str](), False
    # The error for the first cell like 1,234, by whether one like 1.234 counts as ambiguous too.
    ambiguous: dict[bool, GuardError] = {}
    most, other = ".", ","
    for table, column, text in _with_fractions(tables, columns):
        counts.update(own := count_marks(text))
        most, other = sorted(".,", key=lambda mark: -counts[mark])
        if counts[most] >= max(_ENOUGH_CELLS, _CLEAR_LEAD * counts[other]):
            return most
        may_group_by_points = table.may_group_by_points
        for points_count in {False, True}.difference(ambiguous) if own[""] else ():
            either = without_misfits(without_misfits(text, ".")[0], ",")[0]
            try:
                refuse_ambiguous({column: either}, points_count)
            except CellError as error:
                ambiguous[points_count] = table.refuse(column, error.row, str(error))
    is_clear = counts[most] >= max(1, _CLEAR_LEAD * counts[other])
    if not is_clear and (refusal := ambiguous.get(may_group_by_points or counts[most] > 0)):
        raise refusal
    return most


def stored_type(empty: Table, columns: Sequence[int]) -> np.dtype[Any]:
    """The type that holds all the `columns`, if those of text are whole. `empty` has no rows."""
    cells = empty.cells
    typed = [column for column in columns if cells.is_numeric(column)]
    types = [cells.numbers(typed).dtype] if typed else []
    for column in set(columns).difference(typed):
        is_text = cells.plain_numbers(column, "") is not None
        types.append(np.dtype(np.int64 if is_text else np.float64))
    return np.result_type(*types)


def are_whole(tables: Iterable[Table], columns: Sequence[int]) -> bool:
    """Whether every number in the `columns` of text is written as a whole one."""
    return not any(any(count_marks(t).values()) for _, _, t in _with_fractions(tables, columns))


def _with_fractions(
    tables: Iterable[Table], columns: Sequence[int]
) -> Iterator[tuple[Table, int, str]]:
    """Yield each piece's columns that may have a decimal mark, with their cells as one string."""
    for table in tables:
        for column in columns:
            if not table.cells.is_numeric(column) and table.cells.plain_numbers(column, "") is None:
                yield table, column, as_written(table, column)
