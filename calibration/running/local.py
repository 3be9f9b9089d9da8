"""Running tasks in this process, one chunk on each core."""

import importlib
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from calibration.graph.model import ImportedModel
from calibration.models.building import build_classifier
from calibration.models.classifier import Classifier
from calibration.running.processes import allowed_cores
from calibration.running.run_ahead import run_ahead
from calibration.running.tasks import Result, Task
from guard.tensors import Array


class LocalRunner:
    """Runs chunks on threads, as torch and ONNX Runtime release the interpreter's lock.

    The threads take turns on a GPU. Meanwhile the others confirm, search and prove on their cores.
    """

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._cores = allowed_cores()
        if torch := sys.modules.get("torch"):  # A caller's lower limit on it is respected too.
            self._cores = min(self._cores, torch.get_num_threads())
        self.workers = self._cores if str(classifier.device) == "cpu" else 1

    def map(self, task: Task, chunks: Iterable[Array]) -> Iterator[tuple[int, Result]]:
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
