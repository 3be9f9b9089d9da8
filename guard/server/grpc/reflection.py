"""gRPC's server reflection, which lets grpcurl and its kind call us with no .proto file."""

from typing import Any

import grpc

from guard.protocol.grpc_codec import parse
from guard.protocol.messages import (
    HEALTH_SERVICE,
    INFERENCE_SERVICE,
    POOL,
    REFLECTION_SERVICE,
    Message,
    method_types,
)
from guard.server.grpc.calls import streaming
from guard.server.grpc.transport import Call, Handler

_METHOD = "ServerReflectionInfo"
_Request, _Reply = method_types(REFLECTION_SERVICE, _METHOD)
_SERVICES = (INFERENCE_SERVICE, HEALTH_SERVICE, REFLECTION_SERVICE)
_OLDER_NAME = "grpc.reflection.v1alpha.ServerReflection"


def reflection_handlers() -> dict[str, Handler]:
    return {f"/{name}/{_METHOD}": streaming(_reflect) for name in (REFLECTION_SERVICE, _OLDER_NAME)}


async def _reflect(call: Call) -> None:
    while (payload := await call.read()) is not None:
        request = parse(_Request, payload)
        try:
            answer = _look_up(request)
        except KeyError:
            code = grpc.StatusCode.NOT_FOUND.value[0]
            answer = {"error_response": {"error_code": code, "error_message": "not found"}}
        reply = _Reply(valid_host=request.host, original_request=request, **answer)
        await call.write(reply.SerializeToString())


def _look_up(request: Message) -> dict[str, Any]:
    match request.WhichOneof("message_request"):
        case "list_services":
            return {"list_services_response": {"service": [{"name": s} for s in _SERVICES]}}
        case "all_extension_numbers_of_type":
            name = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type).full_name
            return {"all_extension_numbers_response": {"base_type_name": name}}
        case "file_by_filename":
            file = POOL.FindFileByName(request.file_by_filename)
        case "file_containing_symbol":
            # The pool does not index methods, so a method is looked up by its service.
            symbol = request.file_containing_symbol
            owner = symbol.rpartition(".")[0]
            file = POOL.FindFileContainingSymbol(owner if owner in _SERVICES else symbol)
        case other:
            raise KeyError(other)
    return {"file_descriptor_response": {"file_descriptor_proto": [file.serialized_pb]}}
