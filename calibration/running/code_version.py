"""A version that changes with every change of the code, so that nobody has to remember it."""

import hashlib
from functools import cache
from pathlib import Path

from guard.version import __version__

_PACKAGES = tuple(Path(__file__).parents[2] / name for name in ("calibration", "guard"))


@cache
def code_version(packages: tuple[Path, ...] = _PACKAGES) -> str:
    """The release, and a hash of its source files that is the same wherever they are installed."""
    hashed = hashlib.sha256()
    for package in packages:
        for path in sorted(package.rglob("*.py"), key=Path.as_posix):
            hashed.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{__version__}+{hashed.hexdigest()[:12]}"
