"""An ONNX graph on onnx_ir: what depends on what, its constants, and its inner tensors."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from guard.backends.onnx_runtime import open_session, runtime_errors
from guard.errors import GuardError
from guard.tensors import Array

ML = "ai.onnx.ml"
FLOATS = {ir.DataType.FLOAT16: "FP16", ir.DataType.FLOAT: "FP32", ir.DataType.DOUBLE: "FP64"}
INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
# A view keeps its first input's values in their order. Any other move only picks and places them.
VIEWS = frozenset({"Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})
MOVES = VIEWS | {
    *("Transpose", "Expand", "Tile", "Slice", "Split", "Gather", "ArrayFeatureExtractor"),
    *("Concat", "DepthToSpace", "SpaceToDepth"),
}
COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_READS_ONLY_SHAPES = ("Shape", "Size", "EyeLike")
_LEAST_IR_VERSION = 4  # Before it, weights had to be inputs too.

Tensors: TypeAlias = Mapping[str, Array]


class Graph:
    """An ONNX model whose tensors are addressed by name, and whose nodes are in running order."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> Self:
        """Wrap a model without copying its weights.

        The shapes of inner tensors are dropped, since they may fix the batch size.
        """
        for declared in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
            kinds = declared.type, declared.type.sequence_type.elem_type
            if any(kind.HasField("map_type") for kind in kinds):  # onnx_ir has no such type.
                declared.ClearField("type")
        model = ir.from_proto(proto)
        RemoveInitializersFromInputsPass()(model)
        for value in (value for node in model.graph for value in node.outputs):
            if not value.is_graph_output():
                value.shape = value.type = None
        return cls(model)

    def copy(self) -> Self:
        """A graph to edit, which shares the weights."""
        return type(self)(self.model.clone())

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 1)

    @property
    def nodes(self) -> list[ir.Node]:
        return list(self.model.graph)

    @property
    def inputs(self) -> list[str]:
        return names(self.model.graph.inputs)

    @property
    def outputs(self) -> list[str]:
        return names(self.model.graph.outputs)

    def producer(self, name: str) -> ir.Node | None:
        return self.values[name].producer() if name else None

    def constant(self, name: str) -> Array | None:
        """The value of a weight or of a Constant node, and None for any other tensor."""
        tensor = ir.convenience.get_const_tensor(self.values[name]) if name else None
        return None if tensor is None else _array(tensor)

    def ancestors(self, outputs: Iterable[str], given: Collection[str] = ()) -> list[ir.Node]:
        """The nodes that compute `outputs`, from the graph's inputs and the `given` tensors."""
        needed = set(outputs).difference(given, [""])
        found = []
        for node in reversed(self.model.graph):
            if not needed.isdisjoint(names(node.outputs)):
                needed.update(name for name in reads(node) if name not in given)
                found.append(node)
        return found[::-1]

    def varying(self, sources: Iterable[str] | None = None) -> set[str]:
        """The tensors that depend on the values of `sources`, or else of the graph's inputs."""
        return _varying(self.model.graph, self.inputs if sources is None else sources)

    def computing(self, outputs: Iterable[str] | None = None) -> list[ir.Node]:
        """The nodes toward `outputs`, or else toward all, that depend on the inputs' values."""
        varying = self.varying()
        nodes = self.ancestors(self.outputs if outputs is None else outputs)
        return [node for node in nodes if not varying.isdisjoint(names(node.outputs))]

    def branching(self) -> set[str]:
        """The types of the If and Loop nodes whose control flow depends on the inputs' values.

        All the rows of a batch take the same branch, so such a graph cannot be batched freely.
        """
        return _branching(self.ancestors(self.outputs), self.inputs)

    def proto(
        self, outputs: Iterable[str] | None = None, given: Tensors | None = None
    ) -> onnx.ModelProto:
        """The subgraph that computes `outputs`. Each `given` tensor that it reads is an input."""
        outputs = list(dict.fromkeys(self.outputs if outputs is None else outputs))
        nodes = self.ancestors(outputs, given or ())
        read = dict.fromkeys([*(name for node in nodes for name in reads(node)), *outputs])
        inputs = self.inputs if given is None else [name for name in given if name in read]
        view = ir.GraphView(
            [self.values[name] for name in inputs],
            [self.values[name] for name in outputs],
            nodes=nodes,
            initializers=[v for name in read if (v := self.values[name]).is_initializer()],
            name=self.model.graph.name or "graph",
        )
        proto = onnx.ModelProto(ir_version=max(_LEAST_IR_VERSION, self.model.ir_version))
        for domain, version in self.model.opset_imports.items():
            proto.opset_import.add(domain=domain, version=version)
        ir.serde.serialize_graph_into(proto.graph, view)  # type: ignore[arg-type]
        del proto.graph.value_info[:]
        for declared in proto.graph.input if given else ():
            kind = onnx.helper.np_dtype_to_tensor_dtype((given or {})[declared.name].dtype)
            declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, None))
        return proto

    def content(self, outputs: Iterable[str] | None = None) -> bytes:
        """The serialised subgraph that computes `outputs`, or else all of the outputs."""
        content: bytes = self.proto(outputs).SerializeToString()
        return content

    def function(self, given: Tensors, outputs: Iterable[str]) -> Callable[[Tensors], Tensors]:
        """Compile the subgraph from tensors like the `given` ones to `outputs`.

        The function runs in ONNX Runtime on one thread, and returns its feed with those outputs.
        """
        computed = [name for name in dict.fromkeys(outputs) if name and name not in given]
        if not computed:
            return dict
        session = open_session(self.proto(computed, given).SerializeToString(), threads=1)
        read = [each.name for each in session.get_inputs()]

        def run(feed: Tensors) -> Tensors:
            results = session.run(computed, {name: feed[name] for name in read})
            return {**feed, **dict(zip(computed, results, strict=True))}

        return run

    def tracer(self, given: Tensors, nodes: Iterable[ir.Node]) -> Callable[[Tensors], Tensors]:
        """Compile a function that returns every tensor which `nodes` read or write."""
        touched = [name for node in nodes for name in (*reads(node), *names(node.outputs)) if name]
        stored = {name: self.constant(name) for name in touched}
        constants = {name: value for name, value in stored.items() if value is not None}
        run = self.function(given, (name for name in touched if name not in constants))
        return lambda feed: {**constants, **run(feed)}


def operator_errors() -> tuple[type[Exception], ...]:
    """The exceptions that one of our operators may raise on a form that it does not implement."""
    in_python = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
    return (GuardError, *in_python, *runtime_errors())


def names(values: Iterable[ir.Value | None]) -> list[str]:
    """The names of tensors. An optional tensor that is left out has the empty name."""
    return [(value and value.name) or "" for value in values]


def sizes(tensor: ir.Value) -> list[int | None]:
    """An input's declared shape, with None where a size is free."""
    return [size if isinstance(size, int) and size > 0 else None for size in tensor.shape or ()]


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """A node's attributes as plain numbers, strings, lists, arrays and subgraphs."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(value)
        return _array(value) if hasattr(value, "numpy") else value

    return {name: plain(attribute.value) for name, attribute in node.attributes.items()}


def subgraphs(node: ir.Node) -> dict[str, ir.Graph]:
    nested = (each for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH)
    return {each.name: each.value for each in nested}


def reads(node: ir.Node) -> list[str]:
    """A node's inputs, and the tensors that its subgraphs take from around them."""
    found = names(node.inputs)
    for graph in subgraphs(node).values():
        own = {*names(graph.inputs), *graph.initializers}
        own.update(name for inner in graph for name in names(inner.outputs))
        used = [*(name for inner in graph for name in reads(inner)), *names(graph.outputs)]
        found += [name for name in used if name not in own]
    return [name for name in dict.fromkeys(found) if name]


def reads_values(node: ir.Node) -> list[str]:
    """The tensors that a node reads for more than their shape or type."""
    if node.op_type in _READS_ONLY_SHAPES:
        return []
    return names(node.inputs[:1]) if node.op_type == "CastLike" else reads(node)


def moved_inputs(node: ir.Node) -> list[str]:
    """The inputs whose values a node only rearranges, without those that give axes or indices."""
    count = len(node.inputs) if node.op_type == "Concat" else int(node.op_type in MOVES)
    return names(node.inputs[:count])


def _array(tensor: ir.TensorProtocol) -> Array:
    if isinstance(tensor, ir.StringTensor):
        texts = [each.decode(errors="replace") for each in tensor.string_data()]
        return np.array(texts, object).reshape(tensor.shape.numpy())
    return tensor.numpy()


def _varying(nodes: Iterable[ir.Node], sources: Iterable[str]) -> set[str]:
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(reads_values(node)):
            found.update(filter(None, names(node.outputs)))
    return found


def _branching(nodes: Collection[ir.Node], sources: Iterable[str]) -> set[str]:
    varying = _varying(nodes, sources)
    found = set()
    for node in nodes:
        deciding = names(node.inputs[:2]) if node.op_type in ("If", "Loop") else []
        inner = set(varying)
        for graph in subgraphs(node).values():
            # A Loop's first two are its count and its condition, and any state may come to vary.
            states = graph.inputs[2 if node.op_type == "Loop" else 0 :]
            if not varying.isdisjoint(names(node.outputs)):
                counters = (*INTEGERS, ir.DataType.BOOL)
                inner.update(names(each for each in states if each.dtype not in counters))
            found |= _branching(graph, inner)
            if node.op_type == "Loop":
                inner = _varying(graph, inner)
                deciding += names(graph.outputs[:1])
        if not inner.isdisjoint(deciding):
            found.add(node.op_type)
    return found
