"""A cost model that estimates a graph's work from the shapes of its tensors.

Unlike a timing, the estimate never varies. Its unit is one multiply-add of a dense layer. The
weights of other work are round figures for ONNX Runtime on a CPU, which `benchmarks/scorers.py`
compares with timings.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import onnx
import onnx_ir as ir

from calibration.graph.analysis import VIEWS, Graph, Tensors, attributes_of, names, reads
from calibration.graph.writer import NodeWriter

_A_RUN = 800_000
_A_NODE = 50_000  # To start one, for a whole batch.
_A_MATRIX = 20_000  # To start one product of a stack, as in attention or a ConvTranspose's groups.
_A_VALUE = 15  # To read or write one, in a pass over a tensor.
_A_POOLED_VALUE = 3
_A_PASSED_VALUE = 20  # To hand one to a graph.
_A_RETURNED_VALUE = 40  # To put one in plain layout, in memory that the pass cannot reuse.
_AN_INDEXED_VALUE = 200  # One at a time, as for a MaxPool's winners.
_CONVOLVED = {True: 0.7, False: 1.4}  # By whether a Conv reads whole blocks of channels.
_TRANSPOSED = 2.2  # A ConvTranspose has no fast kernel.
_CHANNELS_TOGETHER = 16  # A Conv with fewer takes as long.
_FREE = VIEWS | {"Shape", "Size", "Cast", "BatchNormalization", "Relu"}  # These are fused.


@dataclass(frozen=True)
class Count:
    """A graph's work in multiply-adds: a part for each row, and a fixed part for each run."""

    per_row: float = 0
    per_run: float = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(self.per_row + other.per_row, self.per_run + other.per_run)

    def of(self, rows: float) -> float:
        """The work of one run on that many rows."""
        return self.per_run + rows * self.per_row


def count_work(content: bytes, outputs: Collection[str], feed: Tensors) -> Count:
    """Estimate the work of computing `outputs` of a serialised model.

    `feed` is a sample batch, which may hold tensors that the model does not read.
    """
    graph = Graph.of(onnx.load_model_from_string(content))
    varying = set(feed)
    nodes = []
    for node in graph.ancestors(outputs):  # Work on shapes counts too.
        if not varying.isdisjoint(reads(node)):
            varying.update(filter(None, names(node.outputs)))
            nodes += [node] if node.op_type not in _FREE else []
    writer = NodeWriter(graph, "counted/")
    touched = {name for node in nodes for name in (*reads(node), names(node.outputs)[0])}
    asked = {name: writer.op("Shape", name) for name in sorted(touched.union(outputs))}
    found = graph.function(feed, asked.values())(feed)
    shapes = {name: found[shape].tolist() for name, shape in asked.items()}

    def values(tensors: Collection[str]) -> int:
        return sum(math.prod(shapes[name]) for name in tensors)

    work = sum(_work(node, shapes) for node in nodes)
    work += _A_PASSED_VALUE * values(touched.intersection(feed))
    work += _A_RETURNED_VALUE * values(set(outputs))
    rows = len(next(iter(feed.values())))
    return Count(work / rows, _A_RUN + _A_NODE * len(nodes))


def _work(node: ir.Node, shapes: Mapping[str, list[int]]) -> float:
    inputs = [shapes[name] for name in names(node.inputs) if name]
    read = math.prod(inputs[0])
    written = math.prod(shapes[names(node.outputs)[0]])
    if node.op_type == "Conv":
        channels, *kernel = inputs[1]
        products = math.prod(kernel) * max(1, _CHANNELS_TOGETHER / channels)
        return written * (_A_VALUE + products * _CONVOLVED[inputs[0][1] >= _CHANNELS_TOGETHER])
    if node.op_type == "ConvTranspose":
        work = written * _A_VALUE + _TRANSPOSED * read * math.prod(inputs[1][1:])
        groups: int = attributes_of(node).get("group", 1)
        return work + inputs[0][0] * (groups - 1) * _A_MATRIX
    if node.op_type in ("Gemm", "MatMul"):
        matrices = math.prod(shapes[names(node.outputs)[0]][:-2]) if inputs[1][2:] else 0
        return written * (_A_VALUE + inputs[0][-1]) + matrices * _A_MATRIX
    if node.op_type in ("GlobalAveragePool", "MaxPool") and not node.outputs[1:]:
        return read * _A_POOLED_VALUE
    if node.op_type in ("Gather", "Slice"):
        return written * _A_VALUE
    is_indexed = node.op_type in ("MaxPool", "ScatterElements", "TopK")
    return max(read, written) * (_AN_INDEXED_VALUE if is_indexed else _A_VALUE)
