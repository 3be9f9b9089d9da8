"""Running tasks in this process, one chunk on each core."""

from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import torch

from calibration.graph.model import ImportedModel
from calibration.models.building import build_classifier
from calibration.models.classifier import Classifier
from calibration.models.devices import find_device
from calibration.running.tasks import Result, Task
from calibration.running.window import run_ahead
from guard.backends.cpus import available_cpus
from guard.tensors import Array


class LocalRunner:
    """Threads suffice: torch and ONNX Runtime release the interpreter's lock while they compute.

    They take turns on a GPU. Meanwhile the others confirm, search and prove on their own cores.
    """

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        # A caller's lower limit on torch, such as OMP_NUM_THREADS, is respected.
        self._cores = min(available_cpus(), torch.get_num_threads())
        self.workers = self._cores if classifier.device.type == "cpu" else 1

    def map(self, task: Task, chunks: Iterable[Array]) -> Iterator[tuple[int, Result]]:
        pool = ThreadPoolExecutor(self._cores, initializer=torch.set_num_threads, initargs=(1,))

        def start(x: Array) -> Future[Result]:
            return pool.submit(task, self._classifier, x)

        with one_torch_thread(), pool:
            try:
                for number, job in run_ahead(start, chunks, lambda: 2 * self._cores, _finished):
                    yield number, job.result()
            finally:
                pool.shutdown(cancel_futures=True)


def classifier_on_one_thread(imported: ImportedModel, device: str) -> Classifier:
    """For a worker of Ray, which has one core."""
    torch.set_num_threads(1)
    return build_classifier(imported, find_device(device))


def _finished(jobs: list[Future[Result]]) -> Future[Result]:
    return wait(jobs, return_when=FIRST_COMPLETED).done.pop()


@contextmanager
def one_torch_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
