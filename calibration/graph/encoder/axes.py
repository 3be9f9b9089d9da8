"""What a graph shows of its input's axes, where the input's declared shape does not."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import Graph, attributes_of, names, reads_values
from calibration.graph.writer import NodeWriter
from guard.detection.verdicts import PREFIX

_KEEPS_AXES = (
    *("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Clip", "Pad", "Resize", "Round"),
    *("QuantizeLinear", "DequantizeLinear", "BatchNormalization"),
)
_WEIGHT_PLACES = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}

Axes = list[int | None]  # For each axis of a tensor, that of the input. None is one that was added.


def sizes(tensor: ir.Value) -> list[int | None]:
    """An input's declared shape, with None where a size is free."""
    return [size if isinstance(size, int) and size > 0 else None for size in tensor.shape or ()]


def with_channels(graph: Graph, tensor: ir.Value) -> list[int | None]:
    """An input's declared shape, with free channels taken from the first convolution."""
    shape = sizes(tensor)
    for node, axes in _first_convolutions(graph, tensor):
        weight = names(node.inputs)[_WEIGHT_PLACES[node.op_type]]
        while (source := graph.producer(weight)) and source.op_type in ("DequantizeLinear", "Cast"):
            weight = names(source.inputs)[0]
        if (kernel := graph.constant(weight)) is not None and (axis := axes[1]):
            shape[axis] = shape[axis] or kernel.shape[1] * node.attributes.get_int("group", 1)
    return shape


def lacks_batch_axis(graph: Graph, tensor: ir.Value) -> bool:
    """Whether the graph takes one image, and adds the batch axis itself."""
    firsts = [axes[0] for _, axes in _first_convolutions(graph, tensor)]
    return sizes(tensor)[:1] != [1] and firsts != [] and set(firsts) == {None}


def add_batch_axis(graph: Graph, tensor: ir.Value) -> None:
    """Give an input without a batch axis one of size 1."""
    writer, name = NodeWriter(graph, f"{PREFIX}inputs/"), str(tensor.name)
    writer.interpose(name, lambda: writer.op("Gather", name, np.array(0), axis=0))
    tensor.shape = ir.Shape([1, *(tensor.shape or ())])


def _first_convolutions(graph: Graph, tensor: ir.Value) -> Iterator[tuple[ir.Node, Axes]]:
    """Yield each convolution that the input reaches with its axes intact, and their order there."""
    reached: dict[str, Axes] = {str(tensor.name): list(range(len(sizes(tensor))))}
    for node in graph.nodes:
        axes = next((reached[name] for name in reads_values(node) if name in reached), None)
        if axes is None:
            continue
        if node.op_type in _WEIGHT_PLACES and len(axes) > 2:
            yield node, axes
        elif node.op_type in _KEEPS_AXES:
            reached[names(node.outputs)[0]] = axes
        elif node.op_type == "Transpose":
            order = attributes_of(node).get("perm", range(len(axes))[::-1])
            reached[names(node.outputs)[0]] = [axes[n] for n in order if n < len(axes)]
        elif node.op_type == "Unsqueeze":
            given = graph.constant(names(node.inputs)[-1])
            added = np.ravel(attributes_of(node).get("axes", []) if given is None else given)
            axes = list(axes)
            for place in sorted(added % (len(axes) + len(added))):
                axes.insert(place, None)
            reached[names(node.outputs)[0]] = axes
