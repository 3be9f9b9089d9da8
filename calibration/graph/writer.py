"""Writing an ONNX graph one operator at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from calibration.graph.analysis import ancestors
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
        self.nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def op_with_indices(self, op_type: str, *inputs: str | Array, **attributes: Any) -> list[str]:
        """Both outputs of TopK or MaxPool."""
        values = self.op(op_type, *inputs, **attributes)
        self.nodes[-1].output.append(f"{values}_indices")
        return list(self.nodes[-1].output)

    def _constant(self, value: Array) -> str:
        name = f"{self._prefix}constant_{len(self.constants)}"
        array = value.astype({"f": np.float32, "O": object}.get(value.dtype.kind, np.int64))
        self.constants.append(numpy_helper.from_array(array, name))
        return name


class GraphWriter(NodeWriter):
    """A whole graph, from some tensors to one."""

    def __init__(self, name: str, sources: Sequence[TensorSpec], result: TensorSpec) -> None:
        super().__init__(f"{name}/")
        self._name, self._sources, self._result = name, sources, result
        self._opsets, self._ir_version = [helper.make_opsetid("", _OPSET)], _IR_VERSION
        self._called: dict[tuple[object, ...], list[str]] = {}

    def call(self, model: onnx.ModelProto, *arguments: str) -> list[str]:
        """Inline `model`, whose opset the graph takes on. It must be the same one each time.

        Calls share the weights, and whatever they would compute from the same tensors.
        """
        if not self._called:
            self.constants += model.graph.initializer
            self._opsets, self._ir_version = list(model.opset_import), model.ir_version
        names = {t.name: given for t, given in zip(model.graph.input, arguments, strict=True)}
        for number, source in enumerate(model.graph.node):
            inputs = [names.get(name, name) for name in source.input]
            if (key := (number, *inputs)) not in self._called:
                suffix = f"/{len(self.nodes)}"
                self._called[key] = [name and name + suffix for name in source.output]
                node = helper.make_node(source.op_type, inputs, self._called[key])
                node.attribute.extend(source.attribute)
                self.nodes.append(node)
            names.update(zip(source.output, self._called[key], strict=True))
        return [names[output.name] for output in model.graph.output]

    def finish(self, result: str) -> bytes:
        graph = helper.make_graph(
            [*self.nodes, helper.make_node("Identity", [result], [self._result.name])],
            self._name,
            list(map(_declare, self._sources)),
            [_declare(self._result)],
            self.constants,
        )
        needed = ancestors(graph, [self._result.name])  # ONNX Runtime would run the others too.
        del graph.node[:]
        graph.node.extend(needed)
        model = helper.make_model(graph, opset_imports=self._opsets, ir_version=self._ir_version)
        content: bytes = model.SerializeToString()
        return content


def _declare(spec: TensorSpec) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(spec.dtype)
    return helper.make_tensor_value_info(spec.name, kind, ["N", *spec.row_shape])
