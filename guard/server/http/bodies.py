"""Reading a body within limits on its size, its memory and its time."""

import asyncio

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from guard.errors import GuardError, TooLargeError, UnreadError, one_line
from guard.server.core.memory import COPIES, Claim

STALL_SECONDS = 10.0
_LEAST_BYTES_A_SECOND = 1 << 16
_WAIT_FOR_MEMORY_SECONDS = 10.0
# What parsing takes for each value, list and object. Below this size it is not worth counting.
_PARSED_BYTES = {b",": 64, b"[": 96, b"{": 256}
_SMALL_JSON = 4096


async def read_body(request: web.BaseRequest, claim: Claim, max_bytes: int) -> bytes:
    """A large one waits for its memory before it is read. It may be compressed, or chunked."""
    declared = request.content_length or 0
    if declared > max_bytes:
        raise _too_large(max_bytes)
    try:
        if request.content.is_eof() and request.content.total_bytes == declared:
            claim.grow_to(COPIES * declared)
            return request.content.read_nowait()
        await claim.wait_for(COPIES * declared, _WAIT_FOR_MEMORY_SECONDS)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # Else aiohttp takes the reply for begun.
        return await _read_as_it_comes(request, claim, max_bytes)
    except TimeoutError:
        raise UnreadError("the body stalled; send all of it, without a pause") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
        raise GuardError(f"the body cannot be read ({one_line(error)[:200]})") from error


def claim_for_json(claim: Claim, body: bytes, length: int) -> None:
    """Before the first `length` bytes are parsed, which can take 30 times their size."""
    if length > _SMALL_JSON:
        parsed = sum(size * body.count(mark, 0, length) for mark, size in _PARSED_BYTES.items())
        claim.grow_to(COPIES * len(body) + parsed)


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


def _too_large(max_bytes: int) -> TooLargeError:
    return TooLargeError(
        f"the body is over the limit of {max_bytes} bytes; split the request, or raise "
        "--max-message-mb and --max-memory-mb"
    )
