"""Derivatives of operators on each element."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from calibration.graph.to_backward.tape import NoRuleError, Rule, Tape
from calibration.graph.to_torch.interpreter import Step

_ZERO, _ONE = np.array(0.0), np.array(1.0)


def _leaky_relu(tape: Tape, step: Step) -> str:
    slope = step.inputs[1] if step.op_type == "PRelu" else np.array(step.node.get("alpha", 0.01))
    return tape.op("Where", tape.op("Greater", step.inputs[0], _ZERO), _ONE, slope)


def _elu(alpha: float, gamma: float, tape: Tape, step: Step) -> str:
    alpha, gamma = step.node.get("alpha", alpha), step.node.get("gamma", gamma)
    falling = tape.op("Add", step.outputs[0], np.array(alpha * gamma))
    return tape.op("Where", tape.op("Greater", step.inputs[0], _ZERO), np.array(gamma), falling)


def _ramp_slope(tape: Tape, ramp: str, alpha: float) -> str:
    """The slope of a HardSigmoid, from its output `ramp`."""
    inside = tape.op("Sign", tape.op("Mul", ramp, tape.op("Sub", _ONE, ramp)))
    return tape.op("Mul", inside, np.array(alpha))


def _hard_swish(tape: Tape, step: Step) -> str:
    ramp = tape.op("HardSigmoid", step.inputs[0], alpha=1 / 6, beta=0.5)
    return tape.op("Add", ramp, tape.op("Mul", step.inputs[0], _ramp_slope(tape, ramp, 1 / 6)))


def _mish(tape: Tape, step: Step) -> str:
    x = step.inputs[0]
    gate = tape.op("Tanh", tape.op("Softplus", x))
    opening = tape.op("Mul", _tanh_slope(tape, gate), tape.op("Sigmoid", x))
    return tape.op("Add", gate, tape.op("Mul", x, opening))


def _softsign(tape: Tape, step: Step) -> str:
    rest = tape.op("Sub", _ONE, tape.op("Abs", step.outputs[0]))
    return tape.op("Mul", rest, rest)


def _sigmoid(tape: Tape, step: Step) -> str:
    return tape.op("Mul", step.outputs[0], tape.op("Sub", _ONE, step.outputs[0]))


def _tanh_slope(tape: Tape, tanh: str) -> str:
    return tape.op("Sub", _ONE, tape.op("Mul", tanh, tanh))


def _bell(tape: Tape, x: str, exponent: float, height: float) -> str:
    """Write `height * exp(exponent * x**2)`."""
    power = tape.op("Mul", tape.op("Mul", x, x), np.array(exponent))
    return tape.op("Mul", tape.op("Exp", power), np.array(height))


def _gelu(tape: Tape, step: Step) -> str:
    x = step.inputs[0]
    if step.node.get("approximate") == "tanh":
        return _tanh_gelu(tape, x)
    erf = tape.op("Erf", tape.op("Mul", x, np.array(math.sqrt(0.5))))
    density = _bell(tape, x, -0.5, 1 / math.sqrt(2 * math.pi))
    below = tape.op("Mul", tape.op("Add", erf, _ONE), np.array(0.5))
    return tape.op("Add", below, tape.op("Mul", x, density))


def _tanh_gelu(tape: Tape, x: str) -> str:
    scale = np.array(math.sqrt(2 / math.pi))
    cubic = tape.op("Mul", tape.op("Mul", x, x), 0.044715 * scale[None])
    gate = tape.op("Tanh", tape.op("Mul", x, tape.op("Add", cubic, scale)))
    inner_slope = tape.op("Add", tape.op("Mul", cubic, np.array(3.0)), scale)
    opening = tape.op("Mul", tape.op("Mul", x, inner_slope), _tanh_slope(tape, gate))
    return tape.op("Mul", tape.op("Sum", gate, opening, _ONE), np.array(0.5))


def _pow(tape: Tape, step: Step) -> str:
    power = tape.array(step.inputs[1]).astype(np.float32)
    return tape.op("Mul", tape.op("Pow", step.inputs[0], np.asarray(power - 1)), power)


# The derivative of each operator by its first input.
_SLOPES: dict[str, Callable[[Tape, Step], str]] = {
    "Abs": lambda tape, step: tape.op("Sign", step.inputs[0]),
    "Clip": lambda tape, step: tape.equal(step.inputs[0], step.outputs[0]),
    "Cos": lambda tape, step: tape.op("Neg", tape.op("Sin", step.inputs[0])),
    "Elu": partial(_elu, 1.0, 1.0),
    "Erf": lambda tape, step: _bell(tape, step.inputs[0], -1.0, 2 / math.sqrt(math.pi)),
    "Exp": lambda _, step: step.outputs[0],
    "Gelu": _gelu,
    "HardSigmoid": lambda tape, step: _ramp_slope(
        tape, step.outputs[0], step.node.get("alpha", 0.2)
    ),
    "HardSwish": _hard_swish,
    "LeakyRelu": _leaky_relu,
    "Log": lambda tape, step: tape.op("Reciprocal", step.inputs[0]),
    "Mish": _mish,
    "Neg": lambda tape, _: tape.op("Neg", _ONE),
    "PRelu": _leaky_relu,
    "Pow": _pow,
    "Reciprocal": lambda tape, step: tape.op("Neg", tape.op("Mul", *step.outputs, *step.outputs)),
    "Relu": lambda tape, step: tape.is_positive(step.outputs[0]),
    "Selu": partial(_elu, 1.6732632423543772, 1.0507009873554805),
    "Sigmoid": _sigmoid,
    "Sin": lambda tape, step: tape.op("Cos", step.inputs[0]),
    "Softplus": lambda tape, step: tape.op("Sigmoid", step.inputs[0]),
    "Softsign": _softsign,
    "Sqrt": lambda tape, step: tape.op("Div", np.array(0.5), step.outputs[0]),
    "Tanh": lambda tape, step: _tanh_slope(tape, step.outputs[0]),
}


def _unary(
    slope: Callable[[Tape, Step], str], tape: Tape, step: Step, index: int, gradient: str
) -> str:
    """The chain rule for an element-wise operator that varies only with its first input."""
    if index:
        raise NoRuleError(f"{step.op_type} by a later input")
    return tape.op("Mul", gradient, slope(tape, step))


def _broadcasting(tape: Tape, step: Step, index: int, gradient: str) -> str:
    result = step.outputs[0]
    if step.op_type == "Mul":
        gradient = tape.op("Mul", gradient, step.inputs[1 - index])
    if step.op_type == "Div":
        gradient = tape.op("Div", gradient, step.inputs[1])
        gradient = tape.op("Mul", gradient, result) if index else gradient
    if step.op_type in ("Max", "Min"):
        gradient = tape.op("Mul", gradient, tape.equal(step.inputs[index], result))
    if step.op_type == "Where":
        branches = (gradient, _ZERO) if index == 1 else (_ZERO, gradient)
        gradient = tape.op("Where", step.inputs[0], *branches)
    if step.op_type in ("Sub", "Div") and index:
        gradient = tape.op("Neg", gradient)
    return tape.unbroadcast(gradient, tape.shape(result), step.inputs[index])


rules: dict[str, Rule] = {
    **{name: partial(_unary, slope) for name, slope in _SLOPES.items()},
    **dict.fromkeys(
        ("Add", "Div", "Expand", "Max", "Min", "Mul", "Sub", "Sum", "Where"), _broadcasting
    ),
}
