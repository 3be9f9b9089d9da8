"""Control flow. A subgraph comes as a function from its inputs to a list of its outputs."""

import itertools

import torch
from torch import Tensor

from calibration.graph.ops.registry import Node, Registry

operators = Registry()


@operators.add("If")
def if_(node: Node, condition: Tensor) -> list[Tensor]:
    results: list[Tensor] = node.get("then_branch" if condition.item() else "else_branch")()
    return results


@operators.add("Loop")
def loop(node: Node, trips: Tensor | None, going: Tensor | None, *initial: Tensor) -> list[Tensor]:
    states = list(initial)
    condition = torch.tensor(True) if going is None else going
    gathered = []
    for count in itertools.count() if trips is None else range(int(trips.item())):
        if going is not None and not condition.item():
            break
        condition, *results = node.get("body")(torch.tensor(count), condition, *states)
        states = results[: len(states)]
        gathered.append(results[len(states) :])
    return [*states, *map(torch.stack, zip(*gathered, strict=True))]


@operators.add("Scan")
def scan(node: Node, *inputs: Tensor) -> list[Tensor]:
    if node.opset < 9:
        raise NotImplementedError("Scan with a batch axis")
    count = len(inputs) - node.get("num_scan_inputs")
    states = list(inputs[:count])
    sequences = [
        each.unbind(axis)[::order]
        for each, (axis, order) in zip(inputs[count:], _scan_axes(node, "input"), strict=False)
    ]
    gathered = []
    for items in zip(*sequences, strict=True):
        results = node.get("body")(*states, *items)
        states = results[:count]
        gathered.append(results[count:])
    outputs = zip(zip(*gathered, strict=True), _scan_axes(node, "output"), strict=False)
    return [*states, *(torch.stack(each[::order], axis) for each, (axis, order) in outputs)]


def _scan_axes(node: Node, side: str) -> "zip[tuple[int, int]]":
    """For each of a Scan's inputs or outputs, its axis and its step: 1, or -1 for backward."""
    axes = node.get(f"scan_{side}_axes", itertools.repeat(0))
    reverse = node.get(f"scan_{side}_directions", itertools.repeat(0))
    return zip(axes, (-1 if each else 1 for each in reverse), strict=False)
