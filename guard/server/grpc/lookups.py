"""The inference service's other methods, as the core answers them."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from google.protobuf.json_format import ParseDict, ParseError

from guard.errors import GuardError
from guard.protocol.codec import parse
from guard.protocol.messages import INFERENCE_SERVICE, method_types
from guard.server.core.lookups import METHODS, Lookups
from guard.server.core.upstream import Lookup, malformed
from guard.server.grpc.calls import end_to_end, fail, seconds_left

Method: TypeAlias = Callable[[bytes, Any], Awaitable[bytes]]


def lookup_methods(lookups: Lookups) -> dict[str, Method]:
    return {name: partial(_answer, lookups, name) for name in METHODS}


async def _answer(lookups: Lookups, method: str, payload: bytes, context: Any) -> bytes:
    request_type, reply_type = method_types(INFERENCE_SERVICE, method)
    try:
        request = parse(request_type, payload)
        model = getattr(request, "name", ""), getattr(request, "version", "")
        headers = end_to_end(context.invocation_metadata())
        fields = await lookups.answer(Lookup(method, *model, seconds_left(context), headers))
        reply = ParseDict(fields, reply_type(), ignore_unknown_fields=True)
    except ParseError:
        return await fail(context, malformed(GuardError(f"expected the fields of {method}")))
    except Exception as error:
        return await fail(context, error)
    return bytes(reply.SerializeToString())
