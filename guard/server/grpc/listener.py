"""The gRPC port."""

import asyncio
from typing import Any

import grpc

from guard.protocol.messages import INFERENCE_SERVICE
from guard.server.core.lookups import Lookups
from guard.server.core.service import Service
from guard.server.grpc.health import Health
from guard.server.grpc.lookups import lookup_methods
from guard.server.grpc.proxy import Proxy
from guard.server.grpc.reflection import reflection_handlers
from guard.server.grpc.service import Inference
from guard.server.grpc.streams import Streams
from guard.server.grpc.upstream import GrpcUpstream
from guard.server.sockets import address_of, check_free
from guard.tls import Tls

_NO_LIMIT = (1 << 31) - 1


class GrpcListener:
    def __init__(self, service: Service, lookups: Lookups, max_message_bytes: int) -> None:
        self._inference = Inference(service)
        self._streams = Streams(service)
        self._watching: asyncio.Task[None] | None = None
        self._limits_memory = service.memory.limit is not None
        self._server = grpc.aio.server(
            handlers=self._handlers(service, lookups),
            options=[
                ("grpc.max_receive_message_length", max_message_bytes),
                ("grpc.so_reuseport", 0),  # Else a second server would share the port in silence.
                ("grpc.enable_channelz", 0),
                # gRPC would cancel calls past these unseen. --max-in-flight is the limit.
                ("grpc.server.max_pending_requests", _NO_LIMIT),
                ("grpc.server.max_pending_requests_hard_limit", _NO_LIMIT),
                # It would also drop a client that keeps an idle connection alive.
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.max_ping_strikes", 0),
                # Its probes widen every call's window, which lets in messages that wait unread.
                ("grpc.http2.bdp_probe", int(not self._limits_memory)),
            ],
        )

    async def start(self, host: str, port: int, tls: Tls | None) -> int:
        """The port that it took."""
        check_free(host, port, "--port")  # Another of our listeners may have just taken it.
        address = address_of(host, port)
        if tls is None:
            port = self._server.add_insecure_port(address)
        else:
            port = self._server.add_secure_port(address, tls.for_server())
        await self._server.start()
        if self._limits_memory:
            self._watching = asyncio.create_task(self._inference.receiver.watch())
        return port

    def stop_reading(self) -> None:
        self._streams.close()

    async def stop(self, seconds: float) -> None:
        await self._server.stop(seconds)
        if self._watching is not None:
            self._watching.cancel()

    def _handlers(self, service: Service, lookups: Lookups) -> list[grpc.GenericRpcHandler]:
        unary = {INFERENCE_SERVICE: lookup_methods(lookups)}
        if isinstance(service.upstream, GrpcUpstream):
            for name, proxied in (
                Proxy(service.upstream, service.models, lookups).services().items()
            ):
                unary[name] = unary.get(name, {}) | proxied
        methods: dict[str, dict[str, Any]] = {
            name: {method: grpc.unary_unary_rpc_method_handler(each) for method, each in of.items()}
            for name, of in unary.items()
        }
        methods[INFERENCE_SERVICE] |= {
            "ModelInfer": grpc.stream_unary_rpc_method_handler(self._inference.model_infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(
                self._streams.model_stream_infer
            ),
        }
        ours = [grpc.method_handlers_generic_handler(*pair) for pair in methods.items()]
        return [*ours, Health(lookups).handler(), *reflection_handlers()]
