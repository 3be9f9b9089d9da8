"""Reading .npy and .npz files, without ever unpickling."""

import contextlib
import mmap
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from calibration.data.reading import Reading, Source
from calibration.data.stored import StoredRows
from calibration.data.tabular.columns import read_table
from guard.errors import GuardError, one_line, quote
from guard.rows.table import as_table
from guard.tensors import Array

# An .npz is unpacked into memory. An .npy is mapped, and so has no limit.
MAX_UNPACKED_BYTES = 16 << 30

# What numpy and zipfile raise for a damaged file.
DAMAGED = (
    ValueError,
    EOFError,
    SyntaxError,
    TypeError,
    TokenError,
    OverflowError,
    RuntimeError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arrays(path: Path, reading: Reading, mapped: bool) -> Source:
    """A source for an .npy if `mapped`, or else for an .npz with rows `x` and any labels `y`."""
    try:
        x, y = (np.load(path, "r", allow_pickle=False), None) if mapped else _read_archive(path)
    except OSError as error:
        raise GuardError(f"cannot read {path}: {error.strerror}; check the path") from error
    except DAMAGED as error:
        if "object" in str(error).lower():
            raise GuardError(
                f"{path} holds pickled objects, which can run code; save numeric arrays instead"
            ) from error
        raise GuardError(f"{path} is damaged ({one_line(error)}); copy or save it again") from error
    if (table := as_table(x, str(path))) is not None:
        source = read_table(table, reading)
        return source if y is None else replace(source, labels=y)
    return Source.of(_mapped(x) if mapped else StoredRows.of(x), y)


def holds_arrays(path: Path) -> bool:
    """Whether a zip file is an .npz. Spreadsheets and torch's files are zip files too."""
    with contextlib.suppress(OSError, *DAMAGED), zipfile.ZipFile(path) as archive:
        return "x.npy" in archive.namelist()
    return False


def _mapped(array: Any) -> StoredRows:
    """The rows of a memory-mapped array, whose pages are released after each read."""

    def read(index: Array) -> Array:
        rows = np.asarray(array[index])
        if hasattr(mmap, "MADV_DONTNEED"):  # Pages that were read would count as our memory.
            array.base.madvise(mmap.MADV_DONTNEED)
        return rows

    return replace(StoredRows.of(array), read=read)


def _read_archive(path: Path) -> tuple[Array, Array | None]:
    with zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        if "x" not in members:
            raise GuardError(
                f"{path} has no array named x, only {quote(list(members))}; "
                "save it with numpy.savez(path, x=data, y=labels)"
            )

        def read(name: str) -> Array:
            if members[name].file_size > MAX_UNPACKED_BYTES:
                raise GuardError(
                    f"{name} in {path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB; "
                    "save it as .npy, which is read from disk as needed"
                )
            with archive.open(members[name]) as member:
                return np.lib.format.read_array(member, allow_pickle=False)

        return read("x"), read("y") if "y" in members else None
