"""ModelStreamInfer, as Triton has it: a request's failure is a message, and the stream goes on."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from guard.errors import GuardError, StoppingError, quote
from guard.protocol.codec import parse
from guard.protocol.messages import MODEL_STREAM_INFER, ModelInferRequest, ModelStreamInferResponse
from guard.server.core.failures import details, status_code
from guard.server.core.memory import Claim
from guard.server.core.service import Service
from guard.server.grpc.calls import end_to_end, fail, relay
from guard.server.grpc.service import GrpcExchange
from guard.server.grpc.upstream import GrpcUpstream, as_ours

MAX_AHEAD = 256  # Of one stream's requests. Past this it is not read until a reply is sent.
_FINAL = ModelStreamInferResponse(
    infer_response={"parameters": {"triton_final_response": {"bool_param": True}}}
).SerializeToString()


class Streams:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._models = service.models
        self._upstream = service.upstream if isinstance(service.upstream, GrpcUpstream) else None
        self._readers: set[asyncio.Task[bytes | None]] = set()
        self._closed = False

    def close(self) -> None:
        """Read no more. Each stream ends once it has answered what it has read."""
        self._closed = True
        for reader in self._readers:
            reader.cancel()

    async def model_stream_infer(self, _: object, context: Any) -> None:
        try:
            if self._closed:
                raise StoppingError
            await self._serve(context)
        except Exception as error:
            await fail(context, error)

    async def _serve(self, context: Any) -> None:
        replies: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        room = asyncio.Semaphore(MAX_AHEAD)

        async def read() -> bytes | None:
            """To the end, or if the stream opens with another model, only that request."""
            first = True
            while await room.acquire() and (payload := await context.read()) is not grpc.aio.EOF:
                if first and self._upstream is not None and await self._passes(payload):
                    return bytes(payload)
                first = False
                replies.put_nowait(asyncio.create_task(self._answer(payload, context)))
            return None

        reader = asyncio.create_task(read())
        reader.add_done_callback(lambda _: replies.put_nowait(None))
        self._readers.add(reader)
        try:
            while (reply := await replies.get()) is not None:
                await context.write(await reply)
                room.release()
        finally:
            self._readers.discard(reader)
            reader.cancel()
            while not replies.empty():
                if (reply := replies.get_nowait()) is not None:
                    reply.cancel()
        if reader.cancelled():
            raise StoppingError
        if (other := reader.result()) is not None and self._upstream is not None:
            await self._pass_through(self._upstream, other, context)

    async def _answer(self, payload: bytes, context: Any) -> bytes:
        message = ModelStreamInferResponse()
        claim = Claim(self._service.memory)
        try:
            exchange = GrpcExchange(context, payload, self._service.upstream is not None)
            reply, _ = await self._service.infer(exchange, claim)
            message.infer_response.MergeFromString(reply)
        except Exception as error:
            message.error_message = f"{status_code(error)}: {details(error)}"
            with contextlib.suppress(GuardError):
                message.infer_response.id = parse(ModelInferRequest, payload).id
        finally:
            claim.release()
        serialised: bytes = message.SerializeToString() + _FINAL
        return serialised

    async def _passes(self, payload: bytes) -> bool:
        """Whether a request is for another model. What we cannot parse or tell, is not."""
        try:
            request = parse(ModelInferRequest, payload)
            return await self._models.guarding(request.model_name, request.model_version) is None
        except GuardError:
            return False

    async def _pass_through(self, upstream: GrpcUpstream, first: bytes, context: Any) -> None:
        """A stream that opens with another model is the upstream's own, whatever form it has."""
        refused = False

        async def payloads() -> AsyncIterator[bytes]:
            nonlocal refused
            payload: Any = first
            while payload is not grpc.aio.EOF and not (refused := not await self._passes(payload)):
                yield payload
                payload = await context.read()

        call = upstream.open_stream(MODEL_STREAM_INFER, payloads(), context)
        try:
            await relay(context, headers=end_to_end(await call.initial_metadata()))
            async for reply in call:
                await context.write(reply)
            await relay(context, trailers=end_to_end(await call.trailing_metadata()))
        except grpc.aio.AioRpcError as error:
            failure = as_ours(error)
            failure.headers = ()  # They are sent.
            raise failure from None
        finally:
            call.cancel()
        if refused:
            raise GuardError(
                f"a stream that opens with another model cannot carry "
                f"{quote(list(self._models.by_name))}; open one for the guarded models"
            )
