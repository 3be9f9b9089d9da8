"""The inference service's methods that carry no prediction: answered by the core, or proxied."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from google.protobuf.json_format import ParseDict, ParseError

from guard.errors import GuardError, UpstreamError
from guard.protocol.grpc_codec import parse
from guard.protocol.messages import INFERENCE_SERVICE, Message, method_types
from guard.server.core.lookups import METHODS, Lookups
from guard.server.core.models import Models
from guard.server.core.upstream import Lookup, malformed
from guard.server.grpc.calls import Method, end_to_end
from guard.server.grpc.transport import Call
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


def lookup_methods(lookups: Lookups) -> dict[str, Method]:
    """The methods that the core answers, by name."""
    return {name: partial(_answer, lookups, name) for name in METHODS}


async def _answer(lookups: Lookups, method: str, payload: bytes, call: Call) -> bytes:
    request_type, reply_type = method_types(INFERENCE_SERVICE, method)
    request = parse(request_type, payload)
    model = getattr(request, "name", ""), getattr(request, "version", "")
    lookup = Lookup(method, *model, call.seconds_left(), end_to_end(call.metadata))
    try:
        reply = ParseDict(await lookups.answer(lookup), reply_type(), ignore_unknown_fields=True)
    except ParseError as error:
        raise malformed(GuardError(f"expected the fields of {method}")) from error
    return bytes(reply.SerializeToString())


class Proxy:
    """Passes calls from a gRPC client to a gRPC upstream, with any fields that we do not know.

    Only methods that are known to carry no prediction pass. Any other is UNIMPLEMENTED.
    """

    def __init__(self, upstream: GrpcUpstream, models: Models, lookups: Lookups) -> None:
        self._upstream = upstream
        self._models = models
        self._lookups = lookups

    def methods(self) -> dict[str, Method]:
        """The proxied methods, by path."""
        passing = [f"/{INFERENCE_SERVICE}/{name}" for name in (*_UNTOUCHED, *_LOADING)]
        passing += [f"/{_REPOSITORY_SERVICE}/{name}" for name in ("RepositoryIndex", *_LOADING)]
        edits = {
            "RepositoryIndex": self._repository_index,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
        }
        return {path: partial(self._pass, path) for path in passing} | {
            f"/{INFERENCE_SERVICE}/{name}": partial(self._edited, name, edit)
            for name, edit in edits.items()
        }

    async def _pass(self, path: str, payload: bytes, call: Call) -> bytes:
        with self._models.controlling() if path.endswith(_LOADING) else nullcontext():
            return await self._upstream.forward(path, payload, call)

    async def _edited(
        self, method: str, edit: Callable[[str, Message], None], payload: bytes, call: Call
    ) -> bytes:
        """Forward a call and `edit` its reply. If the upstream lacks it, answer for our models."""
        request_type, reply_type = method_types(INFERENCE_SERVICE, method)
        name = getattr(parse(request_type, payload), "name", "")
        try:
            path = f"/{INFERENCE_SERVICE}/{method}"
            reply = parse(reply_type, await self._upstream.forward(path, payload, call))
            edit(name, reply)
        except UpstreamError as error:
            if error.code != "UNIMPLEMENTED" or (name and name not in self._models.by_name):
                raise
            reply = reply_type(**self._lookups.own(Lookup(method, name)))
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
