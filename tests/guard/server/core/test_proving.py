"""Whose proofs run when, on a fake verifier whose rows say how long they take."""

import asyncio
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from guard.detection.verdicts import Verdicts
from guard.errors import DeadlineError, OverloadedError
from guard.server.core import event_loop
from guard.server.core.proving import MAX_WAITING, ProofScheduler
from guard.verification.slices import OutOfTimeError

ENDLESS = 10**9


class Steps:
    """A row takes as many steps as its value. It is proven if that is even, or else confirmed."""

    def __init__(self):
        self.taken = 0
        self.threads = set()

    def verifying(self, batch, verdicts, rule, outputs=()):
        self.threads.add(threading.get_ident())
        proven, confirmed = np.zeros((2, len(batch)), bool)
        try:
            for row, (steps,) in enumerate(batch.tolist()):
                for _ in range(steps):
                    stop = time.thread_time() + 0.001
                    while time.thread_time() < stop:
                        pass
                    self.taken += 1
                    yield
                (confirmed if steps % 2 else proven)[row] = True
        except OutOfTimeError:
            pass
        return replace(verdicts, proven=proven, confirmed=confirmed)


def rows(*steps):
    zeros = np.zeros(len(steps), np.float32)
    columns = dict.fromkeys(("margin", "risk", "logit_margin", "prediction"), zeros)
    return np.array(steps)[:, None], Verdicts(
        outputs={}, brittle=zeros > 0, uncovered=zeros > 0, **columns
    )


def ask(scheduler, *steps, deadline=None):
    return asyncio.create_task(scheduler.verify(*rows(*steps), None, (), deadline))


def run(scenario):
    async def bounded():
        steps = Steps()
        await asyncio.wait_for(scenario(ProofScheduler(steps, None), steps), 30)

    asyncio.run(bounded())


def test_easy_rows_are_verified_with_no_change_of_thread():
    async def scenario(scheduler, steps):
        scored = scheduler.first_slice(*rows(0, 0))
        assert (await scheduler.final(scored, slice(1, 2), None)).proven.tolist() == [True]
        assert steps.threads == {threading.get_ident()}

    run(scenario)


def test_the_first_slice_is_short_on_whichever_thread_runs_the_loop(monkeypatch):
    steps = Steps()
    monkeypatch.setattr("guard.verification.slices.perf_counter", lambda: steps.taken / 1024)

    async def scenario():
        loop, scheduler, lengths = asyncio.get_running_loop(), ProofScheduler(steps, None), []

        def first_slice(_=None):
            steps.taken = 0
            scheduler.first_slice(*rows(*[ENDLESS] * 16))
            lengths.append(steps.taken)

        def as_grpc_does():
            loop.join()
            loop.borrow(first_slice, None)

        first_slice()
        for target in (as_grpc_does, first_slice):
            (thread := threading.Thread(target=target)).start()
            await asyncio.to_thread(thread.join)
        return lengths

    on_the_loops_own_thread, on_grpcs_thread, off_the_loop = event_loop.run(scenario())
    assert on_the_loops_own_thread == on_grpcs_thread < off_the_loop


def test_a_request_that_has_its_batch_to_itself_repeats_no_step():
    async def scenario(scheduler, steps):
        scored = scheduler.first_slice(*rows(2, 21))
        assert (await scheduler.final(scored, slice(0, 2), None)).proven.tolist() == [True, False]
        assert steps.taken == 23

    run(scenario)


def test_easy_rows_do_not_wait_for_a_hard_one_in_their_batch():
    async def scenario(scheduler, _):
        scored = scheduler.first_slice(*rows(0, ENDLESS, 0, 3, 30, 1))
        hard = asyncio.create_task(scheduler.final(scored, slice(0, 2), None))
        own = await scheduler.final(scored, slice(2, 6), None)
        assert own.proven.tolist() == (~own.confirmed).tolist() == [True, False, True, False]
        assert not hard.done()

    run(scenario)


def test_a_short_request_is_neither_refused_for_long_ones_nor_kept_behind_them():
    async def scenario(scheduler, steps):
        long = [ask(scheduler, *[10] * 5000) for _ in range(3)]
        assert (await ask(scheduler, *[2] * 5)).proven.all()
        scheduler.check(5.0)
        assert (await ask(scheduler, 110, deadline=time.monotonic() + 20)).proven.all()
        assert not any(each.done() for each in long)

    run(scenario)


@pytest.mark.parametrize("error", [DeadlineError, asyncio.CancelledError])
def test_the_work_ends_with_its_deadline_or_its_caller(error):
    async def scenario(scheduler, steps):
        deadline = time.monotonic() + 0.2 if error is DeadlineError else None
        request = ask(scheduler, ENDLESS, deadline=deadline)
        while deadline is None and steps.taken < 120:  # Until it is at the last level.
            await asyncio.sleep(0.001)
        if deadline is None:
            request.cancel()
        with pytest.raises(error):
            await request
        await ask(scheduler, 0)  # On the same thread, so the last slice is over.
        taken = steps.taken
        await asyncio.sleep(0.05)
        assert steps.taken == taken

    run(scenario)


def test_a_full_queue_refuses_proofs_on_request_and_never_a_flag():
    async def scenario(scheduler, _):
        scored = scheduler.first_slice(*rows(20))
        waiting = [ask(scheduler, 0) for _ in range(MAX_WAITING)]
        refused = ask(scheduler, 0)
        flag = asyncio.create_task(scheduler.final(scored, slice(0, 1), None))
        with pytest.raises(OverloadedError, match="waiting for proofs"):
            await refused
        for each in await asyncio.gather(flag, *waiting):
            assert each.proven.tolist() == [True]
        scheduler.check(None)

    run(scenario)
