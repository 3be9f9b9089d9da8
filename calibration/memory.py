"""Recognising a lack of memory, which must stop a run and never lead to a weaker method."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from guard.errors import GuardError

# torch on a CPU, cuBLAS, cuDNN and ONNX Runtime raise their general errors, and say so in words.
_NO_MEMORY = re.compile(
    r"out of memory|not enough memory|(can't|cannot|failed to) allocate memory|bad.alloc"
    r"|ALLOC(ATION)?_FAILED",
    re.IGNORECASE,
)
_ON_A_GPU = re.compile(r"\b(cuda|cublas|cudnn)", re.IGNORECASE)


class OutOfMemoryError(GuardError):
    """The machine, or its GPU, has no room for the work."""


def stop_if_out_of_memory(error: BaseException) -> None:
    """Raise `OutOfMemoryError` if `error` is a lack of memory. Call it before any fallback."""
    if isinstance(error, OutOfMemoryError):
        raise error
    if error.__cause__ is not None:
        stop_if_out_of_memory(error.__cause__)
    if isinstance(error, GuardError):  # Its words may be the user's, such as a file's name.
        return
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        raise OutOfMemoryError(
            "the GPU ran out of memory; free some, or give --device cpu"
            if _ON_A_GPU.search(str(error))
            else "this machine ran out of memory; free some, or set OMP_NUM_THREADS=1 to work on "
            "fewer rows at a time"
        ) from error


@contextmanager
def naming_lack_of_memory() -> Iterator[None]:
    """Turn any library's lack of memory, in a block or function, into `OutOfMemoryError`."""
    try:
        yield
    except Exception as error:  # Every error is raised again.
        stop_if_out_of_memory(error)
        raise
