"""An input of whole numbers that is no table, such as uint8 pixels or int16 audio."""

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import FLOATS, INTEGERS, Graph, carried, names, reads_values
from calibration.graph.writer import NodeWriter
from guard.detection.verdicts import PREFIX

_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)
_NARROW = (*_BYTES, ir.DataType.UINT16, ir.DataType.INT16)
_WIDE = (ir.DataType.UINT32, *INTEGERS)


def holds_levels(graph: Graph, tensor: ir.Value) -> bool:
    """Whether an input holds integer levels of a signal, such as pixels or audio.

    Narrow integers always do. Wide ones are a table if their rows are flat, and token ids if the
    graph looks them up.
    """
    if tensor.dtype not in _WIDE or len(tensor.shape or ()) <= 2:
        return tensor.dtype in _NARROW
    return all(node.op_type != "Gather" for node in _follow(graph, str(tensor.name))[1])


def take_as_floats(graph: Graph, tensor: ir.Value) -> None:
    """Change an input of integer levels to float32.

    Most graphs only move the numbers and then cast them, so floats do as well. Any other graph gets
    them rounded back to its own type, and an attack then passes through that rounding.
    """
    name, kind = str(tensor.name), tensor.dtype or ir.DataType.INT64
    tensor.type = ir.TensorType(ir.DataType.FLOAT)
    widenings, readers = _follow(graph, name)
    writer = NodeWriter(graph, f"{PREFIX}levels/")
    if not readers:
        for cast in widenings:
            cast.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
    elif kind in _BYTES:
        zero = ir.tensor(np.zeros((), kind.numpy()))
        writer.interpose(name, lambda: writer.op("QuantizeLinear", name, np.array(1.0), zero))
    else:
        writer.interpose(name, lambda: writer.op("Cast", writer.op("Round", name), to=kind))


def _follow(graph: Graph, name: str) -> tuple[list[ir.Node], list[ir.Node]]:
    """The casts to wider integers on the way to floats, and the nodes that need whole numbers."""
    whole = {name}
    widenings = []
    readers = []
    for node in graph.nodes:
        read = whole.intersection(reads_values(node))
        to = node.attributes.get_int("to") if node.op_type == "Cast" else None
        if not read or to in FLOATS:
            continue
        if to in _WIDE or read == set(carried(node)):
            whole.update(names(node.outputs))
            widenings += [node] if to else []
        else:
            readers.append(node)
    return widenings, readers
