"""Running an ONNX graph on torch tensors, so that autograd can differentiate it.

On a GPU, sizes and axes stay on the CPU, with the steps that compute them. Reading a number back
from the GPU would wait for all the work that is queued there.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Self

import onnx_ir as ir
import torch
from torch import Tensor

from calibration.graph.analysis import Graph, names, operator_name, reads, reads_values, subgraphs
from calibration.graph.ops import OPERATORS, PLAIN_INPUTS, STEPWISE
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
    reads_values: Sequence[str]  # Those that it reads for more than their shape or type.
    bodies: Mapping[str, "_Body"] = field(default_factory=dict)  # By the attributes' names.
    # The result leads to plain numbers, such as sizes, and the rows' values play no part in it.
    makes_sizes: bool = False

    @classmethod
    def of(cls, node: ir.Node, opset: int) -> Self:
        if (name := operator_name(node)) not in OPERATORS:
            raise NotImplementedError(name)
        bodies = {key: _Body(graph, opset) for key, graph in subgraphs(node).items()}
        ends = names(node.inputs), names(node.outputs)
        read = reads(node), reads_values(node)
        return cls(name, Node.of(node, opset), *ends, OPERATORS[name], *read, bodies)

    @property
    def plain_reads(self) -> list[str]:
        """The tensors that the step or its subgraphs read as plain numbers, such as sizes."""
        places = PLAIN_INPUTS.get(self.op_type, ())
        own = [name for place, name in enumerate(self.inputs) if place in places]
        return own + [name for body in self.bodies.values() for name in body.sizes]

    def run(self, values: dict[str, Tensor], device: torch.device = CPU) -> None:
        """Read the step's inputs from `values`, and write its outputs there."""
        node, inputs = self.node, [values[name] if name else None for name in self.inputs]
        if device != CPU:
            if self.makes_sizes and all(values[name].is_cpu for name in self.reads_values):
                with CPU:
                    self.run(values)
                return
            plain = PLAIN_INPUTS.get(self.op_type, ())
            for place, each in enumerate(inputs):
                if each is not None and each.is_cpu and place not in plain:
                    inputs[place] = each.to(device, non_blocking=True)
        if self.bodies:
            bound = {key: partial(body, values, device) for key, body in self.bodies.items()}
            node = replace(node, attributes={**node.attributes, **bound})
        results = self.operator(node, *inputs)
        results = (results,) if isinstance(results, Tensor) else results
        values.update(zip(self.outputs, results, strict=False))


class Interpreter:
    """A graph's first output, as a torch function of its input. Every float is float32.

    `overrides` has, by a tensor's name, a step that computes it in place of its own node.
    """

    def __init__(
        self, graph: Graph, device: torch.device = CPU, overrides: Mapping[str, Step] | None = None
    ) -> None:
        self.input, self.output = graph.inputs[0], graph.outputs[0]
        # The steps are those that depend on the input.
        steps, constants = _fold(graph.model.graph, [self.output], graph.opset, overrides or {})
        self.steps, sizes = _find_sizes(steps, [self.input])
        self.constants = _placed(constants, sizes, device)
        # From output to input, for each Relu and Sign.
        self.kinks = {s.outputs[0]: s.inputs[0] for s in self.steps if s.op_type in _SOFTENED}

    @property
    def is_stepwise(self) -> bool:
        """Whether the graph has quantisation, Round or Sign, whose slopes are a surrogate's."""
        return any(step.op_type in STEPWISE for step in self.steps)

    def __call__(self, batch: Tensor) -> Tensor:
        return self.run(batch)[self.output]

    def run(
        self, batch: Tensor, sharpness: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Compute every tensor. The `kinks` that have a `sharpness` [rows] get a softer slope."""
        values = {**self.constants, self.input: batch}
        device = batch.device
        # Operators make tensors of their own, such as masks. This puts them beside the batch.
        with nullcontext() if batch.is_cpu else device:
            for step in self.steps:
                if sharpness and (name := step.outputs[0]) in sharpness:
                    values[name] = _SOFTENED[step.op_type](sharpness[name], values[step.inputs[0]])
                else:
                    step.run(values, device)
        return values


class _Body:
    """The subgraph of an If, a Loop or a Scan, which may read the tensors around it."""

    def __init__(self, graph: ir.Graph, opset: int) -> None:
        self._inputs, self._outputs = names(graph.inputs), names(graph.outputs)
        steps, constants = _fold(graph, self._outputs, opset, {})
        self._steps, self.sizes = _find_sizes(steps, self._inputs)
        self._constants_on = cache(partial(_placed, constants, self.sizes))

    def __call__(
        self, around: Mapping[str, Tensor], device: torch.device, *inputs: Tensor
    ) -> list[Tensor]:
        values = {**around, **self._constants_on(device)}
        values.update(zip(self._inputs, inputs, strict=True))
        for step in self._steps:
            step.run(values, device)
        return [values[name] for name in self._outputs]


def _find_sizes(steps: Sequence[Step], inputs: Iterable[str]) -> tuple[list[Step], set[str]]:
    """The steps with `makes_sizes` set, and the names of the tensors to keep on the CPU."""
    varying = set(inputs)
    for step in steps:
        if not varying.isdisjoint(step.reads_values):
            varying.update(filter(None, step.outputs))
    sizes: set[str] = set()
    marked = []
    for step in reversed(steps):
        makes_sizes = not sizes.isdisjoint(step.outputs)
        wanted = step.reads_values if makes_sizes else step.plain_reads
        sizes.update(name for name in wanted if name and name not in varying)
        marked.append(replace(step, makes_sizes=makes_sizes))
    return marked[::-1], sizes


def _placed(
    constants: Mapping[str, Tensor], sizes: set[str], device: torch.device
) -> dict[str, Tensor]:
    return {name: each if name in sizes else each.to(device) for name, each in constants.items()}


def _fold(
    graph: ir.Graph, outputs: Iterable[str], opset: int, overrides: Mapping[str, Step]
) -> tuple[list[Step], dict[str, Tensor]]:
    """Fold constants. Returns the remaining steps toward `outputs`, and their constants."""
    read = set(outputs)
    every = []
    for node in reversed(graph):
        own = ["" if name in overrides else name for name in names(node.outputs)]
        some = [
            overrides[name] for name in names(node.outputs) if name in overrides and name in read
        ]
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
