"""Running tasks on a Ray cluster. The model and the rows are sent, so it needs no shared disk."""

import logging
import secrets
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from calibration.graph.model import ImportedModel
from calibration.models.building import build_classifier
from calibration.models.classifier import Classifier
from calibration.models.devices import find_device
from calibration.running.cluster import import_ray
from calibration.running.code_version import code_version
from calibration.running.tasks import Result, Task
from guard.errors import GuardError, one_line
from guard.tensors import Array
from guard.version import __version__

log = logging.getLogger(__name__)

_SCALE_UP_SECONDS = 900
_RETRIES = 5  # For a chunk whose worker dies.

_built: dict[str, Classifier] = {}  # In a worker: the classifier of the run that it last served.


class RayRunner:
    workers = None

    def __init__(self, imported: ImportedModel, device: str) -> None:
        self._ray = ray = import_ray()
        self._resource = "GPU" if device == "cuda" else "CPU"
        if device == "cuda" and not self._slots():
            self._wait_for_a_gpu()
        # Ray would fetch a bare reference for every chunk. In a list, it stays a reference.
        self._setup = (secrets.token_hex(8), [ray.put(imported)], device, code_version())
        self._remote = ray.remote(
            num_cpus=1, num_gpus=int(device == "cuda"), max_retries=_RETRIES, max_calls=0
        )(_run_chunk)

    def map(self, task: Task, chunks: Iterable[Array]) -> Iterator[tuple[int, Result]]:
        waiting = enumerate(chunks)
        running: dict[Any, int] = {}
        while True:
            # More than the cluster can take, so that an autoscaler sees the demand.
            for number, x in islice(waiting, max(0, 2 * self._slots() + 2 - len(running))):
                running[self._remote.remote(*self._setup, task, x)] = number
            if not running:
                return
            (finished,), _ = self._ray.wait(list(running))
            yield running.pop(finished), self._result(finished)

    def _wait_for_a_gpu(self) -> None:
        """An autoscaler starts the first node of a group only for a task that needs it."""
        demand = self._ray.remote(num_cpus=0, num_gpus=1)(lambda: None).remote()
        log.warning("Ray has no GPU yet; waiting up to %d s for its autoscaler", _SCALE_UP_SECONDS)
        if not self._ray.wait([demand], timeout=_SCALE_UP_SECONDS)[0]:
            self._ray.cancel(demand)
            raise GuardError("--device is cuda, but Ray has no GPU; add one, or give --device cpu")

    def _slots(self) -> int:
        return int(self._ray.cluster_resources().get(self._resource, 0))

    def _result(self, reference: Any) -> Result:
        try:
            result: Result = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, GuardError):
                raise GuardError(f"on a Ray worker: {cause}") from error
            raise GuardError(
                f"a Ray worker failed ({one_line(str(cause).strip().splitlines()[-1:])}); check "
                f"that every node has memory to spare and margin-guard[cpu,calibrate,ray] "
                f"{__version__}, then run the same command to resume"
            ) from error
        return result


def _run_chunk(
    run: str, imported: list[Any], device: str, version: str, task: Task, x: Array
) -> Result:
    if version != code_version():
        raise GuardError(f"margin-guard is {code_version()}; install {version} on every node")
    if run not in _built:
        torch.set_num_threads(1)
        _built.clear()
        _built[run] = build_classifier(import_ray().get(imported[0]), find_device(device))
    return task(_built[run], x)
