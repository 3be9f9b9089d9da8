"""Pausable work, which a server runs in time slices so that a hard row delays no other.

`Work` is a generator that yields between short steps and returns its result. Most functions that
make one end in -ing, such as `proving`. The pauses decide only when a result comes, never what it
is. A slice ends between two steps, so a large model's may run over.

Floating-point warnings are off while work runs, since a value that is not finite decides nothing.
They are turned off here because a generator cannot carry `np.errstate` between threads.
"""

from collections.abc import Generator
from time import perf_counter
from typing import TypeAlias, TypeVar

import numpy as np

_Result = TypeVar("_Result")

Work: TypeAlias = Generator[None, None, _Result]


class OutOfTimeError(Exception):
    """Thrown into work that will not be resumed, which may catch it and return what it has."""


def finish(work: Work[_Result]) -> _Result:
    """Run `work` to its end, and return its result."""
    with np.errstate(all="ignore"):
        try:
            while True:
                next(work)
        except StopIteration as end:
            result: _Result = end.value
            return result


def advance(work: Work[_Result], seconds: float) -> _Result | None:
    """Run one time slice of `work`. Returns its result, or None if there is more to do.

    At least one step runs, and no step begins after `seconds`.
    """
    stop = perf_counter() + seconds
    with np.errstate(all="ignore"):
        try:
            next(work)
            while perf_counter() < stop:
                next(work)
        except StopIteration as end:
            result: _Result = end.value
            return result
    return None


def cut_short(work: Work[_Result]) -> _Result:
    """Stop `work`, and return its result so far. It must catch `OutOfTimeError`.

    The work must also have begun, or it has no chance to catch anything.
    """
    with np.errstate(all="ignore"):
        try:
            while True:
                work.throw(OutOfTimeError)
        except StopIteration as end:
            result: _Result = end.value
            return result
