"""Health: gRPC's standard service, and plain HTTP on the metrics port, which TLS leaves alone."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import grpc

from guard.protocol.messages import HEALTH_SERVICE, INFERENCE_SERVICE, Message, method_types

_Request, _Reply = method_types(HEALTH_SERVICE, "Check")
_KNOWN = ("", INFERENCE_SERVICE)
_WATCH_SECONDS = 0.1


class Health:
    def __init__(self, models_ready: Callable[[], bool]) -> None:
        self._models_ready = models_ready
        self.listening = self.stopping = False

    @property
    def ready(self) -> bool:
        return self.listening and not self.stopping and self._models_ready()

    def handler(self) -> grpc.GenericRpcHandler:
        codec = (_Request.FromString, _Reply.SerializeToString)
        return grpc.method_handlers_generic_handler(
            HEALTH_SERVICE,
            {
                "Check": grpc.unary_unary_rpc_method_handler(self._check, *codec),
                "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codec),
            },
        )

    def in_front_of(self, metrics: WSGIApplication) -> WSGIApplication:
        """Liveness never waits for an upstream, which Kubernetes starts only after its sidecar."""

        def application(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
            if (path := environ["PATH_INFO"]) not in ("/livez", "/readyz", "/healthz"):
                return metrics(environ, respond)
            well = path == "/livez" or self.ready
            respond(
                "200 OK" if well else "503 Service Unavailable", [("Content-Type", "text/plain")]
            )
            return [b"ok\n" if well else b"not ready\n"]

        return application

    def _status(self, service: str) -> str:
        if service not in _KNOWN:
            return "SERVICE_UNKNOWN"
        return "SERVING" if self.ready else "NOT_SERVING"

    async def _check(self, request: Message, context: Any) -> Message:
        if request.service not in _KNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"expected a service among {_KNOWN}")
        return _Reply(status=self._status(request.service))

    async def _watch(self, request: Message, _: Any) -> AsyncIterator[Message]:
        sent = None
        while True:
            last = self.stopping
            if (status := self._status(request.service)) != sent:
                sent = status
                yield _Reply(status=status)
            if last:
                return
            await asyncio.sleep(_WATCH_SECONDS)
