"""Receiving requests within a limit on memory.

gRPC tells a message's size only once it holds all of it. So only a few are received at a time,
which costs small ones nothing. Callers that stall must not keep the others waiting, so more are let
in while none finishes; and if memory then grows tight, the youngest are refused.
"""

import asyncio
import math
import time
from collections.abc import Callable

from guard.errors import GuardError, OverloadedError, UnreadError
from guard.server.core.memory import Memory
from guard.server.grpc.calls import NO_REQUEST
from guard.server.grpc.transport import Call

LARGE_BYTES = 1 << 20
_WATCH_SECONDS = 0.01
_LEAST_AT_ONCE = 2
_ROOM_FOR_EACH = 128 << 20
_STALL_SECONDS = 0.25
_WARY_SECONDS = 2
_FULL = "the server's memory is full of requests that are being received; retry after a pause"


class Receiver:
    """Receives calls' messages, a few at a time.

    Each call goes to `received` with its message, or else to `refused`.
    """

    def __init__(
        self,
        memory: Memory,
        received: Callable[[Call, bytes], None],
        refused: Callable[[Call, GuardError], None],
    ) -> None:
        self._memory = memory
        self._received, self._refused = received, refused
        self._loop = asyncio.get_running_loop()
        self._reading: dict[Call, None] = {}  # From the oldest on.
        self._waiting: dict[Call, None] = {}  # Likewise.
        self._usual = max(_LEAST_AT_ONCE, memory.room // _ROOM_FOR_EACH)
        self._at_once = math.inf if memory.limit is None else self._usual
        self._last_progress = self._last_large = -math.inf
        self._is_watching = False

    def read(self, call: Call) -> None:
        if len(self._reading) >= self._at_once:
            self._waiting[call] = None
            return
        # One message always fits, so a quiet server needs no timer.
        if self._reading and not self._is_watching and self._memory.limit is not None:
            self._is_watching, self._last_progress = True, time.monotonic()
            self._loop.call_later(_WATCH_SECONDS, self._watch, set())
        self._reading[call] = None
        call.receive(self._finished)

    def _finished(self, call: Call, payload: bytes | None) -> None:
        if call not in self._reading:  # It was refused.
            return
        del self._reading[call]
        if self._waiting:
            self._last_progress = time.monotonic()
            self._let_in()
        if payload is None:
            self._refused(call, UnreadError(NO_REQUEST))
            return
        if len(payload) > LARGE_BYTES:
            self._last_large = time.monotonic()
        self._received(call, payload)

    def _watch(self, seen: set[Call]) -> None:
        """Refuse slow calls if memory is tight, and let more in if the others have stalled.

        A call is slow if it was `seen` on the last watch too, which a small message never is.
        """
        slow = [call for call in self._reading if call in seen]
        if slow and self._memory.is_tight():
            self._memory.trim()
            if self._memory.is_tight():
                for call in slow[len(slow) // 2 :]:
                    del self._reading[call]
                    self._refused(call, OverloadedError(_FULL))
        if not self._waiting:
            self._at_once = min(self._at_once, len(slow) + self._usual)
            self._last_progress = time.monotonic()
        elif time.monotonic() > self._last_progress + _STALL_SECONDS:
            # After a large message, the others may be as large, and slow rather than silent.
            is_wary = time.monotonic() < self._last_large + _WARY_SECONDS
            self._at_once = self._at_once + 1 if is_wary else 4 * self._at_once
            self._last_progress = time.monotonic()
        self._let_in()
        self._is_watching = bool(self._reading)
        if self._is_watching:
            self._loop.call_later(_WATCH_SECONDS, self._watch, set(self._reading))

    def _let_in(self) -> None:
        while self._waiting and len(self._reading) < self._at_once:
            del self._waiting[call := next(iter(self._waiting))]
            self.read(call)


class StreamReceiver:
    """Receives streams' messages apart from unary calls, which an idle stream must not hold up."""

    def __init__(self, memory: Memory) -> None:
        self._receiver = Receiver(memory, self._resolve, self._refused)
        self._reads: dict[Call, asyncio.Future[bytes | None]] = {}

    def read(self, call: Call) -> asyncio.Future[bytes | None]:
        """A stream's next message. If this raises `OverloadedError`, the stream must end."""
        read = self._reads[call] = asyncio.get_running_loop().create_future()
        self._receiver.read(call)
        return read

    def _resolve(self, call: Call, payload: bytes | None) -> None:
        if not (read := self._reads.pop(call)).done():
            read.set_result(payload)

    def _refused(self, call: Call, error: GuardError) -> None:
        if isinstance(error, UnreadError):
            self._resolve(call, None)
        elif not (read := self._reads.pop(call)).done():
            read.set_exception(error)
