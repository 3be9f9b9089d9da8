"""One model's capture on disk: adding rows, and keeping the folder within its quota.

Replicas share the folder without locks, since a row is a file that is made by a rename. They must
run as one user and with the same flags. Replicas that write at the same moment can pass the quota
by one write's rows each, until the next write.

The days before today are kept, the latest first, while they fit one day's quota together, and for
`KEPT_DAYS` at most. So busy traffic is audited on the last 24 to 48 hours, and light traffic adds
up. Only a running server deletes old days.
"""

import bisect
import contextlib
import errno
import io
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
from guard.capture.layout import Header, Listing, file_name
from guard.tensors import TensorSpec

KEPT_DAYS = 30
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_BLOCK_BYTES = 4096
_NPY_HEADER_BYTES = 128
_OVERHEAD_BYTES = 64 << 10  # For a day's header, and the folder itself.
_NAME_BYTES = 64  # For a row's entry in that folder.


@dataclass(frozen=True)
class Quota:
    """How much today may hold of one model's rows. The days before it may hold as much together."""

    rows: int
    size: int  # In bytes.

    def rows_of(self, tensor: TensorSpec) -> int:
        """How many rows of this tensor fit."""
        return self.rows_of_size(_NPY_HEADER_BYTES + tensor.row_bytes)

    def rows_of_size(self, file_size: int) -> int:
        return max(0, min(self.rows, (self.size - _OVERHEAD_BYTES) // on_disk(file_size)))


class Store:
    """One model's folder. Its methods raise `OSError`, and leave it readable wherever they stop."""

    def __init__(self, folder: Path, quota: Quota) -> None:
        self._folder, self._quota = folder, quota
        self._counts: dict[str, int] = {}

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
            write_file(folder, layout.HEADER, f".{secrets.token_hex(4)}.tmp", content)
        listing = layout.list_day(folder)
        try:
            cut = _thin(folder, listing, rows, cut, self._quota.rows_of(header.input))
            npy_header = _npy_header(header.input)
            for key, row in rows.items():
                if key < cut:
                    final, staged = file_name(key, layout.ROW), file_name(key, layout.UNFINISHED)
                    write_file(folder, final, staged, npy_header + row)
                    listing.rows[key] = layout.ROW
        finally:
            self._count(day, listing)
        return cut

    def expire(self, current: str, today: date) -> None:
        """Remove the days before the `current` one that are too old or do not fit the quota."""
        oldest, left = str(today - timedelta(KEPT_DAYS)), self._quota
        self._counts = {current: self.rows_on(current)}
        for folder in reversed(layout.day_folders(self._folder)):
            if folder.name == current:
                continue
            with contextlib.suppress(FileNotFoundError):  # Another replica is at it too.
                listing = layout.list_day(folder)
                rows, size = len(listing.rows), _row_file_size(folder, listing)
                fits, is_latest = left.rows_of_size(size), left.rows == self._quota.rows
                if folder.name < oldest or (rows > fits and not is_latest):
                    shutil.rmtree(folder)
                    left = Quota(0, 0)
                elif rows:
                    _thin(folder, listing, (), layout.KEYS, fits)
                    self._count(folder.name, listing)
                    used = _OVERHEAD_BYTES + rows * on_disk(size)
                    left = Quota(left.rows - rows, left.size - used)

    def recount(self) -> None:
        """Count every day's rows anew, which needs no room on the disk."""
        self._counts = {}
        with contextlib.suppress(OSError):
            for folder in layout.day_folders(self._folder):
                with contextlib.suppress(OSError):
                    self._count(folder.name, layout.list_day(folder))

    def rows_on(self, day: str) -> int:
        """The number of a day's readable rows, as of its last listing. This touches no file."""
        return self._counts.get(day, 0)

    @property
    def rows(self) -> int:
        """The sum of `rows_on` over all days."""
        return sum(self._counts.values())

    def _count(self, day: str, listing: Listing) -> None:
        self._counts[day] = len(listing.finished)


def _thin(folder: Path, listing: Listing, new: Collection[int], cut: int, rows: int) -> int:
    """Lower the cut until `rows` are left, with the `new` keys among them.

    The rows that are removed leave `listing` too.
    """
    keys = sorted({*listing.rows, *new})
    cut = min(cut, listing.cut, *keys[rows : rows + 1])
    if cut < listing.cut:  # First, so that a reader never misses a row below the cut that it sees.
        (folder / file_name(cut, layout.CUT)).touch(0o600)
    outdated = [file_name(key, layout.CUT) for key in listing.cuts if key > cut]
    beyond = keys[bisect.bisect_left(keys, cut) :]
    outdated += [file_name(key, listing.rows.pop(key)) for key in beyond if key in listing.rows]
    for name in outdated:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{folder}/{name}")  # noqa: PTH108 (a Path costs as much as the call)
    return cut


def _npy_header(tensor: TensorSpec) -> bytes:
    """The bytes that come before the row in an .npy file of one row."""
    file = io.BytesIO()
    fields = {"descr": tensor.dtype.str, "fortran_order": False, "shape": tuple(tensor.row_shape)}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


def write_file(folder: Path, name: str, staged_name: str, content: bytes) -> None:
    """Write a file whole or not at all, readable by this user alone."""
    staged = f"{folder}/{staged_name}"
    try:
        file = os.open(staged, _NEW_FILE, 0o600)  # A file object would add system calls.
        try:
            while content:
                content = content[os.write(file, content) :]
        finally:
            os.close(file)
        with contextlib.suppress(FileNotFoundError):  # Another replica has just thinned it out.
            os.replace(staged, f"{folder}/{name}")  # noqa: PTH105 (a Path costs as much as the call)
    except OSError:
        Path(staged).unlink(missing_ok=True)
        raise


def _row_file_size(folder: Path, listing: Listing) -> int:
    files = (folder / file_name(key, layout.ROW) for key in listing.finished)
    return next((file.stat().st_size for file in files), 0)


def on_disk(file_size: int) -> int:
    """An estimate of the bytes that a file takes, in whole blocks and with its folder's entry."""
    return -(-file_size // _BLOCK_BYTES) * _BLOCK_BYTES + _NAME_BYTES
