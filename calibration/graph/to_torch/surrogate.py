"""A differentiable surrogate for a graph that we cannot differentiate as it is.

As in BPDA (Athalye et al., arXiv 1802.00420), its values are the real ones. Two kinds of tensor
come from black boxes, whose slopes are estimated: those that we cannot compute as ONNX Runtime
does, and those whose slope is zero nearly everywhere, such as what is looked up in a table.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from calibration.graph.analysis import (
    COMPARISONS,
    FLOATS,
    Graph,
    Tensors,
    names,
    operator_errors,
    operator_name,
    reads,
    reads_values,
)
from calibration.graph.ops import STEPWISE
from calibration.graph.ops.registry import Node, from_array
from calibration.graph.precision import agree, precision_of
from calibration.graph.to_torch.black_box import BlackBox
from calibration.graph.to_torch.interpreter import Step
from calibration.memory import stop_if_out_of_memory
from guard.tensors import Array

_FLAT = ("Floor", "Ceil")
_DECIDING = COMPARISONS | {*_FLAT, "Equal", "ArgMax", "ArgMin", "TopK"}


@dataclass(frozen=True)
class Surrogate:
    """The steps that an interpreter takes from black boxes. By default there are none."""

    steps: dict[str, Step] = field(default_factory=dict)  # By the tensor that each gives.
    estimated: frozenset[str] = frozenset()  # The operators whose slopes are estimated.
    jumps: bool = False  # Some black box moves in steps, as a look-up table does.


def may_hide_slopes(core: Graph) -> bool:
    """Whether the input passes through whole numbers or truth values, which have no gradient."""
    return any(
        node.op_type in _DECIDING
        or (node.op_type == "Cast" and node.attributes.get_int("to") not in FLOATS)
        for node in core.computing()
    )


def find_surrogate(core: Graph, batches: tuple[Array, Array]) -> Surrogate:
    """Find the tensors of a core that need black boxes, and build those.

    The two `batches` differ by one row, unless the batch size is fixed.
    """
    nodes = core.ancestors(core.outputs)
    feeds = [{core.inputs[0]: batch} for batch in batches]
    more, fewer = map(core.tracer(feeds[0], nodes), feeds)
    checker = _NodeChecker(core, more)
    needed = {*core.outputs, *(name for node in nodes for name in reads(node))}
    boxes = {}
    estimated: set[str] = set()
    for node in nodes:
        for name in filter(checker.is_numbers, checker.visit(node, needed)):
            parts, inputs = checker.black_box_of(name)
            moving = checker.moving if name in checker.moving else set()
            boxes[name] = BlackBox(core, inputs, name, moving, (more, fewer))
            if boxes[name].has_slopes:
                estimated.update(map(operator_name, parts))
    steps = {
        name: Step("", Node({}, core.opset, 1), box.inputs, [name], box, box.inputs, box.inputs)
        for name, box in boxes.items()
    }
    jumps = any(box.jumps for box in boxes.values())
    return Surrogate(steps, frozenset(estimated - {"Constant"}), jumps)


class _NodeChecker:
    """Tries our operator for each node in turn, on the inputs that ONNX Runtime gave that node."""

    def __init__(self, core: Graph, truth: Tensors) -> None:
        self._core = core
        self._precision = precision_of(core)
        self._truth = truth
        self._varying = set(core.inputs)
        self.moving = set(core.inputs)  # The varying tensors that a gradient passes through.

    def visit(self, node: ir.Node, needed: set[str]) -> list[str]:
        """Check a node, and return its outputs that have to come from black boxes."""
        ours = self._ours(node)
        is_stepwise = operator_name(node) in STEPWISE
        varies = not self._varying.isdisjoint(reads_values(node))
        black_boxes = []
        for name in needed.intersection(names(node.outputs)):
            true = self._truth[name]
            is_right = name in ours and self._is_right(ours[name], true, is_stepwise)
            has_slope = is_right and ours[name].requires_grad and node.op_type not in _FLAT
            # A dynamic quantiser's scale varies, and yet is rightly taken as a constant.
            varies_here = varies and not (is_stepwise and is_right and not has_slope)
            wants_slope = varies_here and self._is_continuous(true, node)
            if varies_here:
                self._varying.add(name)
            if has_slope or wants_slope:
                self.moving.add(name)
            if not is_right or (wants_slope and not has_slope):
                black_boxes.append(name)
        return sorted(black_boxes)

    def is_numbers(self, name: str) -> bool:
        value = self._truth[name]
        return isinstance(value, np.ndarray) and value.dtype.kind in "fiub"

    def black_box_of(self, name: str) -> tuple[list[ir.Node], list[str]]:
        """The nodes behind a tensor as far back as gradients cannot pass, and their inputs."""
        stored = self._core.model.graph.initializers
        inside = {name, *stored, *(self._varying - self.moving)}
        edge = {each for each in self._truth if each not in inside and self.is_numbers(each)}
        parts = self._core.ancestors([name], edge)
        made = {each for node in parts for each in names(node.outputs)}
        read = dict.fromkeys(each for node in parts for each in reads(node))
        return parts, [each for each in read if each in edge - made]

    def _ours(self, node: ir.Node) -> dict[str, Tensor]:
        """Run our operator for a node, and return its tensors, or none if it fails."""
        try:
            values = {name: self._tensor(name) for name in reads(node)}
            with torch.enable_grad():
                Step.of(node, self._core.opset).run(values)
        except operator_errors() as error:  # It becomes a black box.
            stop_if_out_of_memory(error)
            return {}
        return values

    def _tensor(self, name: str) -> Tensor:
        tensor = from_array(self._truth[name])
        return tensor.float().requires_grad_() if name in self.moving else tensor

    def _is_right(self, ours: Tensor, true: Any, is_stepwise: bool) -> bool:
        if not isinstance(true, np.ndarray) or ours.shape != true.shape:
            return False
        return is_stepwise or agree(ours.detach().numpy(), true, self._precision)

    def _is_continuous(self, value: Any, node: ir.Node) -> bool:
        """Whether a value should have a gradient: floats do, and so do requantised levels."""
        if not isinstance(value, np.ndarray):
            return False
        return value.dtype.kind == "f" or (
            value.dtype in (np.int8, np.uint8)
            and any(
                self._truth[n].dtype == value.dtype for n in self.moving.intersection(reads(node))
            )
        )
