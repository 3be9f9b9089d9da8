"""One model's capture on disk. Replicas share it without locks: a row is a file, made by rename."""

import contextlib
import errno
import io
import math
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from guard.capture import layout
from guard.capture.layout import Header, Listing, keyed
from guard.tensors import TensorSpec

KEPT_DAYS = 30
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_BLOCK_BYTES = 4096
_NPY_HEADER_BYTES = 128
_OVERHEAD_BYTES = 64 << 10  # For a day's header, and the folder itself.
_NAME_BYTES = 64  # For a row's entry in that folder.


@dataclass(frozen=True)
class Quota:
    """Today may hold this much, and so may the days before it together."""

    rows: int
    size: int  # In bytes.

    def rows_of(self, tensor: TensorSpec) -> int:
        return self.rows_of_size(_NPY_HEADER_BYTES + row_bytes(tensor))

    def rows_of_size(self, file_size: int) -> int:
        return max(0, min(self.rows, (self.size - _OVERHEAD_BYTES) // _on_disk(file_size)))


def row_bytes(tensor: TensorSpec) -> int:
    return math.prod(tensor.row_shape) * tensor.dtype.itemsize


class Store:
    """Its methods raise `OSError`, and leave a readable capture wherever they stop."""

    def __init__(self, folder: Path, quota: Quota) -> None:
        self._folder, self._quota = folder, quota

    def create(self) -> None:
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)

    def check(self) -> None:
        """Create the folder, and try a file in it."""
        self.create()
        with tempfile.TemporaryFile(dir=self._folder):
            pass

    def add(self, header: Header, day: str, rows: Mapping[int, bytes], cut: int) -> int:
        """Keep the lowest keys among these rows and the day's. Returns the day's cut."""
        folder = self._folder / day
        if not (folder / layout.HEADER).exists():
            self.create()
            folder.mkdir(0o700, exist_ok=True)
            content = replace(header, created=time.time()).encode()
            _write(folder / layout.HEADER, folder / f".{secrets.token_hex(4)}.tmp", content)
        tensor = header.input
        cut = _thin(folder, layout.list_day(folder), rows, cut, self._quota.rows_of(tensor))
        for key, row in rows.items():
            if key < cut:
                file = io.BytesIO()
                np.save(file, np.frombuffer(row, tensor.dtype).reshape(tensor.row_shape))
                final, staged = (keyed(folder, key, k) for k in (layout.ROW, layout.UNFINISHED))
                _write(final, staged, file.getvalue())
        return cut

    def expire(self, current: str, today: date) -> None:
        """Keep the latest days that fit the quota together, so that light traffic adds up."""
        oldest, left = str(today - timedelta(KEPT_DAYS)), self._quota
        for folder in reversed(layout.day_folders(self._folder)):
            if folder.name == current:
                continue
            with contextlib.suppress(FileNotFoundError):  # Another replica is at it too.
                listing = layout.list_day(folder)
                rows, size = len(listing.rows), _row_file_size(listing)
                fits, is_latest = left.rows_of_size(size), left.rows == self._quota.rows
                if folder.name < oldest or (rows > fits and not is_latest):
                    shutil.rmtree(folder)
                    left = Quota(0, 0)
                elif rows:
                    _thin(folder, listing, (), layout.KEYS, fits)
                    used = _OVERHEAD_BYTES + rows * _on_disk(size)
                    left = Quota(left.rows - rows, left.size - used)

    def count(self) -> int:
        total = 0
        for folder in layout.day_folders(self._folder):
            with contextlib.suppress(FileNotFoundError):
                total += len(layout.list_day(folder).rows)
        return total


def _thin(folder: Path, listing: Listing, new: Collection[int], cut: int, rows: int) -> int:
    """Lower the cut until `rows` are left, with the `new` keys among them."""
    keys = sorted({*listing.rows, *new})
    cut = min(cut, listing.cut, *keys[rows : rows + 1])
    if cut < listing.cut:  # First, so that a reader never misses a row below the cut that it sees.
        keyed(folder, cut, layout.CUT).touch(0o600)
    outdated = [path for key, path in listing.cuts.items() if key > cut]
    for path in outdated + [path for key, path in listing.rows.items() if key >= cut]:
        path.unlink(missing_ok=True)
    return cut


def _write(path: Path, staged: Path, content: bytes) -> None:
    try:
        with open(staged, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
        with contextlib.suppress(FileNotFoundError):  # Another replica has just thinned it out.
            staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def _row_file_size(listing: Listing) -> int:
    finished = (path for path in listing.rows.values() if path.suffix == f".{layout.ROW}")
    return next((path.stat().st_size for path in finished), 0)


def _on_disk(file_size: int) -> int:
    return -(-file_size // _BLOCK_BYTES) * _BLOCK_BYTES + _NAME_BYTES
