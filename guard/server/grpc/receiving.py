"""Receiving requests within a limit on memory.

gRPC tells a message's size only once it holds all of it. So while memory is tight, the calls that
are still being received are refused, the youngest first.
"""

import asyncio
from typing import Any

import grpc

from guard.errors import OverloadedError, UnreadError
from guard.server.core.memory import Memory

_WATCH_SECONDS = 0.01
_FULL = "the server's memory is full of requests that are being received; retry after a pause"


class Receiver:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._reading: dict[Any, None] = {}  # Their contexts, from the oldest on.
        self._aborts: dict[Any, asyncio.Task[None]] = {}

    async def read(self, context: Any) -> bytes:
        self._reading[context] = None
        try:
            payload = await context.read()
        finally:
            self._reading.pop(context, None)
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
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            slow = [context for context in self._reading if context in seen]
            if slow and self._memory.is_tight():
                self._memory.trim()
                if self._memory.is_tight():
                    self._refuse(slow[len(slow) // 2 :])
            seen = set(self._reading)

    def _refuse(self, contexts: list[Any]) -> None:
        for context in contexts:
            del self._reading[context]
            abort = context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, _FULL)
            self._aborts[context] = task = asyncio.create_task(abort)
            task.add_done_callback(asyncio.Task.exception)  # Its handler may be cancelled first.
