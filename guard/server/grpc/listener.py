"""The gRPC port: its methods, and its limits on connections and messages.

At the limit on connections, a new one is closed at once. Under a memory limit, gRPC's flow control
window stays small, which slows messages of over 64 KiB on long links. gRPC itself refuses a message
that is too large, so the metrics do not count those.
"""

import asyncio

from guard.errors import GuardError
from guard.protocol.messages import INFERENCE_SERVICE, MODEL_INFER, MODEL_STREAM_INFER
from guard.server.core.lookups import Lookups
from guard.server.core.service import Service
from guard.server.grpc.calls import streaming, unary
from guard.server.grpc.health import Health
from guard.server.grpc.lookups import Proxy, lookup_methods
from guard.server.grpc.reflection import reflection_handlers
from guard.server.grpc.service import Inference
from guard.server.grpc.streams import Streams
from guard.server.grpc.transport import Handler, Server
from guard.server.grpc.upstream import GrpcUpstream
from guard.server.sockets import address_of, check_free
from guard.tls import Tls

UNREAD_SECONDS = 10.0
_NO_LIMIT = (1 << 31) - 1
_HANDSHAKE_SECONDS = 10
_IDLE_SECONDS = 600  # Without a call. A client then connects again, by itself, for its next.


class GrpcListener:
    def __init__(
        self, service: Service, lookups: Lookups, max_message_bytes: int, max_connections: int
    ) -> None:
        self._memory = service.memory
        self._streams = Streams(service)
        options = {
            "grpc.max_receive_message_length": max_message_bytes,
            "grpc.so_reuseport": 0,  # Else a second server would share the port in silence.
            "grpc.enable_channelz": 0,
            "grpc.max_allowed_incoming_connections": max_connections,
            "grpc.server_handshake_timeout_ms": 1000 * _HANDSHAKE_SECONDS,
            "grpc.max_connection_idle_ms": 1000 * _IDLE_SECONDS,
            # gRPC would cancel calls past these unseen. --max-in-flight is the limit.
            "grpc.server.max_pending_requests": _NO_LIMIT,
            "grpc.server.max_pending_requests_hard_limit": _NO_LIMIT,
            # It would also drop a client for the pings that keep its connection alive.
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.max_ping_strikes": 0,
            # Its probes widen every call's window, which lets in messages that wait unread.
            "grpc.http2.bdp_probe": int(service.memory.limit is None),
        }
        self._server = Server(self._handlers(service, lookups), options)

    def start(self, host: str, port: int, tls: Tls | None) -> int:
        """Start listening, and return the port that was taken."""
        check_free(host, port, "--port")  # Another of our listeners may have just taken it.
        address = address_of(host, port)
        if port := self._server.start(address, None if tls is None else tls.for_server()):
            return port
        raise GuardError(f"cannot listen on {address}; choose another --port or --host")

    async def keep_dropping(self) -> None:
        """Keep ending the calls whose clients leave replies unread, while memory is short."""
        while True:
            await asyncio.sleep(UNREAD_SECONDS / 10)
            if self._memory.held > self._memory.room // 2:
                self._server.drop_unread(UNREAD_SECONDS)

    def stop_reading(self) -> None:
        self._streams.close()

    async def stop(self, seconds: float) -> None:
        await self._server.stop(seconds)

    def _handlers(self, service: Service, lookups: Lookups) -> dict[str, Handler]:
        methods = {f"/{INFERENCE_SERVICE}/{k}": v for k, v in lookup_methods(lookups).items()}
        if isinstance(service.upstream, GrpcUpstream):
            methods |= Proxy(service.upstream, service.models, lookups).methods()
        return {
            **{path: unary(method) for path, method in methods.items()},
            MODEL_INFER: Inference(service).model_infer,
            MODEL_STREAM_INFER: streaming(self._streams.model_stream_infer),
            **Health(lookups).handlers(),
            **reflection_handlers(),
        }
