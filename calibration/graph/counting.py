"""Counting a graph's work from the shapes of its tensors. Unlike a timing, it never varies.

The unit is one multiply-add of a dense layer. The weights of other work are round figures for ONNX
Runtime on a CPU, which `benchmarks/scorers.py` holds against timings.
"""

import math
from collections.abc import Mapping

import onnx
from onnx import helper

from calibration.graph.analysis import ancestors
from guard.backends.onnx_runtime import open_session
from guard.tensors import Array

_A_NODE = 700_000  # To start one on cold caches, for a whole batch.
_A_VALUE = 10  # To read or write one, in a pass over a tensor.
_AN_INDEXED_VALUE = 250  # One at a time, for a MaxPool's winners.
_TRANSPOSED = 5.5  # A ConvTranspose has no fast kernel.
_CHANNELS_TOGETHER = 16  # A Conv with fewer takes as long.
_VIEWS = ("Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze")
_FUSED = ("BatchNormalization", "Relu")  # Into the layer before.


def count_work(graph: bytes, output: str, feed: Mapping[str, Array], batches: float) -> float:
    """To compute `output` for `feed`, which is that share of a batch. It may have more inputs."""
    model = onnx.load_model_from_string(graph)
    nodes = ancestors(model.graph, [output])
    varying = set(feed)
    counted = []
    for node in nodes:
        if not varying.isdisjoint(node.input):
            varying.update(node.output)
            counted.append(node)
    shapes = _shapes(model, {n for node in counted for n in (*node.input, node.output[0])}, feed)
    working = [node for node in counted if node.op_type not in _VIEWS + _FUSED]
    return sum(_work(node, shapes) + batches * _A_NODE for node in working)


def _work(node: onnx.NodeProto, shapes: Mapping[str, list[int]]) -> float:
    inputs = [shapes[name] for name in node.input if name]
    read = math.prod(inputs[0])
    written = math.prod(shapes[node.output[0]])
    if node.op_type == "Conv":
        channels, *kernel = inputs[1]
        return written * (_A_VALUE + math.prod(kernel) * max(1, _CHANNELS_TOGETHER / channels))
    if node.op_type == "ConvTranspose":
        return written * _A_VALUE + _TRANSPOSED * read * math.prod(inputs[1][1:])
    if node.op_type in ("Gemm", "MatMul"):
        return written * (_A_VALUE + inputs[0][-1])
    is_indexed = node.op_type == "ScatterElements" or (
        node.op_type == "MaxPool" and node.output[1:]
    )
    return max(read, written) * (_AN_INDEXED_VALUE if is_indexed else _A_VALUE)


def _shapes(
    model: onnx.ModelProto, names: set[str], feed: Mapping[str, Array]
) -> dict[str, list[int]]:
    """It turns `model` into a graph of those shapes, and runs that."""
    graph = model.graph
    shapes = {each.name: list(each.dims) for each in graph.initializer}
    outputs = {name: f"{name}/counted" for name in sorted(names - {"", *shapes})}
    graph.node.extend(helper.make_node("Shape", [name], [shape]) for name, shape in outputs.items())
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=shape) for shape in outputs.values())
    session = open_session(model.SerializeToString(), threads=1)
    found = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    return shapes | {name: shape.tolist() for name, shape in zip(outputs, found, strict=True)}
