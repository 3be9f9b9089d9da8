"""Derivatives of operators that move values without changing them."""

from collections.abc import Sequence

import numpy as np

from calibration.graph.to_backward.tape import FREE, NoRuleError, Rule, Tape
from calibration.graph.to_torch.interpreter import Step
from guard.tensors import Array


def _transpose(tape: Tape, step: Step, _: int, gradient: str) -> str:
    order = step.node.get("perm") or range(len(tape.shape(step.inputs[0])))[::-1]
    return tape.op("Transpose", gradient, perm=np.argsort(order).tolist())


def _concat(tape: Tape, step: Step, index: int, gradient: str) -> str:
    axis = step.node.get("axis")
    sizes = [tape.shape(name)[axis] for name in step.inputs[: index + 1]]
    ends = [sum(sizes[:-1]), sum(sizes), axis]
    return tape.op("Slice", gradient, *(np.array([value]) for value in ends))


def _pad(tape: Tape, step: Step, _: int, gradient: str) -> str:
    if step.node.get("mode", "constant") != "constant":
        raise NoRuleError("Pad with repeated values")
    return tape.op("Pad", gradient, -tape.array(step.inputs[1]), "", *step.inputs[3:])


def _slice(tape: Tape, step: Step, _: int, gradient: str) -> str:
    shape = tape.shape(step.inputs[0])
    given = [tape.array(name).tolist() if name else None for name in (*step.inputs[1:], "", "")]
    starts, ends = given[0] or [], given[1] or []
    axes, strides = given[2] or range(len(starts)), given[3] or [1] * len(starts)
    for start, end, axis, stride in zip(starts, ends, axes, strides, strict=True):
        if shape[axis] != FREE:
            taken = np.arange(shape[axis])[start:end:stride]
            gradient = _put_back(tape, gradient, taken, axis, shape[axis])
    return gradient


def _gather(tape: Tape, step: Step, _: int, gradient: str) -> str:
    axis, taken = step.node.get("axis", 0), tape.array(step.inputs[1])
    size = tape.shape(step.inputs[0])[axis]
    if size == FREE or taken.ndim > 1 or len(np.unique(taken % size)) < taken.size:
        raise NoRuleError("Gather of rows, or of a value twice")
    if taken.ndim == 0:
        gradient = tape.op("Unsqueeze", gradient, np.array([axis]))
    return _put_back(tape, gradient, taken.reshape(-1), axis, size)


def _put_back(tape: Tape, gradient: str, taken: Array, axis: int, size: int) -> str:
    """Return each entry to the place that it was taken from, with zeros between."""
    source = np.full(size, len(taken))
    source[taken] = np.arange(len(taken))
    with_a_zero = tape.op("Pad", gradient, np.array([0, 1]), "", np.array([axis]))
    return tape.op("Gather", with_a_zero, source, axis=axis)


def joined(tape: Tape, step: Step, gradients: Sequence[str | None]) -> str:
    """The gradients at a Split's outputs as one tensor, with zeros for a part that is unused."""
    parts = [
        gradient or tape.op("ConstantOfShape", tape.op("Shape", output))
        for gradient, output in zip(gradients, step.outputs, strict=True)
    ]
    return tape.op("Concat", *parts, axis=step.node.get("axis", 0))


def _same(_tape: Tape, _step: Step, _index: int, gradient: str) -> str:
    return gradient


def _reshape(tape: Tape, step: Step, _: int, gradient: str) -> str:
    return tape.reshape_like(gradient, step.inputs[0])


rules: dict[str, Rule] = {
    "Concat": _concat,
    "Gather": _gather,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _same,
    "Transpose": _transpose,
    **dict.fromkeys(("Cast", "Dropout", "Identity"), _same),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
}
