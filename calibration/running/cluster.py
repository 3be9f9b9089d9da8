"""Starting Ray on this machine, or joining a cluster, with nothing reported to anyone."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from urllib.parse import urlsplit

from guard.backends.cpus import available_cpus
from guard.errors import GuardError, needs_extra, one_line, quote

_CONNECT_SECONDS = 5
_CLUSTERS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


def import_ray(address: str | None = None) -> ModuleType:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local" and "ray" not in sys.modules:
        # Read at import. With clusters on, Ray listens on the machine's address, not on loopback.
        os.environ[_CLUSTERS] = "0"
    with needs_extra("ray"):
        import ray

    return ray


@contextmanager
def connected(address: str) -> Iterator[None]:
    """`address` is `local`, or what `ray.init` takes. A caller's own connection is kept."""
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
    """Variables under which no HTTP request leaves this machine: their proxy takes no connection.

    A Ray head asks the clouds' metadata services where it runs, even with usage reporting off.
    """
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
        yield variables | {name.upper(): value for name, value in variables.items()}


def _check_reachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    if address == "auto":
        return
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname or parts.port is None:
        raise ValueError("it names no port")
    socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
