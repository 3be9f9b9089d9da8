"""Running an ONNX graph on torch tensors, so that autograd can differentiate it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import onnx
import torch
from torch import Tensor

from calibration.graph.analysis import ancestors, operator_name, reads, standard_opset, subgraphs
from calibration.graph.ops import OPERATORS
from calibration.graph.ops.registry import Node, Operator, to_tensor

_CLASSICAL_DOMAIN = "ai.onnx.ml"
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Step:
    op_type: str
    node: Node
    inputs: tuple[str, ...]  # An empty name is an optional input that was left out.
    outputs: tuple[str, ...]
    operator: Operator
    bodies: Mapping[str, "_Body"]  # Its subgraphs, by the attributes that hold them.

    @classmethod
    def of(
        cls, proto: onnx.NodeProto, opset: int, operators: Mapping[str, Operator] = OPERATORS
    ) -> Self:
        name = operator_name(proto)
        if name not in operators:
            raise NotImplementedError(name)
        bodies = {key: _Body(graph, opset) for key, graph in subgraphs(proto).items()}
        node = Node.from_proto(proto, opset)
        return cls(name, node, tuple(proto.input), tuple(proto.output), operators[name], bodies)

    def run(self, values: dict[str, Tensor]) -> None:
        node = self.node
        if self.bodies:
            bound = {key: partial(body, values) for key, body in self.bodies.items()}
            node = replace(node, attributes={**node.attributes, **bound})
        results = self.operator(node, *(values[name] if name else None for name in self.inputs))
        results = (results,) if isinstance(results, Tensor) else results
        values.update(zip(self.outputs, results, strict=False))


class Interpreter:
    """One tensor of a graph, as a function of its input. Every float is float32."""

    def __init__(
        self,
        model: onnx.ModelProto,
        input_name: str,
        output_name: str,
        device: torch.device = CPU,
        operators: Mapping[str, Operator] = OPERATORS,
    ) -> None:
        self.input, self.output = input_name, output_name
        opset = standard_opset(model)
        # The steps are those that depend on the input.
        self.steps, constants = _fold(model.graph, [output_name], opset, operators)
        self.constants = {name: value.to(device) for name, value in constants.items()}

    def __call__(self, batch: Tensor) -> Tensor:
        return self.run(batch)[self.output]

    def run(
        self, batch: Tensor, replaced: Mapping[str, Callable[[Tensor], Tensor]] | None = None
    ) -> dict[str, Tensor]:
        """Every tensor by name. `replaced` stands in for unary steps, by their outputs."""
        values = {**self.constants, self.input: batch}
        # Operators make tensors of their own, such as shapes. This puts them beside the batch.
        with nullcontext() if batch.is_cpu else batch.device:
            for step in self.steps:
                if replaced and step.outputs[0] in replaced:
                    values[step.outputs[0]] = replaced[step.outputs[0]](values[step.inputs[0]])
                else:
                    step.run(values)
        return values


class _Body:
    """A subgraph. It reads the tensors around it too."""

    def __init__(self, graph: onnx.GraphProto, opset: int) -> None:
        self._inputs = [tensor.name for tensor in graph.input]
        self._outputs = [tensor.name for tensor in graph.output]
        self._steps, self._constants = _fold(graph, self._outputs, opset, OPERATORS)

    def __call__(self, around: Mapping[str, Tensor], *inputs: Tensor) -> list[Tensor]:
        device = torch.get_default_device()
        values = {**around, **{name: v.to(device) for name, v in self._constants.items()}}
        values.update(zip(self._inputs, inputs, strict=True))
        for step in self._steps:
            step.run(values)
        return [values[name] for name in self._outputs]


def _fold(
    graph: onnx.GraphProto, outputs: Iterable[str], opset: int, operators: Mapping[str, Operator]
) -> tuple[list[Step], dict[str, Tensor]]:
    """The steps toward `outputs` that cannot be run in advance, and the constants they read."""
    nodes = ancestors(graph, outputs)
    read = {*outputs, *(name for node in nodes for name in reads(node))}  # Others may be text.
    constants = {t.name: to_tensor(t) for t in graph.initializer if t.name in read}
    steps = []
    needed = set(outputs)
    for proto in nodes:
        step = Step.of(proto, opset, operators)
        if all(name in constants for name in reads(proto)):
            step.run(constants)
        else:
            steps.append(step)
            needed.update(reads(proto))
    return steps, {name: value for name, value in constants.items() if name in needed}


def is_classical(graph: onnx.GraphProto, output: str) -> bool:
    """As trees, SVMs and nearest neighbours are. They have few features, and no use for slopes."""
    nodes = ancestors(graph, [output])
    is_known = all(operator_name(node) in OPERATORS for node in nodes)
    return not is_known and any(node.domain == _CLASSICAL_DOMAIN for node in nodes)
