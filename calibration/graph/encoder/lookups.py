"""Following a table's columns through a graph, to where their values are looked up in a list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import VIEWS, Graph, attributes_of, names, reads_values
from calibration.graph.ensemble import splits_of

_KEEPS_COLUMNS = VIEWS | {"Cast", "Imputer"}
_ENCODERS = ("OneHotEncoder", "LabelEncoder", "CategoryMapper")
_KEYS = (
    ("cats_strings", "keys_strings", "classes_strings"),
    ("cats_int64s", "keys_int64s", "keys_floats"),
)


@dataclass
class Lookup:
    """What a graph shows of one column's values."""

    values: set[Any] = field(default_factory=set)  # The strings or numbers that the graph lists.
    encoded: bool = False  # The values are codes, with no meaning between them.
    closed: bool = False  # The graph fails on a value that it does not list.
    split: bool = False  # Trees split on the column's own values.
    thresholds: set[float] = field(default_factory=set)  # Of those splits.
    marker: float | None = None  # The number that an imputer replaces, where that is not NaN.
    computed_on: str | None = None  # An operator that does more with them than look them up.


def trace_columns(
    graph: Graph, inputs: Mapping[str, Sequence[int]], texts: Sequence[bool]
) -> list[Lookup]:
    """Find a `Lookup` for each of a table's columns.

    `inputs` has the columns of each input, and `texts` marks the columns of strings. An encoder
    that fails on unknown values is edited to answer, so that no search can crash it.
    """
    lookups = [Lookup() for _ in texts]
    held = {name: list(columns) for name, columns in inputs.items()}
    for node in graph.nodes:
        read = [column for name in reads_values(node) for column in held.get(name, ())]
        if not read:
            continue
        is_text = any(texts[column] for column in read)
        for column, marker in zip(
            read, () if is_text else _markers(graph, node, len(read)), strict=False
        ):
            if np.isfinite(marker):
                lookups[column].marker = marker
        if node.op_type.startswith("TreeEnsemble"):
            for column in read:
                lookups[column].split = True
            for place, value, is_equality in splits_of(node):
                for lookup in (lookups[column] for column in read[place : place + 1]):
                    (lookup.values if is_equality else lookup.thresholds).add(value)
        elif (passed := _passed_on(graph, node, held, is_text)) is not None:
            held[names(node.outputs)[0]] = passed
        elif not _note_lookup(graph, node, [lookups[column] for column in read], is_text):
            for column in read:
                lookups[column].computed_on = node.op_type
    return lookups


def _markers(graph: Graph, node: ir.Node, columns: int) -> list[float]:
    """For each column, the number that a node takes as missing, if the node imputes."""
    values: Any = ()
    if node.op_type == "Imputer":
        given = attributes_of(node)
        kind = "int64" if "imputed_value_int64s" in given else "float"
        values = given.get(f"replaced_value_{kind}", 0)
    elif node.op_type == "Equal":
        guides = any(each.op_type in ("Where", "Or") for each in node.outputs[0].consumers())
        constants = [each for each in map(graph.constant, names(node.inputs)) if each is not None]
        values = constants[0] if guides and constants else ()
    markers: list[float] = np.resize(np.array(values, float), columns).tolist()
    return markers if np.size(values) in (1, columns) else []


def _passed_on(
    graph: Graph, node: ir.Node, held: Mapping[str, list[int]], is_text: bool
) -> list[int] | None:
    """The columns in a node's output, or None if the node does more than move them."""
    inputs, attributes = names(node.inputs), attributes_of(node)
    first = held.get(inputs[0])
    if node.op_type == "Cast" and is_text and attributes["to"] != ir.DataType.STRING:
        return None
    if node.op_type in _KEEPS_COLUMNS:
        return first
    if node.op_type == "Where":
        return held.get(inputs[2], held.get(inputs[1]))
    if node.op_type == "Concat":
        # Past another tensor, whose width is not known, the places would be wrong.
        known = all(name in held for name in inputs)
        return [column for name in inputs for column in held[name]] if known else None
    given = [each.ravel().tolist() for each in map(graph.constant, inputs[1:]) if each is not None]
    if first is None or len(given) < len(inputs[1:]):
        return None
    if node.op_type == "ArrayFeatureExtractor" or (
        node.op_type == "Gather" and attributes.get("axis")
    ):
        fits = all(-len(first) <= place < len(first) for place in given[0])
        return [first[place] for place in given[0]] if fits else None
    if node.op_type == "Slice" and len(given) == 3 and given[2] in ([1], [-1]):
        return first[given[0][0] : given[1][0]]
    return None


def _note_lookup(graph: Graph, node: ir.Node, lookups: list[Lookup], is_text: bool) -> bool:
    """If a node looks its input up in a list, record that list in `lookups` and return True."""
    attributes = attributes_of(node)
    first, *others = map(graph.constant, names(node.inputs))
    constants = [each for each in (first, *others) if each is not None]
    closed = False
    if node.op_type in _ENCODERS:
        values = [value for key in _KEYS[not is_text] for value in attributes.get(key, ())]
        values = np.ravel(attributes.get("keys_tensor", np.array(values, object))).tolist()
        if closed := attributes.get("zeros") == 0:
            node.attributes["zeros"] = ir.AttrInt64("zeros", 1)
    elif node.op_type == "Equal" and is_text and constants:
        values = constants[0].ravel().tolist()
    elif node.op_type == "Gather" and first is not None and not attributes.get("axis"):
        values, closed = list(range(len(first))), True  # An embedding.
    else:
        return False
    named = {each for each in values if each == each}  # NaN is a missing value.
    for lookup in lookups:
        lookup.values |= named
        lookup.encoded |= bool(named)
        lookup.closed |= closed
    return True
