"""`:predict`, as TensorFlow Serving and KServe's v1 have it: `instances` in, `predictions` out."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from guard.bundle.manifest import ModelSpec
from guard.detection.verdicts import PREFIX
from guard.errors import GuardError, quote
from guard.protocol.json_values import as_objects, data_to_raw, parse_json, to_lists, write_json
from guard.protocol.values import InferReply, InferRequest, Tensor
from guard.tensors import TEXT

INSTANCES = "instances"
PREDICTIONS = "predictions"  # Also the name of an output that its reply does not name.
_KNOWN_KEYS = frozenset((INSTANCES, "id", "parameters", "signature_name"))


class Original(NamedTuple):
    """The `source` of what came in this format."""

    content: bytes
    document: dict[str, Any]


def decode_request(
    name: str, version: str, content: bytes, model: ModelSpec | None
) -> InferRequest:
    """The format has no types, so they are the `model`'s, where that is known."""
    document = _object(content)
    parameters = document.get("parameters")
    identity = document.get("id")
    return InferRequest(
        name,
        _inputs(document.get(INSTANCES), model),
        model_version=version,
        id=identity if isinstance(identity, str) else "",
        parameters=parameters if isinstance(parameters, dict) else {},
        source=Original(content, document),
        has_other_fields=not _KNOWN_KEYS.issuperset(document)
        or document.get("signature_name") not in (None, "", "serving_default"),
    )


def encode_request(request: InferRequest) -> bytes:
    if not isinstance(request.source, Original):
        return write_json({INSTANCES: _rows(request.inputs, named=len(request.inputs) > 1)})
    if not request.edited:
        return request.source.content
    document = {key: value for key, value in request.source.document.items() if key != "parameters"}
    if request.parameters:
        document["parameters"] = dict(request.parameters)
    return write_json(document)


def decode_reply(request: InferRequest, content: bytes) -> InferReply:
    document = _object(content)
    rows = document.get(PREDICTIONS)
    columns = _columns(rows) or ({} if rows is None else {PREDICTIONS: rows})
    outputs = [_tensor(name, values, None) for name, values in columns.items()]
    return InferReply(
        request.model_name, outputs, id=request.id, source=Original(content, document)
    )


def encode_reply(reply: InferReply) -> bytes:
    """Each of the guard's outputs is a key beside the predictions."""
    theirs = [tensor for tensor in reply.outputs if not tensor.name.startswith(PREFIX)]
    ours = {t.name: to_lists(t.array()) for t in reply.outputs if t.name.startswith(PREFIX)}
    if not isinstance(reply.source, Original):
        return write_json({PREDICTIONS: _rows(theirs, named=len(theirs) > 1), **ours})
    document = reply.source.document
    if any(tensor.source is None for tensor in theirs):  # A fallback has replaced some rows.
        named = bool(_columns(document[PREDICTIONS]))
        # Other lists may hold the first model's answers.
        document = {k: v for k, v in document.items() if not isinstance(v, list | dict)}
        document[PREDICTIONS] = _rows(theirs, named)
    return write_json(document | ours)


def _object(content: bytes) -> dict[str, Any]:
    document = parse_json(content)
    if not isinstance(document, dict):
        raise GuardError(f"expected a JSON object, got a {type(document).__name__}")
    return document


def _inputs(rows: Any, model: ModelSpec | None) -> list[Tensor]:
    if model is None or not isinstance(rows, list):
        return []
    parts = model.input_map.parts(model.input)
    columns = _columns(rows)
    if not columns and len(parts) > 1 and _is_table(rows, len(parts)):
        columns = {spec.name: [row[n] for row in rows] for n, spec in enumerate(parts)}
    datatypes = {each.name: each.datatype for each in (*parts, *model.input_map.held)}  # type: ignore[attr-defined]
    single = {spec.name for spec in parts if spec.row_shape == (1,)}
    tensors = []
    for name, values in (columns or {parts[0].name: rows}).items():
        tensor = _tensor(name, values, datatypes.get(name))
        if name in single and len(tensor.shape) == 1:
            tensor = tensor._replace(shape=(*tensor.shape, 1))
        tensors.append(tensor)
    return tensors


def _is_table(rows: list[Any], width: int) -> bool:
    return all(isinstance(row, list) and len(row) == width for row in rows)


def _columns(rows: Any) -> Mapping[str, list[Any]]:
    """Of rows that are objects with the same keys. Otherwise none."""
    if not (isinstance(rows, list) and rows and isinstance(first := rows[0], dict)):
        return {}
    if not all(isinstance(row, dict) and row.keys() == first.keys() for row in rows):
        return {}
    return {name: [row[name] for row in rows] for name in first}


def _tensor(name: str, values: Any, datatype: str | None) -> Tensor:
    try:
        array = as_objects(values)
    except ValueError:
        array = as_objects(None)
    if datatype is None:
        kinds = set(map(type, array.reshape(-1)))
        known = [({str}, TEXT), ({bool}, "BOOL"), ({int}, "INT64")]
        datatype = next((text for only, text in known if kinds == only), "FP32")
    content = partial(data_to_raw, datatype, array.shape, values)
    return Tensor(name, datatype, array.shape, content, source=values)


def _rows(tensors: Sequence[Tensor], named: bool) -> list[Any]:
    """A tensor without a value for each row, such as a held input, is repeated in each."""
    if not tensors:
        return []
    columns = {tensor.name: to_lists(tensor.array()) for tensor in tensors}
    first = columns[tensors[0].name]
    if not isinstance(first, list):
        raise GuardError(f"expected rows in {quote(tensors[0].name)}, got a single value")
    if not named:
        return first
    has_rows = {tensor.name: tensor.shape[:1] == (len(first),) for tensor in tensors}
    return [
        {name: values[row] if has_rows[name] else values for name, values in columns.items()}
        for row in range(len(first))
    ]
