"""The Open Inference Protocol over REST, to and from `InferRequest` and `InferReply`.

A body is JSON, in which a tensor's `data` is flat or nested. In Triton's binary extension, a tensor
has the parameter `binary_data_size` in place of `data`, its raw bytes follow the JSON, and the
header `Inference-Header-Content-Length` gives the length of the JSON.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from guard.bundle.manifest import ModelSpec
from guard.errors import GuardError, one_line, quote
from guard.protocol.infer_types import (
    IMAGE_INPUT,
    Content,
    InferReply,
    InferRequest,
    Parameters,
    RequestedOutput,
    Reserve,
    Tensor,
    check_rows,
)
from guard.protocol.json_reading import KEPT_BYTES, JsonReader, LongList
from guard.protocol.json_tensors import read_data
from guard.protocol.json_writing import (
    LongJson,
    Outgoing,
    Style,
    style_of,
    values_of,
    write_json,
)
from guard.protocol.raw import with_lengths
from guard.tensors import TEXT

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
_REQUEST_KEYS = frozenset(_Request.__struct_fields__)
_TENSOR_KEYS = frozenset(_Tensor.__struct_fields__)


class Body(NamedTuple):
    content: bytes
    header_length: int | None = None  # Of its JSON, where binary data follows.


class Original(NamedTuple):
    """The `source` of a request or a reply that came in this format."""

    body: Body
    document: dict[str, Any]  # Empty unless it is passed on.
    style: Style
    wants_binary: Callable[[str], bool] | None = None  # For a request's outputs, by name.


async def decode_request(
    model: str, version: str, body: Body, reserve: Reserve, *, passes_on: bool
) -> InferRequest:
    """Read a request's body.

    `passes_on` is for a sidecar, which keeps all that came and leaves limits to its upstream.
    """
    reader = JsonReader(_json_of(body), reserve, passes_on=passes_on, unique_keys=passes_on)
    document, fields = await _read(reader, _Request, "inputs")
    parameters = _parameters(reader, fields.parameters)
    reserve(KEPT_BYTES * (len(fields.inputs) + len(fields.outputs or ())))
    all_binary = bool(parameters.pop(_ALL_BINARY, False))
    outputs = []
    binary = {}
    for output in fields.outputs or ():
        own = _parameters(reader, output.parameters)
        binary[output.name] = bool(own.pop(_THIS_BINARY, all_binary))
        outputs.append(RequestedOutput(output.name, own))
    wants_binary = None
    if all_binary or any(binary.values()):
        wants_binary = lambda name: binary.get(name, all_binary)  # noqa: E731
    if reader.is_long and not passes_on:
        for each in fields.inputs:
            check_rows(each.name, each.shape)
    sources: list[Any] = document["inputs"] if passes_on else [None] * len(fields.inputs)
    inputs = await _tensors(reader, fields.inputs, sources, body)
    if reader.is_long and (passes_on or not any(callable(each.content) for each in inputs)):
        await reader.check_the_rest()
    source = Original(body, document if passes_on else {}, style_of(reader), wants_binary)
    request = InferRequest(model, inputs, outputs, version, fields.id or "", parameters)
    request.source = source
    # Some parsers ignore the case of a key, so to them another key can hold other rows.
    request.has_other_fields = passes_on and not (
        _REQUEST_KEYS.issuperset(document) and all(map(_TENSOR_KEYS.issuperset, sources))
    )
    return request


def decode_raw_request(
    name: str, version: str, content: bytes, model: ModelSpec | None
) -> InferRequest:
    """Read Triton's form without JSON: the bytes of one row of the model's only input.

    Every output of the reply is then binary. Without a `model`, the request has no inputs, and only
    an upstream can read it.
    """
    inputs = []
    if model is not None:
        spec, *others = model.input_map.parts(model.input)
        if others:
            raise GuardError(
                f"with {HEADER_LENGTH} 0, the body is one input, but the model takes "
                f"{1 + len(others)}; send the JSON that names them"
            )
        raw = with_lengths([content]) if spec.datatype == TEXT else content
        inputs.append(Tensor(spec.name, spec.datatype, (1, *spec.row_shape), raw))
    source = Original(Body(content, 0), {}, Style(), lambda _: True)
    return InferRequest(name, inputs, model_version=version, source=source)


def decode_image_request(name: str, version: str, content: bytes, identity: str) -> InferRequest:
    """Read a body that is one image file. It is answered in JSON."""
    image = Tensor(IMAGE_INPUT, TEXT, (1,), with_lengths([content]))
    source = Original(Body(content), {}, Style())
    return InferRequest(name, [image], model_version=version, id=identity, source=source)


def write_request(request: InferRequest, binary: bool) -> Outgoing:
    """The body of a request to an upstream.

    `binary` says that the upstream has that extension. What came as JSON stays JSON.
    """
    document: dict[str, Any] = {"id": request.id} if request.id else {}
    style = Style()
    if isinstance(source := request.source, Original):
        is_plain = source.body.header_length is None and source.wants_binary is None
        if is_plain and not request.edited:
            return Outgoing(source.body.content)
        if source.body.header_length == 0 and not request.inputs:
            return Outgoing(b"", [source.body.content])
        binary = binary and not is_plain
        document = {k: v for k, v in source.document.items() if k not in ("outputs", "parameters")}
        style = source.style
    layout = {_ALL_BINARY: True} if binary else {}
    if parameters := {**request.parameters, **layout}:
        document["parameters"] = parameters
    if request.outputs:
        layout = {_THIS_BINARY: True} if binary else {}
        document["outputs"] = [
            _described({"name": each.name}, {**each.parameters, **_unless_shared(each, layout)})
            for each in request.outputs
        ]
    return _write(document, "inputs", request.inputs, lambda _: binary, style, request.reserve)


def encode_request(request: InferRequest, binary: bool) -> Body:
    """The body that `write_request` gives, joined into one piece."""
    text, contents = write_request(request, binary)
    header = b"".join(text) if isinstance(text, LongJson) else text
    return Body(b"".join([header, *contents]), len(header) if contents else None)


async def decode_reply(body: Body, reserve: Reserve) -> InferReply:
    reader = JsonReader(_json_of(body), reserve, passes_on=True, unique_keys=False)
    document, fields = await _read(reader, _Reply, "outputs")
    outputs = await _tensors(reader, fields.outputs, document["outputs"], body)
    await reader.check_the_rest()
    return InferReply(
        fields.model_name,
        outputs,
        fields.model_version or "",
        fields.id or "",
        _parameters(reader, fields.parameters),
        source=Original(body, document, style_of(reader)),
    )


def write_reply(reply: InferReply, request: InferRequest) -> Outgoing:
    """The body of the reply to `request`, with each output in the form that it asked for."""
    wants_binary = request.source.wants_binary or (lambda _: False)
    outputs = reply.outputs
    if isinstance(source := reply.source, Original):
        document = dict(source.document)
        return _write(document, "outputs", outputs, wants_binary, source.style, request.reserve)
    if source is None and all([wants_binary(each.name) for each in outputs]):  # noqa: C419
        contents = [each.raw() for each in outputs]
        sizes = [(*each[:3], len(raw)) for each, raw in zip(outputs, contents, strict=True)]
        header = _binary_header(reply.model_name, reply.model_version, *sizes)
        if reply.id:
            header = b'{"id":%b,%b' % (write_json(reply.id), header[1:])
        return Outgoing(header, contents)
    optional = {"model_version": reply.model_version, "id": reply.id}
    document = {"model_name": reply.model_name} | {k: v for k, v in optional.items() if v}
    document = _described(document, reply.parameters)
    return _write(document, "outputs", outputs, wants_binary, Style(), request.reserve)


@lru_cache(256)
def _binary_header(name: str, version: str, *outputs: tuple[Any, ...]) -> bytes:
    described = [
        {"name": output, "datatype": datatype, "shape": shape, "parameters": {_SIZE: size}}
        for output, datatype, shape, size in outputs
    ]
    return write_json({"model_name": name, "model_version": version, "outputs": described})


def _json_of(body: Body) -> bytes:
    length = body.header_length
    if length is not None and not 0 < length <= len(body.content):
        raise GuardError(
            f"expected {HEADER_LENGTH} within the body's {len(body.content)} bytes, got {length}"
        )
    return body.content[:length]


async def _read(
    reader: JsonReader, kind: type[_Fields], key: str
) -> tuple[dict[str, Any], _Fields]:
    document = await reader.read()
    if reader.is_long and type(document) is dict and type(document.get(key)) is LongList:
        document[key] = await reader.listed(document[key])
    try:
        return document, msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = one_line(error)[:300].replace(f"`{LongList.__name__}`", "a very long list")
        raise GuardError(f"the JSON does not follow the protocol: {cause}") from error


def _parameters(reader: JsonReader, given: dict[str, Any] | None) -> dict[str, Any]:
    if not given:
        return {}
    reader.keep(given)
    return dict(given)


async def _tensors(
    reader: JsonReader, fields: list[_Tensor], sources: list[Any], body: Body
) -> list[Tensor]:
    binary = memoryview(body.content)[body.header_length or len(body.content) :]
    tensors = []
    start = 0
    for each, source in zip(fields, sources, strict=True):
        parameters = _parameters(reader, each.parameters)
        size = parameters.pop(_SIZE, None)
        content: Content = b""
        if size is not None:
            if type(size) is not int or size < 0:
                raise GuardError(f"expected a number of bytes as {_SIZE}, got {quote(size)}")
            content = binary[start : start + size]
            start += size
            source = None
        elif each.data is not None:
            content = await read_data(reader, each.datatype, each.shape, each.data)
        tensors.append(Tensor(each.name, each.datatype, each.shape, content, parameters, source))
    if start != len(binary):
        raise GuardError(f"expected {start} bytes of binary data after the JSON, got {len(binary)}")
    return tensors


def _write(
    document: dict[str, Any],
    key: str,
    tensors: Sequence[Tensor],
    as_binary: Callable[[str], bool],
    style: Style,
    reserve: Reserve,
) -> Outgoing:
    described = document[key] = []
    contents = []
    values = 0
    for tensor in tensors:
        fields: dict[str, Any] = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": tensor.shape,
        }
        parameters = tensor.parameters
        if _SHARED_MEMORY in parameters:
            pass
        elif as_binary(tensor.name):
            contents.append(tensor.raw())
            parameters = {**parameters, _SIZE: len(contents[-1])}
        elif isinstance(tensor.source, dict):
            fields = tensor.source
        else:
            if tensor.datatype == TEXT:
                reserve(tensor.array_bytes())
            fields["data"] = data = values_of(tensor, flat=True)
            values += len(data)
            if _SIZE in parameters:  # KServe states it over gRPC too, and its client believes it.
                parameters = {name: each for name, each in parameters.items() if name != _SIZE}
        described.append(_described(fields, parameters))
    return Outgoing(style.text_of(document, values), contents)


def _described(fields: dict[str, Any], parameters: Parameters) -> dict[str, Any]:
    return {**fields, "parameters": dict(parameters)} if parameters else fields


def _unless_shared(output: RequestedOutput, layout: Parameters) -> Parameters:
    return {} if _SHARED_MEMORY in output.parameters else layout
