"""What a scorer can read inside a model, and the copy of the model that returns it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import onnx
import onnx_ir as ir

from calibration.graph.analysis import (
    VIEWS,
    Graph,
    attributes_of,
    names,
    operator_errors,
    reads,
    reads_values,
)
from calibration.graph.batching import BatchedModel
from calibration.graph.lower import BACKWARD_PREFIX, BEFORE_ROUNDING
from calibration.graph.precision import agree, precision_of
from calibration.graph.writer import NodeWriter
from calibration.memory import stop_if_out_of_memory
from guard.detection.scorers import FEATURES_TENSOR
from guard.errors import GuardError, quote
from guard.tensors import Array

MAX_FEATURES = 8192
_WEIGHTED = ("Gemm", "MatMul", "Conv")
_MOST_LAYERS = 8
_MOST_CHANNELS = 1024
_MOST_DENSE_UNITS = 256  # Nothing pools them, so each adds to the head's work.
_MOST_ACTIVATIONS = 1 << 20  # Of a row. More would leave a batch room for only a few rows.
_ONE_SIDED = 0.1  # An activation function's least value, over its greatest.
_MASK_STEEPNESS = 10


def mask_slope(activations: Array) -> float:
    """The factor that turns activations, once clipped to [0, 1], into a mask of active units.

    A step function in its place would let rounding, and so the batch, change a score.
    """
    return _MASK_STEEPNESS / max(float(np.abs(activations).mean()), 1e-12)


class Layer(NamedTuple):
    """An inner tensor, and how it is pooled to one number for each channel."""

    tensor: str
    pooling: Literal["mean", "active fraction", "sharpness", "none"]
    tokens: int = 0  # This and the slope are for the fraction of tokens at which a unit is active.
    mask_slope: float = 0


@dataclass(frozen=True)
class Features:
    """A scorer's features: the `width` values of one tensor, and then the pooled `layers`."""

    tensor: str
    width: int
    layers: tuple[Layer, ...] = ()
    is_flat: bool = False  # The tensor is known to have the shape [rows, width].
    # Where the tensor is the model's input: each value's spread, and what stands for a missing one.
    spread: tuple[float, ...] = ()
    fill: tuple[float, ...] = ()

    def without_layers(self) -> Self:
        return replace(self, layers=())


@dataclass(frozen=True)
class LastLayer:
    """A model's last layer with weights, whose input is the penultimate features."""

    input: str
    weight: Array | None  # [outputs, features], where the layer is a plain product.
    follows_relu: bool


def find_last_layer(model: BatchedModel) -> LastLayer | None:
    """Find the last layer with weights. Returns None if there is none, or it is the only one."""
    graph, name = Graph.of(model.proto), model.spec.logits_tensor
    varying = graph.varying()
    name = BEFORE_ROUNDING if BEFORE_ROUNDING in varying else name
    while (node := graph.producer(name)) and len(read := varying & {*reads_values(node)}) == 1:
        (name,) = read
        if node.op_type in _WEIGHTED:
            source = _behind_views(graph, name)
            if source is None:
                return None if name in graph.inputs else LastLayer(name, None, False)
            return LastLayer(name, _weight(graph, node, varying), source.op_type == "Relu")
    return None


def find_features(
    model: BatchedModel, choice: str, last: LastLayer | None, sample: Array, with_layers: bool
) -> Features | None:
    """Choose the inner tensors that a learned scorer reads, or None for the logits alone.

    `choice` is auto, none or a tensor's name. Auto takes the input of the `last` layer, and
    `with_layers` adds up to eight earlier ones. `sample` is a batch for the model.
    """
    if choice == "none":
        return None
    graph = Graph.of(model.proto)
    if choice != "auto":
        try:
            return Features(choice, _width(model, graph, choice, sample))
        except GuardError as error:
            example = "" if last is None else f", such as {quote(last.input)}"
            raise GuardError(
                f"--features is {quote(choice)}, but {error}; give auto, none, or the name of a "
                f"tensor with at most {MAX_FEATURES:,} values a row{example}"
            ) from error
    if last is None:
        return None
    candidates = _layer_inputs(graph, model.spec.logits_tensor) if with_layers else {}
    try:
        found = _by_rows(model, [last.input, *candidates], sample)
    except GuardError as error:
        stop_if_out_of_memory(error)
        return None  # The logits alone will do.
    if last.input not in found or (row := found.pop(last.input)[0]).size > MAX_FEATURES:
        return None
    layers = [layer for name in found if (layer := _layer(name, candidates[name], found[name]))]
    chosen = np.unique(np.linspace(0, len(layers) - 1, _MOST_LAYERS).round().astype(int))
    some = tuple(layers[n] for n in chosen) if layers else ()
    return Features(last.input, row.size, some, is_flat=row.ndim == 1)


def input_as_features(model: BatchedModel, rows: Array, gaps: bool) -> Features | None:
    """Use the input itself as the features, for a model without layers, such as trees.

    The batch `rows` gives each value's spread, and with `gaps`, the mean that fills in for a
    missing value. Returns None if a row is too wide.
    """
    if rows[0].size > MAX_FEATURES:
        return None
    known = np.ma.masked_invalid(rows.reshape(len(rows), -1))
    spread = known.std(axis=0, dtype=np.float64).filled(0)
    return Features(
        model.spec.input.name,
        len(spread),
        spread=tuple(np.where(spread > 0, spread, 1).tolist()),
        fill=tuple(known.mean(axis=0).filled(0).tolist()) if gaps else (),
    )


def _by_rows(model: BatchedModel, tensors: Iterable[str], sample: Array) -> dict[str, Array]:
    """The values on a row or two of each of the `tensors` that has the shape [rows, ...]."""
    size, name = model.spec.fixed_batch, model.spec.input.name
    graph, tensors = Graph.of(model.proto), list(dict.fromkeys(tensors))

    try:
        function = graph.function({name: sample}, tensors)
        together, first, second = (
            function({name: np.resize(rows, (size or len(rows), *rows.shape[1:]))})
            for rows in (sample[:3], sample[:1], sample[1:2])
        )
    except operator_errors() as error:
        raise GuardError(f"ONNX Runtime cannot return it ({error})") from error
    precision = precision_of(graph)
    return {
        each: values[:2]
        for each in tensors
        if isinstance(values := together[each], np.ndarray)
        and values.shape[:1] == (size or 3,)
        and agree(first[each][:1], values[:1], precision)
        and (size == 1 or agree(second[each][:1], values[1:2], precision))
    }


def reusable_activations(model: BatchedModel, backward: bytes, sample: Array) -> tuple[str, ...]:
    """The model's inner tensors that its backward graph reads after its own forward pass."""
    graph, served = Graph.of(onnx.load_model_from_string(backward)), Graph.of(model.proto)
    inner = served.varying() - {*served.inputs, *served.outputs}
    derivatives = (
        node for node in graph.computing() if names(node.outputs)[0].startswith(BACKWARD_PREFIX)
    )
    found = _by_rows(model, (n for node in derivatives for n in reads(node) if n in inner), sample)
    sizes = {name: values[0].size for name, values in found.items() if values.dtype == np.float32}
    return tuple(sizes) if sum(sizes.values()) <= _MOST_ACTIVATIONS else ()


def exposing(
    model: BatchedModel, features: Features | None, activations: Sequence[str] = ()
) -> onnx.ModelProto:
    """The model with more outputs: float32 [N, features], and some float32 inner tensors."""
    if features is None and not activations:
        return model.proto
    writer = NodeWriter(Graph.of(model.proto), f"{FEATURES_TENSOR}/")
    if features is not None:
        writer.declare(_write(writer, features), FEATURES_TENSOR)
    for name in activations:
        writer.graph.values[name].dtype = ir.DataType.FLOAT
    return writer.graph.proto([*writer.graph.outputs, *activations])


def features_beside_logits(model: BatchedModel, features: Features) -> BatchedModel:
    """A model whose logits are its features followed by its own logits, to differentiate both."""
    writer = NodeWriter(Graph.of(model.proto), f"{FEATURES_TENSOR}/")
    logits = writer.op("Flatten", writer.as_float(model.spec.logits_tensor))
    both = writer.op("Concat", _write(writer, features), logits, axis=1)
    spec = replace(model.spec, logits_tensor=writer.output(both, f"{FEATURES_TENSOR}/both"))
    return replace(model, proto=writer.graph.proto(), spec=spec)


def _write(writer: NodeWriter, features: Features) -> str:
    """Write the features in few nodes, and in operators that mean the same in every opset."""
    op = writer.op
    first = writer.as_float(features.tensor)
    if not (features.is_flat and features.layers):
        first = op("Flatten", first)
    if features.fill:  # NaN is greater than nothing.
        first = op("Where", op("Greater", first, np.array(-np.inf)), first, np.array(features.fill))
    if features.spread:
        first = op("Div", first, np.array(features.spread))

    by_pooling: dict[str, list[str]] = {}
    for layer in features.layers:
        pooled = writer.as_float(layer.tensor)
        if layer.pooling == "active fraction":
            mask = op("HardSigmoid", pooled, alpha=layer.mask_slope, beta=0.0)
            pooled = op("MatMul", np.full((1, layer.tokens), 1 / layer.tokens), mask)
        elif layer.pooling == "sharpness":
            pooled = op("GlobalAveragePool", op("Mul", pooled, pooled))
        elif layer.pooling == "mean":
            pooled = op("GlobalAveragePool", pooled)
        by_pooling.setdefault(layer.pooling, []).append(pooled)
    parts = [first]
    for pooling, alike in by_pooling.items():
        axis = 2 if pooling == "active fraction" else 1
        parts.append(op("Flatten", op("Concat", *alike, axis=axis) if alike[1:] else alike[0]))
    return op("Concat", *parts, axis=1) if parts[1:] else first


def _behind_views(graph: Graph, name: str) -> ir.Node | None:
    """The node that computes a tensor's values before any reshaping, or None for an input."""
    while (node := graph.producer(name)) and node.op_type in VIEWS:
        name = names(node.inputs)[0]
    return node


def _weight(graph: Graph, node: ir.Node, varying: set[str]) -> Array | None:
    """A layer's weight as [outputs, features], or None if it is no constant matrix."""
    name = names(node.inputs)[1]
    if name in varying or (weight := graph.constant(name)) is None or weight.ndim < 2:
        return None
    is_by_output = node.op_type == "Conv" or attributes_of(node).get("transB")
    return np.asarray(weight.reshape(len(weight), -1) if is_by_output else weight.T, np.float32)


def _layer_inputs(graph: Graph, logits: str) -> dict[str, str]:
    """The inner tensors that a layer multiplies, each with the operator: Softmax for attention."""
    varying, found = graph.varying(), {}
    for node in graph.computing([logits]):
        if node.op_type in _WEIGHTED:
            first, second = names(node.inputs)[:2]
            if (source := _behind_views(graph, first)) is None:
                continue
            if second not in varying:
                found[first] = node.op_type
            elif source.op_type == "Softmax":
                found[first] = source.op_type
    return found


def _layer(name: str, operator: str, values: Array) -> Layer | None:
    """Choose a tensor's pooling. Returns None if it is too wide, or says little of the gradient."""
    if operator == "Softmax":
        return Layer(name, "sharpness") if values.ndim == 4 else None
    if operator == "Conv":
        fits = values.ndim == 4 and values.shape[1] <= _MOST_CHANNELS
        return Layer(name, "mean") if fits else None
    if values.ndim == 2:
        return Layer(name, "none") if values.shape[1] <= _MOST_DENSE_UNITS else None
    is_activation = -values.min() <= _ONE_SIDED * values.max()
    if values.ndim == 3 and is_activation and values.shape[2] <= 4 * _MOST_CHANNELS:
        return Layer(name, "active fraction", values.shape[1], mask_slope(values))
    return None


def _width(model: BatchedModel, graph: Graph, name: str, sample: Array) -> int:
    """The number of values a row in the tensor `name`. Raises if it cannot serve as features."""
    if name not in graph.values or graph.producer(name) is None:
        raise GuardError("the model computes no such tensor")
    if name not in (found := _by_rows(model, [name], sample)):
        raise GuardError("that tensor does not have the shape [rows, ...]")
    if (width := math.prod(found[name].shape[1:])) > MAX_FEATURES:
        raise GuardError(f"that tensor has {width:,} values a row")
    return width
