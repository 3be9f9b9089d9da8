"""Counting a graph's work from the shapes of its tensors. Unlike a timing, it never varies.

The unit is one multiply-add of a dense layer. The weights of other work are round figures for ONNX
Runtime on a CPU, which `benchmarks/scorers.py` holds against timings.
"""

import math
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from calibration.graph.analysis import VIEWS, Graph, Tensors, names, reads
from calibration.graph.writer import NodeWriter

_A_NODE = 700_000  # To start one on cold caches, for a whole batch.
_A_VALUE = 10  # To read or write one, in a pass over a tensor.
_AN_INDEXED_VALUE = 250  # One at a time, for a MaxPool's winners.
_TRANSPOSED = 5.5  # A ConvTranspose has no fast kernel.
_CHANNELS_TOGETHER = 16  # A Conv with fewer takes as long.
_FREE = VIEWS | {"Shape", "Size", "BatchNormalization", "Relu"}  # The last two are fused.


def count_work(content: bytes, output: str, feed: Tensors, batches: float) -> float:
    """To compute `output` for `feed`, which is that share of a batch. It may have more inputs."""
    graph = Graph.of(onnx.load_model_from_string(content))
    varying = set(feed)
    nodes = []
    for node in graph.ancestors([output]):  # Work on shapes counts too.
        if not varying.isdisjoint(reads(node)):
            varying.update(filter(None, names(node.outputs)))
            nodes += [node] if node.op_type not in _FREE else []
    writer = NodeWriter(graph, "counted/")
    touched = {name for node in nodes for name in (*reads(node), names(node.outputs)[0])}
    asked = {name: writer.op("Shape", name) for name in sorted(touched)}
    found = graph.function(feed, asked.values())(feed)
    shapes = {name: found[shape].tolist() for name, shape in asked.items()}
    return sum(_work(node, shapes) + batches * _A_NODE for node in nodes)


def _work(node: ir.Node, shapes: Mapping[str, list[int]]) -> float:
    inputs = [shapes[name] for name in names(node.inputs) if name]
    read = math.prod(inputs[0])
    written = math.prod(shapes[names(node.outputs)[0]])
    if node.op_type == "Conv":
        channels, *kernel = inputs[1]
        return written * (_A_VALUE + math.prod(kernel) * max(1, _CHANNELS_TOGETHER / channels))
    if node.op_type == "ConvTranspose":
        return written * _A_VALUE + _TRANSPOSED * read * math.prod(inputs[1][1:])
    if node.op_type in ("Gemm", "MatMul"):
        return written * (_A_VALUE + inputs[0][-1])
    is_indexed = node.op_type == "ScatterElements" or (
        node.op_type == "MaxPool" and node.outputs[1:]
    )
    return max(read, written) * (_AN_INDEXED_VALUE if is_indexed else _A_VALUE)
