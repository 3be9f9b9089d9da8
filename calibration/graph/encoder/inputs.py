"""Leaving a graph with the one input whose small changes are measured."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from calibration.graph.encoder.integer_input import holds_levels, take_as_floats
from calibration.graph.encoder.joining import as_part, known_texts, write_part
from calibration.graph.encoder.lookups import Lookup, trace_columns
from calibration.graph.writer import NodeWriter
from guard.bundle.input_map import ROWS, HeldInput, InputMap
from guard.detection.verdicts import PREFIX
from guard.errors import GuardError, quote
from guard.tensors import DATATYPES, DTYPES, TEXT

log = logging.getLogger(__name__)

FLOATS: dict[int, str] = {
    TensorProto.FLOAT16: "FP16",
    TensorProto.FLOAT: "FP32",
    TensorProto.DOUBLE: "FP64",
}
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_COLUMN_KINDS = (*FLOATS, *_INTEGERS, TensorProto.BOOL, TensorProto.STRING)
_JOINED = f"{PREFIX}columns"


def choose_input(
    graph: onnx.GraphProto, name: str | None, hold: Mapping[str, float]
) -> tuple[onnx.ValueInfoProto, InputMap, list[Lookup]]:
    """That input, how the model's own map onto it, and what the graph shows of each column.

    The others become part of the graph.
    """
    weights = {tensor.name for tensor in graph.initializer}  # Old exporters list them as inputs.
    inputs = {tensor.name: tensor for tensor in graph.input if tensor.name not in weights}
    for flag, given in [("--input", name), *(("--hold", each) for each in hold)]:
        if given is not None and given not in inputs:
            raise GuardError(f"{flag} names {quote(given)}; give one of {quote(list(inputs))}")
    free = [tensor for tensor in inputs.values() if tensor.name not in hold]
    chosen = [tensor for tensor in free if name in (None, tensor.name)]
    if not chosen:
        raise GuardError("the model has no input left to measure; check --input and --hold")
    is_table = len(chosen) > 1 and all(sizes(tensor)[1:] == [1] for tensor in chosen)
    input_map = InputMap()
    has_levels = len(chosen) == 1 and holds_levels(graph, chosen[0])
    if has_levels:  # Its row shape may be free, and is filled in from the data.
        shape = tuple(size or 1 for size in sizes(chosen[0])[1:])
        input_map = InputMap(
            typed=(replace(as_part(chosen[0], 1), row_shape=shape),), texts=(None,)
        )
        take_as_floats(graph, chosen[0])
    lookups = _trace(graph, chosen) if is_table or (len(chosen) == 1 and not has_levels) else []
    is_typed = bool(lookups) and _is_typed(chosen, lookups)
    if not is_typed and (is_table or not any(map(_is_float, chosen))):
        for tensor in chosen:
            _check_measurable(tensor)
    if len(chosen) > 1 and not is_table:
        raise GuardError(
            f"the model has the inputs {quote([tensor.name for tensor in chosen])}; "
            "choose the one to measure with --input"
        )

    writer = NodeWriter(f"{PREFIX}inputs/")
    tensor = chosen[0]
    if is_table or is_typed:
        tensor, input_map = _join(writer, chosen, lookups, is_typed)
    _check_measurable(tensor)
    carrying = [each.name for each in chosen]
    others = [each for each in inputs.values() if each.name not in carrying]
    held = tuple(_hold(graph, writer, each, tensor, hold.get(each.name)) for each in others)
    if is_table or is_typed or held:
        tensor = copy.deepcopy(tensor)
        for each in inputs.values():
            graph.input.remove(each)
        graph.input.append(tensor)
        for place, node in enumerate(writer.nodes):
            graph.node.insert(place, node)
        graph.initializer.extend(writer.constants)
    return tensor, replace(input_map, held=held), lookups


def _trace(graph: onnx.GraphProto, chosen: list[onnx.ValueInfoProto]) -> list[Lookup]:
    """For inputs that are columns, or for one with flat rows."""
    shape = sizes(chosen[0])
    if len(shape) != 2 or (width := shape[1]) is None:
        return []
    columns = {each.name: range(n * width, (n + 1) * width) for n, each in enumerate(chosen)}
    texts = [_kind(each) == TensorProto.STRING for each in chosen for _ in range(width)]
    return trace_columns(graph, columns, texts)


def _is_typed(chosen: list[onnx.ValueInfoProto], lookups: list[Lookup]) -> bool:
    """Whether they are a table's columns, and not all of one floating-point type."""
    kinds = set(map(_kind, chosen))
    if len(chosen) == 1:  # Where each of its values is looked up, they are tokens.
        return kinds <= set(_INTEGERS) and not all(lookup.closed for lookup in lookups)
    return kinds <= set(_COLUMN_KINDS) and (len(kinds) > 1 or not kinds <= FLOATS.keys())


def _join(
    writer: NodeWriter, chosen: list[onnx.ValueInfoProto], lookups: list[Lookup], is_typed: bool
) -> tuple[onnx.ValueInfoProto, InputMap]:
    """Write the nodes that cut one batch into the `chosen` inputs."""
    is_table = len(chosen) > 1
    kind = _kind(chosen[0])
    if is_typed:
        is_wide = any(_kind(each) in (*_INTEGERS, TensorProto.DOUBLE) for each in chosen)
        kind = TensorProto.DOUBLE if is_wide else TensorProto.FLOAT
    parts = [as_part(each, len(lookups) // len(chosen)) for each in chosen]
    texts = [
        known_texts(part.name, lookup) if part.datatype == TEXT else None
        for part, lookup in zip(parts, lookups, strict=False)
    ]
    for number, part in enumerate(parts):
        values = writer.op("Gather", _JOINED, np.array([number]), axis=1) if is_table else _JOINED
        if is_typed:
            write_part(writer, values, part, texts[number])
        else:
            writer.nodes[-1].output[0] = part.name
    joined = helper.make_tensor_value_info(_JOINED, kind, [sizes(chosen[0])[0], len(lookups)])
    input_map = InputMap(tuple(part.name for part in parts) if is_table else ())
    return joined, replace(
        input_map, typed=tuple(parts), texts=tuple(texts)
    ) if is_typed else input_map


def sizes(tensor: onnx.ValueInfoProto) -> list[int | None]:
    """None where a size is free."""
    return [size.dim_value if size.dim_value > 0 else None for size in _dims(tensor)]


def _dims(tensor: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(tensor.type.tensor_type.shape.dim)


def _kind(tensor: onnx.ValueInfoProto) -> int:
    return int(tensor.type.tensor_type.elem_type)


def _is_float(tensor: onnx.ValueInfoProto) -> bool:
    return _kind(tensor) in FLOATS


def _check_measurable(tensor: onnx.ValueInfoProto) -> None:
    if not _is_float(tensor):
        raise GuardError(
            f"the model's input {quote(tensor.name)} is not floating-point, nor pixels or a table. "
            "Integers such as token ids, and free text, have no small changes to measure; export "
            "the model with a float input, such as pixels, features or embeddings"
        )
    if len(_dims(tensor)) < 2:
        raise GuardError(
            f"the model's input {quote(tensor.name)} declares no batch axis; "
            "export it with the shape [rows, ...]"
        )


def _hold(
    graph: onnx.GraphProto,
    writer: NodeWriter,
    tensor: onnx.ValueInfoProto,
    measured: onnx.ValueInfoProto,
    value: float | None,
) -> HeldInput:
    """Write the nodes that fill `tensor` with `value`, for as many rows as `measured` has."""
    shape, kind = sizes(tensor), _kind(tensor)
    datatype = DATATYPES.get(helper.tensor_dtype_to_np_dtype(kind)) if kind else None
    has_rows = bool(shape) and shape[0] in (None, sizes(measured)[0])
    used = any(tensor.name in node.input for node in graph.node)
    if datatype is None or datatype not in DTYPES or (used and None in shape[1:]):
        raise GuardError(
            f"the model's other input {quote(tensor.name)} is not numbers of a fixed shape, so it "
            "cannot be held at one value; export the model without it"
        )
    fixed = [size or 1 for size in shape[has_rows:]]
    if used and value is None:
        value = 0.0
        log.warning(
            "The input %s is held at 0, and the calibration covers no other value. Give --hold "
            "NAME=VALUE if it should have one.",
            quote(tensor.name),
        )
    if used:
        wanted: str | np.ndarray = np.array(fixed, np.int64)
        if has_rows:
            rows = writer.op("Gather", writer.op("Shape", measured.name), np.array([0]))
            wanted = writer.op("Concat", rows, wanted, axis=0) if fixed else rows
        writer.op("Cast", writer.op("Expand", np.array(value, float), wanted), to=kind)
        writer.nodes[-1].output[0] = tensor.name
    return HeldInput(tensor.name, datatype, (*[ROWS] * has_rows, *fixed), value if used else None)
