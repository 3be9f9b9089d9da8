"""From a table to its features: the model's columns, in the model's order, as numbers."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from guard.bundle.columns import encode_texts
from guard.errors import GuardError, quote
from guard.rows.numbers import CellError, joined, parse_columns, without_misfits
from guard.rows.records import Spelling, as_text
from guard.rows.schema import Schema
from guard.rows.table import Table, find_columns
from guard.tensors import Array

_NO_MISSING = (
    "is not a number, and the model takes no missing values; fill it in, or remove that row"
)


class Features(NamedTuple):
    x: Array  # [rows, features]: integers where every cell is written as one, and else floats.
    unknown: dict[int, Counter[str]]  # By feature: the texts that the model does not know.


class Flaw(Enum):
    """Why a row of a table cannot be read."""

    SHORT_LINE = auto()
    LONG_LINE = auto()
    NO_NUMBER = auto()
    OTHER_MARK = auto()


class Flawed(NamedTuple):
    """The rows that share one flaw in one column. `error` names the first of them."""

    flaw: Flaw
    column: int | None
    rows: Array
    error: GuardError


def feature_columns(
    table: Table, schema: Schema, taken: Collection[int | None] = (), has_labels: bool = False
) -> list[int]:
    """The table's columns that are the model's features, among those that are not `taken`."""
    headings, wanted = table.headings, schema.columns
    left = [n for n in range(len(headings)) if n not in taken and not table.is_index(n)]
    names = [headings[number] for number in left]
    for name, count in Counter(names).items():
        if count > 1 and (wanted is None or name in wanted):
            raise GuardError(f"{table.title} has {count} columns {quote(name)}; rename them")
    if wanted and _can_find(wanted, names):
        left = [left[place] for place in find_columns(wanted, names)]
    elif schema.features == len(left) - 1:
        # The one too many may be an id. Or it may be the labels, unless it comes first.
        ids = list(filter(table.is_named_as_id, left))
        if ids and (ids[0] == left[0] or has_labels):
            left.remove(ids[0])
    if not left or schema.features not in (None, len(left)):
        remedy = "check that it belongs to this model" + ", and is split by , ; or tabs" * (
            table.file is not None
        )
        if left and len(left) > (schema.features or 0):
            remedy = "name the labels with --label-column, and any others with --drop-columns"
        names = [quote(headings[number]) for number in left]
        shown = ", ".join(names if len(names) <= 6 else [*names[:2], "...", *names[-3:]])
        raise GuardError(
            f"{table.title} has {len(left)} columns of features ({shown}), but the model "
            f"takes {schema.features or 'some'}; {remedy}"
        )
    return left


def _can_find(wanted: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the `wanted` columns can be looked up by name among `names`.

    Columns that are merely numbered name nothing, unless those numbers are what is wanted.
    """
    if not all(map(str.isdecimal, names)):
        return True
    is_counted = list(names) == list(map(str, range(len(wanted))))
    return all(map(str.isdecimal, wanted)) and (set(wanted) <= set(names) or not is_counted)


def read_features(
    table: Table,
    columns: Sequence[int],
    schema: Schema,
    decimal: str | None = None,
    flawed: list[Flawed] | None = None,
) -> Features:
    """Read the cells of `columns` as features. `decimal` is the decimal mark, if it is known.

    With `flawed`, rows that cannot be read are added to it and not refused, as in `read_numbers`.
    """
    for each in _ragged(table, columns):
        if flawed is None:
            raise each.error
        flawed.append(each)
    for place in schema.split:
        _check_codes(table, columns[place])
    texts = {place: known for place, known in enumerate(schema.vocabularies) if known is not None}
    numeric = [place for place in range(len(columns)) if place not in texts]
    x = read_numbers(table, [columns[place] for place in numeric], decimal, flawed)
    if x.dtype.kind == "f":
        with np.errstate(over="ignore"):
            x = x.astype(np.float64 if schema.in_float64 else np.float32, copy=False)
        for row, place in np.argwhere(np.isnan(x) & (not schema.takes_missing))[:1].tolist():
            raise table.refuse(columns[numeric[place]], row, _NO_MISSING)
    if not texts:
        return Features(x, {})

    whole = np.empty((len(table), len(columns)), np.float64 if schema.in_float64 else np.float32)
    whole[:, numeric] = x
    unknown = {}
    for place, known in texts.items():
        cells = _texts(table, columns[place], known)
        whole[:, place] = encode_texts(cells, known)
        if len(rows := np.flatnonzero(whole[:, place] == len(known))):
            unknown[place] = Counter(cells[row] for row in rows.tolist())
            _check_encoding(table, columns[place], cells, rows)
    return Features(whole, unknown)


def read_numbers(
    table: Table,
    columns: Sequence[int],
    decimal: str | None = None,
    flawed: list[Flawed] | None = None,
) -> Array:
    """Read `columns` as [rows, columns], with NaN for a missing value.

    The result is integers if all cells are. With `flawed`, a cell that is no number with the mark
    `decimal` is added to it, and is NaN.
    """
    cells = table.cells
    typed = [place for place, column in enumerate(columns) if cells.is_numeric(column)]
    x = np.empty((len(table), len(columns)))
    are_whole = True
    if typed:
        numbers = cells.numbers([columns[place] for place in typed])
        if len(typed) == len(columns) and numbers.dtype != object:
            return numbers
        x[:, typed] = _as_floats(numbers)
        are_whole = numbers.dtype.kind in "iu"
    written = {}
    for place in sorted(set(range(len(columns))).difference(typed)):
        column = columns[place]
        if are_whole and (floats := cells.plain_numbers(column, "")) is not None:
            x[:, place] = floats
        elif decimal and (floats := cells.plain_numbers(column, decimal)) is not None:
            x[:, place], are_whole = floats, False
        elif table.file is None and (floats := _unless_text(cells.values(column))) is not None:
            x[:, place] = floats
            are_whole = are_whole and all(type(value) is int for value in cells.values(column))
        else:
            written[place] = as_written(table, column)
    if flawed is not None:
        for place, text in written.items():
            written[place], misfits = without_misfits(text, decimal or ".")
            for rows, cause, have_other_mark in misfits:
                flaw = Flaw.OTHER_MARK if have_other_mark else Flaw.NO_NUMBER
                error = table.refuse(columns[place], rows[0], cause)
                flawed.append(Flawed(flaw, columns[place], np.array(rows), error))
    try:
        parsed = parse_columns(written, decimal, table.may_group_by_points)
    except CellError as error:
        raise table.refuse(columns[error.column], error.row, str(error)) from error
    for place, floats in parsed.columns.items():
        x[:, place] = floats
    if are_whole and parsed.are_whole and (np.abs(x) < 2**53).all() and (x == np.rint(x)).all():
        return x.astype(np.int64)
    return x


def as_written(table: Table, column: int) -> str:
    """A column's cells as text, `joined`."""
    values = table.cells.values(column)
    return joined(values if table.file else list(map(as_text, values)))


def _ragged(table: Table, columns: Sequence[int]) -> Iterator[Flawed]:
    """The lines of a text file that are too long, and those that end before one of `columns`."""
    if (file := table.file) is None:
        return
    if len(rows := np.flatnonzero(np.isin(table.places, file.long))):
        yield Flawed(Flaw.LONG_LINE, None, rows, table.refuse_long(table.places[rows[0]]))
    for column in (column for column in file.short if column in columns):
        if len(rows := np.flatnonzero(np.isin(table.places, file.short[column]))):
            yield Flawed(Flaw.SHORT_LINE, column, rows, table.refuse(column, rows[0], ""))


def _as_floats(numbers: Array) -> Array:
    """Convert the objects that pandas gives for mixed nullable types to floats and NaN."""
    if numbers.dtype != object:
        return numbers
    floats = [float(each) if isinstance(each, Real) else math.nan for each in numbers.flat]
    return np.reshape(floats, numbers.shape)


def _unless_text(values: list[Any]) -> Array | None:
    """Booleans, decimals and other numbers as floats, or None if there is anything else."""
    if any(isinstance(value, str) for value in values):
        return None
    try:
        return np.fromiter((math.nan if value is None else value for value in values), float)
    except (TypeError, ValueError, OverflowError):
        return None


def _texts(table: Table, column: int, known: tuple[str, ...]) -> list[str]:
    """A text column's cells as the model spells them. Only an empty one is missing, not "NA"."""
    values = table.cells.values(column)
    if table.file is None:
        return list(map(Spelling(known), values))
    # A file's cells have lost the spaces around them, which the model may have learned.
    spelled = {text.strip(): text for text in known} | {text: text for text in known}
    return [spelled.get(cell, cell) for cell in values]


def _check_encoding(table: Table, column: int, cells: list[str], unknown: Array) -> None:
    """Refuse an unknown text that may be a known one, read in a wrongly guessed encoding."""
    if table.file is None or (encoding := table.file.guessed_encoding) is None:
        return
    for row in (row for row in unknown.tolist() if not cells[row].isascii()):
        raise table.refuse(
            column,
            row,
            "is no text that the model knows, and the file is not in UTF-8; name its encoding "
            f"with --encoding, such as cp1250, or {encoding} as it was read here",
        )


def _check_codes(table: Table, column: int) -> None:
    """Refuse a categorical column whose values are not its codes, where trees split on it.

    XGBoost and LightGBM train on the codes, and other libraries on the values.
    """
    categories = table.cells.categories(column)
    if categories and list(map(as_text, categories)) != list(map(str, range(len(categories)))):
        raise GuardError(
            f"the column {quote(table.headings[column])} has the categories {quote(categories)}, "
            "and the model's trees split on numbers, which may be those values or their codes; "
            "give what it was trained on: the codes for XGBoost and LightGBM, as by .cat.codes, "
            "or else the values, as by .astype(float)"
        )
