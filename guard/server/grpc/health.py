"""gRPC's standard health service."""

import asyncio

from guard.errors import UnknownModelError
from guard.protocol.grpc_codec import parse
from guard.protocol.messages import HEALTH_SERVICE, INFERENCE_SERVICE, method_types
from guard.server.core.lookups import Lookups
from guard.server.grpc.calls import only_request, streaming, unary
from guard.server.grpc.transport import Call, Handler

_Request, _Reply = method_types(HEALTH_SERVICE, "Check")
_KNOWN = ("", INFERENCE_SERVICE)
_WATCH_SECONDS = 0.1


class Health:
    def __init__(self, lookups: Lookups) -> None:
        self._lookups = lookups

    def handlers(self) -> dict[str, Handler]:
        return {
            f"/{HEALTH_SERVICE}/Check": unary(self._check),
            f"/{HEALTH_SERVICE}/Watch": streaming(self._watch),
        }

    def _status(self, service: str) -> bytes:
        status = "SERVING" if self._lookups.ready else "NOT_SERVING"
        reply = _Reply(status=status if service in _KNOWN else "SERVICE_UNKNOWN")
        return bytes(reply.SerializeToString())

    async def _check(self, payload: bytes, _: Call) -> bytes:
        if (service := parse(_Request, payload).service) not in _KNOWN:
            raise UnknownModelError(f"expected a service among {_KNOWN}")
        return self._status(service)

    async def _watch(self, call: Call) -> None:
        service = parse(_Request, await only_request(call)).service
        sent = None
        while True:
            last = self._lookups.stopping
            if (status := self._status(service)) != sent:
                await call.write(sent := status)
            if last:
                return
            await asyncio.sleep(_WATCH_SECONDS)
