"""What each output of a graph is: class scores, a decision, or neither."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import (
    COMPARISONS,
    FLOATS,
    MOVES,
    Graph,
    Tensors,
    attributes_of,
    names,
    reads_values,
)
from calibration.graph.head.order_preserving import (
    QUANTISERS,
    RISING,
    SATURATING,
    SOFTMAXES,
    behind_views,
    steps_behind,
)
from calibration.graph.writer import NodeWriter
from guard.detection.verdicts import PREFIX

ClassLabels: TypeAlias = tuple[int, ...] | tuple[str, ...]

SCORES = f"{PREFIX}scores"  # An output of the bundle's graph, where the model shows no scores.
_LABEL_ATTRIBUTES = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
_RANKING = ("ArgMax", "ArgMin", "TopK", "Hardmax")
_THRESHOLDS = COMPARISONS | {"Binarizer", "Sign", "Equal"}
_ROUNDINGS = ("Round", "Floor", "Ceil", "Cast", "QuantizeLinear")
_LEVELS = (*_ROUNDINGS, "Sign")
_AVERAGING = ("ReduceMean", "Mean", "Div")
# Parts of the names of operators that have weights.
_LAYERS = (
    *("MatMul", "Gemm", "Conv", "Einsum", "Attention", "RNN", "GRU", "LSTM", "Scan", "Loop"),
    *("Classifier", "Regressor", "TreeEnsemble"),
)
# What may stand between the scores and a decision. None of it can hide a narrow band from a probe.
_SAFE_TO_PROBE = (
    *(MOVES | RISING | SATURATING | SOFTMAXES | QUANTISERS),
    *("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Neg", "Abs", "Pow", "Reciprocal", "Min", "Max"),
    *("Clip", "Relu", "LeakyRelu", "HardSigmoid", "Cast", "Where", "TopK", "GatherElements"),
    *("Normalizer", "LpNormalization", "Scaler", "MatMul", "Gemm", "LinearRegressor"),
    *("ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean", "ReduceLogSumExp", "GlobalMaxPool"),
)


def as_tensors(graph: Graph) -> None:
    """Turn the maps and sequences of scores among a graph's outputs into tensors.

    The protocol has only tensors. A ZipMap gives [rows, classes], and a sequence of probabilities,
    as from MultiOutputClassifier, [rows, labels, classes]. Each keeps its name.
    """
    writer = NodeWriter(graph, f"{PREFIX}outputs/")
    has_floats = any(_holds_floats(graph.values[name]) for name in graph.outputs)
    for name in graph.outputs:
        if (node := graph.producer(behind_views(graph, name))) is None:
            continue
        if node.op_type == "ZipMap":
            writer.replace(name, names(node.inputs)[0])
        elif node.op_type == "SequenceConstruct" and not has_floats:
            joined = writer.op("Concat", *names(node.inputs), axis=1)
            writer.replace(name, writer.op("Reshape", joined, np.array([0, len(node.inputs), -1])))
        else:
            continue
        graph.values[name].type = ir.TensorType(ir.DataType.FLOAT)
        graph.values[name].shape = None


def declared_labels(graph: Graph) -> ClassLabels | None:
    """What a model from scikit-learn or the like calls its classes."""
    for node in sorted(graph.nodes, key=lambda node: node.op_type != "ZipMap"):
        for name in filter(node.attributes.__contains__, _LABEL_ATTRIBUTES):
            return tuple(node.attributes[name].value)
    return None


def score_outputs(graph: Graph, shown: Tensors) -> list[str]:
    """The outputs that may be class scores. `shown` has each output on some rows."""
    varying = graph.varying()
    decided = _decided(graph.computing(), varying)
    found = []
    for name in graph.outputs:
        source, value = graph.producer(behind_views(graph, name)), shown[name]
        op = source.op_type if source else ""
        if not isinstance(value, np.ndarray) or _is_confidence(graph, name, value):
            continue
        if _packed_numbers(graph, name, decided):
            continue
        if value.dtype.kind == "f":
            found += [] if name in decided and _is_label(graph, name, value, decided) else [name]
        elif value.dtype in (np.uint8, np.int8) and op.startswith("Q"):
            found.append(name)
    own = varying - _input_copies(graph)
    computed = [name for name in found if name in own]
    return computed or ([] if any(map(decided.__contains__, graph.outputs)) else found)


def expose_scores(graph: Graph, label: str) -> bool:
    """Add the scores behind `label` as the output `SCORES`. Returns whether there are any."""
    found = _deciders(graph, label)
    node = min(found, key=lambda node: not _ranks(node), default=None)
    if node is None:
        return False
    writer, varying = NodeWriter(graph, f"{SCORES}/"), graph.varying()
    op, operands = node.op_type, names(node.inputs)
    scores = next(name for name in operands if name in varying)
    if node.attributes.get_floats("prob_a"):  # An SVM does not decide by its probabilities.
        given = {name: each for name, each in node.attributes.items() if name[:5] != "prob_"}
        scores = writer.node(op, operands, given, 2, node.domain)[1]
    elif _is_classifier(node):
        scores = names(node.outputs)[1]
    elif op in COMPARISONS and varying.issuperset(operands):
        scores = writer.op("Sub", *operands)
    lowest_wins = op == "ArgMin" or (op == "TopK" and not attributes_of(node).get("largest", 1))
    if op in COMPARISONS:
        lowest_wins = op.startswith("Less") == (operands[0] in varying)
    if scores:
        writer.output(writer.op("Neg", scores) if lowest_wins else scores, SCORES)
    return bool(scores)


def are_related(graph: Graph, scores: str, name: str) -> bool:
    """Whether the output `name` follows from the scores, or from their weightless ancestors."""
    return name in graph.varying(_weightless_ancestors(graph, scores) - _input_copies(graph))


@dataclass(frozen=True)
class Dependents:
    """The outputs that a decision rule has to explain, and the nodes that decide for them."""

    labels: dict[str, str]  # Each tensor that a decision gives, and the output that shows it.
    numbers: list[str]  # The outputs that follow the scores smoothly.
    deciding: list[ir.Node]
    unread: dict[str, str]  # Each output that lies behind an operator which we do not read.

    @classmethod
    def of(cls, graph: Graph, scores: str, others: Iterable[str], chosen: str | None) -> Self:
        """Sort the outputs that depend on `scores` into labels, numbers and unreadable ones.

        `others` are the outputs that may be the scores of other decisions, and `chosen` is the
        output that the user named.
        """
        varying, core = graph.varying(), set(graph.ancestors([scores]))
        outputs = [name for name in graph.outputs if name != scores and name in varying]
        nodes = graph.computing(outputs)
        taken = set(outputs).union(*(reads_values(node) for node in nodes if node not in core))
        labelling = {node for node in core if _is_classifier(node) and _result(node) in taken}
        core -= labelling
        nodes = [node for node in nodes if node not in core]
        decided = _decided(nodes, varying)
        related = [name for name in outputs if name == chosen or are_related(graph, scores, name)]
        # A label that has no scores of its own may be theirs, or be the one that is acted on.
        if decided.isdisjoint(related) or (scores == SCORES and chosen is None):
            related += [
                name
                for name in outputs
                if name in decided.difference(related)
                and any(map(_has_weights, graph.ancestors([name])))
                and not any(are_related(graph, each, name) for each in others)
            ]
        labels: dict[str, str] = {}
        unread: dict[str, str] = {}
        deciding: dict[ir.Node, None] = {}
        undecided = varying - decided
        for name in related:
            own = [node for node in graph.computing([name]) if node not in core]
            deciders = [node for node in own if _decides(node, undecided)]
            deciding |= dict.fromkeys(deciders)
            labels |= dict.fromkeys(_labels(graph, name, own, deciders, decided), name)
            for node in graph.ancestors(each for n in deciders for each in reads_values(n)):
                is_smooth = decided.isdisjoint(names(node.outputs))
                if node in own and is_smooth and node.op_type not in _SAFE_TO_PROBE:
                    unread[name] = node.op_type
            is_tensor = isinstance(graph.values[name].type, ir.TensorType)
            if is_tensor and name not in decided and not _holds_floats(graph.values[name]):
                unread[name] = own[-1].op_type if own else "Identity"
            for node in deciders:
                if node.op_type == "Equal" and not varying.issuperset(names(node.inputs)):
                    unread[name] = node.op_type
        smooth = (name for name in related if name not in decided)
        numbers = [n for name in smooth for n in _packed_numbers(graph, name, decided) or [name]]
        return cls(labels, numbers, list(deciding), unread)

    @property
    def watched(self) -> list[str]:
        """The tensors to bisect, since an output may change whenever one of them does."""
        return list(dict.fromkeys([*self.labels, *map(_result, self.deciding)]))

    @property
    def has_thresholds(self) -> bool:
        return not all(map(_ranks, self.deciding))

    @property
    def rankings(self) -> list[str]:
        """The indices that each TopK gives."""
        return [_result(node) for node in self.deciding if node.op_type == "TopK"]

    @property
    def is_one_vs_one(self) -> bool:
        """Whether an SVM's label counts the wins of each class over each other one."""
        return any(map(one_vs_one_classes, self.deciding))


def one_vs_one_classes(node: ir.Node) -> int:
    """The number of classes of an SVM that scores each pair of them, and 0 for any other node."""
    is_svm = node.op_type == "SVMClassifier" and not node.attributes.get_floats("prob_a")
    return len(node.attributes.get_ints("vectors_per_class", ())) if is_svm else 0


def _labels(
    graph: Graph, output: str, nodes: list[ir.Node], deciders: list[ir.Node], decided: set[str]
) -> Iterator[str]:
    """The tensors on the way to an output that must follow from the decision."""
    yield from (_result(node) for node in deciders if node.op_type in _ROUNDINGS)
    if output in decided:
        yield output
        return
    for node in nodes:  # Such as the class whose probability is picked.
        if decided.isdisjoint(names(node.outputs)):
            yield from decided.intersection(reads_values(node))
    last = graph.producer(behind_views(graph, output))
    if last in deciders:  # Sorted scores.
        yield _result(last)


def _decided(nodes: Iterable[ir.Node], varying: set[str]) -> set[str]:
    """The tensors that these nodes compute from decisions alone."""
    decided: set[str] = set()
    for node in nodes:
        if varying.intersection(reads_values(node)) <= decided and not _has_weights(node):
            decided.update(names(node.outputs))
        elif _decides(node, varying):
            decided.add(_result(node))
    return decided - {""}


def _decides(node: ir.Node, smooth: set[str]) -> bool:
    """Whether a node makes a discrete value, such as a class, out of `smooth` tensors."""
    if node.op_type == "Cast" and node.attributes.get_int("to") in FLOATS:
        return False
    is_kind = _ranks(node) or node.op_type in _THRESHOLDS or node.op_type in _ROUNDINGS
    return is_kind and not smooth.isdisjoint(reads_values(node))


def _deciders(graph: Graph, name: str, direct: bool = False) -> list[ir.Node]:
    """The last nodes before a tensor that make a discrete value.

    With `direct`, a node counts only if the tensor just renames its one decision.
    """
    varying, copies = graph.varying(), _input_copies(graph)
    undecided = varying - _decided(graph.computing(), varying)
    found, waiting, seen = [], [name], set()
    while waiting:
        name = waiting.pop()
        if name in seen or name in copies or (node := graph.producer(name)) is None:
            continue
        seen.add(name)
        moving = [each for each in reads_values(node) if each in varying]
        decides = _ranks(node) or _decides(node, undecided)
        if node.op_type == "TopK" or (name == _result(node) and decides):
            rounds = node.op_type == "Round" and steps_behind(graph, moving[0])
            is_level = node.op_type in _LEVELS and not rounds
            found += [] if direct and is_level else [node]
        elif not _has_weights(node) and not (direct and len(moving) > 1):
            waiting += moving
    return found


def _is_confidence(graph: Graph, name: str, value: np.ndarray) -> bool:
    """Whether an output holds the highest probability or the highest scores, of whichever class."""
    steps = steps_behind(graph, name)
    node = graph.producer(steps[-1].source if steps else name)
    if node is None or node.op_type != "ReduceMax":
        return node is not None and node.op_type == "TopK"
    behind = steps_behind(graph, names(node.inputs)[0])
    return value.size == len(value) and any(step.node.op_type in SOFTMAXES for step in behind)


def _is_label(graph: Graph, name: str, value: np.ndarray, decided: set[str]) -> bool:
    """Whether floats that follow from decisions alone are a label, and no scores in steps."""
    if ((value > 0) & (value < 1)).any() and ((value >= 0) & (value <= 1)).all():
        return False  # A table of probabilities, as in an isotonic map.
    if _deciders(graph, name, direct=True):
        return True
    own = (node for node in graph.computing([name]) if not decided.isdisjoint(names(node.outputs)))
    if any(node.op_type in _AVERAGING for node in own):
        return False  # A share of votes.
    return (value.size == len(value) and not (value % 1).any()) or _follows_from_a_decision(
        graph, name
    )


def _follows_from_a_decision(graph: Graph, name: str) -> bool:
    """Whether a tensor follows from rankings and thresholds of the same scores, as votes do not."""
    found = _deciders(graph, name)
    if not found or any(node.op_type in _LEVELS for node in found):
        return False
    shared = set.intersection(*(_weightless_ancestors(graph, _result(node)) for node in found))
    return any(node and _has_weights(node) for node in map(graph.producer, shared))


def _packed_numbers(graph: Graph, name: str, decided: set[str]) -> list[str]:
    """The numbers that a tensor packs beside a decision, as in [class, confidence]."""
    node = graph.producer(behind_views(graph, name))
    if node is None or node.op_type != "Concat":
        return []
    varying = graph.varying()
    parts = [part for part in names(node.inputs) if part in varying]
    has_class = any(part in decided and _follows_from_a_decision(graph, part) for part in parts)
    return [part for part in parts if part not in decided] if has_class else []


def _weightless_ancestors(graph: Graph, name: str) -> set[str]:
    """A tensor, and the tensors from which it follows without passing a layer with weights."""
    family = {name}
    for node in reversed(graph.computing([name])):
        if not family.isdisjoint(names(node.outputs)):
            family.update(names(node.outputs) if _has_weights(node) else reads_values(node))
    return family & graph.varying()


def _input_copies(graph: Graph) -> set[str]:
    """The tensors that only repeat an input, or a part of it."""
    copies = set(graph.inputs)
    varying = graph.varying()
    for node in graph.computing():
        is_ours = all(name.startswith(f"{PREFIX}inputs/") for name in names(node.outputs))
        repeats = is_ours or node.op_type in MOVES | {"Cast"}
        if repeats and varying.intersection(reads_values(node)) <= copies:
            copies.update(names(node.outputs))
    return copies


def _result(node: ir.Node) -> str:
    """The output of a node that holds its decision."""
    return names(node.outputs)[node.op_type == "TopK"]


def _ranks(node: ir.Node) -> bool:
    return node.op_type in _RANKING or _is_classifier(node)


def _is_classifier(node: ir.Node) -> bool:
    return node.op_type.endswith("Classifier")


def _has_weights(node: ir.Node) -> bool:
    return any(part in node.op_type for part in _LAYERS)


def _holds_floats(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in FLOATS
