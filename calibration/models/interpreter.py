"""Running an ONNX graph on torch tensors, so that autograd can differentiate it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import onnx
import torch
from torch import Tensor

from calibration.models.operators import OPERATORS
from calibration.models.operators.registry import Node, to_tensor
from guard.errors import GuardError, one_line

STANDARD_DOMAINS = ("", "ai.onnx")
_CLASSICAL_DOMAIN = "ai.onnx.ml"
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Step:
    op_type: str
    node: Node
    inputs: tuple[str, ...]  # An empty name is an optional input that was left out.
    outputs: tuple[str, ...]

    def run(self, values: dict[str, Tensor]) -> None:
        inputs = (values[name] if name else None for name in self.inputs)
        results = OPERATORS[self.op_type](self.node, *inputs)
        results = (results,) if isinstance(results, Tensor) else results
        values.update(zip(self.outputs, results, strict=False))


class Interpreter:
    """One tensor of a graph, as a function of its input. Every float is float32."""

    def __init__(
        self, model: onnx.ModelProto, input_name: str, output_name: str, device: torch.device = CPU
    ) -> None:
        opset = standard_opset(model)
        self.input, self.output = input_name, output_name
        self.steps: list[Step] = []  # Those that depend on the input.
        nodes = ancestors(model.graph, [output_name])
        read = {name for node in nodes for name in node.input}  # Others may be text.
        constants = {t.name: to_tensor(t) for t in model.graph.initializer if t.name in read}
        for proto in nodes:
            node = Node.from_proto(proto, opset)
            step = Step(operator_name(proto), node, tuple(proto.input), tuple(proto.output))
            if all(name in constants for name in step.inputs if name):
                step.run(constants)
            else:
                self.steps.append(step)
        needed = {output_name, *(name for step in self.steps for name in step.inputs)}
        self.constants = {name: v.to(device) for name, v in constants.items() if name in needed}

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


def standard_opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=1)


def operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def has_gradients(graph: onnx.GraphProto, output: str) -> bool:
    return all(operator_name(node) in OPERATORS for node in ancestors(graph, [output]))


def check_operators(graph: onnx.GraphProto, output: str) -> None:
    """Refuse, naming them all, the operators on the way to `output` that we cannot run.

    Trees and other classical models pass. They have few features, so a search without gradients
    finds their margins. On a network it would find loose ones, and pass brittle rows as robust.
    """
    nodes = ancestors(graph, [output])
    if any(node.domain == _CLASSICAL_DOMAIN for node in nodes):
        return
    if unsupported := sorted(map(one_line, set(map(operator_name, nodes)) - OPERATORS.keys())):
        raise GuardError(
            f"the model uses operators that cannot be differentiated: {', '.join(unsupported)}; "
            "export it without them (docs/models.md lists the supported ones)"
        )


def ancestors(graph: onnx.GraphProto, outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, in the graph's order, which ONNX keeps topological."""
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(name for name in node.input if name)
            nodes.append(node)
    return nodes[::-1]
