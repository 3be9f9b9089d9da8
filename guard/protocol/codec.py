"""gRPC's ModelInfer messages."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from guard.errors import GuardError, quote
from guard.protocol.messages import Message, ModelInferRequest, ModelInferResponse
from guard.protocol.raw import Bytes, count_values, split_texts, with_lengths
from guard.protocol.values import (
    NO_PARAMETERS,
    InferReply,
    InferRequest,
    Parameters,
    RequestedOutput,
    Tensor,
)
from guard.tensors import DTYPES, TEXT

# FP16 has no typed form. Narrow integers share a field with wider ones.
_TYPED_FIELDS = {
    "BOOL": "bool_contents",
    "INT8": "int_contents",
    "INT16": "int_contents",
    "INT32": "int_contents",
    "INT64": "int64_contents",
    "UINT8": "uint_contents",
    "UINT16": "uint_contents",
    "UINT32": "uint_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    TEXT: "bytes_contents",
}
_PARAMETER_FIELDS = {bool: "bool_param", str: "string_param", float: "double_param"}


class Original(NamedTuple):
    """The `source` of what came over gRPC."""

    payload: bytes
    message: Message


def parse(message_type: Any, payload: bytes) -> Message:
    """Messages arrive as bytes: gRPC's own parsing would call a malformed one our error."""
    try:
        return message_type.FromString(payload)
    except DecodeError as error:
        raise GuardError(
            f"expected a {message_type.DESCRIPTOR.name}, got {len(payload)} bytes that are not one"
        ) from error


def decode_request(payload: bytes) -> InferRequest:
    message = parse(ModelInferRequest, payload)
    return InferRequest(
        message.model_name,
        _tensors(message.inputs, message.raw_input_contents, "raw_input_contents"),
        [RequestedOutput(each.name, _parameters(each)) for each in message.outputs[:]],
        message.model_version,
        message.id,
        _parameters(message),
        source=Original(payload, message),
    )


def encode_request(request: InferRequest, typed: bool = False) -> bytes:
    """`typed` is for a peer that reads no raw contents. A message is edited in place."""
    if not isinstance(request.source, Original):
        message = ModelInferRequest(id=request.id)
        for tensor in request.inputs:
            _append(message.inputs, message.raw_input_contents, tensor, typed)
    elif request.edited:
        message = request.source.message
        del message.outputs[:]
        for key in set(message.parameters).difference(request.parameters):
            del message.parameters[key]
    else:
        return request.source.payload
    message.model_name = request.model_name
    message.model_version = request.model_version
    _set_parameters(message, request.parameters)
    for output in request.outputs:
        _set_parameters(message.outputs.add(name=output.name), output.parameters)
    payload: bytes = message.SerializeToString()
    return payload


def decode_reply(payload: bytes) -> InferReply:
    message = parse(ModelInferResponse, payload)
    return InferReply(
        message.model_name,
        _tensors(message.outputs, message.raw_output_contents, "raw_output_contents"),
        message.model_version,
        message.id,
        _parameters(message),
        source=Original(payload, message),
    )


def encode_reply(reply: InferReply, request: InferRequest) -> bytes:
    """Raw, since tritonclient reads no typed BOOL, unless caller and upstream both wrote typed."""
    if reply.source is None and not reply.parameters:
        # Serialised messages merge when they are joined, so the part that repeats is made once.
        head = _head(reply.model_name, reply.model_version, *[each[:3] for each in reply.outputs])
        contents = [tensor.content for tensor in reply.outputs]
        tail: bytes = ModelInferResponse(
            id=reply.id, raw_output_contents=contents
        ).SerializeToString()
        return head + tail
    typed = False
    if isinstance(reply.source, Original):
        message = reply.source.message
        typed = not message.raw_output_contents and not request.source.message.raw_input_contents
        typed = typed and all(
            each.source or each.datatype in _TYPED_FIELDS for each in reply.outputs
        )
        del message.outputs[:], message.raw_output_contents[:]
    else:
        names = {"model_name": reply.model_name, "model_version": reply.model_version}
        message = ModelInferResponse(id=reply.id, **names)
        _set_parameters(message, reply.parameters)
    for tensor in reply.outputs:
        _append(message.outputs, message.raw_output_contents, tensor, typed)
    payload: bytes = message.SerializeToString()
    return payload


@lru_cache(256)
def _head(name: str, version: str, *outputs: tuple[str, str, tuple[int, ...]]) -> bytes:
    head = ModelInferResponse(model_name=name, model_version=version)
    for output, datatype, shape in outputs:
        head.outputs.add(name=output, datatype=datatype, shape=shape)
    payload: bytes = head.SerializeToString()
    return payload


def _tensors(messages: Message, raw_contents: Message, field: str) -> list[Tensor]:
    """A tensor in shared memory has no entry among the raw contents."""
    described = [(message, _parameters(message)) for message in messages[:]]
    expected = sum(["shared_memory_region" not in parameters for _, parameters in described])
    entries = raw_contents[:]
    fault = None
    if entries and len(entries) != expected:
        fault = f"expected one entry in {field} for each of {expected} tensors, got {len(entries)}"
    entries.reverse()
    tensors = []
    for message, parameters in described:
        content: Any
        if fault is not None:
            content = partial(_refuse, fault)
        elif "shared_memory_region" in parameters:
            content = b""
        elif not entries:
            content = partial(_typed_to_raw, message)
        else:
            content = entries.pop()
            if message.HasField("contents") and message.contents.ListFields():
                content = partial(_refuse, "expected raw or typed contents, got both")
        shape = tuple(message.shape[:])
        tensors.append(Tensor(message.name, message.datatype, shape, content, parameters, message))
    return tensors


def _refuse(fault: str) -> bytes:
    raise ValueError(fault)


def _typed_to_raw(message: Message) -> Bytes:
    datatype = message.datatype
    if datatype not in _TYPED_FIELDS:
        raise ValueError(f"expected raw contents for the type {quote(datatype)}, got none")
    field = _TYPED_FIELDS[datatype]
    values = getattr(message.contents, field)
    count = count_values(tuple(message.shape))
    if len(values) != count:
        shape = list(message.shape)
        raise ValueError(f"expected {count} values in {field} for {shape}, got {len(values)}")
    if datatype == TEXT:
        return with_lengths(values)
    if datatype in ("FP32", "FP64") and count and len(message.contents.ListFields()) == 1:
        # Floats are serialised in their raw form, after a tag and a length of 7 bits a byte.
        size = count * DTYPES[datatype].itemsize
        start = 1 + -(-size.bit_length() // 7)
        return memoryview(message.contents.SerializeToString())[start : start + size]
    return np.fromiter(values, DTYPES[datatype], count).tobytes()


def _append(messages: Message, raw_contents: Message, tensor: Tensor, typed: bool) -> None:
    if hasattr(tensor.source, "DESCRIPTOR"):  # It keeps the fields that we do not know.
        messages.append(tensor.source)
        if typed:
            return
        messages[-1].ClearField("contents")
    else:
        message = messages.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        _set_parameters(message, tensor.parameters)
        if typed:
            getattr(message.contents, _TYPED_FIELDS[tensor.datatype]).extend(_values(tensor))
            return
    if "shared_memory_region" not in tensor.parameters:
        raw_contents.append(bytes(tensor.raw()))


def _values(tensor: Tensor) -> Iterable[Any]:
    if tensor.datatype == TEXT:
        return split_texts(tensor.raw(), count_values(tensor.shape))
    values: list[Any] = tensor.array().ravel().tolist()
    return values


def _parameters(message: Message) -> Parameters:
    if not message.parameters:
        return NO_PARAMETERS
    return {
        key: getattr(value, kind) if (kind := value.WhichOneof("parameter_choice")) else None
        for key, value in message.parameters.items()
    }


def _set_parameters(message: Message, parameters: Parameters) -> None:
    """Those that it has keep their types. One that gRPC has no type for is left empty."""
    for key, value in parameters.items():
        if key in message.parameters:
            continue
        parameter = message.parameters[key]
        if type(value) is int and -(1 << 63) <= value < 1 << 64:
            setattr(parameter, "int64_param" if value < 1 << 63 else "uint64_param", value)
        elif type(value) in _PARAMETER_FIELDS:
            setattr(parameter, _PARAMETER_FIELDS[type(value)], value)
