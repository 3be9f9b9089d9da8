"""Running tasks on this machine, one chunk on each core."""

import importlib
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice

from calibration.graph.model import ImportedModel
from calibration.models.building import build_classifier
from calibration.models.classifier import Classifier
from calibration.running.processes import allowed_cores, map_in_processes
from calibration.running.run_ahead import run_ahead
from calibration.running.tasks import Result, Task
from guard.tensors import Array

SECONDS_BEFORE_PROCESSES = 4.0  # Starting one takes a second or two.
_MOST_PROCESSES = 16  # Each holds its own libraries, model and trees.


class LocalRunner:
    """Runs chunks on threads, as torch and ONNX Runtime release the interpreter's lock.

    The threads take turns on a GPU. Meanwhile the others confirm, search and prove on their cores.
    The search on trees holds that lock, so a long one goes to processes.
    """

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._cores = allowed_cores()
        if torch := sys.modules.get("torch"):  # A caller's lower limit on it is respected too.
            self._cores = min(self._cores, torch.get_num_threads())
        self.workers = self._cores if str(classifier.device) == "cpu" else 1

    def map(self, task: Task, chunks: Iterable[Array]) -> Iterator[tuple[int, Result]]:
        if not task.needs_torch and self._classifier.served.imported.has_trees:
            return self._here_then_in_processes(task, iter(chunks))
        return self._on_threads(task, chunks)

    def _here_then_in_processes(
        self, task: Task, chunks: Iterator[Array]
    ) -> Iterator[tuple[int, Result]]:
        start, done = time.monotonic(), 0
        for x in chunks:
            yield done, task(self._classifier, x)
            done += 1
            if self._cores > 1 and time.monotonic() - start > SECONDS_BEFORE_PROCESSES:
                break
        first = list(islice(chunks, min(self._cores, _MOST_PROCESSES)))
        if len(first) <= 1:
            yield from enumerate((task(self._classifier, x) for x in first), done)
            return
        build = partial(build_classifier, self._classifier.served.imported)
        with closing(map_in_processes(build, task, chain(first, chunks), len(first))) as results:
            yield from enumerate(results, done)

    def _on_threads(self, task: Task, chunks: Iterable[Array]) -> Iterator[tuple[int, Result]]:
        if task.needs_torch:
            importlib.import_module("torch")  # Before the threads start, so that each can limit it.
        pool = ThreadPoolExecutor(self._cores, initializer=_limit_torch)

        def start(x: Array) -> Future[Result]:
            return pool.submit(task, self._classifier, x)

        with one_torch_thread(), pool:
            try:
                for number, job in run_ahead(start, chunks, lambda: 2 * self._cores, _finished):
                    yield number, job.result()
            finally:
                pool.shutdown(cancel_futures=True)


def classifier_on_one_thread(imported: ImportedModel, device: str) -> Classifier:
    """Build the classifier in a worker of Ray, which has one core."""
    from calibration.models.devices import find_device

    _limit_torch()
    return build_classifier(imported, find_device(device))


def _limit_torch(threads: int = 1) -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def _finished(jobs: list[Future[Result]]) -> Future[Result]:
    return wait(jobs, return_when=FIRST_COMPLETED).done.pop()


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Keep torch to one thread, if it is loaded."""
    torch = sys.modules.get("torch")
    before = torch.get_num_threads() if torch else allowed_cores()
    _limit_torch()
    try:
        yield
    finally:
        _limit_torch(before)
