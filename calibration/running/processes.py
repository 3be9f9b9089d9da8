"""Running a task in worker processes, for work that holds the interpreter's lock.

Each worker has pipes of its own, so either side sees at once that the other has died. The workers
of `ProcessPoolExecutor` share theirs: they outlive a parent that is killed, and one that dies while
it sends a result leaves the pool waiting for ever.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from calibration.memory import naming_lack_of_memory
from calibration.running.run_ahead import run_ahead
from guard.backends.cpus import available_cpus
from guard.errors import GuardError

_State = TypeVar("_State")
_Chunk = TypeVar("_Chunk")
_Result = TypeVar("_Result")

_FEWER = "run it again with fewer --workers, or where there is no such flag a lower OMP_NUM_THREADS"
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def allowed_cores() -> int:
    """The cores that this process may use, or fewer if OMP_NUM_THREADS says so."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(available_cpus(), int(limit) if limit.isdecimal() and int(limit) else sys.maxsize)


def map_in_processes(
    build: Callable[[], _State],
    task: Callable[[_State, _Chunk], _Result],
    chunks: Iterable[_Chunk],
    workers: int,
) -> Generator[_Result, None, None]:
    """Yield `task(build(), chunk)` for each chunk, in order. Each worker calls `build` once."""
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def run(chunk: _Chunk) -> _Result:
        worker = idle.get()
        try:
            result: _Result = worker.run(chunk)
        finally:
            idle.put(worker)
        return result

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(workers)
        stack.callback(threads.shutdown, cancel_futures=True)
        setup = pickle.dumps((build, task), pickle.HIGHEST_PROTOCOL)
        for _ in range(workers):
            try:
                idle.put(worker := _Worker(setup))
            except OSError as error:
                raise GuardError(
                    f"cannot start {workers} workers: {error.strerror}; {_FEWER}"
                ) from error
            stack.callback(worker.stop)
        del setup
        for _, job in run_ahead(lambda x: threads.submit(run, x), chunks, lambda: 2 * workers + 2):
            yield job.result()


class _Worker:
    """A process on one thread. It is in a session of its own, so Ctrl-C reaches only its parent."""

    def __init__(self, setup: bytes) -> None:
        path = os.pathsep.join(each or os.curdir for each in sys.path)
        self._process = subprocess.Popen(  # noqa: S603
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | dict.fromkeys(_THREAD_LIMITS, "1") | {"PYTHONPATH": path},
            start_new_session=True,
        )
        self._pipes: tuple[Any, Any] = self._process.stdin, self._process.stdout
        self._unsent = [setup]

    def run(self, chunk: object) -> Any:
        requests, replies = self._pipes
        messages, self._unsent = [*self._unsent, pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL)], []
        try:
            while messages:
                pickle.dump(messages.pop(0), requests)
            requests.flush()
            result = pickle.load(replies)  # noqa: S301 (it comes from our own child)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
            self._process.kill()
            code = self._process.wait()
            cause = f"was ended by signal {-code}" if code < 0 else f"stopped with exit code {code}"
            raise GuardError(
                f"a worker process {cause}, and nothing was written; if memory ran out, {_FEWER}"
            ) from error
        if isinstance(result, GuardError):
            raise result
        return result

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in self._pipes:
            with suppress(OSError):  # What was never sent cannot be flushed.
                pipe.close()


def _work() -> None:
    """Run chunks as a worker, and exit as soon as the parent's pipe closes, even within a chunk."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the replies.
    logging.disable()  # The parent has said all that there is to say of the bundle.
    received: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                received.put(pickle.load(requests))  # noqa: S301 (it comes from our own parent)
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    state = task = None
    with suppress(BrokenPipeError):
        while True:
            try:
                with naming_lack_of_memory():
                    if task is None:
                        build, task = pickle.loads(received.get())  # noqa: S301
                        state = build()
                    result = task(state, pickle.loads(received.get()))  # noqa: S301
            except GuardError as error:
                result = GuardError(str(error))
            pickle.dump(result, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
    os._exit(0)


if __name__ == "__main__":
    _work()
