"""Derivatives of operators that reduce whole axes."""

import math

import numpy as np

from calibration.graph.to_backward.tape import NoRuleError, Rule, Tape
from calibration.graph.to_torch.interpreter import Step


def _axes(tape: Tape, step: Step) -> list[int]:
    rank = len(tape.shape(step.inputs[0]))
    if step.op_type.startswith("Global"):
        return list(range(2, rank))
    if not any(step.inputs[1:]):
        raise NoRuleError("a reduction without axes")
    axes: list[int] = (tape.array(step.inputs[1]) % rank).tolist()
    return axes


def _with_kept_axes(tape: Tape, step: Step, reduced: str) -> str:
    if step.node.get("keepdims", 1):
        return reduced
    return tape.op("Unsqueeze", reduced, np.array(_axes(tape, step)))


def _sum_or_mean(tape: Tape, step: Step, _: int, gradient: str) -> str:
    axes, gradient = _axes(tape, step), _with_kept_axes(tape, step, gradient)
    sizes = [size if axis in axes else 1 for axis, size in enumerate(tape.shape(step.inputs[0]))]
    if step.op_type != "ReduceSum":
        gradient = tape.op("Mul", gradient, np.array(1 / math.prod(sizes)))
    return tape.op("Expand", gradient, np.array(sizes))


def _extreme(tape: Tape, step: Step, _: int, gradient: str) -> str:
    """The gradient through a maximum or a minimum. Tied values share it evenly."""
    won = tape.equal(step.inputs[0], _with_kept_axes(tape, step, step.outputs[0]))
    winners = tape.op("ReduceSum", won, np.array(_axes(tape, step)))
    return tape.op("Mul", won, tape.op("Div", _with_kept_axes(tape, step, gradient), winners))


def _length(tape: Tape, step: Step, _: int, gradient: str) -> str:
    rate = tape.op("Div", gradient, step.outputs[0])
    return tape.op("Mul", step.inputs[0], _with_kept_axes(tape, step, rate))


rules: dict[str, Rule] = {
    "ReduceL2": _length,
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean", "ReduceSum"), _sum_or_mean),
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax", "ReduceMin"), _extreme),
}
