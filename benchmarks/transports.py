"""One request, sent again and again to a server on loopback. A sender returns its status's name."""

import asyncio
import random
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

import grpc

from guard.protocol import grpc_codec, rest
from guard.protocol.infer_types import InferRequest
from guard.protocol.messages import MODEL_INFER, MODEL_STREAM_INFER, ModelStreamInferResponse
from guard.server.http.headers import code_of, headers_of
from servers.launch import Running

Send: TypeAlias = Callable[[], Awaitable[str]]

_CHANCE = random.Random(0)  # noqa: S311
_OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]
_RESET = struct.pack("ii", 1, 0)  # A socket that lingers for no time is reset when it closes.


@asynccontextmanager
async def unary(
    server: Running, request: InferRequest, deadline: float | None
) -> AsyncIterator[Send]:
    payload = grpc_codec.encode_request(request)
    async with grpc.aio.insecure_channel(server.address) as channel:
        method: Any = channel.unary_unary(MODEL_INFER)

        async def send() -> str:
            try:
                await method(payload, timeout=deadline)
            except grpc.aio.AioRpcError as error:
                return str(error.code().name)
            return "OK"

        yield send


@asynccontextmanager
async def streams(server: Running, request: InferRequest, _: float | None) -> AsyncIterator[Send]:
    """There are as many streams as requests at once."""
    payload = grpc_codec.encode_request(request)
    idle: list[Any] = []
    async with grpc.aio.insecure_channel(server.address) as channel:
        start: Any = channel.stream_stream(MODEL_STREAM_INFER)

        async def send() -> str:
            stream = idle.pop() if idle else start(timeout=600)
            with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                await stream.write(payload)
                reply = ModelStreamInferResponse.FromString(await stream.read())
                idle.append(stream)
                return str(reply.error_message.partition(":")[0] or "OK")
            return str((await stream.code()).name)

        yield send


@asynccontextmanager
async def binary_rest(
    server: Running, request: InferRequest, deadline: float | None, binary: bool = True
) -> AsyncIterator[Send]:
    """By hand, since an HTTP client's own work would fill the callers' core first."""
    message = _message(server, request, deadline, binary)
    host, port = server.http.split(":")
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def send() -> str:
        reader, writer = idle.pop() if idle else await asyncio.open_connection(host, int(port))
        try:
            async with asyncio.timeout(deadline):
                writer.write(message)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                await reader.readexactly(int(head.split(b"\ncontent-length:")[1].split(b"\r")[0]))
        except TimeoutError:
            writer.close()
            return "DEADLINE_EXCEEDED"
        idle.append((reader, writer))
        status = int(head.split()[1])
        return "OK" if status == 200 else code_of(status)

    try:
        yield send
    finally:
        for _, writer in idle:
            writer.close()


@asynccontextmanager
async def cancelled(server: Running, request: InferRequest, _: float | None) -> AsyncIterator[Send]:
    """Calls and streams that are given up within a few milliseconds, and whole channels too."""
    payload = grpc_codec.encode_request(request)
    channel: Any = grpc.aio.insecure_channel(server.address, _OWN_CONNECTION)

    async def send() -> str:
        nonlocal channel
        if (kind := _CHANCE.random()) < 0.4:
            call = channel.unary_unary(MODEL_INFER)(payload)
        elif kind < 0.7:
            call = channel.unary_unary(MODEL_INFER)(payload, timeout=0.002 * _CHANCE.random())
        else:
            call = channel.stream_stream(MODEL_STREAM_INFER)(iter([payload] * 2))
        await asyncio.sleep(0.004 * _CHANCE.random())
        if _CHANCE.random() < 0.01:
            old, channel = channel, grpc.aio.insecure_channel(server.address, _OWN_CONNECTION)
            await old.close()
        call.cancel()
        return "CANCELLED"

    try:
        yield send
    finally:
        await channel.close()


@asynccontextmanager
async def dropped(server: Running, request: InferRequest, _: float | None) -> AsyncIterator[Send]:
    """REST connections that are reset in the middle of a request, or before its reply is read."""
    message, (host, port) = _message(server, request, None, True), server.http.split(":")

    async def send() -> str:
        _, writer = await asyncio.open_connection(host, int(port))
        writer.write(message[: _CHANCE.randrange(2 * len(message))])
        await asyncio.sleep(0.002 * _CHANCE.random())
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        writer.transport.abort()
        return "CANCELLED"

    yield send


def json_rest(server: Running, request: InferRequest, deadline: float | None) -> Any:
    return binary_rest(server, request, deadline, binary=False)


def _message(server: Running, request: InferRequest, deadline: float | None, binary: bool) -> bytes:
    body = rest.encode_request(request, binary)
    headers = [("Host", server.http), ("Content-Length", len(body.content)), *headers_of(body)]
    if deadline is not None:
        headers.append(("x-envoy-expected-rq-timeout-ms", round(1e3 * deadline)))
    lines = [
        f"POST /v2/models/{request.model_name}/infer HTTP/1.1",
        *(f"{k}: {v}" for k, v in headers),
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body.content
