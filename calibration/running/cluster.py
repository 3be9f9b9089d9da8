"""Starting Ray on this machine, or joining a cluster, with nothing reported to anyone."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest import mock
from urllib.parse import urlsplit

from guard.backends.cpus import available_cpus
from guard.errors import GuardError, needs_extra, one_line, quote

_CONNECT_SECONDS = 5
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


def import_ray() -> ModuleType:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with needs_extra("ray", "ray"):
        import ray

    return ray


@contextmanager
def connected(address: str) -> Iterator[None]:
    """`address` is `local`, or what `ray.init` takes. A caller's own connection is kept."""
    ray = import_ray()
    if ray.is_initialized():
        yield
        return
    try:
        try:
            if address == "local":
                with private_head():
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
    finally:
        ray.shutdown()


@contextmanager
def private_head() -> Iterator[None]:
    """Ray nodes that are started in this block listen on loopback, and call no other host.

    Ray has no public switch for either. It turns 127.0.0.1 into the machine's address unless
    clusters are off. And its API server, which nothing here needs, asks the clouds' metadata
    services where it runs, even with usage reporting off.
    """
    import_ray()
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _check_reachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    if address == "auto":
        return
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname or parts.port is None:
        raise ValueError("it names no port")
    socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
