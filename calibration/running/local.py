"""Running tasks in this process, one chunk on each core."""

from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice

import torch

from calibration.models.classifier import Classifier
from calibration.running.tasks import Result, Task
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
        waiting = enumerate(chunks)
        running: dict[Future[Result], int] = {}
        pool = ThreadPoolExecutor(self._cores, initializer=torch.set_num_threads, initargs=(1,))
        with one_torch_thread(), pool:
            try:
                while True:
                    for number, x in islice(waiting, 2 * self._cores - len(running)):
                        running[pool.submit(task, self._classifier, x)] = number
                    if not running:
                        return
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        yield running.pop(future), future.result()
            finally:
                pool.shutdown(cancel_futures=True)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
