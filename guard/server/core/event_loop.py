"""An asyncio event loop that other threads may run while it sleeps.

The loop sleeps on its sockets, and gRPC's completion queue is none. A thread that waited on that
queue only to wake the loop would add a change of thread to every request. So that thread takes the
loop's lock and runs the callbacks itself. One thread runs at a time, so all code on the loop stays
single-threaded, and needs no lock of its own.
"""

import asyncio
import math
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")

STUCK_SECONDS = 10.0


class _Selector(selectors.DefaultSelector):
    """A selector that gives up the loop's lock while it waits."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()
        # Whoever waits for the lock holds this, so the other thread cannot take it back first.
        self.turnstile = threading.Lock()
        self.asleep_until = -math.inf
        self.was_borrowed = False
        self.lock.acquire()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.asleep_until = math.inf if timeout is None else time.monotonic() + timeout
        self.was_borrowed = False
        self.lock.release()
        try:
            events = super().select(timeout)
        finally:
            with self.turnstile:
                self.lock.acquire()
            self.asleep_until = -math.inf
        if self.was_borrowed:  # A socket may have other callbacks by now. It will be ready again.
            return [event for event in events if self.get_map().get(event[0].fd) is event[0]]
        return events


class SharedLoop(asyncio.SelectorEventLoop):
    """An event loop that another thread can run. That thread calls `join` once, then `borrow`."""

    _ready: deque[asyncio.Handle]  # The base class's callbacks that are due.

    def __init__(self) -> None:
        self._sleep = _Selector()
        super().__init__(self._sleep)

    def has_work(self) -> bool:
        """Whether any callback is due after the one that is running."""
        return bool(self._ready)

    def join(self) -> None:
        """Make this the running loop of the calling thread too."""
        asyncio._set_running_loop(self)

    def borrow(self, function: Callable[[Any], object], argument: Any) -> bool:
        """Call a function as the loop would, on this thread. True if callbacks are then due.

        The loop is not woken for those: the caller must go on to borrow it for `run_due`.
        """
        sleep = self._sleep
        with sleep.turnstile:
            sleep.lock.acquire()
        try:
            sleep.was_borrowed = True
            function(argument)
        except Exception as error:
            self.call_exception_handler({"message": "a callback failed", "exception": error})
        finally:
            sleep.lock.release()
        return bool(self._ready)

    def run_due(self, seconds: float) -> None:
        """Run the due callbacks, and those that they schedule, for about that long at most."""
        due, end = self._ready, time.monotonic() + seconds
        while due:
            for _ in range(len(due)):
                handle = due.popleft()
                if not handle.cancelled():
                    handle._run()
            if time.monotonic() > end:
                return

    def call_soon(self, callback: Any, *arguments: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        """Schedule a callback without the base class's checks, which each request would pay for."""
        self._ready.append(handle := asyncio.Handle(callback, arguments, self, context))
        return handle

    def call_at(self, when: float, *arguments: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        self._wake_by(when)
        return super().call_at(when, *arguments, **options)

    def stop(self) -> None:
        self._wake_by(0)
        super().stop()

    def _wake_by(self, when: float) -> None:
        if when < self._sleep.asleep_until:
            self._sleep.asleep_until = -math.inf
            self.call_soon_threadsafe(bool)


class Heartbeat:
    """Tells another thread whether the loop still turns."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def is_live(self) -> bool:
        return time.monotonic() < self._last + STUCK_SECONDS

    async def keep_beating(self) -> None:
        while True:
            self._last = time.monotonic()
            await asyncio.sleep(STUCK_SECONDS / 10)


def is_on_the_loop() -> bool:
    """Whether the caller runs on the event loop, and so holds up every request while it works.

    A thread's id cannot tell, since gRPC's threads take turns in running the loop.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def run(main: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a coroutine as `asyncio.run` does, on a `SharedLoop`."""
    with asyncio.Runner(loop_factory=SharedLoop) as runner:
        return runner.run(main)
