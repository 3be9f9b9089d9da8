"""The model server behind a sidecar. Messages pass as bytes, so nothing in them is lost."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import grpc

from guard.errors import GuardError, quote
from guard.tls import Tls

Headers: TypeAlias = Sequence[tuple[str, str | bytes]]

# Each hop sets its own.
_HOP_HEADERS = frozenset(
    ("content-type", "te", "user-agent", "grpc-timeout", "grpc-encoding", "grpc-accept-encoding")
)
_LONGEST_DEADLINE = 1e8  # With none, grpcio may report 9.2e18 seconds, which fails as a timeout.


def seconds_left(context: Any) -> float | None:
    seconds: float | None = context.time_remaining()
    return None if seconds is None or seconds > _LONGEST_DEADLINE else seconds


class Upstream:
    """Build it on the event loop that it serves."""

    def __init__(
        self, address: str, max_message_bytes: int, tls: Tls | None, server_name: str | None = None
    ) -> None:
        _check_address(address)
        options: list[tuple[str, int | str]] = [
            ("grpc.max_receive_message_length", max_message_bytes),
            ("grpc.enable_http_proxy", 0),
            # By default, an upstream that has been down for long is tried only every two minutes.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ]
        if server_name is not None:
            options.append(("grpc.ssl_target_name_override", server_name))
        self._channel = (
            grpc.aio.insecure_channel(address, options)
            if tls is None
            else grpc.aio.secure_channel(address, tls.for_client(), options)
        )
        self._unary: Callable[[str], Any] = cache(self._channel.unary_unary)

    async def ask(self, method: str, payload: bytes, timeout: float, headers: Headers) -> bytes:
        """A call of our own. Raises `grpc.aio.AioRpcError`, as the others do."""
        reply: bytes = await self._unary(method)(payload, timeout=timeout, metadata=tuple(headers))
        return reply

    async def forward(self, method: str, payload: bytes, context: Any, relay: bool = True) -> bytes:
        """With the caller's headers and deadline. `relay` hands the reply's headers back too."""
        call = self._unary(method)(payload, **_call_options(context))
        try:
            reply: bytes = await call
        except grpc.aio.AioRpcError as error:
            if relay:
                await relay_headers(context, error.initial_metadata(), error.trailing_metadata())
            raise
        if relay:
            await relay_headers(
                context, await call.initial_metadata(), await call.trailing_metadata()
            )
        return reply

    def open_stream(self, method: str, payloads: AsyncIterator[bytes], context: Any) -> Any:
        start: Any = self._channel.stream_stream(method)
        return start(payloads, **_call_options(context))

    async def watch(self, on_change: Callable[[bool], None]) -> None:
        """Keep connecting, for ever, and say each time that the connection comes or goes."""
        connected = False
        while True:
            state = self._channel.get_state(try_to_connect=True)
            if connected or state == grpc.ChannelConnectivity.READY:
                on_change(connected := state == grpc.ChannelConnectivity.READY)
            await self._channel.wait_for_state_change(state)
            await asyncio.sleep(0)

    async def close(self) -> None:
        await self._channel.close()


def _end_to_end(headers: Iterable[tuple[str, str | bytes]] | None) -> Headers:
    return tuple((key, value) for key, value in headers or () if key not in _HOP_HEADERS)


def _call_options(context: Any) -> dict[str, Any]:
    return {
        "timeout": seconds_left(context),
        "metadata": _end_to_end(context.invocation_metadata()),
    }


async def relay_headers(context: Any, initial: Any = None, trailing: Any = None) -> None:
    if headers := _end_to_end(initial):
        await context.send_initial_metadata(headers)
    if trailers := _end_to_end(trailing):
        context.set_trailing_metadata(trailers)


def _check_address(address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        valid = address.startswith("unix:") or (parts.hostname and parts.port and not parts.path)
    except ValueError:
        valid = False
    if not valid:
        raise GuardError(f"--upstream is {quote(address)}; give its gRPC port as HOST:PORT")
