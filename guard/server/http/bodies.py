"""Reading and writing bodies, within limits on their size, their memory and their time."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator
from itertools import chain
from typing import NamedTuple

from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import HttpProcessingError

from guard.errors import GuardError, TooLargeError, UnreadError, one_line, quote
from guard.protocol.infer_types import Headers
from guard.protocol.json_reading import PIECE_BYTES
from guard.protocol.json_writing import LongJson, Outgoing
from guard.protocol.rest import Body
from guard.server.core.memory import COPIES, Claim
from guard.server.http.headers import headers_of, to_http, whole_reply

STALL_SECONDS = 10.0
_LEAST_BYTES_A_SECOND = 1 << 16
_WAIT_FOR_MEMORY_SECONDS = 10.0
_KEPT_BYTES = 1 << 20  # A longer text is written twice: for its length, and then to be sent.
_GZIP, _ZLIB, _BARE = 16 + zlib.MAX_WBITS, zlib.MAX_WBITS, -zlib.MAX_WBITS
_MAX_GZIP_MEMBERS = 4096


class Measured(NamedTuple):
    """A body that is ready to be sent. A large one comes in pieces, so that it is not copied."""

    headers: list[tuple[str, str]]
    content: bytes | AsyncIterator[memoryview]


class _Sent(web.StreamResponse):
    """A response that tells aiohttp that the reply is written already."""

    keep_alive = True

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


_SENT = _Sent()


async def read_body(request: web.BaseRequest, claim: Claim, max_bytes: int) -> bytes:
    """Read a request's body, which may be chunked, or compressed with gzip or deflate.

    A large one waits for its memory before it is read. One that pauses for `STALL_SECONDS`, or
    comes at under 64 KiB a second, raises `UnreadError`.
    """
    declared = request.content_length or 0
    if declared > max_bytes:
        raise _too_large(max_bytes)
    encoding = request.headers.get("Content-Encoding", "").lower()
    if encoding not in ("", "identity", "gzip", "deflate"):
        raise GuardError(f"expected gzip or deflate as Content-Encoding, got {quote(encoding)}")
    try:
        if request.content.is_eof() and request.content.total_bytes == declared:
            claim.grow_to(COPIES * declared)
            body = request.content.read_nowait()
        else:
            await claim.wait_for(COPIES * declared, _WAIT_FOR_MEMORY_SECONDS)
            if waits_for_continue(request):
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0  # Else aiohttp takes the reply for begun.
            body = await _read_as_it_comes(request, claim, max_bytes)
        if encoding in ("gzip", "deflate"):
            return await _decompress(body, encoding, claim, max_bytes)
    except TimeoutError:
        raise UnreadError("the body stalled; send all of it, without a pause") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError, zlib.error) as error:
        raise GuardError(f"the body cannot be read ({one_line(error)[:200]})") from error
    return body


def waits_for_continue(request: web.BaseRequest) -> bool:
    """Whether the caller waits for "100 Continue" before it sends its body."""
    expects = request.headers.get("Expect", "").lower() == "100-continue"
    return expects and not request.content.is_eof()


async def measure(body: Outgoing) -> Measured:
    """Work out a body's length and headers, without holding a long one in memory."""
    text, binary = body
    if isinstance(text, LongJson):
        text, length = await _write_once(text)
    else:
        length = len(text)
    size = length + sum(map(len, binary))
    headers = headers_of(Body(b"", length if binary else None))
    if isinstance(text, bytes) and size <= PIECE_BYTES:
        return Measured(headers, b"".join([text, *binary]))
    return Measured([*headers, ("Content-Length", str(size))], _pieces(Outgoing(text, binary)))


async def send(
    request: web.BaseRequest, status: int, headers: Headers, body: Measured, *, close: bool
) -> web.StreamResponse:
    """Send a reply, and return once it has left the process or its caller has gone."""
    is_usual = status == 200 and request.method == "POST" and not (headers or close)
    stays_open = request.keep_alive and request.version == HttpVersion11
    if is_usual and stays_open and isinstance(body.content, bytes):  # Quicker without a response.
        with contextlib.suppress(ConnectionError):
            await request.writer.write_eof(whole_reply(status, body.headers, body.content))
        return _SENT
    body.headers.extend(to_http(headers))
    response: web.StreamResponse
    if isinstance(body.content, bytes):
        response = web.Response(body=body.content, status=status, headers=body.headers)
    else:
        response = web.StreamResponse(status=status, headers=body.headers)
    if close:
        response.force_close()
    try:
        await response.prepare(request)
        if not isinstance(body.content, bytes) and request.method != "HEAD":
            async for piece in body.content:
                await response.write(piece)
            await request.writer.drain()
        await response.write_eof()
    except ConnectionError:
        response.force_close()
    return response


async def _write_once(text: LongJson) -> tuple[bytes | LongJson, int]:
    """Write a text to learn its length. Returns the text, as bytes if it is short, and that."""
    kept = []
    length = 0
    for piece in text:
        length += len(piece)
        if length <= _KEPT_BYTES:
            kept.append(piece)
        await asyncio.sleep(0)
    return b"".join(kept) if length <= _KEPT_BYTES else text, length


async def _pieces(body: Outgoing) -> AsyncIterator[memoryview]:
    texts = body.json if isinstance(body.json, LongJson) else [body.json]
    for part in chain(texts, body.binary):
        for start in range(0, len(part), PIECE_BYTES):
            yield memoryview(part)[start : start + PIECE_BYTES]
            await asyncio.sleep(0)


async def _read_as_it_comes(request: web.BaseRequest, claim: Claim, max_bytes: int) -> bytes:
    loop = asyncio.get_running_loop()
    start = loop.time()
    chunks = []
    size = 0
    async with asyncio.timeout(STALL_SECONDS) as timeout:
        while not request.content.at_eof():
            chunks.append(await request.content.readany())
            size += len(chunks[-1])
            if size > max_bytes:
                raise _too_large(max_bytes)
            claim.grow_to(COPIES * size)
            if not request.content.at_eof():
                earned = start + size / _LEAST_BYTES_A_SECOND
                timeout.reschedule(min(loop.time(), earned) + STALL_SECONDS)
    return b"".join(chunks)


async def _decompress(body: bytes, encoding: str, claim: Claim, max_bytes: int) -> bytes:
    """Decompress a body, a piece at a time. Some clients send deflate without zlib's header."""
    has_header = body[:1] and body[0] & 0xF == zlib.DEFLATED
    form = _GZIP if encoding == "gzip" else _ZLIB if has_header else _BARE
    chunks: list[bytes] = []
    at = size = 0
    for _ in range(_MAX_GZIP_MEMBERS):
        stream = zlib.decompressobj(form)
        while not stream.eof:
            if chunks:
                await asyncio.sleep(0)
            given = body[at : at + PIECE_BYTES]
            chunks.append(stream.decompress(given, PIECE_BYTES))
            at += len(given) - len(stream.unused_data if stream.eof else stream.unconsumed_tail)
            size += len(chunks[-1])
            if not (given or chunks[-1] or stream.eof):
                raise zlib.error(f"its {encoding} data is cut short")
            if size > max_bytes:
                raise _too_large(max_bytes)
            claim.grow_to(COPIES * size)
        if at == len(body):
            return b"".join(chunks)
    raise zlib.error(f"it has over {_MAX_GZIP_MEMBERS} parts")


def _too_large(max_bytes: int) -> TooLargeError:
    return TooLargeError(
        f"the body is over the limit of {max_bytes} bytes; split the request, or raise "
        "--max-message-mb and --max-memory-mb"
    )
