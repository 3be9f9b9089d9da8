"""The metrics port. It has its own threads and no TLS, so scrapes and probes always get through."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer


class _Handler(WSGIRequestHandler):
    timeout = 10  # In seconds, for a connection that sends nothing.

    def log_message(self, *_: Any) -> None:
        """Requests are not logged."""


class _Server(ThreadingWSGIServer):
    def __init__(self, listening: socket.socket) -> None:
        super().__init__(listening.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listening
        self.server_name, self.server_port = listening.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, *_: Any) -> None:
        """A connection that idles or breaks is its client's matter."""


@contextmanager
def exporting(
    listening: socket.socket, registry: CollectorRegistry, is_ready: Callable[[], bool]
) -> Iterator[int]:
    """Its port. Liveness never waits for an upstream, which Kubernetes starts after its sidecar."""
    metrics = make_wsgi_app(registry)

    def application(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"].rstrip("/")
        if path in ("/metrics", ""):
            scraped: Iterable[bytes] = metrics(environ, respond)
            return scraped
        if path not in ("/livez", "/readyz", "/healthz"):
            status, text = HTTPStatus.NOT_FOUND, b"not found\n"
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
