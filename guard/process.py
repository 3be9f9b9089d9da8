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
def importing(without: str | None = None) -> Iterator[None]:
    """Speed up the imports in this block, if the process is ours.

    Modules' objects live to the end, so the garbage collector is told to pass them over. The
    package `without` looks absent meanwhile, to a library that wants it only for optional features.
    """
    if not _is_ours:
        yield
        return
    hidden = None if without in sys.modules else without
    if hidden:
        sys.modules[hidden] = None  # type: ignore[assignment]  # Python's own way to say so.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        if hidden:
            del sys.modules[hidden]
