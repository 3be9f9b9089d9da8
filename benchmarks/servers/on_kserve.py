"""KServe's gRPC and REST servers, on uvloop and on loopback, with no logging.

Usage: python -m servers.on_kserve GRPC_PORT HTTP_PORT
"""

import asyncio
import logging
import os
import sys
from typing import Any

import grpc
import numpy as np
import uvloop
from kserve import InferOutput, InferResponse, Model, ModelRepository
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.grpc.server import GRPCServer
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.server import RESTServer

from servers.session import Session


class OnnxModel(Model):
    def __init__(self) -> None:
        super().__init__(os.environ["PEER_NAME"])
        self._session, self.ready = Session(), True

    async def predict(self, request: Any, *_: Any, **__: Any) -> Any:
        if isinstance(request, dict):  # The v1 protocol.
            return {"predictions": self._session(np.array(request["instances"], "f4")).tolist()}
        y = self._session(request.inputs[0].as_numpy())
        output = InferOutput(self._session.output, list(y.shape), "FP32")
        binary = request.from_grpc or request.use_binary_outputs
        output.set_data_from_numpy(y, binary_data=binary)
        return InferResponse(request.id or "", self.name, [output], use_binary_outputs=binary)


def on_loopback(*arguments: Any, make: Any = grpc.aio.server, **options: Any) -> Any:
    """KServe asks for every interface, and has no setting for that."""
    server = make(*arguments, **options)
    bind = server.add_insecure_port
    server.add_insecure_port = lambda _: bind(f"127.0.0.1:{sys.argv[1]}")
    return server


async def main() -> None:
    models = ModelRepository()
    models.update(OnnxModel())
    parts = DataPlane(models), ModelRepositoryExtension(models)
    rest = RESTServer("kserve.model_server:app", *parts, int(sys.argv[2]))
    rest.config.host = "127.0.0.1"
    rest.config.access_log = False
    serving = asyncio.create_task(rest.start())
    while not rest._server.started:  # gRPC comes up last, since that is what is waited for.
        await asyncio.sleep(0.01)
    limits = {f"grpc_max_{way}_message_length": 1 << 26 for way in ("send", "receive")}
    await asyncio.gather(serving, GRPCServer(0, *parts, limits).start(4))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    grpc.aio.server = on_loopback
    uvloop.run(main())
