"""The event loop that a second thread may run."""

import asyncio
import socket
import threading
import time

from guard.server.core import event_loop


def from_another_thread(loop, *functions):
    """As gRPC's thread does: call each on the loop, and then run what it made due."""

    def work():
        loop.join()
        for function in functions:
            has_work = loop.borrow(function, None)
            while has_work:
                has_work = loop.borrow(loop.run_due, 0.001)

    (thread := threading.Thread(target=work, name="borrower", daemon=True)).start()
    return thread


def test_a_task_runs_to_its_end_on_the_thread_that_started_it():
    async def scenario():
        loop, threads, done = asyncio.get_running_loop(), [], asyncio.Event()

        async def task():
            for _ in range(3):
                threads.append(threading.current_thread().name)
                await asyncio.sleep(0)
            loop.call_later(0.01, done.set)  # The loop sleeps for ever, unless this wakes it.

        timer = threading.Timer(
            0.1, from_another_thread, (loop, lambda _: loop.create_task(task()))
        )
        timer.start()
        start = time.monotonic()
        await asyncio.wait_for(done.wait(), 60)
        return threads, time.monotonic() - start < 30

    assert event_loop.run(scenario()) == (["borrower"] * 3, True)


def test_two_threads_never_run_at_once_and_neither_starves():
    steps, inside = [], []

    def step(_=None):
        inside.append(1)
        time.sleep(0.0002)  # Gives up the interpreter's lock.
        steps.append((threading.current_thread().name, len(inside)))
        inside.pop()

    async def scenario():
        loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
        with ours, theirs:
            theirs.send(b"never read, so the loop never sleeps")
            loop.add_reader(ours, step)
            await asyncio.to_thread(from_another_thread(loop, *[step] * 300).join)
            loop.remove_reader(ours)

    event_loop.run(scenario())
    names = [name for name, _ in steps]
    borrowed = [number for number, name in enumerate(names) if name == "borrower"]
    assert {at_once for _, at_once in steps} == {1}
    assert len(borrowed) == 300
    assert borrowed[-1] - borrowed[0] > 350


def test_a_borrowed_callback_that_fails_is_reported_and_the_next_one_runs():
    async def scenario():
        loop, seen = asyncio.get_running_loop(), []
        loop.set_exception_handler(lambda _, context: seen.append(type(context["exception"])))
        await asyncio.to_thread(from_another_thread(loop, int, seen.append).join)
        return seen

    assert event_loop.run(scenario()) == [TypeError, None]
