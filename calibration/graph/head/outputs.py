"""Finding a graph's class scores, and the logits behind them: probabilities hide the margin."""

import copy
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from calibration.graph.encoder.inputs import FLOATS
from calibration.graph.ops.registry import attributes_of
from calibration.graph.writer import NodeWriter
from guard.bundle.manifest import Activation
from guard.detection.probes import LEAST_LEAD, LOSERS_SHARE, duels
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


def stack_sequences(graph: onnx.GraphProto) -> None:
    """Nor has it sequences. Where one holds the scores, it becomes [rows, labels, classes]."""
    if any(output.type.tensor_type.elem_type in FLOATS for output in graph.output):
        return
    outputs = {output.name: output for output in graph.output}
    for node in [each for each in graph.node if each.op_type == "SequenceConstruct"]:
        name = node.output[0]
        if name in outputs:
            writer = NodeWriter(f"{PREFIX}{name}/")
            node.op_type = "Concat"
            node.attribute.append(helper.make_attribute("axis", 1))
            node.output[0] = f"{PREFIX}{name}/flat"
            writer.op("Reshape", node.output[0], np.array([0, len(node.input), -1]))
            writer.nodes[-1].output[0] = name
            graph.node.extend(writer.nodes)
            graph.initializer.extend(writer.constants)
            outputs[name].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))


def check_output_names(graph: onnx.GraphProto) -> None:
    for output in graph.output:
        if output.name.startswith(PREFIX):
            raise GuardError(
                f"the model has an output {quote(output.name)}, but names that start with "
                f"{PREFIX} are the guard's; rename it"
            )


def choose_output(graph: onnx.GraphProto, name: str | None) -> str:
    """The one that ranks the classes."""
    floats = [o.name for o in graph.output if o.type.tensor_type.elem_type in FLOATS]
    if not floats:
        raise GuardError(
            "the model has no floating-point output, nor a class that it picks by scores; export "
            "it with its class scores"
        )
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
    if node.op_type == "LinearClassifier" and _has_one_row(node) and transform != "PROBIT":
        activation = "sigmoid_pair" if transform == "LOGISTIC" else "pair"
        logits = writer.op("Gather", _untransformed(writer, node), np.array([1]), axis=1)
    elif node.op_type == "LinearClassifier" and transform in ("SOFTMAX", "LOGISTIC"):
        activation = "softmax" if transform == "SOFTMAX" else "sigmoid"
        if normalised and activation == "sigmoid":
            return "none", scores  # No client could undo that, so `expose_log` takes over.
        logits = _untransformed(writer, node)
    elif normalised and activation != "softmax":
        return "none", scores
    elif node.op_type == "QLinearSoftmax":
        activation, logits = "softmax", writer.op("DequantizeLinear", *node.input[:3])
    elif node.op_type == "SVMClassifier" and (classes := _duelling_classes(node)) > 2:
        activation, logits = "one_vs_one", _from_duels(writer, node.output[1], classes)
    elif node.op_type == "SVMClassifier" and classes == 2:  # Its own label gets the lower score.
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


def expose_probabilities(
    graph: onnx.GraphProto, scores: str, pairs: bool, as_logits: bool
) -> Activation:
    """For the probability of class 1 or of each label, perhaps in `pairs` with its complement."""
    writer = NodeWriter(f"{LOGITS}/")
    op = writer.op
    shares = op("Cast", scores, to=TensorProto.FLOAT)
    shares = op("Gather", shares, np.array(1), axis=2) if pairs else op("Flatten", shares)
    rest = op("Sub", np.array(1.0), shares)
    if as_logits:
        logs = op("Log", op("Max", shares, np.array(_LEAST_PROBABILITY)))
        rest = op("Log", op("Max", rest, np.array(np.finfo(np.float32).epsneg)))
        _add_output(graph, writer, op("Sub", logs, rest))
        return "sigmoid_pair" if pairs else "sigmoid"
    _add_output(graph, writer, shares if pairs else op("Concat", rest, shares, axis=1))
    return "pair" if pairs else "probability"


def _source(producers: Mapping[str, onnx.NodeProto], name: str) -> onnx.NodeProto | None:
    """The last node on the way to `name` that computes anything."""
    for _ in producers:  # A damaged graph may run in a circle.
        node = producers.get(name)
        if node is None or node.op_type not in _KEEPS_ORDER or not node.input:
            return node
        name = node.input[0]
    return None


def _duelling_classes(svm: onnx.NodeProto) -> int:
    """Without probabilities, it gives a score for each pair of that many classes."""
    attributes = attributes_of(svm)
    return 0 if attributes.get("prob_a") else len(attributes.get("vectors_per_class", ()))


def _from_duels(writer: NodeWriter, scores: str, classes: int) -> str:
    """As `guard.detection.probes` recovers them."""
    op, leads = writer.op, duels(classes)
    sides = leads.sum(axis=0)
    won = op("Cast", op("Greater", scores, np.array(0.0)), to=TensorProto.FLOAT)
    wins = op("Add", op("MatMul", won, sides), (sides < 0).sum(axis=0).astype(float))
    factor = op("Mul", op("Hardmax", wins), np.array(1 + LOSERS_SHARE))
    closest = op("Abs", op("Min", *(op("MatMul", scores, lead) for lead in leads)))
    closest = op("Add", closest, np.array(LEAST_LEAD))
    return op("Mul", closest, op("Sub", factor, np.array(LOSERS_SHARE)))


def _has_one_row(classifier: onnx.NodeProto) -> bool:
    """For two classes. Its scores are then 1 - z and z, though its label is whether z > 0."""
    attributes = attributes_of(classifier)
    labels = [label for name in _LABEL_ATTRIBUTES for label in attributes.get(name, ())]
    return len(labels) == 2 and len(attributes.get("intercepts", ())) == 1


def _untransformed(writer: NodeWriter, classifier: onnx.NodeProto) -> str:
    node = copy.deepcopy(classifier)
    node.name, node.output[:] = "", [f"{LOGITS}/label", f"{LOGITS}/scores"]
    for transform in (each for each in node.attribute if each.name == "post_transform"):
        transform.s = b"NONE"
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
