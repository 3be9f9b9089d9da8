"""Reading the sample of traffic that `guard serve --capture` keeps, even while the server runs.

`guard.capture.layout` defines the files. Rows that are uncovered, damaged, or from before a change
of the input's shape are left out and counted. A value that only the rounding of normalisation took
past a bound is clipped.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from calibration.data.numpy_files import DAMAGED
from calibration.data.reading import LeftOut, Reading, Source
from calibration.data.stored import StoredRows
from calibration.plurals import count_of
from guard.bundle.columns import Column, encode_texts
from guard.bundle.preprocessing import Preprocessing
from guard.capture import layout
from guard.capture.layout import Header
from guard.detection.coverage import Coverage, Reason
from guard.errors import GuardError, one_line, quote
from guard.rows.schema import Vocabularies
from guard.tensors import Array

log = logging.getLogger(__name__)

_DAMAGED = "damaged"
_EARLIER_SHAPE = "of an earlier shape"
_UNCOVERED = {
    Reason.OUT_OF_BOUNDS: "outside the bounds",
    Reason.MISSING_VALUE: "missing a value",
    Reason.UNKNOWN_CATEGORY: "of an unknown category",
}


class _Row(NamedTuple):
    """A captured row in data units, with the columns of the bundle that served it."""

    values: Array
    table: tuple[Column, ...]


class EmptyCaptureError(GuardError):
    """A capture has no usable row. An audit still reports on it, from `header` and `left_out`."""

    def __init__(self, folder: Path, header: Header, left_out: LeftOut) -> None:
        if left_out.uncovered:
            state = "only rows that are uncovered; check how the clients normalise them"
        else:
            state = "no rows yet; let traffic reach the server"
        super().__init__(f"the capture {folder} holds {state}")
        self.header = header
        self.left_out = left_out


def why_left_out(reason: Reason) -> str:
    """What the log says that rows are, if they are left out for this reason."""
    return _UNCOVERED.get(reason, f"uncovered, as {reason.label}")


def is_capture(path: Path) -> bool:
    return path.is_dir() and bool(_model_folders(path))


def read_capture(path: Path, reading: Reading, limit: int | None) -> Source:
    """A capture's rows as float32, in data units and the model's layout, under its latest header.

    The sample is the rows whose random keys are below the lowest cut of all days, in the order of
    their keys. So the first few are a uniform sample too. All are read at once, since the server
    goes on replacing them.
    """
    folder, *others = _model_folders(path)
    if others:
        raise GuardError(
            f"{path} holds the captures of {len(others) + 1} models; give one, such as {folder}"
        )
    headers = {day: h for day in layout.day_folders(folder) if (h := _header(day)) is not None}
    if reading.since is not None:
        headers = {day: headers[day] for day in _days_since(reading.since, folder, list(headers))}
    latest = max(headers.values(), key=lambda header: header.created)
    found: dict[int, _Row | str] = {}  # Each key's row, or why it is left out.
    cut = layout.KEYS
    for day, header in headers.items():
        with contextlib.suppress(FileNotFoundError):  # The day has just expired.
            if _form(header) != _form(latest):
                found |= dict.fromkeys(layout.list_day(day).rows, _EARLIER_SHAPE)
                continue
            of_the_day = _read_day(day, header, reading.vocabularies)
            cut = min(cut, layout.list_day(day).cut)  # Last: it covers what went meanwhile.
            found |= of_the_day

    rows: list[_Row] = []
    causes: Counter[str] = Counter()
    for entry in (found[key] for key in sorted(found) if key < cut):
        if not isinstance(entry, str):
            rows.append(entry)
        elif limit is None or len(rows) < limit:
            causes[entry] += 1
    for cause, count in causes.items():
        some = count_of(count, "row that is", "rows that are")
        log.warning("Left out of the capture: %s %s.", some, cause)
    unreadable = causes[_DAMAGED] + causes[_EARLIER_SHAPE]
    left_out = LeftOut(causes.total() - unreadable, unreadable)
    if not rows:
        raise EmptyCaptureError(folder, latest, left_out)
    return replace(
        Source.of(StoredRows.of(_stacked(rows, reading.vocabularies))),
        columns=latest.preprocessing.columns,
        resize_crop=latest.preprocessing.framing,
        capture=latest,
        left_out=left_out,
    )


def _days_since(since: date, folder: Path, days: Sequence[Path]) -> list[Path]:
    """The folders among `days` from that date on. Each one's name begins with its date."""
    filled = []
    for day in days:
        with contextlib.suppress(FileNotFoundError):  # The day has just expired.
            filled += [day] if layout.list_day(day).rows else []
    if not filled or filled[-1].name < str(since):
        remedy = "let traffic reach the server"
        if filled:
            last = filled[-1].name.rpartition("-")[0]
            remedy = f"its last day with rows is {last}, so give that or an earlier one"
        raise GuardError(f"--since leaves no rows: {folder} has none from {since} on; {remedy}")
    return [day for day in days if day.name >= str(since)]


def _form(header: Header) -> tuple[object, ...]:
    """The row's shape and the places of its text features, which all days must agree on."""
    return header.input.row_shape, np.flatnonzero(header.preprocessing.is_text).tolist()


def _stacked(rows: Sequence[_Row], vocabularies: Vocabularies) -> Array:
    """The rows as one array, with their text features coded by the model's `vocabularies`.

    Each day's codes are those of the bundle that served it, so they cannot be kept.
    """
    x = np.stack([row.values for row in rows])
    text_places = [
        place for place, column in enumerate(rows[0].table) if column.vocabulary is not None
    ]
    if text_places != [place for place, each in enumerate(vocabularies) if each is not None]:
        raise GuardError("the model's text inputs are not the capture's; give its own capture")
    for place in text_places:
        cells = [row.table[place].text(row.values[place]) for row in rows]
        x[:, place] = encode_texts(cells, vocabularies[place] or ())
    return x


def _model_folders(path: Path) -> list[Path]:
    """Each model's folder, where `path` is the folder that --capture named or one inside it."""

    def has_days(folder: Path) -> bool:
        return any((day / layout.HEADER).is_file() for day in layout.day_folders(folder))

    try:
        if has_days(path):
            return [path]
        inside = (p for p in sorted(path.iterdir()) if p.name[0] != "." and p.name != "lost+found")
        return [folder for folder in inside if folder.is_dir() and has_days(folder)]
    except OSError as error:
        raise GuardError(
            f"cannot read {error.filename}: {error.strerror}; check its permissions "
            "(only the server's user can read a capture)"
        ) from error


def _header(day: Path) -> Header | None:
    path = day / layout.HEADER
    try:
        fields = msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=dict)
        if (version := fields.get("format_version")) not in range(1, layout.FORMAT_VERSION + 1):
            raise GuardError(
                f"{path} has format_version {quote(version)}, and this release reads "
                f"1 to {layout.FORMAT_VERSION}; upgrade margin-guard"
            )
        return msgspec.convert(fields, Header)
    except FileNotFoundError:
        return None
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise GuardError(f"{path} is damaged ({one_line(error)}); remove {day}") from error


def _read_day(day: Path, header: Header, vocabularies: Vocabularies) -> dict[int, _Row | str]:
    """One day's rows by their keys. A row that is left out has the cause in its place."""
    preprocessing = header.preprocessing
    coverage = Coverage(header.input, preprocessing)
    limits = preprocessing.limits()
    # A capture has one code for all text outside the served model's vocabulary. Where our model
    # knows more categories, a row with that code could be any of them, and so is left out.
    unnamed = {
        place: len(column.vocabulary)
        for place, (column, ours) in enumerate(
            zip(preprocessing.table or (), vocabularies, strict=False)
        )
        if column.vocabulary is not None and not set(ours or ()) <= set(column.vocabulary)
    }
    rows: dict[int, _Row | str] = {}
    for key in layout.list_day(day).finished:
        path = day / layout.file_name(key, layout.ROW)
        try:
            tensor = np.array(np.lib.format.open_memmap(path, "r"))
            if (tensor.shape, tensor.dtype) != (header.input.row_shape, header.input.dtype):
                raise ValueError
        except FileNotFoundError:
            continue
        except DAMAGED:  # Such as after a power cut.
            rows[key] = _DAMAGED
            continue
        reasons = coverage.reasons(tensor[None])
        if reasons is None and any(tensor[place] == code for place, code in unnamed.items()):
            rows[key] = why_left_out(Reason.UNKNOWN_CATEGORY)
        elif reasons is None:
            values = snapped(preprocessing.denormalise(tensor).clip(*limits), preprocessing)
            rows[key] = _Row(preprocessing.as_stored(values), preprocessing.table or ())
        else:
            rows[key] = why_left_out(Reason(reasons[0]))
    return rows


def snapped(row: Array, preprocessing: Preprocessing) -> Array:
    """Put whole numbers and categories back on their exact values after denormalising, in place."""
    for place, column in enumerate(preprocessing.table or () if preprocessing.normalises else ()):
        if column.seen and not np.isnan(row[place]):
            row[place] = column.seen[np.abs(np.array(column.seen) - row[place]).argmin()]
        elif column.integer:
            row[place] = np.rint(row[place])
    return row
