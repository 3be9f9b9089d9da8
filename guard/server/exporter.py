"""The metrics port. It has its own threads and no TLS, so scrapes and probes always get through.

/metrics           Prometheus' text format
/livez             200 while the event loop turns, and otherwise 503
/readyz, /healthz  200 while the server is also ready, and otherwise 503
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from typing import Any, cast
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

MAX_CONNECTIONS = 32  # Each has a thread.
_SCRAPING_SHARE = 0.2  # Of the time, at most. A scrape holds the interpreter's lock.
_PAUSE_SECONDS = 0.05


class _Handler(WSGIRequestHandler):
    timeout = 10  # In seconds, for a connection that sends or reads nothing.

    def parse_request(self) -> bool:
        is_valid = super().parse_request()
        cast(_Server, self.server).has_asked.add(self.request)
        return is_valid

    def log_message(self, *_: Any) -> None:
        """Requests are not logged."""


class _Server(ThreadingWSGIServer):
    """A WSGI server whose oldest connection is closed at the limit, a silent one first."""

    def __init__(self, listening: socket.socket) -> None:
        super().__init__(listening.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listening
        self.server_name, self.server_port = listening.getsockname()[:2]
        self.setup_environ()
        self.has_asked: set[socket.socket] = set()
        self._open: list[socket.socket] = []
        self._room = threading.Semaphore(MAX_CONNECTIONS)

    def get_request(self) -> tuple[socket.socket, Any]:
        if not self._room.acquire(blocking=False):
            with contextlib.suppress(OSError, ValueError):  # It has just ended by itself.
                min(self._open[:], key=self.has_asked.__contains__).shutdown(socket.SHUT_RDWR)
            self._room.acquire()
        try:
            connection, address = super().get_request()
        except OSError:  # Without a free file descriptor, this would spin.
            self._room.release()
            time.sleep(_PAUSE_SECONDS)
            raise
        self._open.append(connection)
        return connection, address

    def close_request(self, request: Any) -> None:
        self._open.remove(request)
        self.has_asked.discard(request)
        request.close()
        self._room.release()

    def handle_error(self, *_: Any) -> None:
        """A connection that idles or breaks is its client's matter."""


class _Scrapes:
    """The application behind /metrics. Scrapes take turns, and leave most time to requests."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._application = make_wsgi_app(registry)
        self._turn = threading.Lock()
        self._next = 0.0

    def __call__(self, environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        with self._turn:
            time.sleep(max(0, self._next - time.monotonic()))
            start, cpu = time.monotonic(), time.thread_time()
            scraped: Iterable[bytes] = self._application(environ, respond)
            self._next = start + (time.thread_time() - cpu) / _SCRAPING_SHARE
        return scraped


@contextlib.contextmanager
def exporting(
    listening: socket.socket,
    registry: CollectorRegistry,
    is_live: Callable[[], bool],
    is_ready: Callable[[], bool],
) -> Iterator[int]:
    """Serve the metrics port inside the block, and yield its number.

    Liveness never waits for an upstream, which Kubernetes starts after its sidecar.
    """
    scrapes = _Scrapes(registry)

    def application(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"].rstrip("/")
        if path in ("/metrics", ""):
            return scrapes(environ, respond)
        if path not in ("/livez", "/readyz", "/healthz"):
            status, text = HTTPStatus.NOT_FOUND, b"not found\n"
        elif not is_live():
            status, text = HTTPStatus.SERVICE_UNAVAILABLE, b"the serving loop is stuck\n"
        elif path == "/livez" or is_ready():
            status, text = HTTPStatus.OK, b"ok\n"
        else:
            status, text = HTTPStatus.SERVICE_UNAVAILABLE, b"not ready\n"
        respond(f"{status.value} {status.phrase}", [("Content-Type", "text/plain")])
        return [text]

    with _Server(listening) as server:
        server.set_app(application)
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
