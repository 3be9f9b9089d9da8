"""The REST port, and its connections."""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from guard.errors import one_line
from guard.protocol.json_reading import PIECE_BYTES
from guard.protocol.json_writing import write_json
from guard.server.core.lookups import Lookups
from guard.server.core.service import Service
from guard.server.http.bodies import STALL_SECONDS
from guard.server.http.headers import JSON
from guard.server.http.routes import Routes
from guard.server.http.shedding import Shedder
from guard.server.sockets import listen
from guard.tls import Tls

# Longer than load balancers keep an idle connection by default, so that they close it first.
_KEEP_ALIVE_SECONDS = 75
_BUFFER_BYTES = 1 << 16  # Twice this is read of a body that waits for its memory.
_GRACE_SECONDS = 0.25  # A connection that has been idle for less may have a request on its way.
_PAUSE_SECONDS = 0.02
_ACCEPTS_AT_ONCE = 64


class HttpListener:
    """An HTTP/1.1 server with a limit on its connections.

    At the limit, the connection that has been idle the longest is closed for a new caller. If none
    is idle, callers wait in the backlog, and each reply closes its connection.
    """

    def __init__(
        self, service: Service, lookups: Lookups, max_bytes: int, *, max_connections: int
    ) -> None:
        self._routes = Routes(service, lookups, max_bytes, lambda: self._is_crowded)
        self._max_connections = max_connections
        self._loop = asyncio.get_running_loop()
        # A caller that leaves takes its rows out of the queue.
        self._server = web.Server(self._answer, handler_cancellation=True)
        self._open: set[_Connection] = set()
        self._idle: dict[_Connection, float] = {}  # Since when, oldest first.
        self._is_crowded = False
        self._listening: socket.socket | None = None
        self._context: ssl.SSLContext | None = None
        self._pause: asyncio.TimerHandle | None = None

    async def start(self, host: str, port: int, tls: Tls | None) -> int:
        """Start listening, and return the port that was taken."""
        self._context = None if tls is None else tls._ssl_context(ssl.Purpose.CLIENT_AUTH)
        self._listening = listen(host, port, "--http-port")
        self._listening.setblocking(False)
        self._resume()
        return int(self._listening.getsockname()[1])

    async def stop(self, seconds: float) -> None:
        if self._pause is not None:
            self._pause.cancel()
        if self._listening is not None:
            self._loop.remove_reader(self._listening)
            self._listening.close()
            self._listening = None
        self._server.pre_shutdown()
        await self._server.shutdown(seconds)
        for connection in list(self._open):
            if connection.opening is not None:
                connection.drop()

    def _resume(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        self._pause = None
        self._is_crowded = False
        if self._listening is not None:
            self._loop.add_reader(self._listening, self._accept, self._listening)

    def _accept(self, listening: socket.socket) -> None:
        """Accept the waiting callers, up to the limit.

        Only the first time round is a caller known to be waiting, so only then is room made for
        one.
        """
        for number in range(_ACCEPTS_AT_ONCE):
            try:
                if len(self._open) < self._max_connections:
                    self._connect(listening.accept()[0])
                    continue
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # The process has no file descriptor left, or no memory.
                pass
            if number == 0:
                self._make_way(listening)
            return

    def _make_way(self, listening: socket.socket) -> None:
        """Close the longest idle connection, and pause accepting until one closes or briefly."""
        self._loop.remove_reader(listening)
        self._pause = self._loop.call_later(_PAUSE_SECONDS, self._resume)
        oldest = next(iter(self._idle), None)
        if oldest is not None and self._idle[oldest] + _GRACE_SECONDS < time.monotonic():
            del self._idle[oldest]
            oldest.drop()
        else:
            self._is_crowded = True

    def _connect(self, accepted: socket.socket) -> None:
        connection = _Connection(self._server, self._loop, self._refusal, self._forget)
        self._open.add(connection)
        self._idle[connection] = time.monotonic()
        connection.open(accepted, self._context)

    def _refusal(self, connection: "_Connection", target: str, timeout: str) -> bytes | None:
        if self._is_crowded or connection.is_backed_up():
            return None
        body = self._routes.refusal(target, timeout)
        if body is not None and self._idle.pop(connection, None) is not None:
            self._idle[connection] = time.monotonic()
        return body

    def _forget(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)
        if self._pause is not None:
            self._resume()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(_Connection, request.protocol)
        connection.stop_timer()
        self._idle.pop(connection, None)
        try:
            response = await self._routes.answer(request)
            connection.shedder.count_reply()
            return response
        finally:
            if connection in self._open:
                self._idle[connection] = time.monotonic()


class _Connection(web.RequestHandler):
    """One connection. It is dropped if no first request comes, or if its caller stops reading."""

    def __init__(
        self,
        server: web.Server,
        loop: asyncio.AbstractEventLoop,
        refusal: Callable[["_Connection", str, str], bytes | None],
        on_close: Callable[["_Connection"], None],
    ) -> None:
        super().__init__(
            server,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            read_bufsize=_BUFFER_BYTES,
            auto_decompress=False,  # Or the body of a refused request would be, too.
        )
        self.opening: asyncio.Task[Any] | None = None
        self.shedder = Shedder(partial(refusal, self), self._write)
        self._on_close = on_close
        self._wire: asyncio.Transport | None = None  # aiohttp lets go of it before it has closed.
        self._timer: asyncio.TimerHandle | None = None

    def open(self, accepted: socket.socket, context: ssl.SSLContext | None) -> None:
        def opened(task: asyncio.Task[Any]) -> None:
            self.opening = None
            if task.cancelled() or task.exception() is not None:  # Such as a failed handshake.
                self.stop_timer()
                self._on_close(self)

        # Else the kernel takes megabytes of a reply, and a slow reader looks like one who stopped.
        with contextlib.suppress(OSError, AttributeError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, PIECE_BYTES)
        loop = asyncio.get_running_loop()
        self.opening = loop.create_task(
            loop.connect_accepted_socket(lambda: self, accepted, ssl=context)
        )
        self.opening.add_done_callback(opened)
        self._start_timer()

    def drop(self) -> None:
        if self._wire is not None:
            self._wire.abort()
        elif self.opening is not None:
            self.opening.cancel()

    def is_backed_up(self) -> bool:
        """Whether the caller has yet to read an earlier reply."""
        return self._wire is None or self._wire.get_write_buffer_size() > 0

    def stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._wire = cast(asyncio.Transport, transport)
        self._wire.set_write_buffer_limits(high=1, low=0)  # To drain is then to have sent it all.

    def data_received(self, data: bytes) -> None:
        if (left := self.shedder.feed(data)) or not data:  # aiohttp resumes its parser with none.
            super().data_received(left)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.stop_timer()
        self._wire = None
        self._on_close(self)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        self.stop_timer()
        super().resume_writing()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Answer a request that is not HTTP, and do not log it, since the fault is its caller's."""
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        error = f"the request is not valid HTTP ({one_line(message)[:200]})"
        response = web.Response(body=write_json({"error": error}), status=status, content_type=JSON)
        response.force_close()
        return response

    def log_exception(self, *args: Any, **options: Any) -> None:
        if not isinstance(options.get("exc_info"), HttpProcessingError | web.RequestPayloadError):
            super().log_exception(*args, **options)

    def _write(self, data: bytes) -> None:
        if self._wire is not None:
            self._wire.write(data)

    def _start_timer(self) -> None:
        self.stop_timer()
        self._timer = asyncio.get_running_loop().call_later(STALL_SECONDS, self.drop)
