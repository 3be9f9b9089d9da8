"""KServe's gRPC server alone, on uvloop, with no logging.

Usage: python -m servers.on_kserve PORT
"""

import logging
import os
import sys
from typing import Any

import grpc
import uvloop
from kserve import InferOutput, InferResponse, Model, ModelRepository
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.grpc.server import GRPCServer
from kserve.protocol.model_repository_extension import ModelRepositoryExtension

from servers.session import Session


class OnnxModel(Model):
    def __init__(self) -> None:
        super().__init__(os.environ["PEER_NAME"])
        self._session, self.ready = Session(), True

    async def predict(self, request: Any, *_: Any, **__: Any) -> Any:
        y = self._session(request.inputs[0].as_numpy())
        output = InferOutput(self._session.output, list(y.shape), "FP32")
        output.set_data_from_numpy(y, binary_data=True)
        return InferResponse(request.id or "", self.name, [output], use_binary_outputs=True)


def on_loopback(*arguments: Any, make: Any = grpc.aio.server, **options: Any) -> Any:
    """KServe asks for every interface, and has no setting for that."""
    server = make(*arguments, **options)
    bind = server.add_insecure_port
    server.add_insecure_port = lambda _: bind(f"127.0.0.1:{sys.argv[1]}")
    return server


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    grpc.aio.server = on_loopback
    models = ModelRepository()
    models.update(OnnxModel())
    limits = {f"grpc_max_{way}_message_length": 1 << 26 for way in ("send", "receive")}
    server = GRPCServer(0, DataPlane(models), ModelRepositoryExtension(models), limits)
    uvloop.run(server.start(4))
