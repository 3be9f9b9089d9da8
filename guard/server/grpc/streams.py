"""ModelStreamInfer, as Triton has it: a request's failure is a message, and the stream goes on."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from guard.backends.upstream import Upstream, relay_headers
from guard.errors import GuardError, StoppingError, quote
from guard.protocol.messages import MODEL_STREAM_INFER, ModelInferRequest, ModelStreamInferResponse
from guard.server.grpc.failures import details, fail, parse, status_code
from guard.server.grpc.service import Inference
from guard.server.models import Models

MAX_AHEAD = 256  # Of one stream's requests. Past this it is not read until a reply is sent.
_FINAL = ModelStreamInferResponse(
    infer_response={"parameters": {"triton_final_response": {"bool_param": True}}}
).SerializeToString()


class Streams:
    def __init__(self, inference: Inference, models: Models, upstream: Upstream | None) -> None:
        self._inference, self._models, self._upstream = inference, models, upstream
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
            fail(context, error)

    async def _serve(self, context: Any) -> None:
        replies: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        room = asyncio.Semaphore(MAX_AHEAD)

        async def read() -> bytes | None:
            """To the end, or if the stream opens with another model, only that request."""
            first = True
            while await room.acquire() and (payload := await context.read()) is not grpc.aio.EOF:
                if first and self._upstream is not None and not self._is_guarded(payload):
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
        try:
            reply = await self._inference.infer(payload, context, unary=False)
            message.infer_response.MergeFromString(reply)
        except Exception as error:
            message.error_message = f"{status_code(error).name}: {details(error)}"
            with contextlib.suppress(GuardError):
                message.infer_response.id = parse(ModelInferRequest, payload).id
        serialised: bytes = message.SerializeToString() + _FINAL
        return serialised

    def _is_guarded(self, payload: bytes) -> bool:
        """What we cannot parse, the upstream might. So it counts as guarded, and is refused."""
        try:
            return parse(ModelInferRequest, payload).model_name in self._models.by_name
        except GuardError:
            return True

    async def _pass_through(self, upstream: Upstream, first: bytes, context: Any) -> None:
        """A stream that opens with another model is the upstream's own, whatever form it has."""
        refused = False

        async def payloads() -> AsyncIterator[bytes]:
            nonlocal refused
            payload: Any = first
            while payload is not grpc.aio.EOF and not (refused := self._is_guarded(payload)):
                yield payload
                payload = await context.read()

        call = upstream.open_stream(MODEL_STREAM_INFER, payloads(), context)
        try:
            await relay_headers(context, initial=await call.initial_metadata())
            async for reply in call:
                await context.write(reply)
            await relay_headers(context, trailing=await call.trailing_metadata())
        except grpc.aio.AioRpcError as error:
            await relay_headers(context, trailing=error.trailing_metadata())
            raise
        finally:
            call.cancel()
        if refused:
            raise GuardError(
                f"a stream that opens with another model cannot carry "
                f"{quote(list(self._models.by_name))}; open one for the guarded models"
            )
