"""The grpc.aio server of the plain server and of the forwarding proxy."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from guard.protocol.messages import INFERENCE_SERVICE


async def serve(infer: Callable[[bytes, Any], Awaitable[Any]], port: str) -> None:
    """Answer ModelInfer on loopback, from bytes to bytes, until the process ends."""
    methods: dict[str, Any] = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    handler = grpc.method_handlers_generic_handler(INFERENCE_SERVICE, methods)
    server = grpc.aio.server(handlers=[handler])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()
