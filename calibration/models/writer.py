"""Writing an ONNX graph one operator at a time."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from guard.tensors import Array, TensorSpec

# Old enough for every ONNX Runtime that pyproject.toml allows.
_OPSET = 17
_IR_VERSION = 8


class NodeWriter:
    """Tensors are passed around by name; an array in their place becomes a constant."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def op(self, op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        output = f"{self._prefix}{op_type}_{len(self.nodes)}"
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        # TopK alone has a second output that is not optional.
        outputs = [output, f"{output}_indices"] if op_type == "TopK" else [output]
        self.nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return output

    def _constant(self, value: Array) -> str:
        name = f"{self._prefix}constant_{len(self.constants)}"
        array = value.astype(np.float32 if value.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(array, name))
        return name


class GraphWriter(NodeWriter):
    """A whole graph, from one tensor to another."""

    def __init__(self, name: str, source: TensorSpec, result: TensorSpec) -> None:
        super().__init__()
        self._name, self._source, self._result = name, source, result
        self.input = source.name

    def finish(self, result: str) -> bytes:
        graph = helper.make_graph(
            [*self.nodes, helper.make_node("Identity", [result], [self._result.name])],
            self._name,
            [_declare(self._source)],
            [_declare(self._result)],
            self.constants,
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        content: bytes = model.SerializeToString()
        return content


def _declare(spec: TensorSpec) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(spec.dtype)
    return helper.make_tensor_value_info(spec.name, kind, ["N", *spec.row_shape])
