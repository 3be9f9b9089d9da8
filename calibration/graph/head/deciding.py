"""Graphs that end in their decision, such as an ArgMax, and keep the scores to themselves."""

from collections.abc import Mapping

import onnx
from onnx import TensorProto, helper

from calibration.graph.analysis import varying
from calibration.graph.encoder.inputs import FLOATS
from calibration.graph.ops.registry import attributes_of
from calibration.graph.writer import NodeWriter
from guard.detection.verdicts import PREFIX

SCORES = f"{PREFIX}scores"  # An output of the bundle's graph, which is not served.
_MOVES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# These give a class another number or a name. If they give floats, those may be scores.
_RENAMES = ("Add", "Where", "LabelEncoder", "CategoryMapper", "Gather", "ArrayFeatureExtractor")


def expose_scores(graph: onnx.GraphProto, chosen: str | None) -> str | None:
    """Add the output `SCORES`, if the `chosen` output, or else each that could be, is a class."""
    weights = {tensor.name for tensor in graph.initializer}
    computed = varying(graph.node, (each.name for each in graph.input if each.name not in weights))
    producers = {name: node for node in graph.node for name in node.output if name in computed}
    outputs = [each for each in graph.output if chosen in (None, each.name)]
    sources = {each.name: _decider(producers, computed, each) for each in outputs}
    has_scores = any(
        each.type.tensor_type.elem_type in FLOATS and sources[each.name] is None for each in outputs
    )
    found = [source for source in sources.values() if source is not None]
    if has_scores or not found:
        return None
    scores, is_negated = found[0]
    writer = NodeWriter(f"{SCORES}/")
    scores = writer.op("Cast", scores, to=TensorProto.FLOAT)
    writer.op("Neg" if is_negated else "Identity", scores)
    writer.nodes[-1].output[0] = SCORES
    graph.node.extend(writer.nodes)
    graph.output.append(helper.make_tensor_value_info(SCORES, TensorProto.FLOAT, None))
    return SCORES


def _decider(
    producers: Mapping[str, onnx.NodeProto], computed: set[str], output: onnx.ValueInfoProto
) -> tuple[str, bool] | None:
    """The scores behind a class, and whether the lowest wins. None if `output` is no class."""
    name = output.name
    is_float = output.type.tensor_type.elem_type in FLOATS
    for _ in producers:  # A damaged graph may run in a circle.
        if (node := producers.get(name)) is None:
            return None
        moving = [each for each in node.input if each in computed]
        place = list(node.output).index(name)
        if len(moving) != 1:
            return None
        if node.op_type in ("ArgMax", "ArgMin"):
            return moving[0], node.op_type == "ArgMin"
        if node.op_type == "TopK" and place == 1:
            return moving[0], not attributes_of(node).get("largest", 1)
        if node.op_type.endswith("Classifier") and place == 0 and any(node.output[1:]):
            return node.output[1], False
        if node.op_type.startswith(("Greater", "Less")):
            return moving[0], node.op_type.startswith("Less") == (node.input[0] == moving[0])
        source = producers.get(moving[0])
        if node.op_type == "Round" and source is not None and source.op_type == "Sigmoid":
            return moving[0], False
        if node.op_type not in _MOVES and (is_float or node.op_type not in _RENAMES):
            return None
        name = moving[0]
    return None
