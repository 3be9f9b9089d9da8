"""An input of whole numbers that is no table, such as uint8 pixels or int16 audio."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from calibration.graph.analysis import reads_values
from calibration.graph.writer import NodeWriter
from guard.detection.verdicts import PREFIX

_NARROW = (TensorProto.UINT8, TensorProto.INT8, TensorProto.UINT16, TensorProto.INT16)
_WIDE = (TensorProto.UINT32, TensorProto.INT32, TensorProto.INT64)
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_MOVES = (
    *("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split"),
    *("Gather", "Cast"),
)


def holds_levels(graph: onnx.GraphProto, tensor: onnx.ValueInfoProto) -> bool:
    """Wide integers are a table if they are flat, and tokens if they are looked up."""
    kind = tensor.type.tensor_type.elem_type
    if kind in _NARROW:
        return True
    is_flat = len(tensor.type.tensor_type.shape.dim) <= 2
    readers = _follow(graph, tensor.name)[1]
    return kind in _WIDE and not is_flat and all(node.op_type != "Gather" for node in readers)


def take_as_floats(graph: onnx.GraphProto, tensor: onnx.ValueInfoProto) -> None:
    """Most graphs only move the numbers and then cast them, so that floats do as well.

    Any other gets them back as its own type. An attack then passes through that rounding.
    """
    kind = tensor.type.tensor_type.elem_type
    tensor.type.tensor_type.elem_type = TensorProto.FLOAT
    del graph.value_info[:]
    widenings, readers = _follow(graph, tensor.name)
    if not readers:
        for cast in widenings:
            next(each for each in cast.attribute if each.name == "to").i = TensorProto.FLOAT
        return
    writer = NodeWriter(f"{PREFIX}levels/")
    if kind in (TensorProto.UINT8, TensorProto.INT8):
        zero = np.zeros((), helper.tensor_dtype_to_np_dtype(kind))
        writer.constants.append(numpy_helper.from_array(zero, f"{PREFIX}levels/zero"))
        whole = writer.op("QuantizeLinear", tensor.name, np.array(1.0), writer.constants[0].name)
    else:
        whole = writer.op("Cast", writer.op("Round", tensor.name), to=kind)
    for node in graph.node:
        node.input[:] = [whole if name == tensor.name else name for name in node.input]
    for place, node in enumerate(writer.nodes):
        graph.node.insert(place, node)
    graph.initializer.extend(writer.constants)


def _follow(graph: onnx.GraphProto, name: str) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """The casts to wider integers on the way to floats, and the nodes that need whole numbers."""
    carried = {name}
    widenings = []
    readers = []
    for node in graph.node:
        if carried.isdisjoint(reads_values(node)):
            continue
        to = helper.get_node_attr_value(node, "to") if node.op_type == "Cast" else None
        if to in _FLOATS:
            continue
        if node.op_type in _MOVES and carried.isdisjoint(node.input[1:]) and to in (None, *_WIDE):
            carried.update(node.output)
            widenings += [node] if to else []
        else:
            readers.append(node)
    return widenings, readers
