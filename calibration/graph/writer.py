"""Writing an ONNX graph one operator at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from calibration.graph.analysis import Graph, names
from guard.tensors import Array, TensorSpec

# Old enough for every ONNX Runtime that pyproject.toml allows.
_OPSET = 17
_IR_VERSION = 8

DataType = ir.DataType  # For a Cast.
# A tensor's name, or a constant. An array becomes float32, int64 or text.
Operand: TypeAlias = str | Array | ir.TensorProtocol


class NodeWriter:
    """Adds nodes to the end of a graph, under names that start with `prefix`."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self.graph = graph
        self._prefix = prefix
        self._count = 0

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node, and return the name of its one output."""
        return self.node(op_type, inputs, attributes)[0]

    def as_float(self, name: str) -> str:
        return self.op("Cast", name, to=ir.DataType.FLOAT)

    def op_with_indices(self, op_type: str, *inputs: Operand, **attributes: Any) -> list[str]:
        """Add a TopK or a MaxPool, and return the names of its values and its indices."""
        return self.node(op_type, inputs, attributes, 2)

    def node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: dict[str, Any],
        outputs: int = 1,
        domain: str = "",
    ) -> list[str]:
        results = [self._named(op_type) for _ in range(outputs)]
        values = list(map(self._value, inputs))
        node = ir.node(op_type, values, attributes, domain=domain, outputs=results)
        self.graph.model.graph.append(node)
        node.name = None  # ONNX Runtime refuses two nodes of one name.
        return names(results)

    def like(self, node: ir.Node, inputs: Sequence[Operand], **changed: Any) -> list[str]:
        """Add a copy of `node` with other inputs and `changed` attributes. Returns its outputs."""
        attributes = {**node.attributes, **changed}
        return self.node(node.op_type, inputs, attributes, len(node.outputs), node.domain)

    def weight(self, constant: Operand) -> str:
        """Add a constant that several nodes can share, and return its name."""
        return names([self._value(constant)])[0]

    def input(self, name: str, dtype: ir.DataType, shape: Sequence[Any] | None = None) -> str:
        self.graph.values[name] = ir.val(name, dtype, shape)
        self.graph.model.graph.inputs.append(self.graph.values[name])
        return name

    def output(self, source: str, name: str, dtype: ir.DataType = ir.DataType.FLOAT) -> str:
        """Make `source` an output of the graph, under that name and in that type."""
        return self.declare(self.op("Cast", source, to=dtype), name, dtype)

    def declare(self, source: str, name: str, dtype: ir.DataType = ir.DataType.FLOAT) -> str:
        """Make a tensor that was written here, and has that type, the output of that name."""
        value = self._rename(source, name)
        value.dtype = dtype
        self.graph.model.graph.outputs.append(value)
        return name

    def replace_output(self, name: str, source: str) -> None:
        """Make `source` the output `name`. Unlike with `replace`, it may read the old tensor."""
        outputs, old = self.graph.model.graph.outputs, self.graph.values[name]
        self._rename(name, self._free_name("inner"))
        outputs[outputs.index(old)] = new = self._rename(source, name)
        new.type, old.shape = old.type, None

    def remove_output(self, name: str) -> None:
        self.graph.model.graph.outputs.remove(self.graph.values[name])

    def interpose(self, name: str, write: Callable[[], str]) -> None:
        """Make the readers of the tensor `name` read the one that `write` computes from it."""
        readers = list(self.graph.values[name].uses())
        result = write()
        for node, place in readers:
            self.rewire(node, place, result)
        self.sort()

    def replace(self, name: str, source: str) -> None:
        """Make `source` the tensor `name` for all its readers. Call `sort` after the last one."""
        old = self.graph.values[name]
        if old.is_graph_input():
            self.graph.model.graph.inputs.remove(old)
        self._rename(name, self._free_name("replaced"))
        new = self._rename(self.op("Identity", source), name)
        if old.is_graph_output():
            new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def rewire(self, node: ir.Node, place: int, source: Operand) -> None:
        """Make `source` the input of `node` at the index `place`."""
        node.replace_input_with(place, self._value(source))

    def sort(self) -> None:
        self.graph.model.graph.sort()

    def _value(self, operand: Operand) -> ir.Value | None:
        if isinstance(operand, str):
            return self.graph.values[operand] if operand else None
        if isinstance(operand, np.ndarray | np.generic):
            dtype = {"f": np.float32, "O": object}.get(operand.dtype.kind, np.int64)
            operand = ir.from_proto(onnx.numpy_helper.from_array(np.asarray(operand, dtype)))
        value = self._named("constant")
        value.const_value = operand
        self.graph.model.graph.register_initializer(value)
        return value

    def _named(self, kind: str) -> ir.Value:
        name = self._free_name(kind)
        self.graph.values[name] = ir.Value(name=name)
        return self.graph.values[name]

    def _free_name(self, kind: str) -> str:
        while (name := f"{self._prefix}{kind}_{self._count}") in self.graph.values:
            self._count += 1
        return name

    def _rename(self, name: str, new_name: str) -> ir.Value:
        value = self.graph.values[new_name] = self.graph.values.pop(name)
        value.name = new_name
        return value


class GraphWriter(NodeWriter):
    """Writes a whole graph, from some tensors to one."""

    def __init__(self, name: str, sources: Sequence[TensorSpec], result: TensorSpec) -> None:
        empty = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name=name)
        super().__init__(Graph(ir.Model(empty, ir_version=_IR_VERSION)), f"{name}/")
        for source in sources:
            self.input(source.name, ir.DataType.from_numpy(source.dtype), ["N", *source.row_shape])
        self._result = result
        self._callee: Graph | None = None
        self._weights: dict[str, str] = {}
        self._called: dict[tuple[object, ...], list[str]] = {}

    def call(self, model: bytes, *arguments: str, known: Mapping[str, str] = {}) -> list[str]:
        """Inline the serialised `model` on `arguments`, and return the names of its outputs.

        Every call must give the same model, whose opset the graph takes on. Calls share the
        weights, and whatever they would compute from the same tensors. `known` has our name for
        each of the model's inner tensors that need not be computed.
        """
        if self._callee is None:
            self._callee = Graph.of(onnx.load_model_from_string(model))
            self.graph.model.opset_imports.update(self._callee.model.opset_imports)
            self.graph.model.ir_version = self._callee.model.ir_version
            for name, stored in self._callee.model.graph.initializers.items():
                self._weights[name] = self.weight(stored.const_value or "")
        ours = {"": "", **self._weights, **dict(zip(self._callee.inputs, arguments, strict=True))}
        ours |= known
        for node in self._callee.ancestors(self._callee.outputs, known):
            inputs = [ours[name] for name in names(node.inputs)]
            if (key := (node, *inputs)) not in self._called:
                self._called[key] = self.like(node, inputs)
            ours.update(zip(names(node.outputs), self._called[key], strict=True))
            ours[""] = ""
        return [ours[name] for name in self._callee.outputs]

    def finish(self, result: str) -> bytes:
        """Make `result` the graph's output, and return the serialised model."""
        name = self.declare(result, self._result.name, ir.DataType.from_numpy(self._result.dtype))
        self.graph.values[name].shape = ir.Shape(["N", *self._result.row_shape])
        return self.graph.content()
