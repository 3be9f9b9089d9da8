"""Ending a request at its deadline, which gRPC does not always do and HTTP never does.

A deadline is a time by `time.monotonic`, or None.
"""

import asyncio
import math
import time
from functools import lru_cache
from typing import Any, TypeVar

from guard.errors import DeadlineError

_Result = TypeVar("_Result")

_SWEEP_SECONDS = 0.002  # The least time between two sweeps.


def check_deadline(deadline: float | None) -> None:
    if deadline is not None and time.monotonic() >= deadline:
        raise DeadlineError


class _Sweeper:
    """One timer for all of a loop's deadlines. Most never come, and a timer for each is costly."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiting: dict[asyncio.Future[Any], float] = {}
        self._loop = loop
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def sweep_by(self, deadline: float) -> None:
        if deadline < self._next:
            if self._timer is not None:
                self._timer.cancel()
            self._next = deadline
            self._timer = self._loop.call_later(deadline - time.monotonic(), self._sweep)

    def _sweep(self) -> None:
        now, self._next = time.monotonic(), math.inf
        for future in [each for each, deadline in self.waiting.items() if deadline <= now]:
            if future.cancel():
                del self.waiting[future]
        if self.waiting:
            self.sweep_by(max(min(self.waiting.values()), now + _SWEEP_SECONDS))


_sweeper_of = lru_cache(1)(_Sweeper)


async def by_deadline(future: asyncio.Future[_Result], deadline: float | None) -> _Result:
    """Await a future. If the deadline comes first, cancel it and raise `DeadlineError`."""
    if deadline is None:
        return await future
    sweeper = _sweeper_of(future.get_loop())
    sweeper.waiting[future] = deadline
    sweeper.sweep_by(deadline)
    try:
        return await future
    except asyncio.CancelledError:
        if future not in sweeper.waiting:
            raise DeadlineError from None
        raise
    finally:
        sweeper.waiting.pop(future, None)
