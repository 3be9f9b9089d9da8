"""Running queued requests together, in batches.

A lone request runs at once. Behind a slow model, batches grow by themselves, from the requests that
arrive during the previous run. A quick model would finish each before gRPC hands over the next, and
pay a batch's fixed cost every time. So it waits, briefly, while others are on their way in.
"""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from guard.server.core.arrivals import ARRIVALS
from guard.tensors import Array

_Result = TypeVar("_Result")

# Past either, a larger batch is no cheaper a row, and only delays its first caller.
_FULL_BATCH_ROWS = 256
_FULL_BATCH_SECONDS = 0.015
_LEAST_FULL_ROWS = 16  # However slow the model: on a GPU, these take little longer than one.
# A batch that should take less runs on the event loop: handing it to a thread would cost more.
# A slow model's does only when all is quiet, or its backlog would wait inside gRPC, unseen.
INLINE_SECONDS = 0.002
_QUICK_ROWS = 8  # A quick model runs this many in that time.
PAUSE_SECONDS = 0.004
_ENOUGH = 32  # Requests, past which none waits for more.
_QUIET_TURNS = 4  # Of the event loop, which gRPC takes to start the handler of a call that it has.
_NICENESS = 5
_CHUNK_SECONDS = 0.25


class _Share(asyncio.Future[tuple[Any, int]]):
    """A request's part in a batch. If it is cancelled, its rows leave the queue at once."""

    queue: dict["_Share", Array]

    def cancel(self, msg: Any = None) -> bool:
        self.queue.pop(self, None)
        return super().cancel(msg)


class _Job(NamedTuple):
    batch: Array
    share: _Share


class Batcher(Generic[_Result]):
    """`run` may be called on another thread, and `count` then gets its result on the event loop."""

    def __init__(self, run: Callable[[Array], _Result], count: Callable[[_Result], None]) -> None:
        self._run, self._count = run, count
        self._loop = asyncio.get_running_loop()
        self._queue: dict[_Share, Array] = {}  # In the order of arrival.
        self._thread = ThreadPoolExecutor(1, "inference", yield_to_requests)
        self._worker: asyncio.Task[None] | None = None
        self._rows_a_second = 0.0
        self._submitted = asyncio.Event()

    @property
    def chunk_rows(self) -> int:
        """The most that should be submitted at once: a batch cannot be stopped while it runs."""
        return max(_LEAST_FULL_ROWS, int(_CHUNK_SECONDS * self._rows_a_second))

    def submit(self, batch: Array) -> asyncio.Future[tuple[_Result, int]]:
        """The result of the batch that these rows join, and where in it they start."""
        share = _Share(loop=self._loop)
        share.queue = self._queue
        self._queue[share] = batch
        if self._worker is None:
            self._worker = self._loop.create_task(self._work())
        self._submitted.set()
        return share

    async def in_chunks(self, batch: Array) -> AsyncIterator[tuple[_Result, slice]]:
        """For any number of rows: the result that each chunk joins, and the chunk's rows in it."""
        while len(batch):
            chunk, batch = batch[: self.chunk_rows], batch[self.chunk_rows :]
            result, start = await self.submit(chunk)
            yield result, slice(start, start + len(chunk))

    async def close(self) -> None:
        """Finish what is queued. The thread ends once nothing refers to this any more."""
        while self._worker is not None:
            await self._worker

    async def _work(self) -> None:
        await self._gather()
        while jobs := self._take():
            await self._answer(jobs)
            if self._queue:
                await asyncio.sleep(0)  # The replies go out first.
        self._worker = None

    async def _gather(self) -> None:
        end = time.perf_counter() + PAUSE_SECONDS
        quiet = 0
        while quiet < _QUIET_TURNS and len(self._queue) < _ENOUGH:
            if (left := end - time.perf_counter()) <= 0:
                return
            self._submitted.clear()
            if ARRIVALS.pending:
                timer = self._loop.call_later(left, self._submitted.set)
                await self._submitted.wait()
                timer.cancel()
            else:
                await asyncio.sleep(0)
            quiet = 0 if self._submitted.is_set() else quiet + 1

    def _take(self) -> list[_Job]:
        jobs = []
        rows = 0
        full = min(
            _FULL_BATCH_ROWS, max(_LEAST_FULL_ROWS, _FULL_BATCH_SECONDS * self._rows_a_second)
        )
        for share, batch in self._queue.items():
            jobs.append(_Job(batch, share))
            rows += len(batch)
            if rows >= full:
                break
        for job in jobs:
            del self._queue[job.share]
        return jobs

    async def _answer(self, jobs: list[_Job]) -> None:
        try:
            batch = jobs[0].batch if len(jobs) == 1 else np.concatenate([j.batch for j in jobs])
            is_alone = len(jobs) == 1 and not (self._queue or ARRIVALS.pending)
            rows = len(batch) if is_alone else max(len(batch), _QUICK_ROWS)
            if rows <= INLINE_SECONDS * self._rows_a_second:
                result = self._timed_run(batch)
            else:
                result = await self._loop.run_in_executor(self._thread, self._timed_run, batch)
            self._count(result)
        except Exception as error:
            # A valid tensor can still break a model. Only the request that does so may fail.
            for job in jobs:
                if len(jobs) > 1:
                    await self._answer([job])
                elif not job.share.cancelled():
                    job.share.set_exception(error)
            return
        start = 0
        for job in jobs:
            if not job.share.cancelled():
                job.share.set_result((result, start))
            start += len(job.batch)

    def _timed_run(self, batch: Array) -> _Result:
        start = time.perf_counter()
        result = self._run(batch)
        self._rows_a_second = len(batch) / (time.perf_counter() - start)
        return result


def yield_to_requests() -> None:
    """Where they share a core, refusals and health checks must not wait behind the model."""
    if sys.platform == "linux":  # Elsewhere, this would be for the whole process.
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)
