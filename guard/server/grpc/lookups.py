"""The inference service's other methods, where the models are our own."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from guard.protocol.description import config_fields, index_fields, metadata_fields
from guard.protocol.inference import check_version
from guard.protocol.messages import INFERENCE_SERVICE, Message, method_types
from guard.server.grpc.failures import fail, parse
from guard.server.grpc.health import Health
from guard.server.models import Models
from guard.server.served import ServedModel
from guard.version import __version__

Method: TypeAlias = Callable[[bytes, Any], Awaitable[bytes]]
_Lookup: TypeAlias = Callable[[Message], dict[str, Any]]


def own_lookups(models: Models, health: Health) -> dict[str, Method]:
    def find(request: Message) -> ServedModel:
        model = models.find(request.name)
        check_version(request.name, request.version)
        return model

    lookups: dict[str, _Lookup] = {
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": health.ready},
        "ServerMetadata": lambda _: {"name": "margin-guard", "version": __version__},
        "RepositoryIndex": lambda _: {"models": list(map(index_fields, models.by_name))},
        "ModelReady": lambda request: {"ready": find(request).ready and health.ready},
        "ModelMetadata": lambda request: metadata_fields(request.name, find(request).manifest),
        "ModelConfig": lambda request: {
            "config": config_fields(request.name, find(request).manifest)
        },
    }
    return {name: partial(_answer, name, lookup) for name, lookup in lookups.items()}


async def _answer(method: str, lookup: _Lookup, payload: bytes, context: Any) -> bytes:
    request_type, reply_type = method_types(INFERENCE_SERVICE, method)
    try:
        reply: bytes = reply_type(**lookup(parse(request_type, payload))).SerializeToString()
    except Exception as error:
        return fail(context, error)
    return reply
