"""Load shedding on a connection, ahead of aiohttp.

Under overload most requests are refused, and aiohttp's tasks and objects for each would take a
large share of the time that the model needs. So a plain request with a deadline in its header is
refused from its first bytes, and its body is dropped unread. aiohttp alone judges all other
requests: after the first of those on a connection, nothing more is shed there.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from guard.server.http.headers import ENVOY_TIMEOUT, JSON, whole_reply

_MAX_HEAD_BYTES = 8192
_END_OF_HEAD = b"\r\n\r\n"
_HEAD = re.compile(rb"POST ([!-~]+) HTTP/1\.1\r\n(?:[\w-]+:[ -~]*\r\n)*\r\n")
_LENGTH, _TIMEOUT = b"content-length", ENVOY_TIMEOUT.encode()
_FIELDS = re.compile(
    rb"\n(%b|%b|connection|expect|transfer-encoding|upgrade): *(.*)\r" % (_LENGTH, _TIMEOUT)
)
_MAX_LENGTH_DIGITS = 7  # The time that a longer body may take needs aiohttp's limit.
_REFUSAL_HEADERS = [("Content-Type", JSON)]


class _Head(NamedTuple):
    target: str
    timeout: str
    request_bytes: int  # With the body.


class Shedder:
    """Sheds the requests of one connection.

    `refusal` takes a request's target and timeout, and gives the body of a 429, or None to let the
    request pass.
    """

    def __init__(
        self, refusal: Callable[[str, str], bytes | None], write: Callable[[bytes], None]
    ) -> None:
        self._refusal = refusal
        self._write = write
        self._is_on = True
        self._to_come = 0  # Of the latest request's bytes.
        self._is_refused = False
        self._passed = self._answered = 0

    def feed(self, data: bytes) -> bytes:
        """Take the bytes that have arrived, and return those that aiohttp is to get."""
        if self._is_on and self._to_come:
            used = min(self._to_come, len(data))
            self._to_come -= used
            if self._is_refused:
                data = data[used:]
            else:
                self._is_on = used == len(data)
                return data
        if not (self._is_on and data):
            return data
        end = data.find(_END_OF_HEAD, 0, _MAX_HEAD_BYTES) + len(_END_OF_HEAD)
        if (head := _read_head(data[:end])) is None or head.request_bytes < len(data):
            self._is_on = False
            return data
        self._to_come = head.request_bytes - len(data)
        # Replies keep their order, and aiohttp's first one starts its limit on idle time.
        is_next = self._passed == self._answered > 0
        body = self._refusal(head.target, head.timeout) if is_next else None
        self._is_refused = body is not None
        if body is None:
            self._passed += 1
            return data
        self._write(whole_reply(429, _REFUSAL_HEADERS, body))
        return b""

    def count_reply(self) -> None:
        """Note that aiohttp has written the whole of a reply."""
        self._answered += 1


@lru_cache(64)
def _read_head(data: bytes) -> _Head | None:
    """Parse a request's head. None unless it is whole, has a deadline, and has a plain length."""
    if (head := _HEAD.match(data)) is None:
        return None
    found = _FIELDS.findall(head[0].lower())
    fields = dict(found)
    if len(fields) < len(found) or fields.pop(b"connection", b"keep-alive") != b"keep-alive":
        return None
    length, timeout = fields.pop(_LENGTH, b""), fields.pop(_TIMEOUT, None)
    if fields or timeout is None or not length.isdigit() or len(length) > _MAX_LENGTH_DIGITS:
        return None
    return _Head(head[1].decode(), timeout.decode(), head.end() + int(length))
