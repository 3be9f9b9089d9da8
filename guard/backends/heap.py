"""Gives freed memory back to the system. glibc keeps it otherwise, and it counts as resident."""

import ctypes
import sys

from guard.backends import arena

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_MALLOC_TRIM, _MALLOPT = (getattr(_LIBC, name, None) for name in ("malloc_trim", "mallopt"))
_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD = -3, -1  # From glibc's malloc.h.


def trim_heap() -> None:
    arena.shrink()
    if _MALLOC_TRIM is not None:
        _MALLOC_TRIM(0)


def reuse_blocks_up_to(size: int) -> None:
    """Keep freed blocks of up to that many bytes, and give larger ones back at once.

    Left to itself, glibc moves that limit. A block that it gives back is dear to get again.
    """
    if _MALLOPT is not None:
        _MALLOPT(_M_MMAP_THRESHOLD, size)
        _MALLOPT(_M_TRIM_THRESHOLD, 2 * size)
