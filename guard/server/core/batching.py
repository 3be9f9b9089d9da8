"""Dynamic batching: running queued requests together.

No request waits for another. Those that are at hand when a batch starts join it, so batches grow by
themselves, from the requests that arrive during the previous run.

A quick batch runs on the event loop, where its requests were read and their replies are sent. A
slower one runs on the model's own thread, so it holds up neither health checks nor other models. A
long request runs in chunks, and stops at the next one if it is cancelled.
"""

import asyncio
import contextlib
import math
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar, cast

import numpy as np

from guard.server.core.event_loop import SharedLoop
from guard.tensors import Array

_Result = TypeVar("_Result")

# Past either, a larger batch is no cheaper a row, and only delays its first caller.
_FULL_BATCH_ROWS = 256
_FULL_BATCH_SECONDS = 0.015
_LEAST_FULL_ROWS = 16  # However slow the model: on a GPU, these take little longer than one.
# A batch that should take less runs on the event loop: handing it to a thread would cost more.
# A slower model's does only for a lone request, or its backlog would wait inside gRPC, unseen.
INLINE_SECONDS = 0.004
_QUICK_ROWS = 8  # A quick model runs this many in that time.
_NICENESS = 5
_CHUNK_SECONDS = 0.25


class _Pending(asyncio.Future[tuple[Any, int]]):
    """The future of a queued request. If it is cancelled, its rows leave the queue at once."""

    queue: dict["_Pending", Array]

    def cancel(self, msg: Any = None) -> bool:
        self.queue.pop(self, None)
        return super().cancel(msg)


_Jobs: TypeAlias = dict[_Pending, Array]  # In the order of arrival.


class Batcher(Generic[_Result]):
    """One model's queue, which joins rows into batches and calls `run` on each.

    `run` may be called on another thread. `count` then gets its result on the event loop.
    """

    def __init__(self, run: Callable[[Array], _Result], count: Callable[[_Result], None]) -> None:
        self._run, self._count = run, count
        self._loop = cast(SharedLoop, asyncio.get_running_loop())
        self._queue: _Jobs = {}
        self._alone: list[_Jobs] = []  # Those of a batch that failed, to be run one by one.
        self._thread = ThreadPoolExecutor(1, "inference", yield_to_requests)
        self._is_working = False
        self._rows_a_second = self._inline_rows = 0.0
        self._least_seconds = math.inf  # A model may be slow however few its rows.

    @property
    def chunk_rows(self) -> int:
        """The most rows to submit at once, since a batch cannot be stopped while it runs."""
        return max(_LEAST_FULL_ROWS, int(_CHUNK_SECONDS * self._rows_a_second))

    def submit(self, batch: Array) -> asyncio.Future[tuple[_Result, int]]:
        """Queue rows. The future has the result of the batch that they join, and their offset."""
        pending = _Pending(loop=self._loop)
        pending.queue = self._queue
        self._queue[pending] = batch
        if not self._is_working:
            self._is_working = True
            if self._loop.has_work():  # It may be other requests, which can join this one.
                self._loop.call_soon(self._start)
            else:
                self._start()
        return pending

    async def in_chunks(self, batch: Array) -> AsyncIterator[tuple[_Result, slice]]:
        """Submit any number of rows, and yield each chunk's batch result and its rows in that."""
        while len(batch):
            chunk, batch = batch[: self.chunk_rows], batch[self.chunk_rows :]
            result, start = await self.submit(chunk)
            yield result, slice(start, start + len(chunk))

    async def close(self) -> None:
        """Finish what is queued. The thread ends once nothing refers to this any more."""
        while self._is_working:
            await asyncio.sleep(INLINE_SECONDS)

    def _start(self) -> None:
        if not (jobs := self._alone.pop() if self._alone else self._take()):
            self._is_working = False
            return
        batches = [*jobs.values()]
        try:
            batch = batches[0] if len(batches) == 1 else np.concatenate(batches)
            is_lone = len(batches) == 1 and not self._queue
            rows = len(batch) if is_lone else max(len(batch), _QUICK_ROWS)
            if rows <= self._inline_rows:
                self._finish(jobs, self._timed_run(batch))
            else:
                run = self._loop.run_in_executor(self._thread, self._timed_run, batch)
                run.add_done_callback(partial(self._collect, jobs))
        except Exception as error:
            self._fail(jobs, error)

    def _take(self) -> _Jobs:
        """Remove the next batch's requests from the queue, oldest first."""
        if len(self._queue) == 1:
            return dict([self._queue.popitem()])
        inline = self._inline_rows
        full = max(_LEAST_FULL_ROWS, _FULL_BATCH_SECONDS * self._rows_a_second)
        full = min(_FULL_BATCH_ROWS, inline if inline >= _QUICK_ROWS else full)
        jobs: _Jobs = {}
        rows = 0
        for pending, batch in self._queue.items():
            rows += len(batch)
            if jobs and rows > full:
                break
            jobs[pending] = batch
        for pending in jobs:
            del self._queue[pending]
        return jobs

    def _collect(self, jobs: _Jobs, run: asyncio.Future[_Result]) -> None:
        try:
            self._finish(jobs, run.result())
        except Exception as error:
            self._fail(jobs, error)

    def _finish(self, jobs: _Jobs, result: _Result) -> None:
        self._count(result)
        start = 0
        for pending, batch in jobs.items():
            if not pending.done():
                pending.set_result((result, start))
            start += len(batch)
        self._go_on()

    def _fail(self, jobs: _Jobs, error: Exception) -> None:
        """Run the requests of a failed batch again, one by one.

        A valid tensor can still break a model, and only the request that does so may fail.
        """
        for pending, batch in reversed(jobs.items()):
            if len(jobs) > 1:
                self._alone.append({pending: batch})
            elif not pending.done():
                pending.set_exception(error)
        self._go_on()

    def _go_on(self) -> None:
        self._is_working = bool(self._queue or self._alone)
        if self._is_working:
            self._loop.call_soon(self._start)  # The replies go out first.

    def _timed_run(self, batch: Array) -> _Result:
        start = time.perf_counter()
        result = self._run(batch)
        seconds = time.perf_counter() - start
        self._rows_a_second = len(batch) / seconds
        self._least_seconds = min(self._least_seconds, seconds)
        if self._least_seconds <= INLINE_SECONDS:
            self._inline_rows = INLINE_SECONDS * self._rows_a_second
        return result


def yield_to_requests() -> None:
    """Lower this thread's priority, so that refusals and health checks get a shared core first."""
    if sys.platform == "linux":  # Elsewhere, this would be for the whole process.
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)
