"""Giving freed memory back to the system. glibc keeps it otherwise, and it counts as resident."""

import ctypes
import sys


def trim_heap() -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
