"""The status that each failure gets. Our own exceptions never reach a client as text."""

import logging
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from guard import errors
from guard.protocol.messages import Message

log = logging.getLogger(__name__)

_CODES = {
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.StoppingError: grpc.StatusCode.UNAVAILABLE,
    errors.UpstreamReplyError: grpc.StatusCode.FAILED_PRECONDITION,
}


def parse(message_type: Any, payload: bytes) -> Message:
    """Requests arrive as bytes: gRPC's own parsing would call a malformed one our error."""
    try:
        return message_type.FromString(payload)
    except DecodeError as error:
        raise errors.GuardError(
            f"expected a {message_type.DESCRIPTOR.name}, got {len(payload)} bytes that are not one"
        ) from error


def status_code(error: Exception) -> grpc.StatusCode:
    if isinstance(error, grpc.aio.AioRpcError):
        return error.code()
    if isinstance(error, errors.GuardError):
        return _CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT)
    return grpc.StatusCode.INTERNAL


def details(error: Exception) -> str:
    """An upstream's are passed on as they came. A failure of ours is logged here."""
    if isinstance(error, grpc.aio.AioRpcError):
        return error.details() or ""
    if isinstance(error, errors.GuardError):
        return str(error)
    log.error("a request failed", exc_info=error)
    return "internal error; see the server's log"


def fail(context: Any, error: Exception) -> bytes:
    """Set the call's status. gRPC drops the empty reply."""
    context.set_code(status_code(error))
    context.set_details(details(error))
    return b""
