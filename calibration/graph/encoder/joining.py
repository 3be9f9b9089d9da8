"""Feeding a table's inputs, each of its own type, from one batch of numbers."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import FLOATS, INTEGERS, ML, attributes_of, names, sizes
from calibration.graph.encoder.lookups import Lookup
from calibration.graph.writer import NodeWriter
from guard.bundle.columns import UNKNOWN_TEXT
from guard.bundle.input_map import InputMap
from guard.detection.verdicts import PREFIX
from guard.errors import GuardError, quote
from guard.tensors import DATATYPES, TEXT, TensorSpec

_JOINED = f"{PREFIX}columns"
_TEXT_OPSET = 9  # The first with Where.
_NAN_KEY_OPSET = 4  # Of ai.onnx.ml: the first in which LabelEncoder can look NaN up.


def as_part(tensor: ir.Value) -> TensorSpec:
    """Describe an input as clients send it. A free size is given as 1."""
    datatype = DATATYPES[(tensor.dtype or ir.DataType.FLOAT).numpy()]
    return TensorSpec(str(tensor.name), datatype, tuple(size or 1 for size in sizes(tensor)[1:]))


def join(
    writer: NodeWriter, inputs: Sequence[ir.Value], lookups: Sequence[Lookup]
) -> tuple[ir.Value, InputMap]:
    """Replace a table's inputs with one input [rows, columns], which has them side by side.

    Returns the new input, and the map to it from the old ones. A string is held as its index in the
    column's vocabulary.
    """
    kinds = {each.dtype for each in inputs}
    parts = list(map(as_part, inputs))
    is_typed = len(kinds) > 1 or not kinds <= FLOATS.keys()
    is_wide = not kinds.isdisjoint((*INTEGERS, ir.DataType.DOUBLE))
    kind = ir.DataType.DOUBLE if is_wide else ir.DataType.FLOAT if is_typed else kinds.pop()
    writer.input(_JOINED, kind or ir.DataType.FLOAT, [sizes(inputs[0])[0], len(lookups)])
    _gather_at_once(writer, inputs)
    texts: list[tuple[str, ...] | None] = []
    for part in parts:
        places = range(len(texts), len(texts) + part.row_shape[0])
        if part.datatype == TEXT:
            texts += [_vocabulary(part.name, lookups[place]) for place in places]
            if len(places) == 1:
                _look_up_codes(writer, part.name, places[0], texts[-1] or ())
            cells = [_write_text(writer, place, texts[place] or ()) for place in places]
            writer.replace(part.name, writer.op("Concat", *cells, axis=1))
        else:
            texts += [None] * len(places)
            values = (
                writer.op("Gather", _JOINED, np.array(places), axis=1) if parts[1:] else _JOINED
            )
            own = ir.DataType.from_numpy(part.dtype)
            writer.replace(part.name, writer.op("Cast", values, to=own) if is_typed else values)
    are_columns = 1 < len(parts) == len(lookups)
    columns = tuple(part.name for part in parts) if are_columns else ()
    input_map = InputMap(columns, (), tuple(parts), tuple(texts)) if is_typed else InputMap(columns)
    return writer.graph.values[_JOINED], input_map


def _gather_at_once(writer: NodeWriter, inputs: Sequence[ir.Value]) -> None:
    """Where a Concat puts float inputs side by side again, take them from the batch in one step.

    A node for each of a hundred columns would cost a served row more than its trees do.
    """
    ends = np.cumsum([sizes(each)[1] or 1 for each in inputs])
    spans = zip(inputs, np.split(np.arange(ends[-1]), ends[:-1]), strict=True)
    places = {each: span for each, span in spans if each.dtype in FLOATS}
    for node in writer.graph.nodes:
        if node.op_type != "Concat" or node.attributes.get_int("axis") not in (1, -1):
            continue
        parts: list[str] = []
        for are_inputs, run in groupby(node.inputs, places.__contains__):
            some = [each for each in run if each is not None]
            if not are_inputs or len(some) == 1:
                parts += names(some)
                continue
            taken = writer.op("Gather", _JOINED, np.concatenate([places[v] for v in some]), axis=1)
            parts.append(writer.op("Cast", taken, to=some[0].dtype))
        if len(parts) < len(node.inputs):
            node.resize_inputs(len(parts))
            for place, part in enumerate(parts):
                writer.rewire(node, place, part)


def _vocabulary(name: str, lookup: Lookup) -> tuple[str, ...]:
    """The strings that the graph lists for a column. It treats any other like `UNKNOWN_TEXT`."""
    if lookup.computed_on is not None:
        raise GuardError(
            f"the model reads its input {quote(name)} as free text, by "
            f"{quote(lookup.computed_on)}, and that has no small changes to measure; export it "
            "with categories, or from the text's features on"
        )
    return tuple(sorted(lookup.values - {""}))


def _look_up_codes(writer: NodeWriter, name: str, place: int, texts: Sequence[str]) -> None:
    """Let each LabelEncoder of a text column take its codes, so that no text need be written."""
    if writer.graph.model.opset_imports.get(ML, 0) < _NAN_KEY_OPSET:
        return
    for node, _ in list(writer.graph.values[name].uses()):
        given = attributes_of(node)
        if given.keys() != {"keys_strings", "values_floats", "default_float"}:
            continue
        values = dict(zip(given["keys_strings"], given["values_floats"], strict=True))
        table = {
            "keys_floats": [*map(float, range(len(texts))), np.nan],
            "values_floats": [values.get(text, given["default_float"]) for text in (*texts, "")],
            "default_float": given["default_float"],
        }
        codes = writer.as_float(writer.op("Gather", _JOINED, np.array([place]), axis=1))
        (found,) = writer.node("LabelEncoder", [codes], table, domain=ML)
        writer.replace(names(node.outputs)[0], found)


def _write_text(writer: NodeWriter, place: int, texts: Sequence[str]) -> str:
    """Write the nodes that turn a column's codes back into strings, with "" for a missing one."""
    op, unknown = writer.op, np.array(float(len(texts)))
    opsets = writer.graph.model.opset_imports
    opsets[""] = max(opsets[""], _TEXT_OPSET)
    code = op("Cast", op("Gather", _JOINED, np.array([place]), axis=1), to=ir.DataType.FLOAT)
    present = op("Greater", code, np.array(-np.inf))
    code = op("Where", op("Less", code, np.array(0.0)), unknown, code)
    code = op("Where", present, op("Min", code, unknown), np.array(unknown + 1))
    listed = np.array([*texts, UNKNOWN_TEXT, ""], object)
    return op("Gather", listed, op("Cast", code, to=ir.DataType.INT64))
