"""A gRPC call's deadline, headers and status, to and from the core's."""

import time
from collections.abc import Iterable
from typing import Any

import grpc

from guard.errors import UpstreamError
from guard.protocol.values import Headers
from guard.server.core.failures import details, status_code

# Each hop sets its own.
_HOP_HEADERS = frozenset(
    ("content-type", "te", "user-agent", "grpc-timeout", "grpc-encoding", "grpc-accept-encoding")
)
_LONGEST_DEADLINE = 1e8  # With none, grpcio may report 9.2e18 seconds, which fails as a timeout.


def seconds_left(context: Any) -> float | None:
    seconds: float | None = context.time_remaining()
    return None if seconds is None or seconds > _LONGEST_DEADLINE else seconds


def deadline(context: Any) -> float | None:
    seconds = seconds_left(context)
    return None if seconds is None else time.monotonic() + seconds


def end_to_end(headers: Iterable[tuple[str, str | bytes]] | None) -> Headers:
    return tuple((key, value) for key, value in headers or () if key not in _HOP_HEADERS)


async def relay(context: Any, headers: Headers = (), trailers: Headers = ()) -> None:
    if headers:
        await context.send_initial_metadata(headers)
    if trailers:
        context.set_trailing_metadata(trailers)


async def fail(context: Any, error: Exception) -> bytes:
    """Set the call's status. gRPC drops the empty reply."""
    if isinstance(error, UpstreamError):
        await relay(context, error.headers, error.trailers)
    context.set_code(grpc.StatusCode[status_code(error)])
    context.set_details(details(error))
    return b""
