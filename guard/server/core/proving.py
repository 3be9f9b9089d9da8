"""Running proofs so that no request waits behind a harder or a longer one.

The verified scorer gets a first slice in the shared batch, which decides the easy rows. The rest,
and all that is verified on request, takes turns on one thread in a multilevel feedback queue: a
request moves down a level as it uses up time, and only a few of each level run at once. So a new
request waits for a few slices, and few paused searches hold memory. A search may be dropped and
begun again, since it finds the same whenever and with whichever rows it runs.
"""

import asyncio
import math
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from time import thread_time

import numpy as np

from guard.detection.proofs import Proofs
from guard.detection.rules import Rule
from guard.detection.verdict_rows import concatenate, take
from guard.detection.verdicts import Verdicts
from guard.errors import OverloadedError
from guard.server.core.admission import QueueDelay
from guard.server.core.batching import INLINE_SECONDS, yield_to_requests
from guard.server.core.deadlines import by_deadline, check_deadline
from guard.server.core.event_loop import is_on_the_loop
from guard.tensors import Array
from guard.verification.slices import Work, advance, cut_short

# Requests at each level, so that those which ask for proofs cannot take all of --max-in-flight.
MAX_WAITING = 256
_SLICE_SECONDS = 0.004
_LEVELS = (_SLICE_SECONDS, 0.1, math.inf)  # The time that a request may have had, by level.
_RUNNING = 2  # How many requests of each level run at once.
# The first slice has `INLINE_SECONDS` a row, up to these.
_MOST_ON_THE_LOOP, _MOST_ON_A_THREAD = 2 * INLINE_SECONDS, 0.02
# A request's rows are searched a chunk at a time, and each chunk is sized by the time of the last.
_CHUNK_SECONDS = 0.05
_FIRST_ROWS, _FIRST_VALUES = 256, 1 << 14
_GROWTH = 4  # At most: the next rows may be harder than the last.


@dataclass
class Scored:
    """A shared batch and its verdicts. They are only estimates if there is a `search`."""

    batch: Array
    verdicts: Verdicts
    search: Work[Verdicts] | None = None  # Paused, where the first slice ran out.

    @cached_property
    def so_far(self) -> Verdicts:
        """End the search, and return what it has found. Its undecided rows are not final."""
        return self.verdicts if self.search is None else cut_short(self.search)


class _Job:
    """One request's rows, and how far their search has come."""

    def __init__(
        self, proofs: Proofs, batch: Array, verdicts: Verdicts, rule: Rule, named: Collection[str]
    ) -> None:
        self._proofs, self._rule, self._named = proofs, rule, named
        self._batch, self._verdicts = batch, verdicts
        self._rows = slice(0, max(1, min(_FIRST_ROWS, _FIRST_VALUES // batch[0].size)))
        self._began = self.seconds = 0.0  # Of the thread's time, when this chunk began and now.
        self.search: Work[Verdicts] | None = None  # Of this chunk, while it is paused.
        self.parts: list[Verdicts] = []
        self.is_wanted = True

    def resume(self, search: Work[Verdicts]) -> None:
        """Go on with a search of all the rows."""
        self.search, self._rows = search, slice(0, len(self._batch))

    @property
    def is_done(self) -> bool:
        return self._rows.start >= len(self._batch)

    def shorten(self) -> None:
        """Drop a chunk that has turned out too long, and go on with fewer rows."""
        start, rows = self._rows.start, len(self._batch[self._rows])
        if rows > 1 and self.seconds - self._began > _GROWTH * _CHUNK_SECONDS:
            self.search = None
            self._rows = slice(start, start + max(1, rows // _GROWTH**2))

    def run(self, is_alone: Callable[[], bool], most_seconds: float) -> None:
        """Run a slice, and more for as long as no other job could use the thread."""
        self._run_a_slice()
        while is_alone() and self.is_wanted and not self.is_done and self.seconds < most_seconds:
            self._run_a_slice()

    def _run_a_slice(self) -> None:
        """Search for one slice of time, or until this chunk is done."""
        start, rows = thread_time(), self._rows
        if self.search is None:
            self._began = self.seconds
            verdicts = take(self._verdicts, rows)
            self.search = self._proofs.verifying(
                self._batch[rows], verdicts, self._rule, self._named
            )
        part = advance(self.search, _SLICE_SECONDS)
        self.seconds += thread_time() - start
        if part is not None:
            self.search = None
            self.parts.append(part)
            growth = min(_GROWTH, _CHUNK_SECONDS / max(self.seconds - self._began, 1e-6))
            self._rows = slice(rows.stop, rows.stop + max(1, int(len(part) * growth)))


class _Level:
    """One level of the feedback queue, for requests that have had under `most_seconds`."""

    def __init__(self, most_seconds: float) -> None:
        self.most_seconds = most_seconds
        self.running = asyncio.Semaphore(_RUNNING)
        self.requests = 0

    def check(self) -> None:
        if self.requests >= MAX_WAITING:
            raise OverloadedError(
                f"{self.requests} requests are waiting for proofs or examples; retry after a pause"
            )


class ProofScheduler:
    """Runs one model's proofs and searches for examples, in slices, on a thread of its own."""

    def __init__(self, proofs: Proofs, calibrated: Rule) -> None:
        self._proofs = proofs
        self._calibrated = calibrated
        self._thread = ThreadPoolExecutor(1, "verification", yield_to_requests)
        self._levels = [_Level(seconds) for seconds in _LEVELS]
        # The first level's delay is measured, since that is the only queue that all wait in.
        self._queue_delay = QueueDelay(serial=True)

    def first_slice(self, batch: Array, estimates: Verdicts) -> Scored:
        """The verified scorer's verdicts on a shared batch, as far as a short time allows.

        That time is shorter on the event loop, where it holds up every other request.
        """
        most = _MOST_ON_THE_LOOP if is_on_the_loop() else _MOST_ON_A_THREAD
        search = self._proofs.verifying(batch, estimates, self._calibrated)
        verdicts = advance(search, min(most, INLINE_SECONDS * len(batch)))
        return Scored(batch, estimates, search) if verdicts is None else Scored(batch, verdicts)

    async def final(self, scored: Scored, rows: slice, deadline: float | None) -> Verdicts:
        """The final verdicts on one request's `rows`, after the search that they still need."""
        if scored.search is not None and rows == slice(0, len(scored.batch)):
            job = _Job(self._proofs, scored.batch, scored.verdicts, self._calibrated, ())
            job.resume(scored.search)
            scored.search = None  # So that a job which has to wait frees its memory.
            return await self._finished(job, deadline, is_limited=False)
        own = take(scored.so_far, rows)
        if scored.search is None or own.proven is None or own.confirmed is None:
            return own
        (left,) = (~(own.proven | own.confirmed | own.uncovered)).nonzero()
        if not len(left):
            return own
        batch, estimates = scored.batch[rows][left], take(scored.verdicts, rows.start + left)
        job = _Job(self._proofs, batch, estimates, self._calibrated, ())
        rest = await self._finished(job, deadline, is_limited=False)
        order = np.arange(len(own))
        order[left] = len(own) + np.arange(len(left))
        return take(concatenate([own, rest]), order)

    def check(self, seconds_left: float | None) -> None:
        """Refuse a request that could not get its first turn in time."""
        self._levels[0].check()
        if seconds_left is not None:
            self._queue_delay.check(seconds_left)

    async def verify(
        self,
        batch: Array,
        verdicts: Verdicts,
        rule: Rule,
        named: Collection[str],
        deadline: float | None,
    ) -> Verdicts:
        """The `verdicts` with the proofs, examples or reasons that a request has `named`.

        The work stops within a slice of a cancellation or the deadline.
        """
        job = _Job(self._proofs, batch, verdicts, rule, named)
        return await self._finished(job, deadline, is_limited=True)

    async def _finished(self, job: _Job, deadline: float | None, *, is_limited: bool) -> Verdicts:
        """Run a job to its end.

        A job that is not `is_limited` may wait at a full level, since every reply needs its flag.
        """
        check_deadline(deadline)
        turns = self._take_turns(job, is_limited)
        try:
            await (turns if deadline is None else by_deadline(asyncio.create_task(turns), deadline))
        finally:
            job.is_wanted = False
        return job.parts[0] if len(job.parts) == 1 else concatenate(job.parts)

    async def _take_turns(self, job: _Job, is_limited: bool) -> None:
        first, *lower = self._levels
        with self._queue_delay.admitting(1, None):
            await self._run_at(first, job, is_limited)
        for level in lower:
            if not job.is_done:
                await self._run_at(level, job, is_limited)

    def _has_one_job(self) -> bool:
        return sum(level.requests for level in self._levels) == 1

    async def _run_at(self, level: _Level, job: _Job, is_limited: bool) -> None:
        loop = asyncio.get_running_loop()
        if is_limited:
            level.check()
        run = partial(job.run, self._has_one_job, level.most_seconds)
        level.requests += 1
        try:
            while not job.is_done and job.seconds < level.most_seconds:
                if level.running.locked():
                    job.search = None
                async with level.running:  # For one chunk, so that long requests take turns too.
                    while True:
                        await loop.run_in_executor(self._thread, run)
                        if job.search is not None and level.requests > _RUNNING:
                            job.shorten()
                        if job.search is None or job.seconds >= level.most_seconds:
                            break
        finally:
            level.requests -= 1
