"""Running an ONNX graph on torch tensors, so that autograd can differentiate it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import onnx_ir as ir
import torch
from torch import Tensor

from calibration.graph.analysis import Graph, names, operator_name, reads, subgraphs
from calibration.graph.ops import OPERATORS, STEPWISE
from calibration.graph.ops.registry import Node, Operator, from_array
from calibration.graph.ops.stepwise import soft_relu, soft_sign

CPU = torch.device("cpu")
_SOFTENED = {"Relu": soft_relu, "Sign": soft_sign}


@dataclass(frozen=True)
class Step:
    """One node, ready to run."""

    op_type: str
    node: Node
    inputs: Sequence[str]  # An empty name is an optional input that was left out.
    outputs: Sequence[str]
    operator: Operator
    reads: Sequence[str]  # With what its subgraphs take from around them.
    bodies: Mapping[str, "_Body"] = field(default_factory=dict)  # By the attributes' names.

    @classmethod
    def of(cls, node: ir.Node, opset: int) -> Self:
        if (name := operator_name(node)) not in OPERATORS:
            raise NotImplementedError(name)
        bodies = {key: _Body(graph, opset) for key, graph in subgraphs(node).items()}
        ends = names(node.inputs), names(node.outputs)
        return cls(name, Node.of(node, opset), *ends, OPERATORS[name], reads(node), bodies)

    def run(self, values: dict[str, Tensor]) -> None:
        node = self.node
        if self.bodies:
            bound = {key: partial(body, values) for key, body in self.bodies.items()}
            node = replace(node, attributes={**node.attributes, **bound})
        results = self.operator(node, *(values[name] if name else None for name in self.inputs))
        results = (results,) if isinstance(results, Tensor) else results
        values.update(zip(self.outputs, results, strict=False))


class Interpreter:
    """A graph's first output, as a function of its input. Every float is float32.

    `foreign` has other steps to take for some tensors, by their names.
    """

    def __init__(
        self, graph: Graph, device: torch.device = CPU, foreign: Mapping[str, Step] | None = None
    ) -> None:
        self.input, self.output = graph.inputs[0], graph.outputs[0]
        # The steps are those that depend on the input.
        self.steps, constants = _fold(graph.model.graph, [self.output], graph.opset, foreign or {})
        self.constants = {name: value.to(device) for name, value in constants.items()}
        # From output to input, for each Relu and Sign.
        self.kinks = {s.outputs[0]: s.inputs[0] for s in self.steps if s.op_type in _SOFTENED}

    @property
    def is_stepwise(self) -> bool:
        return any(step.op_type in STEPWISE for step in self.steps)

    def __call__(self, batch: Tensor) -> Tensor:
        return self.run(batch)[self.output]

    def run(
        self, batch: Tensor, sharpness: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Every tensor by name. The `kinks` that have a `sharpness` [rows] get a softer slope."""
        values = {**self.constants, self.input: batch}
        # Operators make tensors of their own, such as shapes. This puts them beside the batch.
        with nullcontext() if batch.is_cpu else batch.device:
            for step in self.steps:
                if sharpness and (name := step.outputs[0]) in sharpness:
                    values[name] = _SOFTENED[step.op_type](sharpness[name], values[step.inputs[0]])
                else:
                    step.run(values)
        return values


class _Body:
    """A subgraph. It reads the tensors around it too."""

    def __init__(self, graph: ir.Graph, opset: int) -> None:
        self._inputs, self._outputs = names(graph.inputs), names(graph.outputs)
        self._steps, self._constants = _fold(graph, self._outputs, opset, {})

    def __call__(self, around: Mapping[str, Tensor], *inputs: Tensor) -> list[Tensor]:
        device = torch.get_default_device()
        values = {**around, **{name: v.to(device) for name, v in self._constants.items()}}
        values.update(zip(self._inputs, inputs, strict=True))
        for step in self._steps:
            step.run(values)
        return [values[name] for name in self._outputs]


def _fold(
    graph: ir.Graph, outputs: Iterable[str], opset: int, foreign: Mapping[str, Step]
) -> tuple[list[Step], dict[str, Tensor]]:
    """The steps toward `outputs` that cannot be run in advance, and the constants they read."""
    read = set(outputs)
    every = []
    for node in reversed(graph):
        own = ["" if name in foreign else name for name in names(node.outputs)]
        some = [foreign[name] for name in names(node.outputs) if name in foreign and name in read]
        some += [] if read.isdisjoint(own) else [replace(Step.of(node, opset), outputs=own)]
        read.update(name for step in some for name in step.reads)
        every += some
    stored = {name: each.const_value for name, each in graph.initializers.items() if name in read}
    constants = {name: from_array(v.numpy()) for name, v in stored.items() if v is not None}
    steps = []
    needed = set(outputs)
    for step in reversed(every):
        if all(name in constants for name in step.reads):
            step.run(constants)
        else:
            steps.append(step)
            needed.update(step.reads)
    return steps, {name: value for name, value in constants.items() if name in needed}
