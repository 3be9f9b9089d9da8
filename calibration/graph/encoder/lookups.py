"""Following a table's columns through a graph, to where their values are looked up in a list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from calibration.graph.ops.registry import attributes_of
from guard.tensors import Array

_KEEPS_COLUMNS = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Imputer")
_ENCODERS = ("OneHotEncoder", "LabelEncoder", "CategoryMapper")
_KEYS = (
    ("cats_strings", "keys_strings", "classes_strings"),
    ("cats_int64s", "keys_int64s", "keys_floats"),
)
_EQUALITIES = (b"BRANCH_EQ", b"BRANCH_NEQ")


@dataclass
class Lookup:
    """What a graph shows of one column's values."""

    values: set[Any] = field(default_factory=set)  # Those that it names: texts, or numbers.
    encoded: bool = False  # They are codes, with no meaning between them.
    closed: bool = False  # It fails on any other.
    computed_on: str | None = None  # An operator that does more with them than look them up.


def trace_columns(
    graph: onnx.GraphProto, inputs: Mapping[str, Sequence[int]], texts: Sequence[bool]
) -> list[Lookup]:
    """One for each column. `inputs` has each input's columns, and `texts` marks those of text.

    An encoder that fails on unknown values is made to answer, so that no search can crash it.
    """
    lookups = [Lookup() for _ in texts]
    carried = {name: list(columns) for name, columns in inputs.items()}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            stored[node.output[0]] = node.attribute[0].t
        read = [column for name in node.input for column in carried.get(name, ())]
        if not read:
            continue
        is_text = any(texts[column] for column in read)
        passed = _passed_on(node, carried, stored, is_text)
        if passed is not None:
            carried[node.output[0]] = passed
        elif node.op_type.startswith("TreeEnsemble"):
            _note_equal_splits(node, carried[node.input[0]], lookups)
        elif not _note_lookup(node, stored, [lookups[column] for column in read], is_text):
            for column in read:
                lookups[column].computed_on = node.op_type
    return lookups


def _passed_on(
    node: onnx.NodeProto,
    carried: Mapping[str, list[int]],
    stored: Mapping[str, onnx.TensorProto],
    is_text: bool,
) -> list[int] | None:
    """The columns of its output, if it only moves them."""
    first = carried.get(node.input[0])
    attributes = attributes_of(node) if not node.op_type.startswith("TreeEnsemble") else {}
    if node.op_type == "Cast" and is_text and attributes["to"] != TensorProto.STRING:
        return None
    if node.op_type in _KEEPS_COLUMNS:
        return first
    if node.op_type == "Where":
        return carried.get(node.input[2], carried.get(node.input[1]))
    if node.op_type == "Concat":
        # Past another tensor, whose width is not known, the places would be wrong.
        known = all(name in carried for name in node.input)
        return [column for name in node.input for column in carried[name]] if known else None
    if first is None or not all(name in stored for name in node.input[1:]):
        return None
    arguments = [numpy_helper.to_array(stored[name]).ravel() for name in node.input[1:]]
    if node.op_type == "ArrayFeatureExtractor" or (
        node.op_type == "Gather" and attributes.get("axis")
    ):
        return _taken(first, arguments[0])
    if node.op_type == "Slice" and len(arguments) == 3 and arguments[2].tolist() in ([1], [-1]):
        return first[int(arguments[0][0]) : int(arguments[1][0])]
    return None


def _taken(columns: list[int], places: Array) -> list[int] | None:
    fits = np.all((-len(columns) <= places) & (places < len(columns)))
    return [columns[place] for place in places.tolist()] if fits else None


def _note_lookup(
    node: onnx.NodeProto,
    stored: Mapping[str, onnx.TensorProto],
    lookups: list[Lookup],
    is_text: bool,
) -> bool:
    """Whether the node is one."""
    attributes = attributes_of(node)
    constants = [stored[name] for name in node.input if name in stored]
    closed = False
    if node.op_type in _ENCODERS:
        values = [value for key in _KEYS[not is_text] for value in attributes.get(key, ())]
        if "keys_tensor" in attributes:
            values = numpy_helper.to_array(attributes["keys_tensor"]).tolist()
        closed = attributes.get("zeros") == 0
        if closed:
            next(each for each in node.attribute if each.name == "zeros").i = 1
    elif node.op_type == "Equal" and is_text and constants:
        values = numpy_helper.to_array(constants[0]).ravel().tolist()
    elif node.op_type == "Gather" and node.input[0] in stored and not attributes.get("axis"):
        values = list(range(constants[0].dims[0]))  # An embedding.
        closed = True
    else:
        return node.op_type == "Shape"
    named = {each.decode(errors="replace") if isinstance(each, bytes) else each for each in values}
    named = {each for each in named if each == each}  # NaN is a gap.
    for lookup in lookups:
        lookup.values |= named
        lookup.encoded |= bool(named)
        lookup.closed |= closed
    return True


def _note_equal_splits(node: onnx.NodeProto, columns: list[int], lookups: list[Lookup]) -> None:
    """LightGBM's splits on categories."""
    lists = {each.name: each for each in node.attribute}
    if not {"nodes_modes", "nodes_featureids", "nodes_values"} <= lists.keys():
        return
    splits = (
        lists["nodes_modes"].strings,
        lists["nodes_featureids"].ints,
        lists["nodes_values"].floats,
    )
    for mode, place, value in zip(*splits, strict=False):
        if mode in _EQUALITIES and 0 <= place < len(columns):
            lookups[columns[place]].values.add(value)
