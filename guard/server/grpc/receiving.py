"""Receiving requests within a limit on memory.

gRPC tells a message's size only once it holds all of it. So only a few are received at a time,
which costs small ones nothing. Callers that stall must not keep the others waiting, so more are let
in while none finishes; and if memory then grows tight, the youngest are refused.
"""

import asyncio
import math
import time
from typing import Any

import grpc

from guard.errors import OverloadedError, UnreadError
from guard.server.core.memory import Memory

_WATCH_SECONDS = 0.01
_LEAST_AT_ONCE = 2
_ROOM_FOR_EACH = 128 << 20
_STALL_SECONDS = 0.25
_FULL = "the server's memory is full of requests that are being received; retry after a pause"


class Receiver:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._reading: dict[Any, None] = {}  # Their contexts, from the oldest on.
        self._aborts: dict[Any, asyncio.Task[None]] = {}
        self._waiting: dict[Any, asyncio.Future[None]] = {}  # Likewise.
        self._usual = max(_LEAST_AT_ONCE, memory.room // _ROOM_FOR_EACH)
        self._at_once = math.inf if memory.limit is None else self._usual
        self._finished = 0

    async def read(self, context: Any) -> bytes:
        try:
            if len(self._reading) < self._at_once:
                self._reading[context] = None
            else:
                self._waiting[context] = asyncio.get_running_loop().create_future()
                await self._waiting[context]
            payload = await context.read()
        finally:
            self._waiting.pop(context, None)
            self._reading.pop(context, None)
            self._finished += 1
            if self._waiting:
                self._let_in()
        if context in self._aborts:
            raise OverloadedError(_FULL)
        if payload is grpc.aio.EOF:
            raise UnreadError("expected a request, got none")
        return bytes(payload)

    def abort_of(self, context: Any) -> asyncio.Task[None] | None:
        """If the call was refused here, gRPC expects its handler to raise what this raises."""
        return self._aborts.pop(context, None)

    async def watch(self) -> None:
        """For ever. A small message is received at once, so it is never seen here twice."""
        seen: set[Any] = set()
        finished, since = 0, 0.0
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            slow = [context for context in self._reading if context in seen]
            if slow and self._memory.is_tight():
                self._memory.trim()
                if self._memory.is_tight():
                    self._refuse(slow[len(slow) // 2 :])
            seen = set(self._reading)
            if not self._waiting:
                self._at_once = min(self._at_once, len(slow) + self._usual)
            if not self._waiting or finished != self._finished:
                finished, since = self._finished, time.monotonic()
            elif time.monotonic() > since + _STALL_SECONDS:
                self._at_once *= 4
                since = time.monotonic()
            self._let_in()

    def _let_in(self) -> None:
        while self._waiting and len(self._reading) < self._at_once:
            context = next(iter(self._waiting))
            if not (turn := self._waiting.pop(context)).cancelled():
                self._reading[context] = None
                turn.set_result(None)

    def _refuse(self, contexts: list[Any]) -> None:
        for context in contexts:
            del self._reading[context]
            abort = context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, _FULL)
            self._aborts[context] = task = asyncio.create_task(abort)
            task.add_done_callback(asyncio.Task.exception)  # Its handler may be cancelled first.
