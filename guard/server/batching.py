"""Running whatever is queued as one batch.

It never waits for a batch to fill. A lone request runs at once, and under load batches grow by
themselves, from the requests that arrive during the previous run.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from guard.tensors import Array

_Result = TypeVar("_Result")

# Past this, a larger batch is no cheaper a row, and only delays its first caller.
_FULL_BATCH_ROWS = 256
# A batch that should take less runs on the event loop: handing it to a thread would cost more.
INLINE_SECONDS = 0.002


class _Job(NamedTuple):
    batch: Array
    share: asyncio.Future[tuple[object, int]]


class Batcher(Generic[_Result]):
    """`run` may be called on another thread, and `count` then gets its result on the event loop."""

    def __init__(self, run: Callable[[Array], _Result], count: Callable[[_Result], None]) -> None:
        self._run, self._count = run, count
        self._loop = asyncio.get_running_loop()
        self._queue: deque[_Job] = deque()
        self._thread = ThreadPoolExecutor(1, "inference")
        self._worker: asyncio.Task[None] | None = None
        self._inline_rows = 0.0

    def submit(self, batch: Array) -> asyncio.Future[tuple[_Result, int]]:
        """The result of the batch that these rows join, and where in it they start."""
        share = self._loop.create_future()
        self._queue.append(_Job(batch, share))
        if self._worker is None:
            self._worker = self._loop.create_task(self._work())
        return share

    async def close(self) -> None:
        """Finish what is queued, then stop."""
        if self._worker is not None:
            await self._worker
        self._thread.shutdown(wait=False)

    async def _work(self) -> None:
        while jobs := self._take():
            await self._answer(jobs)
            await asyncio.sleep(0)
        self._worker = None

    def _take(self) -> list[_Job]:
        jobs, rows = [], 0
        while self._queue and rows < _FULL_BATCH_ROWS:
            job = self._queue.popleft()
            if not job.share.cancelled():
                jobs.append(job)
                rows += len(job.batch)
        return jobs

    async def _answer(self, jobs: list[_Job]) -> None:
        try:
            batch = jobs[0].batch if len(jobs) == 1 else np.concatenate([j.batch for j in jobs])
            if len(batch) <= self._inline_rows:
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
        self._inline_rows = INLINE_SECONDS * len(batch) / (time.perf_counter() - start)
        return result
