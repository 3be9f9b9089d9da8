"""gRPC's standard health service."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from guard.protocol.messages import HEALTH_SERVICE, INFERENCE_SERVICE, Message, method_types
from guard.server.core.lookups import Lookups

_Request, _Reply = method_types(HEALTH_SERVICE, "Check")
_KNOWN = ("", INFERENCE_SERVICE)
_WATCH_SECONDS = 0.1


class Health:
    def __init__(self, lookups: Lookups) -> None:
        self._lookups = lookups

    def handler(self) -> grpc.GenericRpcHandler:
        codec = (_Request.FromString, _Reply.SerializeToString)
        return grpc.method_handlers_generic_handler(
            HEALTH_SERVICE,
            {
                "Check": grpc.unary_unary_rpc_method_handler(self._check, *codec),
                "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codec),
            },
        )

    def _status(self, service: str) -> str:
        if service not in _KNOWN:
            return "SERVICE_UNKNOWN"
        return "SERVING" if self._lookups.ready else "NOT_SERVING"

    async def _check(self, request: Message, context: Any) -> Message:
        if request.service not in _KNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"expected a service among {_KNOWN}")
        return _Reply(status=self._status(request.service))

    async def _watch(self, request: Message, _: Any) -> AsyncIterator[Message]:
        sent = None
        while True:
            last = self._lookups.stopping
            if (status := self._status(request.service)) != sent:
                sent = status
                yield _Reply(status=status)
            if last:
                return
            await asyncio.sleep(_WATCH_SECONDS)
