"""Checked rows of data, from a file, a folder or arrays."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from calibration.data.captures import is_capture, read_capture
from calibration.data.images import Names, read_folder
from calibration.data.numpy_files import read_arrays
from calibration.data.stored import StoredRows
from guard.capture.layout import Header
from guard.errors import GuardError, one_line
from guard.preprocessing import finite_range, to_data_units
from guard.tensors import Array

DataSource: TypeAlias = str | os.PathLike[str] | Array | tuple[Array, Array]


@dataclass(frozen=True)
class Dataset:
    """`x` is as it was stored. `low` and `high` are in data units."""

    x: StoredRows
    labels: Array | None
    low: float
    high: float
    names: Names | None = None
    capture: Header | None = None

    def __len__(self) -> int:
        return len(self.x)

    def chunks(self) -> Iterator[Array]:
        return self.x.chunks()


def load_dataset(source: DataSource, limit: int | None = None) -> Dataset:
    """The first `limit` rows, all of them finite."""
    if limit is not None and limit < 1:
        raise GuardError(f"--limit is {limit}; give a positive number of rows")
    capture = None
    if isinstance(source, str | os.PathLike) and is_capture(Path(source)):
        source, capture = read_capture(Path(source))
    x, y, names = _arrays(source)
    labels = None if y is None else _class_numbers(y, len(x))[:limit]
    x, low, high, start = x.first(limit), math.inf, -math.inf, 0
    for chunk in x.chunks():
        least, greatest = finite_range(to_data_units(chunk), first_row=start)
        low, high, start = min(low, least), max(high, greatest), start + len(chunk)
    return Dataset(x, labels, low, high, names, capture)


def _arrays(source: DataSource) -> tuple[StoredRows, Array | None, Names | None]:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return read_folder(path) if path.is_dir() else (*read_arrays(path), None)
    try:
        x, y = map(np.asarray, source) if isinstance(source, tuple) else (np.asarray(source), None)
    except ValueError as error:
        raise GuardError(
            f"cannot use the data ({one_line(error)}); give a path, an array or a pair (x, y)"
        ) from error
    return StoredRows.of(x), y, None


def _class_numbers(y: Array, rows: int) -> Array:
    if y.shape not in ((rows,), (rows, 1)):
        raise GuardError(
            f"the labels y have shape {list(y.shape)}, but x has {rows} rows; "
            "give one class number a row, or leave y out"
        )
    if y.dtype.kind not in "fiub" or not np.all(np.isfinite(y) & (y == np.floor(y))):
        raise GuardError("the labels y are not whole numbers; give class numbers, or leave y out")
    return y.reshape(rows).astype(np.int64)
