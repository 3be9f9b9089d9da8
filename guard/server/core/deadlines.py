"""Ending a request at its deadline. Over REST, nothing else would."""

import asyncio
import time
from typing import TypeVar

from guard.errors import DeadlineError

_Result = TypeVar("_Result")


def check_deadline(deadline: float | None) -> None:
    if deadline is not None and time.monotonic() >= deadline:
        raise DeadlineError


async def by_deadline(future: asyncio.Future[_Result], deadline: float | None) -> _Result:
    """The future's result, unless the deadline comes first and cancels it.

    Unlike `asyncio.timeout`, this works outside a task.
    """
    if deadline is None:
        return await future
    is_late = False

    def expire() -> None:
        nonlocal is_late
        is_late = future.cancel()

    timer = future.get_loop().call_later(deadline - time.monotonic(), expire)
    try:
        return await future
    except asyncio.CancelledError:
        if is_late:
            raise DeadlineError from None
        raise
    finally:
        timer.cancel()
