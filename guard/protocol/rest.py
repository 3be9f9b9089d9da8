"""The Open Inference Protocol over REST: JSON, and Triton's binary extension after it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from guard.errors import GuardError, one_line, quote
from guard.protocol.json_values import data_to_raw, parse_json, to_lists, write_json
from guard.protocol.values import InferReply, InferRequest, Parameters, RequestedOutput, Tensor

HEADER_LENGTH = "Inference-Header-Content-Length"
BINARY_EXTENSION = "binary_tensor_data"

# These parameters say how a body is laid out, so each hop sets its own.
_SIZE = "binary_data_size"
_THIS_BINARY = "binary_data"
_ALL_BINARY = "binary_data_output"
_SHARED_MEMORY = "shared_memory_region"


class _Tensor(msgspec.Struct):
    name: str
    datatype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)], ...]
    parameters: dict[str, Any] | None = None
    data: Any = None


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct):
    inputs: list[_Tensor]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


class _Reply(msgspec.Struct):
    outputs: list[_Tensor]
    model_name: str = ""
    model_version: str | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


_Fields = TypeVar("_Fields", _Request, _Reply)


class Body(NamedTuple):
    content: bytes
    header_length: int | None = None  # Of its JSON, where binary data follows.


class Original(NamedTuple):
    """The `source` of what came in this format."""

    body: Body
    document: dict[str, Any]
    wants_binary: Callable[[str], bool] | None = None  # For a request's outputs, by name.


def decode_request(model: str, version: str, body: Body) -> InferRequest:
    document, fields = _read(body, _Request)
    parameters = dict(fields.parameters or ())
    all_binary = bool(parameters.pop(_ALL_BINARY, False))
    outputs = []
    binary = {}
    for output in fields.outputs or ():
        own = dict(output.parameters or ())
        binary[output.name] = bool(own.pop(_THIS_BINARY, all_binary))
        outputs.append(RequestedOutput(output.name, own))
    wants_binary = None
    if all_binary or any(binary.values()):
        wants_binary = lambda name: binary.get(name, all_binary)  # noqa: E731
    inputs = _tensors(fields.inputs, document["inputs"], body)
    source = Original(body, document, wants_binary)
    return InferRequest(model, inputs, outputs, version, fields.id or "", parameters, source=source)


def encode_request(request: InferRequest, binary: bool) -> Body:
    """`binary` says that the peer has that extension. What came as JSON stays JSON."""
    document: dict[str, Any] = {"id": request.id} if request.id else {}
    if isinstance(source := request.source, Original):
        is_plain = source.body.header_length is None and source.wants_binary is None
        if is_plain and not request.edited:
            return source.body
        binary = binary and not is_plain
        document = {k: v for k, v in source.document.items() if k not in ("outputs", "parameters")}
    layout = {_ALL_BINARY: True} if binary else {}
    if parameters := {**request.parameters, **layout}:
        document["parameters"] = parameters
    if request.outputs:
        layout = {_THIS_BINARY: True} if binary else {}
        document["outputs"] = [
            _described({"name": each.name}, {**each.parameters, **_unless_shared(each, layout)})
            for each in request.outputs
        ]
    return _write(document, "inputs", request.inputs, lambda _: binary)


def decode_reply(body: Body) -> InferReply:
    document, fields = _read(body, _Reply)
    return InferReply(
        fields.model_name,
        _tensors(fields.outputs, document["outputs"], body),
        fields.model_version or "",
        fields.id or "",
        fields.parameters or {},
        source=Original(body, document),
    )


def encode_reply(reply: InferReply, request: InferRequest) -> Body:
    wants_binary = request.source.wants_binary or (lambda _: False)
    if isinstance(reply.source, Original):
        return _write(dict(reply.source.document), "outputs", reply.outputs, wants_binary)
    outputs = reply.outputs
    if reply.source is None and all([wants_binary(each.name) for each in outputs]):  # noqa: C419
        contents = [each.raw() for each in outputs]
        sizes = [(*each[:3], len(raw)) for each, raw in zip(outputs, contents, strict=True)]
        header = _binary_header(reply.model_name, reply.model_version, *sizes)
        if reply.id:
            header = b'{"id":%b,%b' % (write_json(reply.id), header[1:])
        return Body(b"".join([header, *contents]), len(header))
    optional = {"model_version": reply.model_version, "id": reply.id}
    document = {"model_name": reply.model_name} | {k: v for k, v in optional.items() if v}
    return _write(_described(document, reply.parameters), "outputs", outputs, wants_binary)


@lru_cache(256)
def _binary_header(name: str, version: str, *outputs: tuple[Any, ...]) -> bytes:
    described = [
        {"name": output, "datatype": datatype, "shape": shape, "parameters": {_SIZE: size}}
        for output, datatype, shape, size in outputs
    ]
    return write_json({"model_name": name, "model_version": version, "outputs": described})


def _read(body: Body, kind: type[_Fields]) -> tuple[dict[str, Any], _Fields]:
    length = body.header_length
    if length is not None and not 0 < length <= len(body.content):
        raise GuardError(
            f"expected {HEADER_LENGTH} within the body's {len(body.content)} bytes, got {length}"
        )
    document = parse_json(body.content[:length])
    try:
        return document, msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise GuardError(
            f"the JSON does not follow the protocol: {one_line(error)[:300]}"
        ) from error


def _tensors(fields: list[_Tensor], sources: list[Any], body: Body) -> list[Tensor]:
    binary = memoryview(body.content)[body.header_length or len(body.content) :]
    tensors = []
    start = 0
    for each, source in zip(fields, sources, strict=True):
        parameters = dict(each.parameters or ())
        size = parameters.pop(_SIZE, None)
        content: Any = partial(data_to_raw, each.datatype, each.shape, each.data)
        if size is not None:
            if type(size) is not int or size < 0:
                raise GuardError(f"expected a number of bytes as {_SIZE}, got {quote(size)}")
            content = binary[start : start + size]
            start += size
            source = None
        elif each.data is None:
            content = b""
        tensors.append(Tensor(each.name, each.datatype, each.shape, content, parameters, source))
    if start != len(binary):
        raise GuardError(f"expected {start} bytes of binary data after the JSON, got {len(binary)}")
    return tensors


def _write(
    document: dict[str, Any], key: str, tensors: Sequence[Tensor], as_binary: Callable[[str], bool]
) -> Body:
    document[key] = []
    contents = []
    for tensor in tensors:
        fields: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype}
        fields["shape"] = tensor.shape
        parameters = dict(tensor.parameters)
        if _SHARED_MEMORY in parameters:
            pass
        elif as_binary(tensor.name):
            contents.append(tensor.raw())
            parameters[_SIZE] = len(contents[-1])
        elif isinstance(tensor.source, dict):
            fields = tensor.source
        else:
            fields["data"] = to_lists(tensor.array().reshape(-1))
        document[key].append(_described(fields, parameters))
    header = write_json(document)
    return Body(b"".join([header, *contents]), len(header) if contents else None)


def _described(fields: dict[str, Any], parameters: Parameters) -> dict[str, Any]:
    return {**fields, "parameters": dict(parameters)} if parameters else fields


def _unless_shared(output: RequestedOutput, layout: Parameters) -> Parameters:
    return {} if _SHARED_MEMORY in output.parameters else layout
