"""A grpc.aio proxy on uvloop that passes each request and reply on as bytes, and reads neither.

Usage: python -m servers.forwarding PORT UPSTREAM
"""

import sys
from typing import Any

import grpc
import uvloop

from guard.protocol.messages import INFERENCE_SERVICE, MODEL_INFER


async def main(port: str, upstream: str) -> None:
    forward: Any = grpc.aio.insecure_channel(upstream).unary_unary(MODEL_INFER)

    async def infer(payload: bytes, _: Any) -> Any:
        return await forward(payload)

    methods: dict[str, Any] = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    handler = grpc.method_handlers_generic_handler(INFERENCE_SERVICE, methods)
    server = grpc.aio.server(handlers=[handler])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
