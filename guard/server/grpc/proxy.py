"""The other methods of a sidecar. They go to the upstream, and some replies gain our outputs.

Only methods that are known to carry no prediction pass. Any other is UNIMPLEMENTED.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import grpc

from guard.backends.upstream import Upstream
from guard.protocol.description import add_to_config, add_to_metadata, config_fields, index_fields
from guard.protocol.messages import INFERENCE_SERVICE, Message, method_types
from guard.server.grpc.failures import fail, parse
from guard.server.grpc.health import Health
from guard.server.grpc.lookups import Method, own_lookups
from guard.server.models import Models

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

_Ask: TypeAlias = Callable[[bool], Awaitable[Message]]
_Edit: TypeAlias = Callable[[Message, _Ask], Awaitable[Message]]


class Proxy:
    def __init__(self, upstream: Upstream, models: Models, health: Health) -> None:
        self._upstream, self._models, self._health = upstream, models, health

    def services(self) -> dict[str, dict[str, Method]]:
        def passing(service: str, *names: str) -> dict[str, Method]:
            return {name: partial(self._pass, service, name) for name in (*names, *_LOADING)}

        edits = {
            "ServerReady": self._server_ready,
            "RepositoryIndex": self._repository_index,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
        }
        return {
            INFERENCE_SERVICE: {
                "ServerLive": own_lookups(self._models, self._health)["ServerLive"],
                **passing(INFERENCE_SERVICE, *_UNTOUCHED),
                **{name: partial(self._edited, name, edit) for name, edit in edits.items()},
            },
            _REPOSITORY_SERVICE: passing(_REPOSITORY_SERVICE, "RepositoryIndex"),
        }

    async def _pass(self, service: str, name: str, payload: bytes, context: Any) -> bytes:
        try:
            return await self._upstream.forward(f"/{service}/{name}", payload, context)
        except Exception as error:
            return fail(context, error)
        finally:
            if name in _LOADING:
                self._models.upstream_changed()

    async def _edited(self, name: str, edit: _Edit, payload: bytes, context: Any) -> bytes:
        request_type, reply_type = method_types(INFERENCE_SERVICE, name)

        async def ask(optional: bool) -> Message:
            """An `optional` method that the upstream lacks gives an empty reply."""
            try:
                method = f"/{INFERENCE_SERVICE}/{name}"
                return reply_type.FromString(await self._upstream.forward(method, payload, context))
            except grpc.aio.AioRpcError as error:
                if optional and error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    return reply_type()
                raise

        try:
            reply: bytes = (await edit(parse(request_type, payload), ask)).SerializeToString()
        except Exception as error:
            return fail(context, error)
        return reply

    async def _server_ready(self, _: Message, ask: _Ask) -> Message:
        if not self._health.ready:
            return method_types(INFERENCE_SERVICE, "ServerReady")[1](ready=False)
        return await ask(False)

    async def _repository_index(self, _: Message, ask: _Ask) -> Message:
        reply = await ask(True)
        listed = {model.name for model in reply.models}
        for name, model in self._models.by_name.items():
            if name not in listed and model.ready:
                reply.models.add(**index_fields(name))
        return reply

    async def _model_metadata(self, request: Message, ask: _Ask) -> Message:
        reply = await ask(False)
        if request.name in self._models.by_name:
            add_to_metadata(reply)
        return reply

    async def _model_config(self, request: Message, ask: _Ask) -> Message:
        model = self._models.by_name.get(request.name)
        reply = await ask(model is not None)
        if model is not None and reply.HasField("config"):
            add_to_config(reply.config, model.manifest)
        elif model is not None:
            reply = type(reply)(config=config_fields(request.name, model.manifest))
        return reply
