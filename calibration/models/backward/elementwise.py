"""Derivatives of operators on each element."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from calibration.models.backward.tape import NoRuleError, Rule, Tape
from calibration.models.interpreter import Step

_ZERO, _ONE = np.array(0.0), np.array(1.0)


def _relu(tape: Tape, step: Step) -> str:
    # A step function that, unlike a comparison, keeps ONNX Runtime's blocked channel layout.
    return tape.op("HardSigmoid", step.outputs[0], alpha=1e30, beta=0.0)


def _leaky_relu(tape: Tape, step: Step) -> str:
    rising = tape.op("Greater", step.inputs[0], _ZERO)
    return tape.op("Where", rising, _ONE, np.array(step.node.get("alpha", 0.01)))


def _clip(tape: Tape, step: Step) -> str:
    return tape.op("CastLike", tape.op("Equal", step.inputs[0], step.outputs[0]), _ONE)


def _sigmoid(tape: Tape, step: Step) -> str:
    return tape.op("Mul", step.outputs[0], tape.op("Sub", _ONE, step.outputs[0]))


def _tanh(tape: Tape, step: Step) -> str:
    return tape.op("Sub", _ONE, tape.op("Mul", step.outputs[0], step.outputs[0]))


def _bell(tape: Tape, x: str, exponent: float, height: float) -> str:
    """`height * exp(exponent * x**2)`"""
    power = tape.op("Mul", tape.op("Mul", x, x), np.array(exponent))
    return tape.op("Mul", tape.op("Exp", power), np.array(height))


def _gelu(tape: Tape, step: Step) -> str:
    if step.node.get("approximate", "none") != "none":
        raise NoRuleError("an approximate Gelu")
    x = step.inputs[0]
    erf = tape.op("Erf", tape.op("Mul", x, np.array(math.sqrt(0.5))))
    density = _bell(tape, x, -0.5, 1 / math.sqrt(2 * math.pi))
    below = tape.op("Mul", tape.op("Add", erf, _ONE), np.array(0.5))
    return tape.op("Add", below, tape.op("Mul", x, density))


def _pow(tape: Tape, step: Step) -> str:
    power = tape.array(step.inputs[1]).astype(np.float32)
    return tape.op("Mul", tape.op("Pow", step.inputs[0], np.asarray(power - 1)), power)


# The derivative of each operator by its first input.
_SLOPES: dict[str, Callable[[Tape, Step], str]] = {
    "Clip": _clip,
    "Erf": lambda tape, step: _bell(tape, step.inputs[0], -1.0, 2 / math.sqrt(math.pi)),
    "Exp": lambda _, step: step.outputs[0],
    "Gelu": _gelu,
    "LeakyRelu": _leaky_relu,
    "Pow": _pow,
    "Relu": _relu,
    "Sigmoid": _sigmoid,
    "Softplus": lambda tape, step: tape.op("Sigmoid", step.inputs[0]),
    "Sqrt": lambda tape, step: tape.op("Div", np.array(0.5), step.outputs[0]),
    "Tanh": _tanh,
}


def _unary(
    slope: Callable[[Tape, Step], str], tape: Tape, step: Step, index: int, gradient: str
) -> str:
    if index:
        raise NoRuleError(f"{step.op_type} by a later input")
    return tape.op("Mul", gradient, slope(tape, step))


def _arithmetic(tape: Tape, step: Step, index: int, gradient: str) -> str:
    result = step.outputs[0]
    if step.op_type == "Mul":
        gradient = tape.op("Mul", gradient, step.inputs[1 - index])
    if step.op_type == "Div":
        gradient = tape.op("Div", gradient, step.inputs[1])
        gradient = tape.op("Mul", gradient, result) if index else gradient
    if step.op_type in ("Sub", "Div") and index:
        gradient = tape.op("Neg", gradient)
    return tape.unbroadcast(gradient, tape.shape(result), step.inputs[index])


rules: dict[str, Rule] = {
    **{name: partial(_unary, slope) for name, slope in _SLOPES.items()},
    **dict.fromkeys(("Add", "Div", "Mul", "Sub", "Sum"), _arithmetic),
}
