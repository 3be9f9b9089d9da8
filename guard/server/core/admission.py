"""Admission control: refusing requests early when the server is overloaded.

A request that is refused at once can go to another replica, while one that is answered late is
lost. So a request with a deadline is refused if the queue would take over half of the time that it
has left. One without a deadline meets only --max-in-flight, and health checks are never refused.

Everything here is used from the event loop only, so it needs no lock.
"""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from time import perf_counter
from typing import NamedTuple

from guard.errors import OverloadedError, StoppingError

# Of the time that a caller has left, the share that it may be expected to spend in the queue.
_QUEUE_SHARE = 0.5
_SEEN_SHARE = 0.25  # An upstream's replies must have slowed by this share before any is refused.
_MEMORY_SECONDS = 0.5  # The time constant with which old measurements fade.
_SMOOTHING = 0.1
_TRIAL_SECONDS = 0.1
_PAUSE_SECONDS, _MOST_PAUSES = 0.05, 5


class InFlightLimit:
    """The limit on the number of requests that the server holds at once."""

    def __init__(self, max_in_flight: int) -> None:
        self._most = max_in_flight
        self._requests = 0
        self._closed = self._was_called = False

    def enter(self) -> None:
        if self._closed:
            self._was_called = True
            raise StoppingError
        if self._requests >= self._most:
            raise OverloadedError(
                f"the server is full, with {self._requests} requests in flight; retry after a pause"
            )
        self._requests += 1

    def leave(self) -> None:
        self._requests -= 1

    async def close(self) -> None:
        """Take no more, give callers a moment to turn away, and wait for those that were taken.

        gRPC cancels a call that arrives just as it shuts down, which clients do not retry.
        """
        self._closed = True
        for _ in range(_MOST_PAUSES):
            self._was_called = False
            await asyncio.sleep(_PAUSE_SECONDS)
            if not self._was_called:
                break
        while self._requests:
            await asyncio.sleep(_PAUSE_SECONDS)


class Ticket(NamedTuple):
    """What `QueueDelay.leave` needs to know of a request that was admitted."""

    start: float
    was_idle: bool
    # For a trial, the seconds within which its reply shows that there is no queue. Otherwise 0.
    trial_seconds: float


class QueueDelay:
    """An estimate of the wait in one model's queue, and whether a caller can afford it.

    The wait is the rows in flight, times the busy time that each finished row has lately taken.
    That holds for a `serial` model, which runs one batch at a time. An upstream may have room to
    work in parallel, so its callers are refused only once its replies do slow down. It may also
    hold a request for ever, so after a while of refusals one request is let through as a trial.
    """

    def __init__(self, *, serial: bool) -> None:
        self._serial = serial
        self._rows = 0
        self._since = perf_counter()
        self._busy_seconds = self._finished_rows = 0.0  # Both fade with busy time.
        self._unloaded = self._recent = 0.0  # A reply's time: with no queue, and of late.
        self._wary_until = self._last_admitted = self._trial_seconds = 0.0

    @contextmanager
    def admitting(self, rows: int, seconds_left: float | None) -> Iterator[None]:
        """`enter` and `leave` around a block. The rows count as answered unless it raises."""
        ticket = self.enter(rows, seconds_left)
        answered = False
        try:
            yield
            answered = True
        finally:
            self.leave(rows, ticket, answered)

    def refusal(self, seconds_left: float) -> str | None:
        """Why a caller cannot afford the queue, or None if it can.

        An idle model takes any request, so the estimates always recover.
        """
        self._trial_seconds = 0.0
        if not (self._rows and self._finished_rows):
            return None
        wait = self._rows * self._busy_seconds / self._finished_rows - self._unloaded
        room = seconds_left - self._unloaded
        if wait <= _QUEUE_SHARE * room:
            return None
        if not self._serial:
            now = perf_counter()
            if self._recent - self._unloaded <= _SEEN_SHARE * room and now >= self._wary_until:
                return None
            if now >= self._last_admitted + max(_TRIAL_SECONDS, 2 * self._unloaded):
                self._trial_seconds = self._unloaded + _SEEN_SHARE * room
                return None
            self._wary_until = now + _MEMORY_SECONDS
        return _too_long(int(1e3 * wait))

    def check(self, seconds_left: float) -> float:
        """Raise the `refusal`, if there is one. Returns a ticket's `trial_seconds`."""
        if (refusal := self.refusal(seconds_left)) is not None:
            raise OverloadedError(refusal)
        return self._trial_seconds

    def enter(self, rows: int, seconds_left: float | None) -> Ticket:
        """Admit a request's rows or raise `OverloadedError`. Returns the ticket for `leave`."""
        trial_seconds = 0.0 if seconds_left is None else self.check(seconds_left)
        now = perf_counter()
        if idle := not self._rows:
            self._since = now
        self._rows += rows
        self._last_admitted = now
        return Ticket(now, idle, trial_seconds)

    def leave(self, rows: int, ticket: Ticket, answered: bool) -> None:
        """Take a request's rows out of the queue, and update the estimates from its time."""
        now = perf_counter()
        busy = now - self._since
        self._since = now
        kept = math.exp(-busy / _MEMORY_SECONDS)
        self._busy_seconds = self._busy_seconds * kept + busy
        self._finished_rows = self._finished_rows * kept + rows * answered
        self._rows -= rows
        if not self._serial:
            seconds = now - ticket.start
            if answered and seconds < ticket.trial_seconds:
                self._recent = seconds
                self._wary_until = 0.0
                self._busy_seconds = self._finished_rows = 0.0
            self._recent += _SMOOTHING * (seconds - self._recent)
            if answered and (seconds < self._unloaded or not self._unloaded):
                self._unloaded = seconds
            elif answered and ticket.was_idle:
                self._unloaded += _SMOOTHING * (seconds - self._unloaded)


@lru_cache(256)
def _too_long(milliseconds: int) -> str:
    return (
        f"the queue is about {milliseconds} ms long, too long for a deadline this near; retry "
        "after a pause, or allow more time"
    )
