"""gRPC's ModelInfer messages, to and from `InferRequest` and `InferReply`.

A request may hold raw or typed contents. A message that passes from gRPC to gRPC keeps its bytes,
with any fields that we do not know.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from operator import is_
from typing import Any, NamedTuple, cast

import numpy as np
from google.protobuf.message import DecodeError

from guard.errors import GuardError, quote
from guard.protocol.grpc_templates import RequestTemplate, id_field, reply_template
from guard.protocol.infer_types import (
    NO_PARAMETERS,
    InferReply,
    InferRequest,
    Parameters,
    RequestedOutput,
    Tensor,
    faulty,
)
from guard.protocol.messages import Message, ModelInferRequest, ModelInferResponse
from guard.protocol.raw import Bytes, count_values, split_texts, with_lengths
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
_HEADS_KEPT, _LARGEST_HEAD_KEPT = 32, 4096  # In bytes, which describe about 150 columns.


class Original(NamedTuple):
    """The `source` of a request or a reply that came over gRPC."""

    payload: bytes
    tensors: Sequence[Tensor]
    is_raw: bool  # Each tensor has its own entry among the raw contents, and no other content.


class _Head(NamedTuple):
    """All of a message but its id and its raw contents. Many messages share one, unchanged."""

    model_name: str
    model_version: str
    parameters: Parameters
    outputs: Sequence[RequestedOutput]  # A request's.
    tensors: Sequence[Tensor]  # With their typed contents.
    places: Sequence[int]  # Of the tensors that are not in shared memory.
    has_typed: bool


_last_template: deque[tuple[RequestTemplate, _Head]] = deque(maxlen=1)


def parse(message_type: Any, payload: bytes) -> Message:
    """Parse a message, or raise `GuardError`.

    gRPC is left to deliver bytes, since its own parsing would report a client's malformed message
    as the server's error.
    """
    try:
        return message_type.FromString(payload)
    except DecodeError as error:
        raise GuardError(
            f"expected a {message_type.DESCRIPTOR.name}, got {len(payload)} bytes that are not one"
        ) from error


def decode_request(payload: bytes) -> InferRequest:
    """Read a ModelInferRequest. One like the last is matched to its template, and not parsed."""
    for template, head in (*_last_template,):
        if (found := template.read(payload)) is not None:
            name, content = found
            title, datatype, shape, _, parameters, own = head.tensors[0]
            source = Original(
                payload, [Tensor(title, datatype, shape, content, parameters, own)], True
            )
            break
    else:
        head, name, source = _decode(ModelInferRequest, payload)
    return InferRequest(
        head.model_name,
        source.tensors,
        head.outputs,
        head.model_version,
        name,
        head.parameters,
        source=source,
    )


def encode_request(request: InferRequest, typed: bool = False) -> bytes:
    """Write a ModelInferRequest. `typed` is for a peer that reads no raw contents."""
    if not isinstance(request.source, Original):
        message = ModelInferRequest(id=request.id)
        for tensor in request.inputs:
            _append(message.inputs, message.raw_input_contents, tensor, typed)
    elif request.edited:
        message = ModelInferRequest.FromString(request.source.payload)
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
    """Read a ModelInferResponse."""
    head, name, source = _decode(ModelInferResponse, payload)
    outputs = [*source.tensors]
    return InferReply(
        head.model_name, outputs, head.model_version, name, head.parameters, source=source
    )


def encode_reply(reply: InferReply, request: InferRequest) -> bytes:
    """Write the ModelInferResponse to `request`.

    Its contents are raw, since tritonclient cannot read a typed BOOL. They stay typed only if the
    caller and the upstream both wrote typed contents.
    """
    source, outputs, typed = reply.source, reply.outputs, False
    if source is None and not reply.parameters:
        start = id_field(reply.id) if reply.id else b""
        return _joined(start, outputs, reply.model_name, reply.model_version)
    if isinstance(source, Original):
        count = len(source.tensors)
        if source.is_raw and len(outputs) >= count and all(map(is_, source.tensors, outputs)):
            return _joined(source.payload, outputs[count:])
        message = ModelInferResponse.FromString(source.payload)
        typed = not message.raw_output_contents and not request.source.is_raw
        typed = typed and all(each.source or each.datatype in _TYPED_FIELDS for each in outputs)
        del message.outputs[:], message.raw_output_contents[:]
    else:
        names = {"model_name": reply.model_name, "model_version": reply.model_version}
        message = ModelInferResponse(id=reply.id, **names)
        _set_parameters(message, reply.parameters)
    for tensor in outputs:
        _append(message.outputs, message.raw_output_contents, tensor, typed)
    payload: bytes = message.SerializeToString()
    return payload


def _joined(start: bytes, outputs: Sequence[Tensor], model: str = "", version: str = "") -> bytes:
    """`start` followed by more outputs in raw form. Protobuf merges messages that are joined."""
    described, contents = [], [start]
    for name, datatype, shape, content, _, _ in cast(Any, outputs):
        described.append((name, datatype, shape, len(content)))
        contents.append(content)
    return reply_template(model, version, *described) % tuple(contents)


def _decode(message_type: Any, payload: bytes) -> tuple[_Head, str, Original]:
    """A message's head, its id and its tensors. A client's heads repeat, so each is read once."""
    message = parse(message_type, payload)
    field = "raw_input_contents" if message_type is ModelInferRequest else "raw_output_contents"
    name, entries = message.id, getattr(message, field)[:]
    if not entries:
        head = _read_head(message)
        return head, name, Original(payload, head.tensors, False)
    rest = b""
    if len(payload) - sum(map(len, entries)) <= _LARGEST_HEAD_KEPT:
        message.ClearField(field)
        message.ClearField("id")
        rest = message.SerializeToString()
    head = _known_head(message_type, rest) if rest else _read_head(message)
    tensors = [*head.tensors]
    if len(entries) != len(head.places):
        fault = (
            f"expected one entry in {field} for each of {len(head.places)} tensors, "
            f"got {len(entries)}"
        )
        tensors = [tensor._replace(content=faulty(fault)) for tensor in tensors]
        return head, name, Original(payload, tensors, False)
    for place, content in zip(head.places, entries):  # noqa: B905 (a keyword makes it slow)
        title, datatype, shape, _, parameters, own = tensors[place]
        if head.has_typed and own.contents.ListFields():
            content = faulty("expected raw or typed contents, got both")
        tensors[place] = Tensor(title, datatype, shape, content, parameters, own)
    if message_type is ModelInferRequest and len(tensors) == 1 and rest and not head.has_typed:
        template = RequestTemplate.of(rest, head.model_name, head.model_version, len(entries[0]))
        _last_template.append((template, head))
    return head, name, Original(payload, tensors, not head.has_typed)


@lru_cache(_HEADS_KEPT)
def _known_head(message_type: Any, serialised: bytes) -> _Head:
    return _read_head(message_type.FromString(serialised))


def _read_head(message: Message) -> _Head:
    is_request = isinstance(message, ModelInferRequest)
    tensors, places, has_typed = [], [], False
    for place, each in enumerate(message.inputs[:] if is_request else message.outputs[:]):
        parameters, content = _parameters(each), cast(Any, b"")
        if "shared_memory_region" not in parameters:
            places.append(place)
            content = partial(_typed_to_raw, each)
            has_typed = has_typed or bool(each.contents.ListFields())
        shape = tuple(each.shape[:])
        tensors.append(Tensor(each.name, each.datatype, shape, content, parameters, each))
    asked = message.outputs[:] if is_request else ()
    outputs = [RequestedOutput(each.name, _parameters(each)) for each in asked]
    names = message.model_name, message.model_version
    return _Head(*names, _parameters(message), outputs, tensors, places, has_typed)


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
    """Add a tensor to a message's inputs or outputs, with typed or raw contents."""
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
    """Add the parameters that a message lacks. One that gRPC has no type for is left empty."""
    for key, value in parameters.items():
        if key in message.parameters:
            continue
        parameter = message.parameters[key]
        if type(value) is int and -(1 << 63) <= value < 1 << 64:
            setattr(parameter, "int64_param" if value < 1 << 63 else "uint64_param", value)
        elif type(value) in _PARAMETER_FIELDS:
            setattr(parameter, _PARAMETER_FIELDS[type(value)], value)
