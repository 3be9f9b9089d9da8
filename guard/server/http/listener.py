"""The REST port."""

import asyncio
import ssl
from collections.abc import Awaitable

from aiohttp import web

from guard.server.core.lookups import Lookups
from guard.server.core.service import Service
from guard.server.http import bodies
from guard.server.http.routes import Routes
from guard.server.sockets import BACKLOG, listen
from guard.tls import Tls

# Longer than load balancers keep an idle connection by default, so that they close it first.
_KEEP_ALIVE_SECONDS = 75
_BUFFER_BYTES = 1 << 16  # Twice this is read of a body that waits for its memory.


class HttpListener:
    def __init__(self, service: Service, lookups: Lookups, max_message_bytes: int) -> None:
        self._routes = Routes(service, lookups, max_message_bytes)
        self._silent: dict[object, asyncio.TimerHandle] = {}
        self._listening: asyncio.Server | None = None
        self._server = web.Server(
            self._answer,
            handler_cancellation=True,  # A caller that leaves takes its rows out of the queue.
            access_log=None,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            read_bufsize=_BUFFER_BYTES,
        )

    async def start(self, host: str, port: int, tls: Tls | None) -> int:
        """The port that it took."""
        listening = listen(host, port, "--http-port")
        port = int(listening.getsockname()[1])
        context = None if tls is None else tls._ssl_context(ssl.Purpose.CLIENT_AUTH)
        self._listening = await asyncio.get_running_loop().create_server(
            self._connect,
            sock=listening,
            backlog=BACKLOG,
            ssl=context,
            ssl_handshake_timeout=None if tls is None else bodies.STALL_SECONDS,
        )
        return port

    async def stop(self, seconds: float) -> None:
        if self._listening is not None:
            self._listening.close()
        self._server.pre_shutdown()
        await self._server.shutdown(seconds)

    def _connect(self) -> web.RequestHandler:
        """aiohttp would wait for ever for a connection's first request."""
        connection = self._server()
        loop = asyncio.get_running_loop()
        self._silent[connection] = loop.call_later(bodies.STALL_SECONDS, self._drop, connection)
        return connection

    def _drop(self, connection: web.RequestHandler) -> None:
        del self._silent[connection]
        connection.force_close()

    def _answer(self, request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        if (timer := self._silent.pop(request.protocol, None)) is not None:
            timer.cancel()
        return self._routes.answer(request)
