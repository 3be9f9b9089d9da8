"""The options that every reader of data takes (`Reading`), and what it returns (`Source`)."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from typing import Any, Self, TypeAlias

import numpy as np

from calibration.data.stored import StoredRows
from guard.bundle.resize_crop import Interpolation, ResizeCrop
from guard.capture.layout import Header
from guard.errors import GuardError, quote
from guard.rows.images import ImageSource
from guard.rows.schema import Schema
from guard.rows.table import Table
from guard.tensors import Array

Size: TypeAlias = int | Sequence[int] | None

_MAX_SIDE = 8192
# Control characters, line breaks, overrides of the writing direction, and bytes that were no text.
_NO_TEXT = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
Since: TypeAlias = str | date | timedelta

_SPAN = re.compile(r"([0-9]{1,4}) ?(h|hours?|d|days?|w|weeks?)", re.IGNORECASE)
_SPAN_UNITS = {"h": timedelta(hours=1), "d": timedelta(days=1), "w": timedelta(weeks=1)}
_YEAR_FIRST = re.compile(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})")


@dataclass(frozen=True)
class Reading(Schema):
    """The options for reading data: the model's `Schema`, and the user's flags for the data."""

    interpolation: Interpolation | None = None  # From the flag. It overrides `resize_crop`.
    label_column: str | None = None
    id_column: str | None = None
    reference_column: str | None = None
    drop_columns: tuple[str, ...] = ()
    segments: tuple[str, ...] = ()  # Columns to report by. The model may take them or not.
    keep_columns: tuple[str, ...] = ()  # Columns to copy to the output. They may be features too.
    decimal: str | None = None
    encoding: str | None = None
    since: date | None = None  # A capture's first day.
    sample: int | None = None  # How many rows to draw at random, by `seed`.
    seed: int = 0
    accept: tuple[str, ...] = ()
    marks_bad_rows: bool = False  # Bad rows are passed on to be marked, not refused or left out.
    has_bundle: bool = False  # The units are a bundle's, even one that does not record them.
    # The columns that an earlier calibration named. They are used only if the table has them.
    usual_label_column: str | None = None
    usual_id_column: str | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """A reading from the settings of `calibration.config.DataSettings`, by name."""
        label, identity = options.get("label_column"), options.get("id_column")
        since, reference = options.get("since"), options.get("reference_column")
        return cls(
            columns=names_in(options.get("columns")) or None,
            resize_crop=_resize_crop(options.get("resize"), options.get("crop")),
            interpolation=options.get("interpolation"),
            label_column=None if label is None else str(label),
            id_column=None if identity is None else str(identity),
            reference_column=None if reference is None else str(reference),
            drop_columns=names_in(options.get("drop_columns")),
            segments=names_in(options.get("segments")),
            decimal=options.get("decimal"),
            encoding=options.get("encoding"),
            since=None if since is None else first_day(since, datetime.now(UTC)),
            sample=options.get("sample"),
            seed=options.get("seed", 0),
            accept=options.get("accept", ()),
        )

    def sampled(self, rows: int) -> Array | None:
        """The sorted row numbers of the sample among that many rows, or None if it is all."""
        if self.sample is None or self.sample >= rows:
            return None
        return np.sort(np.random.default_rng(self.seed).choice(rows, self.sample, replace=False))

    def for_bundle(self, schema: Schema) -> Self:
        """These options with a bundle's `schema`. The user's columns, resize and crop prevail."""
        resize_crop, columns = (
            self.resize_crop_over(schema.resize_crop),
            self.columns or schema.columns,
        )
        asked = replace(schema, resize_crop=resize_crop, columns=columns)
        return replace(self, **vars(asked), has_bundle=True)

    def resize_crop_over(self, usual: ResizeCrop | None) -> ResizeCrop | None:
        """The `usual` resize and crop, with whatever the flags state in their place."""
        resize_crop = self.resize_crop or usual
        if usual is not None and self.resize_crop is not None:
            resize_crop = replace(usual, resize=self.resize_crop.resize, crop=self.resize_crop.crop)
        if self.interpolation is None:
            return resize_crop
        if resize_crop is None or resize_crop.resize is None:
            raise GuardError("--interpolation is for resizing; give --resize too, or leave it out")
        return replace(resize_crop, interpolation=self.interpolation)


@dataclass(frozen=True)
class LeftOut:
    """Counts of a capture's rows that were sampled along with the others, and cannot be used."""

    uncovered: int = 0
    unreadable: int = 0  # Damaged, or from before a change of the input's shape.


@dataclass(frozen=True)
class Part:
    """The rows that were taken from a source."""

    x: StoredRows
    ids: Array | None = None  # Text: each row's file name, or its id in a table.
    lines: Array | None = None  # Each row's line in a text file.
    unknown_texts: Mapping[int, Counter[str]] = field(default_factory=dict)  # As in `Dataset`.
    reference: Array | None = None  # The original model's answers, to check ours: float64, or text.
    # The columns of --segments, by heading: float64 or text. A missing value is NaN, or empty.
    segments: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """Data that has been opened. Its rows are parsed and checked only when `take` is called."""

    rows: int
    take: Callable[[Array], Part]  # Takes row numbers in ascending order.
    labels: Array | None = None  # Of all rows: numbers or text, not yet checked.
    numbers: Array | None = None  # Each row's number in DATA, if the source is a sample already.
    columns: tuple[str, ...] | None = None
    resize_crop: ResizeCrop | None = None
    capture: Header | None = None
    left_out: LeftOut = LeftOut()
    accepted: tuple[str, ...] = ()  # The checks that it failed, and that --accept let pass.
    table: Table | None = None  # The table that the rows are read from, if any.
    images: Sequence[ImageSource] | None = None  # Or else the images.
    ids: Sequence[object] | Array | None = None  # Of all rows: a frame's index, or files' names.
    is_folder_of_classes: bool = False
    is_flagged: bool = False  # It holds only inputs that a server flagged.
    is_stream: bool = False  # It was read only a little past any limit.
    skips_lines: bool = False  # Some lines between the rows of its text file were passed over.

    @property
    def is_table(self) -> bool:
        return self.table is not None

    @property
    def is_image_files(self) -> bool:
        return self.images is not None

    @classmethod
    def of(cls, x: StoredRows, labels: Array | None = None) -> Self:
        return cls(len(x), lambda index: Part(x.take(index)), labels)


def as_name(text: object) -> str:
    """A user's name for something, with `?` for each character that could control a terminal."""
    return _NO_TEXT.sub("?", str(text))


def text_array(texts: Iterable[object]) -> Array:
    """An array of variable-length strings. numpy's usual type would pad all to the longest.

    A lone surrogate, such as a file's name may hold, becomes a question mark as in `as_name`.
    """
    return np.array([str(text).encode(errors="replace").decode() for text in texts], "T")


def split_names(text: str) -> list[str]:
    """Split a comma-separated list of names. A name that holds a comma goes in double quotes."""
    cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    return [name.strip() for name in cells]


def names_in(given: Iterable[object] | None) -> tuple[str, ...]:
    """A setting's names as a tuple. A lone string is one name."""
    return (given,) if isinstance(given, str) else () if given is None else tuple(map(str, given))


def first_day(since: Since, now: datetime) -> date:
    """The first day of a capture to read for --since, which is a span back from `now` or a date.

    A capture keeps whole UTC days, so reading starts with the day in which that moment lies: `1d`
    is yesterday and today.
    """
    moment = _parse_since(since.strip()) if isinstance(since, str) else since
    if isinstance(moment, timedelta):
        moment = now - moment
    if isinstance(moment, datetime):
        return (moment if moment.tzinfo is None else moment.astimezone(UTC)).date()
    if isinstance(moment, date):
        return moment
    raise GuardError(
        f"--since is {quote(since)}; give a span such as 7d, 36h or 2w, or a date with the year "
        f"first, such as {now:%Y-%m-%d}"
    )


def _parse_since(text: str) -> date | timedelta | None:
    if span := _SPAN.fullmatch(text):
        return int(span[1]) * _SPAN_UNITS[span[2][0].lower()]
    with contextlib.suppress(ValueError):
        if day := _YEAR_FIRST.fullmatch(text):
            return date(*map(int, day.groups()))
        return datetime.fromisoformat(text)
    return None


def _resize_crop(resize: Size, crop: Size) -> ResizeCrop | None:
    sizes = [None if size is None else tuple(np.ravel(size).tolist()) for size in (resize, crop)]
    for flag, size in zip(("--resize", "--crop"), sizes, strict=True):
        if size is not None and not (
            len(size) in (1, 2) and all(isinstance(n, int) and 0 < n <= _MAX_SIDE for n in size)
        ):
            raise GuardError(f"{flag} is {list(size)}; give N or HEIGHTxWIDTH, up to {_MAX_SIDE}")
    resized, cropped = sizes
    return ResizeCrop(resized, cropped and (cropped[0], cropped[-1])) if any(sizes) else None
