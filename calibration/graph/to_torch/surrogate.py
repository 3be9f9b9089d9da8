"""A differentiable stand-in for a graph that we cannot differentiate as it is.

As in BPDA (Athalye et al., arXiv 1802.00420), its values are the real ones. Two kinds of tensor
become fragments, whose slopes are estimated: those that we cannot compute as ONNX Runtime does, and
those whose slope is zero nearly everywhere, such as what is looked up in a table.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

from calibration.graph.analysis import (
    ancestors,
    operator_name,
    reads,
    reads_values,
    standard_opset,
    varying,
)
from calibration.graph.ops import OPERATORS, STEPWISE
from calibration.graph.ops.registry import Operator, from_array, to_tensor
from calibration.graph.to_torch.black_box import Fragment, Tensors
from calibration.graph.to_torch.interpreter import Step
from guard.backends.onnx_runtime import open_session
from guard.tensors import Array

_DOMAIN = "fragment"
_FLAT = ("Floor", "Ceil")
_DECIDING = ("Greater", "Less", "Equal", "ArgMax", "ArgMin", "TopK")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


@dataclass(frozen=True)
class StandIn:
    model: onnx.ModelProto
    operators: dict[str, Operator]
    estimated: frozenset[str] = frozenset()  # The operators whose slopes are.
    jumps: bool = False


def may_hide_slopes(graph: onnx.GraphProto, input_name: str, output: str) -> bool:
    """Whether the way from the input leads through whole numbers or truth values."""
    nodes = ancestors(graph, [output])
    names = varying(nodes, [input_name])
    return any(
        node.op_type.startswith((*_FLAT, *_DECIDING))
        or (node.op_type == "Cast" and helper.get_node_attr_value(node, "to") not in _FLOATS)
        for node in nodes
        if not names.isdisjoint(node.output)
    )


def write_stand_in(
    model: onnx.ModelProto,
    input_name: str,
    output: str,
    batches: tuple[Array, Array],
    agree: Callable[[Array, Array], bool],
) -> StandIn:
    """`batches` differ by one row, unless the batch size is fixed."""
    nodes = ancestors(model.graph, [output])
    runs = _all_tensors(model, nodes, input_name, batches)
    survey = _Survey(model, input_name, runs[0], agree)
    needed = {output, *(name for node in nodes for name in reads(node))}
    written = []
    fragments = {}
    estimated: set[str] = set()
    for node in nodes:
        foreign = survey.visit(node, needed)
        own = copy.deepcopy(node)
        own.output[:] = ["" if name in foreign else name for name in node.output]
        written.append(own)
        for name in filter(survey.is_numbers, foreign):
            parts = survey.fragment_of(name, nodes)
            moving = survey.moving if name in survey.moving else set()
            fragment = fragments[name] = Fragment(model, parts, name, moving, runs)
            written.append(helper.make_node(name, fragment.inputs, [name], domain=_DOMAIN))
            if fragment.has_slopes:
                estimated.update(map(operator_name, parts))
    graph = helper.make_graph(written, "stand-in", [], [], model.graph.initializer)
    return StandIn(
        helper.make_model(graph, opset_imports=model.opset_import),
        {**OPERATORS, **{f"{_DOMAIN}.{name}": each for name, each in fragments.items()}},
        frozenset(estimated - {"Constant"}),
        any(each.jumps for each in fragments.values()),
    )


def _all_tensors(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], name: str, batches: tuple[Array, Array]
) -> tuple[Tensors, Tensors]:
    names = [output for node in nodes for output in node.output if output]
    showing = copy.deepcopy(model)
    del showing.graph.output[:]
    showing.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    session = open_session(showing.SerializeToString(), threads=1)
    more, fewer = (
        {name: batch, **dict(zip(names, session.run(names, {name: batch}), strict=True))}
        for batch in batches
    )
    return more, fewer


class _Survey:
    """Tries our operator for each node in turn, on the inputs that ONNX Runtime gave that node."""

    def __init__(
        self,
        model: onnx.ModelProto,
        input_name: str,
        truth: Tensors,
        agree: Callable[[Array, Array], bool],
    ) -> None:
        self._opset = standard_opset(model)
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._truth = truth
        self._agree = agree
        self._varying = {input_name}
        self.moving = {input_name}  # Of the varying tensors, those that a gradient passes through.

    def visit(self, node: onnx.NodeProto, needed: set[str]) -> list[str]:
        """Those of its outputs that have to be fragments."""
        ours = self._ours(node)
        is_stepwise = operator_name(node) in STEPWISE
        varies = not self._varying.isdisjoint(reads_values(node))
        foreign = []
        for name in needed.intersection(node.output):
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
                foreign.append(name)
        return sorted(foreign)

    def is_numbers(self, name: str) -> bool:
        value = self._truth[name]
        return isinstance(value, np.ndarray) and value.dtype.kind in "fiub"

    def fragment_of(self, name: str, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """Its node, and those before it as far back as gradients cannot pass."""
        wanted = {name}
        parts = []
        for node in reversed(nodes):
            if not wanted.isdisjoint(node.output):
                parts.append(node)
                computed = (each for each in reads(node) if each in self._truth)
                wanted.update(each for each in computed if self._is_inside(each))
        return parts[::-1]

    def _is_inside(self, name: str) -> bool:
        return not self.is_numbers(name) or name in self._varying - self.moving

    def _ours(self, node: onnx.NodeProto) -> dict[str, Tensor]:
        try:
            values = {name: self._tensor(name) for name in reads(node)}
            with torch.enable_grad():
                Step.of(node, self._opset).run(values)
        except Exception:  # An unknown operator, or a form of it that ours fails on in any way.
            return {}
        return values

    def _tensor(self, name: str) -> Tensor:
        if name not in self._truth:
            return to_tensor(self._stored[name])
        tensor = from_array(self._truth[name])
        return tensor.float().requires_grad_() if name in self.moving else tensor

    def _is_right(self, ours: Tensor, true: Any, is_stepwise: bool) -> bool:
        if not isinstance(true, np.ndarray) or ours.shape != true.shape:
            return False
        return is_stepwise or self._agree(ours.detach().numpy(), true)

    def _is_continuous(self, value: Any, node: onnx.NodeProto) -> bool:
        """Floats are, and so are the levels that a quantised operator makes of others."""
        if not isinstance(value, np.ndarray):
            return False
        return value.dtype.kind == "f" or (
            value.dtype in (np.int8, np.uint8)
            and any(
                self._truth[n].dtype == value.dtype for n in self.moving.intersection(node.input)
            )
        )
