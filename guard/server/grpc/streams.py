"""ModelStreamInfer, as Triton has it.

Replies come in order, and the requests of all streams and calls share batches. A request that fails
gets an `error_message` that starts with its status, and the stream goes on. A sidecar sends each
request for a guarded model on as a single call, so its upstream needs no streaming.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator

from guard.errors import GuardError, OverloadedError, StoppingError, quote
from guard.protocol.grpc_codec import parse
from guard.protocol.messages import (
    MODEL_STREAM_INFER,
    Message,
    ModelInferRequest,
    ModelStreamInferResponse,
)
from guard.protocol.parse_limits import parsed_bytes
from guard.server.core.failures import OVERLOADED, details, status_code
from guard.server.core.memory import Claim
from guard.server.core.service import Service
from guard.server.grpc.receiving import LARGE_BYTES, StreamReceiver
from guard.server.grpc.service import REPLY_COPIES, GrpcExchange, request_bytes
from guard.server.grpc.transport import Call
from guard.server.grpc.upstream import GrpcUpstream

# Past either, a stream is not read until a reply is sent: its requests, and their share of memory.
MAX_AHEAD = 256
_MAX_SHARE = 0.125
_FINAL = ModelStreamInferResponse(
    infer_response={"parameters": {"triton_final_response": {"bool_param": True}}}
).SerializeToString()


class Streams:
    """The handler of ModelStreamInfer."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._models = service.models
        self._upstream = service.upstream if isinstance(service.upstream, GrpcUpstream) else None
        self._readers: set[asyncio.Task[bytes | None]] = set()
        self._receiver = StreamReceiver(service.memory)
        self._closed = False

    def close(self) -> None:
        """Read no more. Each stream ends once it has answered what it has read."""
        self._closed = True
        for reader in self._readers:
            reader.cancel()

    async def model_stream_infer(self, call: Call) -> None:
        if self._closed:
            raise StoppingError
        memory = self._service.memory
        replies: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        claims: deque[Claim] = deque()  # Of the requests whose replies have not been sent.
        sent, in_turn = asyncio.Event(), self._receiver.read

        def is_far_ahead() -> bool:
            most = _MAX_SHARE * memory.room
            holds_much = memory.held > most and sum(claim.size for claim in claims) > most
            return holds_much or len(claims) >= MAX_AHEAD

        async def read() -> bytes | None:
            """Start answering each request. A first one for another model is returned."""
            # A message that may be large waits its turn to be received. It may then be refused,
            # which ends the stream, so all earlier replies are sent first.
            first = may_be_large = True
            while (payload := await (in_turn if may_be_large else Call.read)(call)) is not None:
                if first and self._upstream is not None and await self._passes(payload):
                    return payload
                first = False
                may_be_large = memory.limit is not None and len(payload) > LARGE_BYTES
                claims.append(claim := Claim(memory))
                replies.put_nowait(asyncio.create_task(self._answer(call, payload, claim)))
                del payload
                while is_far_ahead() or (may_be_large and claims):
                    sent.clear()
                    await sent.wait()
            return None

        reader = asyncio.create_task(read())
        reader.add_done_callback(lambda _: replies.put_nowait(None))
        self._readers.add(reader)
        try:
            while (reply := await replies.get()) is not None:
                await call.write(await reply)
                del reply
                claims.popleft().release()
                sent.set()
        finally:
            self._readers.discard(reader)
            reader.cancel()
            while not replies.empty():
                if (reply := replies.get_nowait()) is not None:
                    reply.cancel()
            for claim in claims:
                claim.release()
        if reader.cancelled():
            raise StoppingError
        if (other := reader.result()) is not None and self._upstream is not None:
            await self._pass_through(self._upstream, other, call)

    async def _answer(self, call: Call, payload: bytes, claim: Claim) -> bytes:
        message = ModelStreamInferResponse()
        try:
            self._claim(claim, payload)
            exchange = GrpcExchange(call, payload, self._service.reads_headers)
            reply, _ = await self._service.infer(exchange, claim)
            message.infer_response.MergeFromString(reply)
        except Exception as error:
            message.error_message = f"{status_code(error)}: {details(error)}"
            with contextlib.suppress(GuardError):
                message.infer_response.id = _parsed(payload).id
        serialised: bytes = message.SerializeToString() + _FINAL
        claim.keep_only(REPLY_COPIES * len(serialised))
        return serialised

    def _claim(self, claim: Claim, payload: bytes) -> None:
        try:
            claim.add(request_bytes(payload))
        except OverloadedError:
            self._service.count_unread(OVERLOADED, 0)
            raise

    async def _passes(self, payload: bytes) -> bool:
        """Whether a request is for another model. False if that cannot be told."""
        try:
            request = _parsed(payload)
            return await self._models.guarding(request.model_name, request.model_version) is None
        except GuardError:
            return False

    async def _pass_through(self, upstream: GrpcUpstream, first: bytes, call: Call) -> None:
        """Relay a stream that opens with another model, whatever its form. It is not counted.

        A later request for a guarded model ends the stream, since it would not be guarded.
        """
        refused = False

        async def payloads() -> AsyncIterator[bytes]:
            nonlocal refused
            payload: bytes | None = first
            while payload is not None and not (refused := not await self._passes(payload)):
                yield payload
                payload = await call.read()

        await upstream.relay(MODEL_STREAM_INFER, payloads(), call)
        if refused:
            raise GuardError(
                f"a stream that opens with another model cannot carry "
                f"{quote(list(self._models.by_name))}; open one for the guarded models"
            )


def _parsed(payload: bytes) -> Message:
    parsed_bytes(payload)  # It refuses what would take too long.
    return parse(ModelInferRequest, payload)
