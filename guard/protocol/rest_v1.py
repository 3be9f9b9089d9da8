"""`:predict`, as TensorFlow Serving and KServe's v1 have it.

By rows, `instances` go in and `predictions` come out. By columns, `inputs` and `outputs`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.detection.verdicts import PREFIX
from guard.errors import GuardError, quote
from guard.protocol.json_reading import JsonReader, LongList
from guard.protocol.json_values import Values
from guard.protocol.json_writing import (
    NamedRows,
    Outgoing,
    Style,
    style_of,
    values_of,
    write_with_nan,
)
from guard.protocol.values import IMAGE_INPUT, InferReply, InferRequest, Reserve, Tensor
from guard.tensors import TEXT, Array, all_finite

INSTANCES, INPUTS = "instances", "inputs"
PREDICTIONS = "predictions"  # Also the name of an output that its reply does not name.
_OUTPUTS = "outputs"
_BASE_64 = "b64"
_KNOWN_KEYS = frozenset(("id", "parameters", "signature_name"))


class Original(NamedTuple):
    """The `source` of what came in this format."""

    content: bytes
    document: dict[str, Any]  # Empty unless it is passed on.
    style: Style
    key: str  # Of its tensors.
    is_named: bool = False  # Whether a reply names its outputs.


async def decode_request(
    name: str,
    version: str,
    content: bytes,
    model: ModelSpec | None,
    reserve: Reserve,
    *,
    passes_on: bool,
    takes_images: bool = False,
) -> InferRequest:
    """The format has no types, so they are the `model`'s, where that is known.

    `passes_on` is for a sidecar, which keeps all that came and leaves limits to its upstream.
    With `takes_images`, rows of `{"b64": ...}` become the image input.
    """
    rows = () if passes_on else (INSTANCES, INPUTS)
    reader = JsonReader(content, reserve, passes_on=passes_on, unique_keys=passes_on, row_keys=rows)
    document = _object(await reader.read())
    key = INPUTS if INPUTS in document and INSTANCES not in document else INSTANCES
    given = document.get(key)
    has_other_fields = not _KNOWN_KEYS.issuperset(document.keys() - {key})
    has_other_fields |= document.get("signature_name") not in (None, "", "serving_default")
    takes_images &= not (passes_on and has_other_fields)  # Another signature may take files itself.
    inputs = []
    if model is not None and type(given) in (list, LongList, dict if key == INPUTS else list):
        inputs = await _inputs(reader, given, model, takes_images)
    if reader.is_long and (passes_on or not any(callable(each.content) for each in inputs)):
        await reader.check_the_rest()
    if isinstance(parameters := document.get("parameters"), dict):
        reader.keep(parameters)
    else:
        parameters = {}
    identity = document.get("id")
    return InferRequest(
        name,
        inputs,
        model_version=version,
        id=identity if isinstance(identity, str) else "",
        parameters=parameters,
        source=Original(content, document if passes_on else {}, style_of(reader), key),
        has_other_fields=has_other_fields,
    )


def write_request(request: InferRequest) -> list[Outgoing]:
    """The forms to try in turn. Of a gap, TensorFlow Serving takes only NaN, and KServe null."""
    if not isinstance(source := request.source, Original):
        request.reserve(sum(map(Tensor.array_bytes, request.inputs)))
        arrays = _arrays(request.inputs)
        document = {INSTANCES: _rows(arrays, named=len(arrays) > 1)}
        has_gaps = not all(all_finite(each) for each in arrays.values() if each.dtype.kind == "f")
        styles = [Style(write_with_nan), Style()] if has_gaps else [Style()]
        return [Outgoing(style.text_of(document, _size(document))) for style in styles]
    if not request.edited:
        return [Outgoing(source.content)]
    document = {key: value for key, value in source.document.items() if key != "parameters"}
    if request.parameters:
        document["parameters"] = dict(request.parameters)
    return [Outgoing(source.style.text_of(document, 0))]


async def decode_reply(request: InferRequest, content: bytes) -> InferReply:
    reader = JsonReader(content, request.reserve, passes_on=True, unique_keys=False)
    document = _object(await reader.read())
    key = _OUTPUTS if _OUTPUTS in document and PREDICTIONS not in document else PREDICTIONS
    given = document.get(key)
    columns = {} if given is None else await _read_columns(reader, given, {}, None, ())
    outputs = [
        _tensor(PREDICTIONS if name is None else name, values, content)
        for name, values in columns.items()
    ]
    await reader.check_the_rest()
    source = Original(content, document, style_of(reader), key, None not in columns)
    return InferReply(request.model_name, outputs, id=request.id, source=source)


def write_reply(reply: InferReply, request: InferRequest) -> Outgoing:
    """Each of the guard's outputs is a key beside the model's."""
    request.reserve(sum(map(Tensor.array_bytes, reply.outputs)))
    theirs = [tensor for tensor in reply.outputs if not tensor.name.startswith(PREFIX)]
    ours = {t.name: values_of(t, flat=False) for t in reply.outputs if t.name.startswith(PREFIX)}
    style = Style()
    if not isinstance(source := reply.source, Original):
        key = _OUTPUTS if request.source.key == INPUTS else PREDICTIONS
        document = {key: _laid_out(key, theirs, named=len(theirs) > 1)}
    else:
        document, style = source.document, source.style
        if any(tensor.source is None for tensor in theirs):  # A fallback has replaced some rows.
            # Other lists may hold the first model's answers.
            document = {k: v for k, v in document.items() if type(v) not in (list, LongList, dict)}
            document[source.key] = _laid_out(source.key, theirs, source.is_named)
    document = document | ours
    return Outgoing(style.text_of(document, _size(document)))


def _object(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        kind = "list" if type(document) is LongList else type(document).__name__
        raise GuardError(f"expected a JSON object, got a {kind}")
    return document


async def _inputs(
    reader: JsonReader, given: Any, model: ModelSpec, takes_images: bool
) -> list[Tensor]:
    parts = model.input_map.parts(model.input)
    datatypes = {each.name: each.datatype for each in (*parts, *model.input_map.held)}  # type: ignore[attr-defined]
    table = [spec.name for spec in parts] if len(parts) > 1 else ()
    columns = await _read_columns(reader, given, datatypes, parts[0].datatype, table, takes_images)
    single = {spec.name for spec in parts if spec.row_shape == (1,)}
    tensors = []
    for key, values in columns.items():
        name = parts[0].name if key is None else key
        if name in single and len(values.shape) == 1:
            values.shape = (*values.shape, 1)
        tensors.append(_tensor(name, values, None))
    return tensors


async def _read_columns(
    reader: JsonReader,
    given: Any,
    datatypes: Mapping[str, str],
    unnamed_datatype: str | None,
    table: Sequence[str],
    takes_images: bool = False,
) -> dict[str | None, Values]:
    """Each tensor by its name, or the only one under None. `table` names the cells of a list."""
    found: dict[str | None, Values] = {}

    async def add(columns: Mapping[Any, Any]) -> bool:
        """Whether there is any use in reading on."""
        if takes_images and len(columns) == 1 and _are_files(*next(iter(columns.items()))):
            columns = {IMAGE_INPUT: next(iter(columns.values()))}
        if found and columns.keys() != found.keys():
            for values in found.values():
                values.fault = "expected rows of one form, got some with other keys or cells"
            return False
        for name, rows in columns.items():
            if name not in found:
                datatype = unnamed_datatype if name is None else datatypes.get(name)
                is_image = name == IMAGE_INPUT and name not in datatypes
                found[name] = _Files(reader, TEXT) if is_image else Values(reader, datatype)
            await found[name].add(rows)
        return any(values.fault is None for values in found.values())

    if type(given) is not LongList:
        await add(given if type(given) is dict else _columns(given, table))
        return found
    async for rows in reader.runs(given):
        if table and type(rows[0]) is LongList and len(rows[0]) == len(table):
            rows = [await reader.listed(rows[0])]
        if not await add(_columns(rows, table)):
            break
    return found


class _Files(Values):
    """Texts in base 64, each of which may be wrapped as `{"b64": ...}`."""

    def _append(self, flat: list[Any]) -> None:
        super()._append([each.get(_BASE_64, each) if type(each) is dict else each for each in flat])


def _are_files(name: str | None, rows: Any) -> bool:
    """Whether a column came from `{"b64": ...}`, bare or under any name."""
    first = rows[0] if type(rows) is list and rows else rows
    return name == _BASE_64 or (type(first) is dict and _BASE_64 in first)


def _columns(rows: Any, table: Sequence[str]) -> Mapping[Any, Any]:
    """Of rows that are objects with the same keys, or lists with a table's cells."""
    if type(rows) is list and rows and type(first := rows[0]) is dict and first:
        if all(type(row) is dict and row.keys() == first.keys() for row in rows):
            return {name: [row[name] for row in rows] for name in first}
    elif table and all(type(row) is list and len(row) == len(table) for row in rows):
        return {name: [row[n] for row in rows] for n, name in enumerate(table)}
    return {None: rows}


def _tensor(name: str, values: Values, source: Any) -> Tensor:
    return Tensor(name, values.datatype, values.shape, values.content(), source=source)


def _arrays(tensors: Sequence[Tensor]) -> dict[str, Array]:
    return {tensor.name: tensor.array() for tensor in tensors}


def _laid_out(key: str, tensors: Sequence[Tensor], named: bool) -> Any:
    if not named and tensors and tensors[0].shape:
        return values_of(tensors[0], flat=False)
    arrays = _arrays(tensors)
    return arrays if key == _OUTPUTS and named else _rows(arrays, named)


def _rows(arrays: Mapping[str, Array], named: bool) -> Any:
    """A tensor without a value for each row, such as a held input, is repeated in each."""
    if not arrays:
        return []
    name, first = next(iter(arrays.items()))
    if not first.ndim:
        raise GuardError(f"expected rows in {quote(name)}, got a single value")
    if not named:
        return first
    rows = first.shape[:1]
    return NamedRows(
        {
            name: array if array.shape[:1] == rows else np.broadcast_to(array, rows + array.shape)
            for name, array in arrays.items()
        }
    )


def _size(document: Mapping[str, Any]) -> int:
    """The number of values in its arrays, and in those of its outputs by name."""
    outputs = document.get(_OUTPUTS)
    values = [*document.values(), *(outputs.values() if type(outputs) is dict else ())]
    return sum([each.size for each in values if isinstance(each, np.ndarray | NamedRows)])
