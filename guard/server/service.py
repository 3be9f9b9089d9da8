"""The methods of `inference.GRPCInferenceService`, and the status that each failure gets."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from guard.errors import GuardError, OverloadedError, UnknownModelError
from guard.metrics import UNKNOWN_MODEL, Metrics
from guard.protocol.description import config_fields, metadata_fields
from guard.protocol.inference import MODEL_VERSION, read_request, write_reply
from guard.protocol.messages import INFERENCE_SERVICE, Message, ModelInferRequest, method_types
from guard.server.models import Models
from guard.version import __version__

log = logging.getLogger(__name__)

_Fields: TypeAlias = dict[str, Any]


class InferenceService:
    def __init__(self, models: Models, metrics: Metrics, stopping: asyncio.Event) -> None:
        self._models = models
        self._metrics = metrics
        self._stopping = stopping

    def handler(self) -> grpc.GenericRpcHandler:
        """Requests arrive as bytes: gRPC's own parsing would call a malformed one our error."""
        lookups: dict[str, Callable[[Message], _Fields]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": not self._stopping.is_set()},
            "ServerMetadata": lambda _: {"name": "margin-guard", "version": __version__},
            "RepositoryIndex": self._repository_index,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
        }
        methods: dict[str, Callable[[bytes, Any], Awaitable[bytes]]] = {
            "ModelInfer": self._model_infer,
            **{name: partial(_answer, name, lookup) for name, lookup in lookups.items()},
        }
        return grpc.method_handlers_generic_handler(
            INFERENCE_SERVICE,
            {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()},
        )

    async def _model_infer(self, payload: bytes, context: Any) -> bytes:
        start, label, code = time.perf_counter(), UNKNOWN_MODEL, grpc.StatusCode.CANCELLED
        try:
            request = _parse(ModelInferRequest, payload)
            if request.model_name in self._models.names:
                label = request.model_name
            model = self._models.find(request.model_name, request.model_version)
            inference = read_request(request, model.manifest.model)
            tensors = await self._models.infer(model, inference.batch, inference.eps)
            reply: bytes = write_reply(request, inference.outputs, tensors).SerializeToString()
            code = grpc.StatusCode.OK
            return reply
        except Exception as error:
            code = _fail(context, error)
            return b""
        finally:
            self._metrics.count_request(label, code.name, time.perf_counter() - start)

    def _repository_index(self, _: Message) -> _Fields:
        return {
            "models": [
                {"name": name, "version": MODEL_VERSION, "state": "READY"}
                for name in self._models.names
            ]
        }

    def _model_ready(self, request: Message) -> _Fields:
        self._models.find(request.name, request.version)
        return {"ready": not self._stopping.is_set()}

    def _model_metadata(self, request: Message) -> _Fields:
        model = self._models.find(request.name, request.version)
        return metadata_fields(request.name, model.manifest)

    def _model_config(self, request: Message) -> _Fields:
        model = self._models.find(request.name, request.version)
        return {"config": config_fields(request.name, model.manifest)}


async def _answer(
    method: str, lookup: Callable[[Message], _Fields], payload: bytes, context: Any
) -> bytes:
    request_type, reply_type = method_types(INFERENCE_SERVICE, method)
    try:
        reply: bytes = reply_type(**lookup(_parse(request_type, payload))).SerializeToString()
    except Exception as error:
        _fail(context, error)
        return b""
    return reply


def _parse(message_type: Any, payload: bytes) -> Message:
    try:
        return message_type.FromString(payload)
    except DecodeError as error:
        raise GuardError(
            f"expected a {message_type.DESCRIPTOR.name}, got {len(payload)} bytes that are not one"
        ) from error


def _fail(context: Any, error: Exception) -> grpc.StatusCode:
    match error:
        case UnknownModelError():
            code, details = grpc.StatusCode.NOT_FOUND, str(error)
        case OverloadedError():
            code, details = grpc.StatusCode.RESOURCE_EXHAUSTED, str(error)
        case GuardError():
            code, details = grpc.StatusCode.INVALID_ARGUMENT, str(error)
        case _:
            log.error("a request failed", exc_info=error)
            code, details = grpc.StatusCode.INTERNAL, "internal error; see the server's log"
    context.set_code(code)
    context.set_details(details)
    return code
