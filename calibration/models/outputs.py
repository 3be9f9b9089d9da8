"""Finding a graph's class scores, and the logits behind them: probabilities hide the margin."""

import copy
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from calibration.models.inputs import FLOATS
from calibration.models.operators.registry import attributes_of
from calibration.models.writer import NodeWriter
from guard.bundle.manifest import Activation
from guard.detection.verdicts import PREFIX
from guard.errors import GuardError, quote

ClassLabels: TypeAlias = tuple[int, ...] | tuple[str, ...]

LOGITS = f"{PREFIX}logits"
_ACTIVATIONS: dict[str, Activation] = {
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "Sigmoid": "sigmoid",
}
_KEEPS_ORDER = (
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze"),
    *("QuantizeLinear", "DequantizeLinear"),
)
_LABEL_ATTRIBUTES = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
_LEAST_PROBABILITY = 1e-37


def class_labels(graph: onnx.GraphProto) -> ClassLabels | None:
    """What a model from scikit-learn or the like calls its classes."""
    for node in sorted(graph.node, key=lambda node: node.op_type != "ZipMap"):
        for attribute in node.attribute:
            if attribute.name in _LABEL_ATTRIBUTES:
                names = tuple(text.decode(errors="replace") for text in attribute.strings)
                return names or tuple(attribute.ints)
    return None


def unzip_maps(graph: onnx.GraphProto) -> None:
    """The protocol has no maps, so a ZipMap's output becomes the tensor [rows, classes] in it."""
    for node in graph.node:
        if node.op_type == "ZipMap":
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
            for output in graph.output:
                if output.name in node.output:
                    output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))


def choose_output(graph: onnx.GraphProto, name: str | None) -> str:
    """The one that ranks the classes."""
    for output in graph.output:
        if output.name.startswith(PREFIX):
            raise GuardError(
                f"the model has an output {quote(output.name)}, but names that start with "
                f"{PREFIX} are the guard's; rename it"
            )
    floats = [o.name for o in graph.output if o.type.tensor_type.elem_type in FLOATS]
    if not floats:
        raise GuardError("the model has no floating-point output; export it with its class scores")
    if name is not None and name not in floats:
        raise GuardError(f"--output is {quote(name)}; give one of {quote(floats)}")
    if name is None and len(floats) > 1:
        raise GuardError(
            f"the model has the floating-point outputs {quote(floats)}; "
            "choose the one with the class scores with --output"
        )
    return name or floats[0]


def expose_logits(graph: onnx.GraphProto, scores: str) -> tuple[Activation, str]:
    """Add an output before a final activation, if there is one."""
    producers = {name: node for node in graph.node for name in node.output}
    node, writer = _source(producers, scores), NodeWriter(f"{LOGITS}/")
    normalised = node is not None and node.op_type == "Normalizer"
    if node is not None and normalised:
        node = (
            _source(producers, node.input[0]) if attributes_of(node).get("norm") == "L1" else None
        )
    if node is None or not node.input:
        return "none", scores

    transform, logits = attributes_of(node).get("post_transform"), node.input[0]
    activation = _ACTIVATIONS.get(node.op_type)
    if node.op_type == "LinearClassifier" and transform in ("SOFTMAX", "LOGISTIC"):
        activation = "softmax" if transform == "SOFTMAX" else "sigmoid"
        if normalised and activation == "sigmoid":
            return "none", scores  # No client could undo that, so `expose_log` takes over.
        logits = _untransformed(writer, node)
    elif normalised and activation != "softmax":
        return "none", scores
    elif node.op_type == "QLinearSoftmax":
        activation, logits = "softmax", writer.op("DequantizeLinear", *node.input[:3])
    elif node.op_type == "SVMClassifier" and _is_reversed(node):
        activation, logits = "negation", writer.op("Neg", node.output[1])
    elif node.op_type == "Concat" and (sigmoid := _paired_sigmoid(graph, producers, node)):
        activation, logits = "sigmoid_pair", sigmoid.input[0]
    if activation is None:
        return "none", scores
    _add_output(graph, writer, logits)
    return activation, LOGITS


def expose_log(graph: onnx.GraphProto, scores: str) -> None:
    """For probabilities that came about in any other way. Their logs are logits."""
    writer = NodeWriter(f"{LOGITS}/")
    node = _source({name: node for node in graph.node for name in node.output}, scores)
    if node is not None and node.op_type == "Exp":
        _add_output(graph, writer, node.input[0])
        return
    shares = writer.op("Cast", scores, to=TensorProto.FLOAT)
    _add_output(
        graph, writer, writer.op("Log", writer.op("Max", shares, np.array(_LEAST_PROBABILITY)))
    )


def _source(producers: Mapping[str, onnx.NodeProto], name: str) -> onnx.NodeProto | None:
    """The last node on the way to `name` that computes anything."""
    for _ in producers:  # A damaged graph may run in a circle.
        node = producers.get(name)
        if node is None or node.op_type not in _KEEPS_ORDER or not node.input:
            return node
        name = node.input[0]
    return None


def _is_reversed(svm: onnx.NodeProto) -> bool:
    """With two classes and no probabilities, it gives its own label the lower score."""
    attributes = attributes_of(svm)
    return len(attributes.get("vectors_per_class", ())) == 2 and not attributes.get("prob_a")


def _untransformed(writer: NodeWriter, classifier: onnx.NodeProto) -> str:
    node = copy.deepcopy(classifier)
    node.name, node.output[:] = "", [f"{LOGITS}/label", f"{LOGITS}/scores"]
    next(each for each in node.attribute if each.name == "post_transform").s = b"NONE"
    writer.nodes.append(node)
    return str(node.output[1])


def _paired_sigmoid(
    graph: onnx.GraphProto, producers: Mapping[str, onnx.NodeProto], concat: onnx.NodeProto
) -> onnx.NodeProto | None:
    """The Sigmoid behind the two columns 1 - p and p."""
    if len(concat.input) != 2:
        return None
    rest, sigmoid = (_source(producers, name) for name in concat.input)
    if rest is None or sigmoid is None or (rest.op_type, sigmoid.op_type) != ("Sub", "Sigmoid"):
        return None
    stored = {tensor.name: tensor for tensor in graph.initializer}
    one = stored.get(rest.input[0])
    is_one = one is not None and (numpy_helper.to_array(one) == 1).all()
    return sigmoid if is_one and _source(producers, rest.input[1]) == sigmoid else None


def _add_output(graph: onnx.GraphProto, writer: NodeWriter, logits: str) -> None:
    graph.node.extend(writer.nodes)
    graph.initializer.extend(writer.constants)
    graph.node.append(helper.make_node("Cast", [logits], [LOGITS], to=TensorProto.FLOAT))
    graph.output.append(helper.make_tensor_value_info(LOGITS, TensorProto.FLOAT, None))
