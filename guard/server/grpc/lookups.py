"""The inference service's other methods, as the core answers them."""

from functools import partial

from google.protobuf.json_format import ParseDict, ParseError

from guard.errors import GuardError
from guard.protocol.codec import parse
from guard.protocol.messages import INFERENCE_SERVICE, method_types
from guard.server.core.lookups import METHODS, Lookups
from guard.server.core.upstream import Lookup, malformed
from guard.server.grpc.calls import Method, end_to_end
from guard.server.grpc.transport import Call


def lookup_methods(lookups: Lookups) -> dict[str, Method]:
    return {name: partial(_answer, lookups, name) for name in METHODS}


async def _answer(lookups: Lookups, method: str, payload: bytes, call: Call) -> bytes:
    request_type, reply_type = method_types(INFERENCE_SERVICE, method)
    request = parse(request_type, payload)
    model = getattr(request, "name", ""), getattr(request, "version", "")
    lookup = Lookup(method, *model, call.seconds_left(), end_to_end(call.metadata))
    try:
        reply = ParseDict(await lookups.answer(lookup), reply_type(), ignore_unknown_fields=True)
    except ParseError as error:
        raise malformed(GuardError(f"expected the fields of {method}")) from error
    return bytes(reply.SerializeToString())
