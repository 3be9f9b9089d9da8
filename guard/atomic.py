"""Writes files and folders so that a reader, or a crash, finds the old one or the new one.

The new one is written beside its destination, as a hidden entry that ends in `.tmp`, and then
swapped in. On Linux that is one step even for a folder. On other systems, and on file systems that
cannot swap, a folder takes two renames. A kill between them leaves the old folder beside its place,
hidden and ending in `.old`, and the next write moves it back.

Each writer locks a hidden `.lck` file while it lives. That tells the next one which entries a
killed writer left, and it removes those.
"""

import ctypes
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from guard.errors import GuardError

if sys.platform != "win32":
    import fcntl

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# The suffixes of a writer's hidden entries: what it writes, what that replaces, and its lock.
_STAGED, _OLD, _LOCK = ".tmp", ".old", ".lck"


def check_writable(path: Path) -> None:
    """Refuse a path that cannot be written, before any long work. Missing parents are fine."""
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
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(target)
        with _new_lock(target) as lock:
            staged = lock.with_suffix(_STAGED)
            try:
                yield staged, target
            finally:
                _remove(staged)
    except OSError as error:
        raise GuardError(
            f"cannot write {path}: {error.strerror or error}; free some space or choose another "
            "path (what was there is unchanged)"
        ) from error


@contextmanager
def _new_lock(target: Path) -> Iterator[Path]:
    """A file beside `target` that is locked for as long as this writer lives."""
    while True:
        lock = target.with_name(f".{target.name}.{secrets.token_hex(4)}{_LOCK}")
        file = lock.open("xb")
        try:
            if sys.platform != "win32":
                with suppress(OSError):  # Where there are no locks, nothing counts as left over.
                    fcntl.flock(file, fcntl.LOCK_EX)
            if lock.exists():  # Until it was locked, another writer could take it for a leftover.
                yield lock
                return
        finally:
            file.close()
            lock.unlink(missing_ok=True)


def _remove_leftovers(target: Path) -> None:
    """Clear up after the writers of `target` that were killed, and leave the living ones alone."""
    ours = re.compile(rf"(\.{re.escape(target.name)}\.[0-9a-f]{{8}})\.(tmp|old|lck)")
    stems = set()
    with suppress(OSError):  # A folder may be writable and not readable.
        names = os.listdir(target.parent)  # noqa: PTH208 (the folder may hold very many)
        stems = {found[1] for found in map(ours.fullmatch, names) if found}
    for lock in (target.with_name(stem + _LOCK) for stem in stems):
        with suppress(OSError):
            _break_lock(lock)
            old = lock.with_suffix(_OLD)
            if old.is_dir() and not target.exists():  # The kill came between two renames.
                old.rename(target)
            _remove(old)
            _remove(lock.with_suffix(_STAGED))


def _break_lock(lock: Path) -> None:
    """Remove a dead writer's lock. Raises `OSError` if that writer lives."""
    with suppress(FileNotFoundError):
        if sys.platform == "win32":
            lock.unlink()  # Windows refuses while the file is open.
        else:
            with lock.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                lock.unlink()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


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
    """Swap two folders by renames. For an instant `target` is absent, and lies at `.old`."""
    aside = staged.with_suffix(_OLD)
    target.rename(aside)
    try:
        staged.rename(target)
    except BaseException:
        aside.rename(target)
        raise
    aside.rename(staged)
