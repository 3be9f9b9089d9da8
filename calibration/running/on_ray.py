"""Running tasks on Ray, on this machine or on a cluster, with nothing reported to anyone.

The model and the rows are sent to the workers, so a cluster needs no shared disk. Each node must
have the same code, which every chunk checks. A node with another kind of processor may round
differently, which can move a margin slightly.
"""

import logging
import os
import secrets
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, TypeVar
from urllib.parse import urlsplit

from calibration.running.code_version import code_version
from calibration.running.run_ahead import run_ahead
from guard.backends.cpus import available_cpus
from guard.errors import GuardError, needs_extra, one_line, quote
from guard.version import __version__

_CONNECT_SECONDS = 5
_CLUSTERS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
log = logging.getLogger(__name__)

_Chunk = TypeVar("_Chunk")
_Result = TypeVar("_Result")

_SCALE_UP_SECONDS = 900
_RETRIES = 5  # For a chunk whose worker dies.

_built: dict[str, Any] = {}  # In a worker: what it built for the run that it last served.


def import_ray(address: str | None = None) -> ModuleType:
    """Import Ray with its usage reports off, and for the address `local`, on loopback alone.

    Ray decides at its import where it listens. So a caller who imports it before asking for `local`
    must first set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local" and "ray" not in sys.modules:
        # Read at import. With clusters on, Ray listens on the machine's address, not on loopback.
        os.environ[_CLUSTERS] = "0"
    with needs_extra("ray"):
        import ray

    return ray


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to Ray for the block. `address` is `local`, or what `ray.init` takes.

    A connection that the caller already has is used and left open. A local Ray runs without its
    dashboard, and may write a token to `~/.ray`.
    """
    ray = import_ray(address)
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            if address == "local":
                from unittest import mock  # It loads asyncio, which no other run needs.

                with mock.patch.dict(os.environ, stack.enter_context(offline())):
                    ray.init("local", num_cpus=available_cpus(), include_dashboard=False, **_QUIET)
            else:
                _check_reachable(address)
                ray.init(address, **_QUIET)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise GuardError(
                f"cannot use Ray at {quote(address)} ({one_line(error)}); give --ray local, or "
                "run on a node of the cluster and give its HOST:PORT"
            ) from error
        yield


@contextmanager
def offline() -> Iterator[dict[str, str]]:
    """Yield environment variables that send HTTP requests to a proxy which takes no connection.

    A Ray head asks the clouds' metadata services where it runs, even with usage reporting off.
    """
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
        yield variables | {name.upper(): value for name, value in variables.items()}


def _check_reachable(address: str) -> None:
    """Raise at once if nothing listens at the address, where Ray would retry for minutes."""
    if address == "auto":
        return
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname or parts.port is None:
        raise ValueError("it names no port")
    socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


class RayRunner:
    """Runs chunks on Ray. Each worker calls `build` once, and hands the result to every task.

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
        """Ask for a GPU and wait, since an autoscaler adds the first one only on demand."""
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
