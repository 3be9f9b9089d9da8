"""HTTP's statuses and headers, to and from the core's, which go by gRPC's names."""

import base64
import contextlib
import re
import time
from collections.abc import Iterable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus

from guard.errors import GuardError, TooLargeError, UnreadError, UpstreamError, quote
from guard.parsing import parse_number
from guard.protocol.infer_types import Headers
from guard.protocol.rest import HEADER_LENGTH, Body
from guard.server.core.failures import status_code

JSON = "application/json"
ENVOY_TIMEOUT = "x-envoy-expected-rq-timeout-ms"

_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "OUT_OF_RANGE": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ABORTED": 409,
    "ALREADY_EXISTS": 409,
    "FAILED_PRECONDITION": 422,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_CODES = {status: code for code, status in reversed(_STATUSES.items())} | {
    405: "UNIMPLEMENTED",
    408: "DEADLINE_EXCEEDED",
    413: "RESOURCE_EXHAUSTED",
    415: "INVALID_ARGUMENT",
    422: "INVALID_ARGUMENT",  # MLServer and KServe answer so to a malformed request.
    502: "UNAVAILABLE",
}
# Each hop sets its own.
_HOP_HEADERS = frozenset(
    (
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
        *("proxy-authenticate", "proxy-authorization", "host", "date", "server", "user-agent"),
        *("content-type", "content-length", "content-encoding", "accept", "accept-encoding"),
        HEADER_LENGTH.lower(),
    )
)
_KEY = re.compile(r"[a-z0-9_.-]+")
_VALUE = re.compile(r"[ -~]*")


def status_of(error: Exception) -> int:
    """An error's HTTP status. One that came from a REST upstream keeps its own."""
    if isinstance(error, TooLargeError):
        return 413
    if isinstance(error, UnreadError):
        return 408
    if isinstance(error, UpstreamError) and error.http is not None:
        return error.http[0]
    return _STATUSES.get(status_code(error), 502)


def code_of(status: int) -> str:
    """The name of the gRPC status that stands for an upstream's HTTP status."""
    return _CODES.get(status, "UNKNOWN")


def from_http(headers: Iterable[tuple[str, str]]) -> Headers:
    """The end-to-end headers that gRPC could carry too."""
    kept: list[tuple[str, str | bytes]] = []
    for name, value in headers:
        key = name.lower()
        is_plain = _KEY.fullmatch(key) and _VALUE.fullmatch(value)
        if key in _HOP_HEADERS or key.startswith("grpc-") or not is_plain:
            continue
        with contextlib.suppress(ValueError):
            kept.append((key, base64.b64decode(value + "==") if key.endswith("-bin") else value))
    return kept


def to_http(headers: Headers) -> list[tuple[str, str]]:
    """The core's headers as HTTP's, with binary values in base 64."""
    return [
        (key, base64.b64encode(value).decode() if isinstance(value, bytes) else value)
        for key, value in headers
        if key not in _HOP_HEADERS and not key.startswith(":")
    ]


def headers_of(body: Body) -> list[tuple[str, str]]:
    """The headers that say whether a body is JSON alone, or has binary data after it."""
    if body.header_length is None:
        return [("Content-Type", JSON)]
    return [("Content-Type", "application/octet-stream"), (HEADER_LENGTH, str(body.header_length))]


def whole_reply(status: int, headers: Iterable[tuple[str, str]], body: bytes) -> bytes:
    """The bytes of an HTTP/1.1 reply on a connection that stays open. Headers are not checked."""
    start = _reply_start(status, int(time.time()), *headers)
    return b"%bContent-Length: %d\r\n\r\n%b" % (start, len(body), body)


@lru_cache(64)
def _reply_start(status: int, second: int, *headers: tuple[str, str]) -> bytes:
    fields = [*headers, ("Date", formatdate(second, usegmt=True))]
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *map(": ".join, fields), ""]
    return "\r\n".join(lines).encode()


@lru_cache(64)
def envoy_seconds(text: str) -> float | None:
    """The seconds in Envoy's timeout header. None if it is malformed, or 0 for no timeout."""
    milliseconds = parse_number(text) or 0
    return milliseconds / 1e3 if 0 < milliseconds < 1 << 36 else None


def header_length(text: str | None) -> int | None:
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise GuardError(f"expected a number of bytes as {HEADER_LENGTH}, got {quote(text)}")
    return None if text is None else int(text)
