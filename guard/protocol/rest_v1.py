"""The v1 protocol, `:predict`, as TensorFlow Serving and KServe have it.

By rows, `instances` go in and `predictions` come out. A row is a list, or an object by the names of
the model's inputs or of a table's columns. Records may differ in the keys that the model does not
take. For a model with several outputs, each prediction is an object by output name.

By columns, `inputs` go in and `outputs` come out. Each is the only tensor's rows, or an object with
each tensor's rows by name.

Either reply has each of the guard's outputs as a list under its own key. A request gives the
guard's parameters in `parameters`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.detection.verdicts import PREFIX
from guard.errors import GuardError, quote
from guard.protocol.infer_types import IMAGE_INPUT, InferReply, InferRequest, Reserve, Tensor
from guard.protocol.json_reading import JsonReader, LongList
from guard.protocol.json_tensors import TensorBuilder
from guard.protocol.json_writing import (
    NamedRows,
    Outgoing,
    Style,
    style_of,
    values_of,
    write_with_nan,
)
from guard.rows.records import Key, Records, missing_key, nearest_name
from guard.tensors import TEXT, Array, all_finite

INSTANCES, INPUTS = "instances", "inputs"
PREDICTIONS = "predictions"  # Also the name of an output that its reply does not name.
_OUTPUTS = "outputs"
_BASE_64 = "b64"
_KNOWN_KEYS = frozenset(("id", "parameters", "signature_name"))


class Original(NamedTuple):
    """The `source` of a request or a reply that came in this format."""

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
    records: Records | None = None,
) -> InferRequest:
    """Read a request's body. The format has no types, so the tensors get the `model`'s.

    Without a `model`, the request has no inputs, and only a v1 upstream can read it. `passes_on` is
    for a sidecar, which keeps all that came and leaves limits to its upstream. With `takes_images`,
    rows of `{"b64": ...}` become the image input. `records` describes a table's columns.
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
        reading = _Inputs(reader, model, records, passes_on)
        inputs = await reading.tensors(given, takes_images)
        has_other_fields |= passes_on and not reading.is_as_it_came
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
    """The bodies to try on an upstream, in turn.

    A converted request with a missing value has two: TensorFlow Serving takes only NaN, and KServe
    only null.
    """
    if not isinstance(source := request.source, Original):
        request.reserve(sum(map(Tensor.array_bytes, request.inputs)))
        arrays = _arrays(request.inputs)
        document = {INSTANCES: _rows(arrays, named=len(arrays) > 1)}
        has_missing = not all(
            all_finite(each) for each in arrays.values() if each.dtype.kind == "f"
        )
        styles = [Style(write_with_nan), Style()] if has_missing else [Style()]
        return [Outgoing(style.text_of(document, _size(document))) for style in styles]
    if not request.edited:
        return [Outgoing(source.content)]
    document = {key: value for key, value in source.document.items() if key != "parameters"}
    if request.parameters:
        document["parameters"] = dict(request.parameters)
    return [Outgoing(source.style.text_of(document, 0))]


async def records_at(request: InferRequest, rows: list[int], total: int) -> Original | None:
    """The source of a sidecar's request, cut down to the records at `rows`, with all their keys.

    The result is None unless the request came in this format, with its rows by name. `total` is the
    number of rows that it has.
    """
    if not isinstance(source := request.source, Original):
        return None
    given = source.document.get(source.key)
    if type(given) not in (list, LongList, dict) or not _has_names(given):
        return None
    reader = JsonReader(source.content, request.reserve, passes_on=True, unique_keys=False)

    async def chosen(values: Any) -> Any:
        if type(values) not in (list, LongList) or len(values) != total:
            return values
        if type(values) is LongList:
            values = [each async for run in reader.runs(values, to_keep=True) for each in run]
        return [values[row] for row in rows]

    if type(given) is dict:
        some = {name: await chosen(values) for name, values in given.items()}
    else:
        some = await chosen(given)
    return source._replace(document=source.document | {source.key: some})


async def decode_reply(request: InferRequest, content: bytes) -> InferReply:
    """Read an upstream's reply. Its tensors take the types that their values show."""
    reader = JsonReader(content, request.reserve, passes_on=True, unique_keys=False)
    document = _object(await reader.read())
    key = _OUTPUTS if _OUTPUTS in document and PREDICTIONS not in document else PREDICTIONS
    given = document.get(key)

    def any_type(_: str | None) -> TensorBuilder:
        return TensorBuilder(reader, None)

    columns = {} if given is None else await _read_columns(reader, given, any_type, ())
    outputs = [
        _tensor(PREDICTIONS if name is None else name, values, content)
        for name, values in columns.items()
    ]
    await reader.check_the_rest()
    source = Original(content, document, style_of(reader), key, None not in columns)
    return InferReply(request.model_name, outputs, id=request.id, source=source)


def write_reply(reply: InferReply, request: InferRequest) -> Outgoing:
    """The body of the reply to `request`, with each of the guard's outputs as a key of its own."""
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


class _Inputs:
    """Reads one request's tensors. Of a table's records, it needs only the model's own keys."""

    def __init__(
        self, reader: JsonReader, model: ModelSpec, records: Records | None, passes_on: bool
    ) -> None:
        self._reader, self._records, self._passes_on = reader, records, passes_on
        self._parts = model.input_map.parts(model.input) if records is None else records.parts
        self._held = {each.name: each.datatype for each in model.input_map.held}
        self._datatypes = {each.name: each.datatype for each in self._parts} | self._held
        self._keys = {} if records is None else records.own_keys
        self.is_as_it_came = True  # Whether the tensors say all that the JSON does, in its types.

    async def tensors(self, given: Any, takes_images: bool) -> list[Tensor]:
        parts, columns = self._parts, None
        if self._records is not None and _has_names(given):
            columns = await self._by_name(given, self._records)
        if not columns:
            table = [spec.name for spec in parts] if len(parts) > 1 else ()
            columns = await _read_columns(self._reader, given, self._values, table, takes_images)
        single = {spec.name for spec in parts if spec.row_shape == (1,)} | self._keys.keys()
        tensors = []
        for key, values in columns.items():
            name = parts[0].name if key is None else key
            if name in single and len(values.shape) == 1:
                values.shape = (*values.shape, 1)
            if isinstance(values, _Cells) and values.is_converted:
                self.is_as_it_came = False
            tensors.append(_tensor(name, values, None))
        return tensors

    def _values(self, name: str | None) -> TensorBuilder:
        if name is None:
            return TensorBuilder(self._reader, self._parts[0].datatype)
        if name in self._keys:
            return _Cells(self._reader, self._keys[name])
        if name == IMAGE_INPUT and name not in self._datatypes:
            return _Files(self._reader, TEXT)
        return TensorBuilder(self._reader, self._datatypes.get(name))

    async def _by_name(self, given: Any, records: Records) -> dict[str | None, TensorBuilder]:
        """Read records, or named columns. The result is empty if the model takes none of the names.

        A sidecar also keeps each other key that makes a tensor, for an upstream of another
        protocol. A key that makes none, such as a nested object, is left out.
        """
        found: dict[str | None, TensorBuilder] = {}
        needed: set[str] = set()

        def begin(names: Mapping[str, Any]) -> None:
            are_columns = records.are_columns(names)
            self._keys = records.columns if are_columns else records.own_keys
            wanted = records.columns if are_columns else records.inputs
            needed.update(wanted, self._held)
            needed.intersection_update(names)
            # A key that may be a missing one misspelt is read too, so that the refusal can name it.
            absent = next((name for name in wanted if name not in names), None)
            read = {*needed, absent and nearest_name(absent, names, needed)}
            if needed:
                found.update({n: self._values(n) for n in names if self._passes_on or n in read})

        async def add(rows: list[Any], start: int) -> bool:
            """Add the next records, and return whether there is any use in reading on."""
            if not start:
                begin(rows[0])
            for name, values in found.items():
                try:
                    await values.add([row[name] for row in rows])
                except (KeyError, TypeError):
                    has_it = [type(row) is dict and name in row for row in rows]
                    first = has_it.index(False)
                    values.fault = values.fault or missing_key(
                        start + first, f"{name}", rows[first], needed
                    )
            if self._passes_on and any(type(r) is not dict or len(r) > len(found) for r in rows):
                self.is_as_it_came = False
            return bool(needed) and all(found[name].fault is None for name in needed)

        if type(given) is dict:
            begin(given)
            for name, values in found.items():
                await values.add(given[name])
        elif type(given) is list:
            await add(given, 0)
        else:
            start = 0
            async for rows in self._reader.runs(given):
                if not await add(rows, start):
                    break
                start += len(rows)
        kept = {name: each for name, each in found.items() if name in needed or each.fault is None}
        self.is_as_it_came &= len(kept) == len(found)
        return kept


def _has_names(given: Any) -> bool:
    if type(given) is LongList:
        return given.starts_with_an_object
    return type(given) is dict or (bool(given) and type(given[0]) is dict)


async def _read_columns(
    reader: JsonReader,
    given: Any,
    new_values: Callable[[str | None], TensorBuilder],
    table: Sequence[str],
    takes_images: bool = False,
) -> dict[str | None, TensorBuilder]:
    """Read each tensor under its name, or the only one under None.

    `table` has the names of the inputs that a row's cells stand for, where a row is a list.
    """
    found: dict[str | None, TensorBuilder] = {}

    async def add(columns: Mapping[Any, Any]) -> bool:
        """Add the next rows, and return whether there is any use in reading on."""
        if takes_images and len(columns) == 1 and _are_files(*next(iter(columns.items()))):
            columns = {IMAGE_INPUT: next(iter(columns.values()))}
        if found and columns.keys() != found.keys():
            for values in found.values():
                values.fault = "expected rows of one form, got some with other keys or cells"
            return False
        for name, rows in columns.items():
            if name not in found:
                found[name] = new_values(name)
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


class _Cells(TensorBuilder):
    """A table's column. A cell may come in another type than the model's, as 36 for "36"."""

    def __init__(self, reader: JsonReader, key: Key) -> None:
        super().__init__(reader, key.spec.datatype)
        self._key = key
        self.is_converted = False

    def _append(self, flat: list[Any]) -> None:
        try:
            super()._append(flat)
        except ValueError:
            self.is_converted = True
            super()._append(self._key.cells(flat))


class _Files(TensorBuilder):
    """Texts in base 64, each of which may be wrapped as `{"b64": ...}`."""

    def _append(self, flat: list[Any]) -> None:
        super()._append([each.get(_BASE_64, each) if type(each) is dict else each for each in flat])


def _are_files(name: str | None, rows: Any) -> bool:
    """Whether a column came from `{"b64": ...}`, bare or under any name."""
    first = rows[0] if type(rows) is list and rows else rows
    return name == _BASE_64 or (type(first) is dict and _BASE_64 in first)


def _columns(rows: Any, table: Sequence[str]) -> Mapping[Any, Any]:
    """Regroup rows by column, if they are objects with the same keys or lists of cells."""
    if type(rows) is list and rows and type(first := rows[0]) is dict and first:
        if all(type(row) is dict and row.keys() == first.keys() for row in rows):
            return {name: [row[name] for row in rows] for name in first}
    elif table and all(type(row) is list and len(row) == len(table) for row in rows):
        return {name: [row[n] for row in rows] for n, name in enumerate(table)}
    return {None: rows}


def _tensor(name: str, values: TensorBuilder, source: Any) -> Tensor:
    return Tensor(name, values.datatype, values.shape, values.content(), source=source)


def _arrays(tensors: Sequence[Tensor]) -> dict[str, Array]:
    return {tensor.name: tensor.array() for tensor in tensors}


def _laid_out(key: str, tensors: Sequence[Tensor], named: bool) -> Any:
    """The value of a reply's `predictions` or `outputs`."""
    if not named and tensors and tensors[0].shape:
        return values_of(tensors[0], flat=False)
    arrays = _arrays(tensors)
    return arrays if key == _OUTPUTS and named else _rows(arrays, named)


def _rows(arrays: Mapping[str, Array], named: bool) -> Any:
    """Arrays by row. One that has no rows, such as a held input, is repeated in each row."""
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
    """The number of values in a document's arrays, with those of its outputs by name."""
    outputs = document.get(_OUTPUTS)
    values = [*document.values(), *(outputs.values() if type(outputs) is dict else ())]
    return sum([each.size for each in values if isinstance(each, np.ndarray | NamedRows)])
