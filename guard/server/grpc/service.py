"""ModelInfer over gRPC."""

import time

from guard.errors import GuardError, OverloadedError
from guard.protocol.grpc_codec import decode_request, encode_reply
from guard.protocol.infer_types import InferReply, InferRequest
from guard.protocol.parse_limits import parsed_bytes
from guard.server.core.failures import OVERLOADED, status_code
from guard.server.core.memory import COPIES, Claim
from guard.server.core.service import Service
from guard.server.grpc.calls import end_to_end, fail
from guard.server.grpc.receiving import Receiver
from guard.server.grpc.transport import Call

REPLY_COPIES = 2  # Of a reply that its client has yet to read: ours, and gRPC's.
# The core ends a request at its deadline. With one this near, a cancellation would save little.
_BRIEF_SECONDS = 0.25


def request_bytes(payload: bytes) -> int:
    """The memory that a request's message takes."""
    return COPIES * len(payload) + parsed_bytes(payload)


class GrpcExchange:
    """One request, of a call or of a stream. Its message is already received, and claimed."""

    __slots__ = ("_call", "_payload", "_reads_headers", "deadline")

    model_name = ""

    def __init__(self, call: Call, payload: bytes, reads_headers: bool) -> None:
        self._call = call
        self._payload = payload
        self._reads_headers = reads_headers
        self.deadline = call.deadline

    async def read(self, claim: Claim) -> InferRequest:
        request = decode_request(self._payload)
        request.deadline = self.deadline
        if self._reads_headers:
            request.headers = end_to_end(self._call.metadata)
        return request

    def write(self, request: InferRequest, reply: InferReply) -> tuple[bytes, InferReply]:
        return encode_reply(reply, request), reply


class Inference:
    """The handler of ModelInfer, which sheds, receives and answers each call."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._receiver = Receiver(service.memory, self._received, self._refused)

    def model_infer(self, call: Call) -> None:
        deadline = call.deadline
        if deadline is not None and (refusal := self._service.shed(None, deadline - call.start)):
            call.finish(None, OVERLOADED, refusal)
        else:
            self._receiver.read(call)

    def _refused(self, call: Call, error: GuardError) -> None:
        self._service.count_unread(status_code(error), time.monotonic() - call.start)
        fail(call, error)

    def _received(self, call: Call, payload: bytes) -> None:
        """Claim a message's memory at once, since more may arrive before its task starts."""
        claim = Claim(self._service.memory)
        try:
            claim.add(request_bytes(payload))
        except OverloadedError as error:
            claim.release()
            self._refused(call, error)
            return
        is_brief = call.deadline is not None and call.deadline < call.start + _BRIEF_SECONDS
        call.run(
            self._answer(call, GrpcExchange(call, payload, self._service.reads_headers), claim),
            is_brief,
        )

    async def _answer(self, call: Call, exchange: GrpcExchange, claim: Claim) -> None:
        try:
            payload, reply = await self._service.infer(exchange, claim)
        except BaseException as error:
            claim.release()
            if not isinstance(error, Exception):
                raise
            fail(call, error)
            return
        claim.keep_only(REPLY_COPIES * len(payload))
        call.headers, call.trailers = reply.headers, reply.trailers
        call.finish(payload, then=claim.release)
