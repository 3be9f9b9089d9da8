"""Telling a table's features from its labels and ids, and reading the table as a `Source`.

Every column is a feature, in the file's order, except for the labels, the ids, the dropped columns
and an index. Where the user or the bundle names the features, they are found by name, in any order
and among others. Without a header, columns are named by their numbers from 0.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from calibration.data.reading import Part, Reading, Source, as_name, text_array
from calibration.data.stored import StoredRows
from guard.bundle.preprocessing import AS_THEY_ARE, FEWEST_PIXELS
from guard.errors import GuardError, quote
from guard.rows.features import feature_columns, read_features, read_numbers
from guard.rows.numbers import is_missing, is_number
from guard.rows.table import Table, find_columns
from guard.tensors import Array

Tables: TypeAlias = Callable[[Collection[int]], Iterable[Table]]  # In pieces, with those columns.

_ROWS_FOR_AN_ID = 100_000  # A dropped column that has no repeats among these may be the ids.


def frame_index(frame: Any) -> Array | None:
    """The index of a pandas frame, unless it only counts the rows."""
    if not hasattr(frame, "iloc"):
        return None
    index: Array = frame.index.to_numpy()
    is_count = index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))
    return None if is_count else index


class Roles(NamedTuple):
    """What a table's columns are for, by their numbers."""

    features: list[int]
    label: int | None
    reference: int | None
    identity: int | None
    segments: list[int]
    kept: list[int]


def find_roles(table: Table, reading: Reading, tables: Tables) -> Roles:
    """Find each column's role. `table` need only have the headings: `tables` gives the rows."""
    if not table.headings:
        raise no_rows(table)
    with naming_the_encoding(table):
        label = _column(table, reading.label_column, reading.usual_label_column)
        given_id = _column(table, reading.id_column, reading.usual_id_column)
        dropped = find_columns(reading.drop_columns, table.headings)
        reference = _column(table, reading.reference_column, None)
        taken = {label, given_id, reference, *dropped}
        segments = find_columns(reading.segments, table.headings)
        kept = _kept(table, reading.keep_columns)
        if not reading.columns and not any(
            reading.vocabularies
        ):  # Such a model takes only numbers.
            taken |= {n for n in (*segments, *kept) if _is_text(n, tables)}
        features = feature_columns(table, reading, taken, label is not None)
    others = [n for n in range(len(table.headings)) if n not in (*features, label, reference)]
    identity = _id_column(table, others, dropped, tables) if given_id is None else given_id
    return Roles(features, label, reference, identity, segments, kept)


def no_rows(table: Table) -> GuardError:
    return GuardError(f"{table.title} holds no rows; give one or more")


def read_ids(table: Table, roles: Roles, index: Array | None) -> Array | None:
    """Each row's id as text: its cell in the column of ids, or else its entry in `index`."""
    ids = None if index is None else index.tolist()
    ids = ids if roles.identity is None else table.cells.values(roles.identity)
    return None if ids is None else _as_names(ids)


def read_table(table: Table, reading: Reading, index: Array | None = None) -> Source:
    """A source of the table's rows and labels. `index` holds a frame's own ids, if it has any."""
    if not len(table):
        raise no_rows(table)
    roles = find_roles(table, reading, lambda _: [table])
    features, label, reference, _, segments, _ = roles
    labels = None
    if label is not None and not reading.marks_bad_rows:
        with naming_the_encoding(table):
            labels = _labels(table, label, reading.decimal)
    names = tuple(as_name(table.headings[number]) for number in features)
    is_named = names == reading.columns or (
        table.names is not None and names != tuple(map(str, range(len(names))))
    )

    def take(rows: Array) -> Part:
        some = table if len(rows) == len(table) else table.take(rows)
        with naming_the_encoding(table):
            x, unknown = read_features(some, features, reading, reading.decimal)
        if not may_be_pixels(x.dtype, names, reading):
            x = x.astype(np.float64 if reading.in_float64 else np.float32, copy=False)
        for row, place in np.argwhere(np.isinf(x))[:1].tolist():
            raise some.refuse(features[place], row, "is infinite; repair or remove that row")
        return Part(
            StoredRows.of(x),
            ids=read_ids(some, roles, None if index is None else index[rows]),
            lines=None if table.file is None else some.places,
            unknown_texts=unknown,
            reference=None if reference is None else _reference(some, reference, reading.decimal),
            segments={as_name(table.headings[n]): _values(some, n, reading) for n in segments},
        )

    return Source(
        len(table),
        take,
        labels,
        columns=names if is_named else None,
        table=table,
        ids=index,
        skips_lines=table.file is not None and table.file.skips_lines,
    )


@contextmanager
def naming_the_encoding(table: Table) -> Iterator[None]:
    """Add a hint about --encoding to an error that quotes non-ASCII text of a guessed encoding."""
    try:
        yield
    except GuardError as error:
        encoding = None if table.file is None else table.file.guessed_encoding
        if encoding is None or str(error).isascii() or "--encoding" in str(error):
            raise
        raise GuardError(
            f"{error} (it was read as {encoding}; --encoding names another)"
        ) from error


def _column(table: Table, given: str | None, usual: str | None) -> int | None:
    """The column that the user named, or else an earlier calibration's if the table has it."""
    if given is not None:
        return find_columns([given], table.headings)[0]
    try:
        return None if usual is None else find_columns([usual], table.headings)[0]
    except GuardError:
        return None


def _kept(table: Table, names: Sequence[str]) -> list[int]:
    """The numbers of the columns of --keep-columns, each of which must have a unique heading."""
    try:
        kept = list(dict.fromkeys(find_columns(names, table.headings)))
    except GuardError as error:
        cause = str(error).partition("; check its header")[0]
        raise GuardError(f"{cause}; check --keep-columns") from error
    for name in (table.headings[number] for number in kept):
        if (count := table.headings.count(name)) > 1:
            raise GuardError(f"{table.title} has {count} columns {quote(name)}; rename them")
    return kept


def _is_text(column: int, tables: Tables) -> bool:
    """Whether a column's first cells hold words, and no number."""
    values = chain.from_iterable(each.cells.values(column) for each in tables([column]))
    cells = [each for each in islice(values, _ROWS_FOR_AN_ID) if each is not None and each == each]
    is_word = [isinstance(each, str | date) and not is_number(str(each)) for each in cells]
    return all(is_word) and not all(is_missing(str(each)) for each in cells)


def _values(table: Table, column: int, reading: Reading) -> Array:
    """A column as `Part.segments` has it. Numbers that are typed as categories are text."""
    if table.cells.categories(column) is None:
        with suppress(GuardError):
            return read_numbers(table, [column], reading.decimal)[:, 0].astype(np.float64)
    return _as_names(table.cells.values(column))


def _as_names(values: Iterable[object]) -> Array:
    return np.array(["" if each is None or each != each else as_name(each) for each in values], "T")


def _id_column(table: Table, others: list[int], dropped: list[int], tables: Tables) -> int | None:
    """The column that is likeliest to hold ids, among the `others` that have no role.

    That is one that is named like an id, or else a dropped one without repeats, or else an index.
    """

    def is_unique(column: int) -> bool:
        values = chain.from_iterable(each.cells.values(column) for each in tables([column]))
        texts = list(map(str, islice(values, _ROWS_FOR_AN_ID)))
        return len(set(texts)) == len(texts)

    kinds = (table.is_named_as_id, others), (is_unique, dropped), (table.is_index, others)
    return next((column for fits, columns in kinds for column in columns if fits(column)), None)


def may_be_pixels(dtype: np.dtype[Any], names: Sequence[str], reading: Reading) -> bool:
    """Whether a table's integers may be an image's levels. Otherwise they are numbers as they are.

    A bundle says which. Without one, they must be uint8, and either go to a model of images or be
    many columns that differ only in a number, as pixel0 and pixel1 do.
    """
    if dtype.kind not in "iu" or reading.white is not None:
        return dtype.kind in "iu" and (reading.white or 0) > AS_THEY_ARE
    if dtype != np.uint8:
        return False
    return reading.has_bundle or are_named_as_pixels(names) or len(reading.row_shape or ()) > 1


def are_named_as_pixels(names: Sequence[str]) -> bool:
    """Whether these are many columns that differ only in a number."""
    stems = {re.sub("[0-9]+", "", name) for name in names}
    return len(names) >= FEWEST_PIXELS and len(stems) == 1


def _labels(table: Table, column: int, decimal: str | None) -> Array:
    labels = _filled(table, column, decimal, "is no label; give one, or use --drop-columns")
    if labels.dtype.kind == "f":
        for row in np.flatnonzero(labels != np.floor(labels))[:1].tolist():
            raise table.refuse(column, row, "is no class; check --label-column")
    return labels


def _reference(table: Table, column: int, decimal: str | None) -> Array:
    found = _filled(table, column, decimal, "is no probability or class; check --reference-column")
    return found if found.dtype.kind == "T" else found.astype(np.float64)


def _filled(table: Table, column: int, decimal: str | None, cause: str) -> Array:
    """A column as numbers if all its cells are, or else as text. `cause` refuses an empty cell."""
    values = table.cells.values(column)
    text = text_array("" if each is None or each != each else each for each in values)
    for row in np.flatnonzero(text == "")[:1].tolist():
        raise table.refuse(column, row, cause)
    if not all(map(is_number, np.unique(text).tolist())):
        return text
    return read_numbers(table, [column], decimal)[:, 0]
