"""From the core's coroutines to gRPC's calls: their headers, their failures and their handlers."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias

from guard.errors import UnreadError, UpstreamError
from guard.protocol.infer_types import Headers
from guard.server.core.failures import details, status_code
from guard.server.grpc.transport import Call, Handler

Method: TypeAlias = Callable[[bytes, Call], Awaitable[bytes]]  # From a request to its reply.

NO_REQUEST = "expected a request, got none"
# Each hop sets its own.
_HOP_HEADERS = frozenset(
    ("content-type", "te", "user-agent", "grpc-timeout", "grpc-encoding", "grpc-accept-encoding")
)


def end_to_end(headers: Iterable[tuple[str, str | bytes]] | None) -> Headers:
    """The headers that pass through a proxy: all but those that each hop sets."""
    return [(key, value) for key, value in headers if key not in _HOP_HEADERS] if headers else ()


def fail(call: Call, error: Exception) -> None:
    """End a call with an error's status, and with any headers that an upstream sent with it."""
    if isinstance(error, UpstreamError):
        call.headers, call.trailers = error.headers, error.trailers
    call.finish(None, status_code(error), details(error))


def streaming(work: Callable[[Call], Awaitable[bytes | None]]) -> Handler:
    """The handler of a method that reads and writes by itself, and may return a last message."""

    async def serve(call: Call) -> None:
        try:
            last = await work(call)
        except Exception as error:
            fail(call, error)
        else:
            call.finish(last)

    return lambda call: call.run(serve(call))


def unary(method: Method) -> Handler:
    """The handler of a method with one request and one reply."""

    async def answer(call: Call) -> bytes:
        return await method(await only_request(call), call)

    return streaming(answer)


async def only_request(call: Call) -> bytes:
    if (payload := await call.read()) is None:
        raise UnreadError(NO_REQUEST)
    return payload
