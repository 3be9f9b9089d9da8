"""Listing the files of a folder of data."""

import os
from collections.abc import Iterator
from pathlib import Path

from guard.errors import GuardError

_SYSTEM_NAMES = ("thumbs.db", "desktop.ini", "__macosx", "_temporary")


def visible_files(folder: Path) -> list[tuple[str, ...]]:
    """The path of each file below `folder`, as a tuple of its parts, in sorted order.

    Hidden files and the system's own are passed over. Links are followed.
    """
    return sorted(_walk(folder))


def _walk(folder: Path) -> Iterator[tuple[str, ...]]:
    def refuse(error: OSError) -> None:
        raise GuardError(f"cannot read {error.filename}: {error.strerror}; check its permissions")

    def visible(names: list[str]) -> list[str]:
        return [name for name in names if name[0] != "." and name.lower() not in _SYSTEM_NAMES]

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        parts = here.relative_to(folder).parts
        # A link may lead to a class's folder, but not back to one that it lies in.
        above = {folder.joinpath(*parts[:depth]).resolve() for depth in range(len(parts) + 1)}
        folders[:] = [name for name in visible(folders) if (here / name).resolve() not in above]
        yield from ((*parts, name) for name in visible(files))
