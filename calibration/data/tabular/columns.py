"""Telling a table's features from its labels and ids."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from calibration.data.reading import Reading, Source, Texts, as_name, coded
from calibration.data.stored import StoredRows
from calibration.data.tabular.numbers import NO_GAPS, CellError, is_number, parse_columns
from guard.bundle.preprocessing import find_columns
from guard.errors import GuardError, quote
from guard.tensors import Array

_INDEX = re.compile(r"|Unnamed: 0")  # As pandas writes its index, and reads that back.
_ID = re.compile(r"(.*[ _.-])?id|index|row|file(name)?|name|#", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    title: str
    unit: str  # What the columns' index counts: a line or a row.
    names: list[str] | None  # None where there is no header.
    columns: list["pd.Series[Any]"]
    index: Array | None = None  # A DataFrame's, unless it only counts its rows.
    delimiter: str | None = None  # A text file's.
    short: Mapping[int, int] = field(default_factory=dict)  # By column: a row that ends before it.

    @classmethod
    def of_frame(cls, frame: pd.DataFrame, title: str) -> Self:
        index = None if frame.index.equals(pd.RangeIndex(len(frame))) else frame.index.to_numpy()
        frame = frame.reset_index(drop=True)
        columns = [frame.iloc[:, number] for number in range(frame.shape[1])]
        return cls(title, "row", list(map(str, frame.columns)), columns, index)

    def find(self, wanted: list[str]) -> list[int]:
        """By name. Without a header, by number from 0."""
        return find_columns(wanted, self.names or list(map(str, range(len(self.columns)))))

    def if_present(self, name: str | None) -> str | None:
        try:
            return name if name is not None and self.find([name]) else None
        except GuardError:
            return None

    def name(self, column: int) -> str:
        return str(column) if self.names is None else self.names[column]

    def is_index(self, column: int) -> bool:
        return column == 0 and bool(_INDEX.fullmatch(self.name(0)))

    def refuse(self, column: int, row: int, cause: str) -> GuardError:
        cells = self.columns[column]
        value = cells.iloc[row : row + 1].tolist()[0]
        if self.short.get(column) == row:
            shown, cause = "the line", "ends before this column; give it a cell for each"
        elif isinstance(value, str) and not value:
            shown, cause = "the cell", "is empty; fill it in, or remove that row"
        else:
            shown = quote(value)
        place = f"{self.unit} {cells.index[row]}, column {quote(self.name(column))}"
        return GuardError(f"{self.title}, {place}: {shown} {cause}")


def read_table(table: Table, reading: Reading, limit: int | None) -> Source:
    """Past `limit`, only the labels are read."""
    if not table.columns or table.columns[0].empty:
        raise GuardError(f"{table.title} holds no rows; give one or more")
    reading = replace(
        reading,
        label_column=reading.label_column or table.if_present(reading.usual_label_column),
        id_column=reading.id_column or table.if_present(reading.usual_id_column),
    )
    label, given_id = (
        None if name is None else table.find([name])[0]
        for name in (reading.label_column, reading.id_column)
    )
    dropped = table.find(list(reading.drop_columns))
    features = _features(table, reading, {label, given_id, *dropped})
    others = [n for n in range(len(table.columns)) if n not in (*features, label)]
    identity = _id_column(table, others, dropped) if given_id is None else given_id
    ids = table.index if identity is None else table.columns[identity].to_numpy()

    x, texts, warnings = _values(table, features, reading, limit)
    names = tuple(as_name(table.name(number)) for number in features)
    is_named = names == reading.columns or (
        table.names is not None and names != tuple(map(str, range(len(names))))
    )
    return Source(
        StoredRows((len(table.columns[0]), len(features)), x.dtype, x.__getitem__),
        None if label is None else _labels(table, label, reading.decimal),
        None if ids is None else np.array([as_name(each) for each in ids[:limit].tolist()]),
        names if is_named else None,
        is_table=True,
        texts=texts,
        warnings=warnings,
    )


def _features(table: Table, reading: Reading, taken: set[int | None]) -> list[int]:
    left = [n for n in range(len(table.columns)) if n not in taken and not table.is_index(n)]
    names, wanted = [table.name(number) for number in left], reading.columns
    for name, count in Counter(names).items():
        if count > 1 and (wanted is None or name in wanted):
            raise GuardError(f"{table.title} has {count} columns {quote(name)}; rename them")
    # Names cannot be looked for among mere numbers. Such columns are taken in their order.
    if wanted and (all(map(str.isdecimal, wanted)) or not all(map(str.isdecimal, names))):
        left = [left[place] for place in find_columns(wanted, names)]
    elif reading.features == len(left) - 1:
        # The one too many may be an id. Or it may be the labels, unless it comes first.
        ids = [number for number in left if _ID.fullmatch(table.name(number))]
        if ids and (ids[0] == left[0] or reading.label_column is not None):
            left.remove(ids[0])
    if not left or reading.features not in (None, len(left)):
        remedy = (
            "name the labels with --label-column, and any others with --drop-columns"
            if left and len(left) > (reading.features or 0)
            else "check that it belongs to this model, and is split by , ; or tabs"
        )
        names = [quote(table.name(number)) for number in left]
        shown = ", ".join(names if len(names) <= 6 else [*names[:2], "...", *names[-3:]])
        raise GuardError(
            f"{table.title} has {len(left)} columns of features ({shown}), but the model "
            f"takes {reading.features or 'some'}; {remedy}"
        )
    return left


def _id_column(table: Table, others: list[int], dropped: list[int]) -> int | None:
    """The likeliest, of the columns that are left out."""
    named = [number for number in others if _ID.fullmatch(table.name(number))]
    unique = [number for number in dropped if table.columns[number].astype(str).is_unique]
    return next(iter([*named, *unique, *filter(table.is_index, others)]), None)


def _values(
    table: Table, features: list[int], reading: Reading, limit: int | None
) -> tuple[Array, Texts, tuple[str, ...]]:
    """The rows, the texts that their codes stand for, and any warnings."""
    rows = len(table.columns[0].iloc[:limit])
    for number in features:
        if table.short.get(number, rows) < rows:
            raise table.refuse(number, table.short[number], "")
    texts = list(reading.texts)
    if all(known is None for known in texts):
        x, warnings = _numbers(table, features, reading, limit)
        return x, reading.texts, warnings
    numeric = [place for place, known in enumerate(texts) if known is None]
    x = np.empty((rows, len(features)), np.float64 if reading.in_float64 else np.float32)
    warnings = ()
    if numeric:
        x[:, numeric], warnings = _numbers(table, [features[n] for n in numeric], reading, limit)
    for place, known in enumerate(reading.texts):
        if known is not None:
            x[:, place], texts[place] = coded(_texts(table, features[place], known, limit), known)
    return x, tuple(texts), warnings


def _texts(table: Table, column: int, known: tuple[str, ...], limit: int | None) -> list[str]:
    """Only an empty cell is a gap: NA may be a country."""
    cells = table.columns[column].iloc[:limit].convert_dtypes().astype("string").fillna("")
    if table.delimiter is None:
        return cells.tolist()
    # A file's cells have lost the spaces around them, which the model may have learned.
    spelled = {text.strip(): text for text in known} | {text: text for text in known}
    return [spelled.get(cell, cell) for cell in cells]


def _numbers(
    table: Table, features: list[int], reading: Reading, limit: int | None
) -> tuple[Array, tuple[str, ...]]:
    columns = [table.columns[number].iloc[:limit] for number in features]
    if all(column.dtype == np.uint8 for column in columns):  # Pixels, as in an array.
        return np.stack(columns, axis=1), ()
    text = [n for n, column in enumerate(columns) if column.dtype.kind not in "fiub"]
    cells = [columns[place].astype("string").fillna("").str.strip() for place in text]
    try:
        parsed, doubtful = (
            parse_columns(cells, reading.decimal, reading.gaps) if text else ([], None)
        )
    except CellError as error:
        raise table.refuse(features[text[error.column]], error.row, str(error)) from error
    by_place = dict(zip(text, parsed, strict=True))
    x = np.empty((len(columns[0]), len(columns)), np.float64 if reading.in_float64 else np.float32)
    with np.errstate(over="ignore"):
        for place, column in enumerate(columns):
            x[:, place] = (
                by_place[place] if place in by_place else column.to_numpy(float, na_value=np.nan)
            )
    for row, place in np.argwhere(np.isinf(x))[:1].tolist():
        raise table.refuse(features[place], row, "is infinite; repair or remove that row")
    for row, place in np.argwhere(np.isnan(x) & (not reading.gaps))[:1].tolist():
        raise table.refuse(features[place], row, NO_GAPS)
    if doubtful is None or table.delimiter in (None, ","):
        return x, ()
    return x, (
        f"A cell such as {quote(doubtful)} is read with a decimal point, though every point in "
        "the table may as well group thousands: give --decimal , if they do, or else --decimal .",
    )


def _labels(table: Table, column: int, decimal: str | None) -> Array:
    cells = table.columns[column]
    text = cells.astype(str).fillna("")
    for row in np.flatnonzero(text == "")[:1].tolist():
        raise table.refuse(column, row, "is no label; give one, or use --drop-columns")
    if not all(map(is_number, text.unique())):
        return text.to_numpy(str)
    numbers, _ = _numbers(table, [column], Reading(decimal=decimal), None)
    for row in np.flatnonzero(numbers != np.floor(numbers))[:1].tolist():
        raise table.refuse(column, row, "is no class; check --label-column")
    return numbers[:, 0]
