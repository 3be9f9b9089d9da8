"""An upstream over gRPC. What came over gRPC passes as bytes, so nothing in it is lost."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from google.protobuf.json_format import MessageToDict

from guard.errors import GuardError, UpstreamError
from guard.protocol.description import Fields
from guard.protocol.grpc_codec import decode_reply, encode_request, parse
from guard.protocol.infer_types import Headers, InferReply, InferRequest
from guard.protocol.messages import INFERENCE_SERVICE, MODEL_INFER, method_types
from guard.server.core.memory import COPIES
from guard.server.core.upstream import Lookup, malformed
from guard.server.grpc.calls import end_to_end
from guard.server.grpc.transport import Call, Channel, OutgoingCall
from guard.server.settings import UpstreamSettings

_SIZES = ("shape", "dims")


class GrpcUpstream:
    """The `Upstream` at a gRPC address. It keeps reconnecting, at least twice a second."""

    speaks_v1 = False

    def __init__(self, settings: UpstreamSettings, max_message_bytes: int) -> None:
        options: dict[str, int | str] = {
            "grpc.max_receive_message_length": max_message_bytes,
            "grpc.enable_http_proxy": 0,
            "grpc.enable_channelz": 0,
            # By default, an upstream that has been down for long is tried only every two minutes.
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 500,
            "grpc.dns_min_time_between_resolutions_ms": 1000,
        }
        if settings.server_name is not None:
            options["grpc.ssl_target_name_override"] = settings.server_name
        credentials = None if settings.tls is None else settings.tls.for_client()
        self._channel = Channel(settings.address, credentials, options)

    async def infer(self, request: InferRequest, *, typed: bool = False) -> InferReply:
        payload = encode_request(request, typed)
        payload, *metadata = await self._call(
            MODEL_INFER, payload, request.seconds_left(), request.headers
        )
        request.reserve(COPIES * len(payload))
        try:
            reply = decode_reply(payload)
        except GuardError as error:
            raise malformed(error) from error
        reply.headers, reply.trailers = metadata
        return reply

    async def look_up(self, lookup: Lookup) -> Fields:
        request_type, reply_type = method_types(INFERENCE_SERVICE, lookup.method)
        model = {"name": lookup.name, "version": lookup.version} if lookup.name else {}
        method = f"/{INFERENCE_SERVICE}/{lookup.method}"
        payload = request_type(**model).SerializeToString()
        payload, _, _ = await self._call(method, payload, lookup.seconds, lookup.headers)
        try:
            reply = parse(reply_type, payload)
        except GuardError as error:
            raise malformed(error) from error
        named = MessageToDict(
            reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        fields: Fields = _with_numbers(named)
        return fields

    async def forward(self, method: str, payload: bytes, call: Call) -> bytes:
        """Make a call with the caller's headers and deadline, and hand the reply's headers back."""
        reply, call.headers, call.trailers = await self._call(
            method, payload, call.seconds_left(), end_to_end(call.metadata)
        )
        return reply

    async def relay(self, method: str, payloads: AsyncIterator[bytes], call: Call) -> None:
        """Send these on a stream, as `forward` does, and hand each reply back to the caller."""
        headers = end_to_end(call.metadata)
        theirs = OutgoingCall(self._channel, method, None, call.seconds_left(), headers)

        async def send() -> None:
            async for payload in payloads:
                await theirs.write(payload)
            await theirs.write(None)

        sending = asyncio.create_task(send())
        try:
            await theirs.begun
            call.headers = end_to_end(theirs.headers)
            if call.headers:
                await call.write(None)
            while (reply := await theirs.read()) is not None:
                await call.write(reply)
            await theirs.ended
        finally:
            sending.cancel()
            theirs.cancel()
        call.trailers = _trailers(theirs)

    async def watch(self, on_change: Callable[[bool], None]) -> None:
        await self._channel.watch(on_change)

    async def close(self) -> None:
        await self._channel.close()

    async def _call(
        self, method: str, payload: bytes, seconds: float | None, headers: Headers
    ) -> tuple[bytes, Headers, Headers]:
        call = OutgoingCall(self._channel, method, payload, seconds, headers)
        try:
            await call.ended
        except asyncio.CancelledError:
            call.cancel()
            raise
        trailers = _trailers(call)
        if (reply := call.reply) is None:
            raise malformed(GuardError("expected a reply, got none"))
        return reply, end_to_end(call.headers), trailers


def _trailers(call: OutgoingCall) -> Headers:
    """The trailers of a call that has ended. Raises `UpstreamError` if it has failed."""
    code, details, trailers = call.status
    if code != "OK":
        raise UpstreamError(code, details, end_to_end(call.headers), end_to_end(trailers))
    return end_to_end(trailers)


def _with_numbers(value: Any, key: str = "") -> Any:
    """A reply with its shapes as numbers, since protobuf's JSON has 64-bit integers as strings."""
    if isinstance(value, dict):
        return {name: _with_numbers(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [int(item) if key in _SIZES else _with_numbers(item) for item in value]
    return value
