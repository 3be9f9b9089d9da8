"""The other methods, between a gRPC caller and a gRPC upstream. Unknown fields pass too.

Only methods that are known to carry no prediction pass. Any other is UNIMPLEMENTED.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from guard.errors import UpstreamError
from guard.protocol.codec import parse
from guard.protocol.messages import INFERENCE_SERVICE, Message, method_types
from guard.server.core.lookups import Lookups
from guard.server.core.models import Models
from guard.server.core.upstream import Lookup
from guard.server.grpc.calls import fail
from guard.server.grpc.lookups import Method
from guard.server.grpc.upstream import GrpcUpstream

_REPOSITORY_SERVICE = "inference.model_repository.ModelRepositoryService"  # MLServer's.
_LOADING = ("RepositoryModelLoad", "RepositoryModelUnload")
_UNTOUCHED = (
    *("ServerMetadata", "ModelReady", "ModelStatistics", "TraceSetting", "LogSettings"),
    *(
        f"{kind}SharedMemory{action}"
        for kind in ("System", "Cuda")
        for action in ("Status", "Register", "Unregister")
    ),
)


class Proxy:
    def __init__(self, upstream: GrpcUpstream, models: Models, lookups: Lookups) -> None:
        self._upstream = upstream
        self._models = models
        self._lookups = lookups

    def services(self) -> dict[str, dict[str, Method]]:
        def passing(service: str, *names: str) -> dict[str, Method]:
            return {name: partial(self._pass, service, name) for name in (*names, *_LOADING)}

        edits = {
            "RepositoryIndex": self._repository_index,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
        }
        return {
            INFERENCE_SERVICE: {
                **passing(INFERENCE_SERVICE, *_UNTOUCHED),
                **{name: partial(self._edited, name, edit) for name, edit in edits.items()},
            },
            _REPOSITORY_SERVICE: passing(_REPOSITORY_SERVICE, "RepositoryIndex"),
        }

    async def _pass(self, service: str, name: str, payload: bytes, context: Any) -> bytes:
        try:
            with self._models.controlling() if name in _LOADING else nullcontext():
                return await self._upstream.forward(f"/{service}/{name}", payload, context)
        except Exception as error:
            return await fail(context, error)

    async def _edited(
        self, method: str, edit: Callable[[str, Message], None], payload: bytes, context: Any
    ) -> bytes:
        """Where the upstream lacks the method, we answer for our own models."""
        request_type, reply_type = method_types(INFERENCE_SERVICE, method)
        try:
            name = getattr(parse(request_type, payload), "name", "")
            try:
                path = f"/{INFERENCE_SERVICE}/{method}"
                reply = parse(reply_type, await self._upstream.forward(path, payload, context))
                edit(name, reply)
            except UpstreamError as error:
                if error.code != "UNIMPLEMENTED" or (name and name not in self._models.by_name):
                    raise
                reply = reply_type(**self._lookups.own(Lookup(method, name)))
        except Exception as error:
            return await fail(context, error)
        return bytes(reply.SerializeToString())

    def _repository_index(self, _: str, reply: Message) -> None:
        for fields in self._lookups.unlisted([model.name for model in reply.models]):
            reply.models.add(**fields)

    def _model_metadata(self, name: str, reply: Message) -> None:
        if (model := self._models.by_name.get(name)) is not None:
            for fields in model.description.metadata_outputs([t.name for t in reply.outputs]):
                reply.outputs.add(**fields)

    def _model_config(self, name: str, reply: Message) -> None:
        if (model := self._models.by_name.get(name)) is None:
            return
        config = reply.config
        if not reply.HasField("config"):
            config.CopyFrom(type(config)(**model.description.config()))
            return
        present = [tensor.name for tensor in config.output]
        outputs = model.description.config_outputs(present, bool(config.max_batch_size))
        config.MergeFrom(type(config)(output=outputs, parameters=model.description.parameters()))
