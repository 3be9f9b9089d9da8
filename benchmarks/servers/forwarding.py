"""A grpc.aio proxy on uvloop that passes each request and reply on as bytes, and reads neither.

Usage: python -m servers.forwarding PORT UPSTREAM
"""

import sys
from typing import Any

import grpc
import uvloop

from guard.protocol.messages import MODEL_INFER
from servers.unary import serve


async def main(port: str, upstream: str) -> None:
    forward: Any = grpc.aio.insecure_channel(upstream).unary_unary(MODEL_INFER)

    async def infer(payload: bytes, _: Any) -> Any:
        return await forward(payload)

    await serve(infer, port)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
