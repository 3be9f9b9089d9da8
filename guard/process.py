"""Savings at start-up and exit that only the `guard` command may make, since it owns its process.

A program that imports our packages gets none of them, as they would alter its other libraries.
"""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_is_ours = False


def take_over() -> None:
    """Declare that only our own code runs in this process. It must come before numpy's import."""
    global _is_ours
    _is_ours = True
    # Each of OpenBLAS's threads spins for 2 to this power of cycles before it sleeps. Its default
    # of 26 costs a short command more CPU than its work does, on a machine with many cores.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    atexit.register(gc.freeze)  # Python would search all modules' objects for garbage as it exits.


@contextmanager
def hiding(package: str) -> Iterator[None]:
    """Make a package look absent to the imports in this block, if the process is ours.

    A library that would load it only for optional features then loads faster, and lacks those.
    """
    hides = _is_ours and package not in sys.modules
    if hides:
        sys.modules[package] = None  # type: ignore[assignment]  # Python's own way to say so.
    try:
        yield
    finally:
        if hides:
            del sys.modules[package]
