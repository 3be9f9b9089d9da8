"""Work that can be paused: a generator that yields between short steps, and returns its result.

Floating-point warnings are off while it runs, since what is not finite settles nothing. They are
set here because a generator cannot carry `np.errstate` from one thread to another.
"""

from collections.abc import Generator
from time import perf_counter
from typing import TypeAlias, TypeVar

import numpy as np

_Result = TypeVar("_Result")

Work: TypeAlias = Generator[None, None, _Result]


class OutOfTimeError(Exception):
    """Thrown into work that will not be resumed. It may catch this, and return what it has."""


def finish(work: Work[_Result]) -> _Result:
    with np.errstate(all="ignore"):
        try:
            while True:
                next(work)
        except StopIteration as end:
            result: _Result = end.value
            return result


def advance(work: Work[_Result], seconds: float) -> _Result | None:
    """Run one slice: at least a step, and none begins after `seconds`. None if there is more."""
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
    """The result so far, of work that has begun and that catches `OutOfTimeError`."""
    with np.errstate(all="ignore"):
        try:
            while True:
                work.throw(OutOfTimeError)
        except StopIteration as end:
            result: _Result = end.value
            return result
