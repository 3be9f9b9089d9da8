"""Running tasks on a Ray cluster. The model and the rows are sent, so it needs no shared disk."""

import logging
import secrets
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from calibration.running.cluster import import_ray
from calibration.running.code_version import code_version
from calibration.running.window import run_ahead
from guard.errors import GuardError, one_line
from guard.version import __version__

log = logging.getLogger(__name__)

_Chunk = TypeVar("_Chunk")
_Result = TypeVar("_Result")

_SCALE_UP_SECONDS = 900
_RETRIES = 5  # For a chunk whose worker dies.

_built: dict[str, Any] = {}  # In a worker: what it built for the run that it last served.


class RayRunner:
    """Each worker calls `build` once, and hands what that gives to every task.

    `extras` are those of margin-guard that the tasks need.
    """

    workers = None

    def __init__(self, build: Callable[[], Any], device: str, extras: str) -> None:
        self._ray = ray = import_ray()
        self._resource = "GPU" if device == "cuda" else "CPU"
        self._extras = extras
        if device == "cuda" and not self._slots():
            self._wait_for_a_gpu()
        # Ray would fetch a bare reference for every chunk. In a list, it stays a reference.
        self._setup = (secrets.token_hex(8), [ray.put(build)], code_version())
        self._remote = ray.remote(
            num_cpus=1, num_gpus=int(device == "cuda"), max_retries=_RETRIES, max_calls=0
        )(_run_chunk)

    def map(
        self,
        task: Callable[[Any, _Chunk], _Result],
        chunks: Iterable[_Chunk],
        in_order: bool = False,
    ) -> Iterator[tuple[int, _Result]]:
        """Each chunk's number and result: as they finish, unless `in_order`."""
        start = partial(self._remote.remote, *self._setup, task)
        finished = None if in_order else lambda jobs: self._ray.wait(jobs)[0][0]
        # More than the cluster can take, so that an autoscaler sees the demand.
        for number, job in run_ahead(start, chunks, lambda: 2 * self._slots() + 2, finished):
            yield number, self._result(job)

    def _wait_for_a_gpu(self) -> None:
        """An autoscaler starts the first node of a group only for a task that needs it."""
        demand = self._ray.remote(num_cpus=0, num_gpus=1)(lambda: None).remote()
        log.warning("Ray has no GPU yet; waiting up to %d s for its autoscaler", _SCALE_UP_SECONDS)
        if not self._ray.wait([demand], timeout=_SCALE_UP_SECONDS)[0]:
            self._ray.cancel(demand)
            raise GuardError("--device is cuda, but Ray has no GPU; add one, or give --device cpu")

    def _slots(self) -> int:
        return int(self._ray.cluster_resources().get(self._resource, 0))

    def _result(self, reference: Any) -> Any:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, GuardError):
                raise GuardError(f"on a Ray worker: {cause}") from error
            raise GuardError(
                f"a Ray worker failed ({one_line(str(cause).strip().splitlines()[-1:])}); check "
                f"that every node has memory to spare and margin-guard[{self._extras}] "
                f"{__version__}, then run the same command again"
            ) from error


def _run_chunk(
    run: str, build: list[Any], version: str, task: Callable[[Any, Any], Any], chunk: Any
) -> Any:
    if version != code_version():
        raise GuardError(f"margin-guard is {code_version()}; install {version} on every node")
    if run not in _built:
        _built.clear()
        _built[run] = import_ray().get(build[0])()
    return task(_built[run], chunk)
