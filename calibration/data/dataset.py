"""Checked rows of data, from a file, a folder or Python's own objects."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from calibration.data.captures import is_capture, read_capture
from calibration.data.image_files import WHITE
from calibration.data.images import read_folder
from calibration.data.in_memory import read_object
from calibration.data.labels import class_numbers, is_lopsided
from calibration.data.numpy_files import holds_arrays, read_arrays
from calibration.data.reading import LeftOut, Reading, Source, Texts, as_name
from calibration.data.stored import StoredRows
from guard.bundle.framing import Framing
from guard.bundle.preprocessing import finite_range, to_data_units
from guard.capture.layout import Header
from guard.errors import GuardError, needs_extra
from guard.tensors import Array

log = logging.getLogger(__name__)

DataSource: TypeAlias = str | os.PathLike[str] | Array | tuple[Any, Any] | Iterable[Any]

_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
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
class Dataset:
    """`x` is as it was stored. `low` and `high` are in data units."""

    x: StoredRows
    labels: Array | None
    low: float
    high: float
    classes: list[str] | None = None  # Where the labels were text: the one for each number.
    ids: Array | None = None
    columns: tuple[str, ...] | None = None
    framing: Framing | None = None
    capture: Header | None = None
    cut: bool = False  # The limit left rows out.
    lopsided: bool = False  # And those have other labels than these.
    left_out: LeftOut = LeftOut()  # noqa: RUF009 (it is frozen)
    texts: Texts = ()  # In `x`, each is its place here.
    warnings: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()  # Of the classes, sorted as text, while nothing says their order.

    def __len__(self) -> int:
        return len(self.x)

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

    def take(self, index: Array) -> Self:
        labels, ids = (None if each is None else each[index] for each in (self.labels, self.ids))
        return replace(self, x=self.x.take(index), labels=labels, ids=ids)


def load_dataset(
    data: DataSource, limit: int | None = None, reading: Reading | None = None
) -> Dataset:
    """The first `limit` rows, all finite but for the gaps that the model takes."""
    if limit is not None and limit < 1:
        raise GuardError(f"--limit is {limit}; give a positive number of rows")
    reading = reading or Reading()
    if isinstance(data, str | os.PathLike):
        source = _read_path(Path(data), reading, limit)
    else:
        source = read_object(data, reading, limit)
    if not source.is_table and (reading.label_column or reading.id_column or reading.drop_columns):
        raise GuardError(
            "--label-column, --id-column and --drop-columns are for a table; leave them out"
        )
    if reading.since is not None and source.capture is None:
        raise GuardError("--since is for a capture, and other data has no days; leave it out")
    labels, classes = class_numbers(source.labels, len(source.x))
    x = source.x.first(limit)
    low, high = _span(x, source.texts, reading.gaps)
    for warning in source.warnings:
        log.warning(warning)
    return Dataset(
        x=x,
        labels=None if labels is None else labels[:limit],
        low=low,
        high=high,
        classes=classes,
        ids=None if source.ids is None else source.ids[:limit],
        columns=source.columns,
        framing=source.framing,
        capture=source.capture,
        cut=len(x) < len(source.x),
        lopsided=labels is not None and labels.ndim == 1 and is_lopsided(labels, len(x)),
        left_out=source.left_out,
        texts=source.texts,
        warnings=source.warnings,
        folders=_class_folders(data, source),
    )


def _class_folders(data: DataSource, source: Source) -> tuple[str, ...]:
    if source.labels is None or not isinstance(data, str | os.PathLike) or not Path(data).is_dir():
        return ()
    return tuple(map(as_name, np.unique(source.labels)))


def _span(x: StoredRows, texts: Texts, gaps: bool) -> tuple[float, float]:
    """Of the numbers, in data units."""
    numeric = [place for place, each in enumerate(texts) if each is None]
    low, high, start = math.inf, -math.inf, 0
    for chunk in x.chunks():
        numbers = chunk[:, numeric] if len(numeric) < len(texts) else chunk
        if numbers.size:
            least, greatest = finite_range(to_data_units(numbers), start, gaps)
            low, high = min(low, least), max(high, greatest)
        start += len(chunk)
    return (low, high) if low <= high else (0, 0)


def _read_path(path: Path, reading: Reading, limit: int | None) -> Source:
    """A file's first bytes decide its kind, and for text its name."""
    if is_capture(path):
        return read_capture(path, reading, limit)
    if path.is_dir():
        return read_folder(path, reading, limit)
    try:
        with path.open("rb") as file:
            magic = file.read(6)
    except OSError as error:
        raise GuardError(f"cannot read {path}: {error.strerror}; check the path") from error
    suffix = path.suffix.lower()
    advice = next((text for ends, text in _ADVICE.items() if suffix in ends), None)
    if magic == b"\x93NUMPY":
        return Source(*read_arrays(path, mapped=True))
    if magic.startswith(b"PK\x03\x04") and (advice is None or holds_arrays(path)):
        return Source(*read_arrays(path, mapped=False))
    if magic.startswith(b"PAR1") or suffix in (*_TEXT_SUFFIXES, ".parquet"):
        with needs_extra("data"):
            from calibration.data.tabular import columns, files

            is_text = suffix in _TEXT_SUFFIXES and not magic.startswith(b"PAR1")
            table = files.read_text(path, reading) if is_text else files.read_parquet(path)
        return columns.read_table(table, reading, limit)
    raise GuardError(
        f"{path} is not an .npy or .npz file, nor CSV, TSV or Parquet; "
        + (advice or "give one of those, or a folder of images")
    )
