"""Writing files and folders so that a reader, or a crash, finds the old one or the new one."""

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from guard.errors import GuardError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def check_writable(path: Path) -> None:
    """Refuse now what would otherwise fail after the long work. Missing parents are fine."""
    parent = next(folder for folder in path.resolve().parents if os.path.lexists(folder))
    if not parent.is_dir():
        raise GuardError(f"cannot write {path}: {parent} is not a folder; choose another path")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise GuardError(f"cannot write {path}: {parent} is read-only; choose another path")


@contextmanager
def replacing_file(path: Path) -> Iterator[BinaryIO]:
    """An open file that takes the place of `path` if the block ends well."""
    with _staging(path) as (staged, target):
        with staged.open("xb") as file:
            yield file
        _sync(staged)
        staged.replace(target)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `path` if the block ends well."""
    with _staging(path) as (staged, target):
        staged.mkdir()
        yield staged
        for entry in staged.iterdir():
            # A link or a read-only file is the user's own, and was only carried over.
            if entry.is_file() and not entry.is_symlink() and os.access(entry, os.W_OK):
                _sync(entry)
        if not target.exists():
            staged.rename(target)
            return
        shutil.copymode(target, staged)
        if not _exchange(staged, target):
            _exchange_in_steps(staged, target)


@contextmanager
def _staging(path: Path) -> Iterator[tuple[Path, Path]]:
    target = path.resolve()
    staged = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield staged, target
    except OSError as error:
        raise GuardError(
            f"cannot write {path}: {error.strerror or error}; free some space or choose another "
            "path (what was there is unchanged)"
        ) from error
    finally:
        if os.path.isdir(staged):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            shutil.rmtree(staged, ignore_errors=True)
        elif os.path.lexists(staged):
            staged.unlink()


def _sync(path: Path) -> None:
    with path.open("r+b") as file:  # Windows syncs only a file that is open for writing.
        os.fsync(file.fileno())


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system and the file system can."""
    if sys.platform != "linux":
        return False
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and (
        renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
    )


def _exchange_in_steps(staged: Path, target: Path) -> None:
    """For an instant there is no `target`, and the old folder lies whole beside it as `.old`."""
    aside = staged.with_suffix(".old")
    target.rename(aside)
    try:
        staged.rename(target)
    except BaseException:
        aside.rename(target)
        raise
    aside.rename(staged)
