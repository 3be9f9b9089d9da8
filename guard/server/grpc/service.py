"""ModelInfer over gRPC."""

from typing import Any

from guard.protocol.codec import decode_request, encode_reply
from guard.protocol.values import InferReply, InferRequest
from guard.server.core.memory import COPIES, Claim
from guard.server.core.service import Service
from guard.server.grpc.calls import deadline, end_to_end, fail, relay
from guard.server.grpc.receiving import Receiver


class GrpcExchange:
    """A request of a call, or one that was read from a stream as its `payload`."""

    __slots__ = ("_context", "_is_sidecar", "_payload")

    model_name = ""
    deadline: float | None = None

    def __init__(self, context: Any, payload: Receiver | bytes, is_sidecar: bool) -> None:
        self._context = context
        self._payload = payload
        self._is_sidecar = is_sidecar

    async def read(self, claim: Claim) -> InferRequest:
        payload = self._payload
        if not isinstance(payload, bytes):
            payload = await payload.read(self._context)
        claim.grow_to(COPIES * len(payload))
        request = decode_request(payload)
        request.deadline = deadline(self._context)
        if self._is_sidecar:
            request.headers = end_to_end(self._context.invocation_metadata())
        return request

    def write(self, request: InferRequest, reply: InferReply) -> tuple[bytes, InferReply]:
        return encode_reply(reply, request), reply


class Inference:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._is_sidecar = service.upstream is not None
        self.receiver = Receiver(service.memory)

    async def model_infer(self, _: object, context: Any) -> bytes:
        """A handler for streams, the same on the wire, so that it starts before the read."""
        claim = Claim(self._service.memory)
        try:
            exchange = GrpcExchange(context, self.receiver, self._is_sidecar)
            payload, reply = await self._service.infer(exchange, claim)
        except Exception as error:
            if (abort := self.receiver.abort_of(context)) is not None:
                await abort
            return await fail(context, error)
        finally:
            claim.release()
            self.receiver.abort_of(context)
        if self._is_sidecar:
            await relay(context, reply.headers, reply.trailers)
        return payload
