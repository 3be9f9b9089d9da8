"""Loading a `Dataset`: checked rows, from a file, a folder or a Python object.

Every row must be finite, except for missing values that the model takes. Any other row is refused
by its number. `calibration.data.stream` marks such rows instead, and goes on.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from calibration.checks import Alarm
from calibration.data.captures import is_capture, read_capture
from calibration.data.folders import visible_files
from calibration.data.images import is_image, read_images, resized_arrays
from calibration.data.in_memory import read_object
from calibration.data.labels import class_numbers, is_lopsided
from calibration.data.numpy_files import holds_arrays, read_arrays
from calibration.data.reading import LeftOut, Reading, Source, as_name
from calibration.data.reviews import is_review, read_review
from calibration.data.stored import StoredRows
from calibration.data.tabular.columns import read_table
from guard.bundle.preprocessing import WHITE, finite_range, to_data_units
from guard.bundle.resize_crop import ResizeCrop
from guard.capture.layout import Header
from guard.errors import GuardError, needs_extra, quote
from guard.rows.schema import Vocabularies
from guard.tensors import Array

DataSource: TypeAlias = str | os.PathLike[str] | Array | tuple[Any, Any] | Iterable[Any]

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_ADVICE = {
    (".xlsx", ".xls", ".ods"): "save its sheet as CSV",
    (
        ".pkl",
        ".pickle",
        ".joblib",
        ".pt",
        ".pth",
    ): "a pickle can run code, so save it as one of those",
    (".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz"): "unpack it",
}


@dataclass(frozen=True)
class TableOnDisk:
    """A table that has yet to be opened, to be read whole or in blocks."""

    parts: list[Path] | None  # Of Parquet. None for a text file.


@dataclass(frozen=True)
class Cut:
    """What is known of the rows that --limit left out, to tell whether the data is sorted."""

    lopsided: bool | None  # Whether their labels differ from the others'. None without labels.
    sample: Callable[[int], StoredRows] | None  # Draws that many of them. None for a stream.


@dataclass(frozen=True)
class Dataset:
    """Rows that were checked, with their labels, their ids and what their source says of them.

    `x` holds the rows as they were stored. `low` and `high` are their least and greatest number, in
    data units.
    """

    x: StoredRows
    numbers: Array  # Each row's number in DATA, from 0.
    labels: Array | None
    low: float
    high: float
    classes: list[str] | None = None  # Each class number's name, if labels were text.
    # What names each row in an output: its `id`, or its `line` or `row` where some are left out.
    identifiers: Mapping[str, Array] = field(default_factory=dict)
    columns: tuple[str, ...] | None = None
    resize_crop: ResizeCrop | None = None  # The resize and crop that the rows have had.
    capture: Header | None = None  # Where the rows come from a capture.
    cut: Cut | None = None  # Where --limit left rows out.
    left_out: LeftOut = LeftOut()  # noqa: RUF009 (it is frozen)
    vocabularies: Vocabularies = ()  # Each feature's vocabulary, or None for a number.
    # By feature: how often each text outside its vocabulary occurs.
    unknown_texts: Mapping[int, Counter[str]] = field(default_factory=dict)
    reference: Array | None = None  # The cells of --reference-column, as in `Part`.
    segments: Mapping[str, Array] = field(default_factory=dict)  # The columns of --segments.
    accepted: tuple[str, ...] = ()  # The checks that reading it failed, and --accept let pass.
    is_image_files: bool = False
    is_flagged: bool = False  # The data holds only inputs that a server flagged.
    folders: tuple[str, ...] = ()  # Class folders, sorted as text, until their order is known.

    def __len__(self) -> int:
        return len(self.x)

    @property
    def ids(self) -> Array | None:
        """Each row's file name, or its id in a table, as text."""
        return self.identifiers.get("id")

    @property
    def is_resized(self) -> bool:
        return self.resize_crop is not None

    @property
    def only_flagged(self) -> Alarm | None:
        """An alarm if all rows are flagged inputs, for a command that needs a sample of traffic."""
        message = (
            "the data holds only inputs that were flagged, so a result on it would not hold for "
            "traffic; give a sample of all inputs, such as `guard serve --capture` keeps"
        )
        return Alarm("only-flagged", message) if self.is_flagged else None

    def labels_by_folder(self, order: Sequence[str]) -> Array:
        """The place in `order` of each image's folder."""
        places = {name: place for place, name in enumerate(order)}
        ids = () if self.ids is None else self.ids
        return np.array([places[each.partition("/")[0]] for each in ids])

    @property
    def white(self) -> int | None:
        """The level that was read as 1, where the rows are pixels."""
        return WHITE if self.x.dtype == np.uint8 else self.x.white

    def chunks(self) -> Iterator[Array]:
        return self.x.chunks()

    def spread(self, count: int) -> Array:
        """The places of `count` rows from all over the data. They repeat if it has fewer."""
        return np.linspace(0, len(self) - 1, count).astype(int)

    def take(self, index: Array) -> Self:
        return replace(
            self,
            x=self.x.take(index),
            numbers=self.numbers[index],
            labels=None if self.labels is None else self.labels[index],
            reference=None if self.reference is None else self.reference[index],
            segments={name: each[index] for name, each in self.segments.items()},
            identifiers={name: each[index] for name, each in self.identifiers.items()},
        )


def load_dataset(
    data: DataSource, limit: int | None = None, reading: Reading | None = None
) -> Dataset:
    """Read and check the rows of `data`: all, the first `limit`, or the sample of `reading`."""
    if limit is not None and limit < 1:
        raise GuardError(f"--limit is {limit}; give a positive number of rows")
    reading = reading or Reading()
    reading = replace(reading, resize_crop=reading.resize_crop_over(None))
    if isinstance(data, str | os.PathLike):
        source = _read_path(Path(data), reading, limit or reading.sample)
    else:
        source = read_object(data, reading, limit)
    check_flags(reading, source.is_table, source.capture is not None)
    labels, classes = class_numbers(source.labels, source.rows)

    count = min(limit or reading.sample or source.rows, source.rows)
    # A capture's rows are shuffled already, so its first ones are a sample.
    sample = reading.sampled(source.rows) if source.capture is None else None
    index = np.arange(count) if sample is None else sample
    numbers = index if source.numbers is None else source.numbers
    part = source.take(index)
    x, resize_crop = resized(part.x, source, reading)
    low, high = _span(x, numbers, reading)

    is_sample = sample is not None or source.numbers is not None
    identifiers = {"row": numbers} if is_sample else {}
    if part.lines is not None and (source.skips_lines or is_sample):
        identifiers = {"line": part.lines}
    is_cut = not is_sample and count < source.rows and source.capture is None
    return Dataset(
        x=x,
        numbers=numbers,
        labels=None if labels is None else labels[index],
        low=low,
        high=high,
        classes=classes,
        identifiers=identifiers if part.ids is None else {"id": part.ids},
        columns=source.columns,
        resize_crop=resize_crop,
        capture=source.capture,
        cut=_cut(source, labels, count, reading) if is_cut else None,
        left_out=source.left_out,
        vocabularies=reading.vocabularies if source.is_table or source.capture is not None else (),
        unknown_texts=part.unknown_texts,
        reference=part.reference,
        segments=part.segments,
        accepted=source.accepted,
        is_image_files=source.is_image_files,
        is_flagged=source.is_flagged,
        folders=_class_folders(source),
    )


def resized(
    x: StoredRows, source: Source, reading: Reading
) -> tuple[StoredRows, ResizeCrop | None]:
    """The rows in the units of `reading`, and the resize and crop that they have had.

    Image files are resized as they are read. An array is resized only for a model of transformers.
    """
    resize_crop = reading.resize_crop
    are_levels = x.dtype.kind in "iu" and len(x.shape) in (3, 4) and not source.is_image_files
    if are_levels and resize_crop is not None and resize_crop.is_of_transformers:
        return resized_arrays(x, resize_crop), resize_crop
    return x.in_units(reading.white), source.resize_crop


def check_flags(reading: Reading, is_table: bool, is_capture: bool) -> None:
    """Refuse the flags that are for another kind of data."""
    if not is_table and (reading.label_column or reading.id_column or reading.drop_columns):
        raise GuardError(
            "--label-column, --id-column and --drop-columns are for a table; leave them out"
        )
    if not is_table and reading.reference_column is not None:
        raise GuardError("--reference-column is for a table; leave it out")
    for flag, names in (("--segments", reading.segments), ("--keep-columns", reading.keep_columns)):
        if names and not is_table:
            raise GuardError(f"{flag} names a table's columns; leave it out, or give a table")
    if reading.since is not None and not is_capture:
        raise GuardError("--since is for a capture, and other data has no days; leave it out")


def _cut(source: Source, labels: Array | None, kept: int, reading: Reading) -> Cut:
    if source.is_stream:
        return Cut(None, None)

    def sample(count: int) -> StoredRows:
        rest = source.rows - kept
        index = np.random.default_rng(0).choice(rest, min(count, rest), replace=False)
        return resized(source.take(kept + np.sort(index)).x, source, reading)[0]

    if labels is not None and labels.ndim == 1:
        return Cut(is_lopsided(labels, kept), None)
    return Cut(None, sample)


def _class_folders(source: Source) -> tuple[str, ...]:
    if source.labels is None or not source.is_folder_of_classes:
        return ()
    return tuple(map(as_name, np.unique(source.labels)))


def _span(x: StoredRows, numbers: Array, reading: Reading) -> tuple[float, float]:
    """The least and the greatest of the numbers, in data units."""
    numeric = [place for place, each in enumerate(reading.vocabularies) if each is None]
    low, high, start = math.inf, -math.inf, 0
    for chunk in x.chunks():
        has_texts = len(numeric) < len(reading.vocabularies) and chunk.shape[1:] == (
            len(reading.vocabularies),
        )
        values = to_data_units(chunk[:, numeric] if has_texts else chunk)
        if values.size:
            least, greatest = finite_range(values, numbers[start:], reading.takes_missing)
            low, high = min(low, least), max(high, greatest)
        start += len(chunk)
    return (low, high) if low <= high else (0, 0)


def _read_path(path: Path, reading: Reading, limit: int | None) -> Source:
    found = open_path(path, reading, limit)
    if isinstance(found, Source):
        return found
    with needs_extra("data"):
        from calibration.data.tabular.parquet import read_parquet
        from calibration.data.tabular.text import read_text

    if found.parts is not None:
        table, index = read_parquet(path, found.parts)
        return read_table(table, reading, index)
    table, accepted = read_text(path, reading)
    return replace(read_table(table, reading), accepted=accepted)


def open_path(path: Path, reading: Reading, limit: int | None) -> Source | TableOnDisk:
    """Open DATA by its kind, which a file's first bytes decide, or for a text file its suffix."""
    if is_capture(path):
        return read_capture(path, reading, limit)
    if path.is_dir():
        return _open_folder(path, reading)
    try:
        with path.open("rb") as file:
            magic = file.read(6)
    except OSError as error:
        raise GuardError(f"cannot read {path}: {error.strerror}; check the path") from error
    suffix = path.suffix.lower()
    advice = next((text for ends, text in _ADVICE.items() if suffix in ends), None)
    if magic == b"\x93NUMPY":
        return read_arrays(path, reading, mapped=True)
    if magic.startswith(b"PK\x03\x04") and (advice is None or holds_arrays(path)):
        return read_arrays(path, reading, mapped=False)
    if magic.startswith(b"PAR1") or suffix in PARQUET_SUFFIXES:
        return TableOnDisk([path])
    if suffix in TEXT_SUFFIXES:
        return TableOnDisk(None)
    raise GuardError(
        f"{path} is not an .npy or .npz file, nor CSV, TSV or Parquet; "
        + (advice or "give one of those, or a folder of images")
    )


def _open_folder(folder: Path, reading: Reading) -> Source | TableOnDisk:
    files = visible_files(folder)
    if is_review(files):
        return read_review(folder, files, reading)
    if any(map(is_image, files)):
        return read_images(folder, files, reading)
    if parts := [each for each in files if each[-1].lower().endswith(PARQUET_SUFFIXES)]:
        return TableOnDisk([folder.joinpath(*each) for each in parts])
    held = f", only files such as {quote('/'.join(files[0]))}" if files else ""
    raise GuardError(
        f"{folder} holds no images and no Parquet parts{held}; give a folder of PNG or JPEG "
        "files, or one file of rows"
    )
