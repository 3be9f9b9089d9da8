"""Giving freed memory back to the system. glibc keeps it otherwise, and it counts as resident."""

import ctypes
import sys

from guard.backends import arena

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    arena.shrink()
    if _MALLOC_TRIM is not None:
        _MALLOC_TRIM(0)
