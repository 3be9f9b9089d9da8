"""The derivative of each operator, written as ONNX nodes.

A rule takes the gradient at a node's output, and returns that at one of its inputs. Only the common
operators have one. Recurrent layers, Attention, Einsum, GroupNormalization and Resize are among
those that do not, so a model with them has no backward graph, and no gradient scorer.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from calibration.graph.analysis import attributes_of, names
from calibration.graph.ops.convolution import Window, window_of
from calibration.graph.to_backward.tape import FREE, NoRuleError, Rule, Tape
from calibration.graph.to_torch.interpreter import Step
from calibration.graph.writer import Operand
from guard.tensors import Array

_ZERO, _ONE = np.array(0.0), np.array(1.0)
_LEAST_CHANNELS = 8  # A Conv pads fewer to a whole block, as it would an image's colours.


# Operators on each element.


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
    gate_slope = tape.op("Mul", _tanh_slope(tape, gate), tape.op("Sigmoid", x))
    return tape.op("Add", gate, tape.op("Mul", x, gate_slope))


def _softsign(tape: Tape, step: Step) -> str:
    rest = tape.op("Sub", _ONE, tape.op("Abs", step.outputs[0]))
    return tape.op("Mul", rest, rest)


def _sigmoid(tape: Tape, step: Step) -> str:
    return tape.op("Mul", step.outputs[0], tape.op("Sub", _ONE, step.outputs[0]))


def _tanh_slope(tape: Tape, tanh: str) -> str:
    return tape.op("Sub", _ONE, tape.op("Mul", tanh, tanh))


def _gaussian(tape: Tape, x: str, exponent: float, height: float) -> str:
    """Write `height * exp(exponent * x**2)`."""
    power = tape.op("Mul", tape.op("Mul", x, x), np.array(exponent))
    return tape.op("Mul", tape.op("Exp", power), np.array(height))


def _gelu(tape: Tape, step: Step) -> str:
    x = step.inputs[0]
    if step.node.get("approximate") == "tanh":
        return _tanh_gelu(tape, x)
    erf = tape.op("Erf", tape.op("Mul", x, np.array(math.sqrt(0.5))))
    density = _gaussian(tape, x, -0.5, 1 / math.sqrt(2 * math.pi))
    below = tape.op("Mul", tape.op("Add", erf, _ONE), np.array(0.5))
    return tape.op("Add", below, tape.op("Mul", x, density))


def _tanh_gelu(tape: Tape, x: str) -> str:
    scale = np.array(math.sqrt(2 / math.pi))
    cubic = tape.op("Mul", tape.op("Mul", x, x), 0.044715 * scale[None])
    gate = tape.op("Tanh", tape.op("Mul", x, tape.op("Add", cubic, scale)))
    inner_slope = tape.op("Add", tape.op("Mul", cubic, np.array(3.0)), scale)
    gate_slope = tape.op("Mul", tape.op("Mul", x, inner_slope), _tanh_slope(tape, gate))
    return tape.op("Mul", tape.op("Sum", gate, gate_slope, _ONE), np.array(0.5))


def _pow(tape: Tape, step: Step) -> str:
    power = tape.array(step.inputs[1]).astype(np.float32)
    return tape.op("Mul", tape.op("Pow", step.inputs[0], np.asarray(power - 1)), power)


# The derivative of each operator by its first input.
_SLOPES: dict[str, Callable[[Tape, Step], str]] = {
    "Abs": lambda tape, step: tape.op("Sign", step.inputs[0]),
    "Clip": lambda tape, step: tape.equal(step.inputs[0], step.outputs[0]),
    "Cos": lambda tape, step: tape.op("Neg", tape.op("Sin", step.inputs[0])),
    "Elu": partial(_elu, 1.0, 1.0),
    "Erf": lambda tape, step: _gaussian(tape, step.inputs[0], -1.0, 2 / math.sqrt(math.pi)),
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


# Dense layers, convolutions, pools, normalisations and softmax.


def _gemm(tape: Tape, step: Step, index: int, gradient: str) -> str:
    node = step.node
    if index or node.get("transA"):
        raise NoRuleError("Gemm with the rows anywhere but in A")
    transposed = 1 - node.get("transB", 0)
    return tape.op(
        "Gemm", gradient, step.inputs[1], transB=transposed, alpha=node.get("alpha", 1.0)
    )


def _matmul(tape: Tape, step: Step, index: int, gradient: str) -> str:
    own, other = step.inputs[index], step.inputs[1 - index]
    rank = len(tape.shape(other))
    if min(rank, len(tape.shape(own))) < 2:
        raise NoRuleError("MatMul with a vector")
    flipped = tape.op("Transpose", other, perm=[*range(rank - 2), rank - 1, rank - 2])
    product = tape.op("MatMul", *((flipped, gradient) if index else (gradient, flipped)))
    return tape.unbroadcast(product, tape.shape(step.outputs[0])[:-2] + tape.shape(own)[-2:], own)


def _conv(tape: Tape, step: Step, _: int, gradient: str) -> str:
    weight, shape = _foldable(tape, step.inputs[1]), tape.array(step.inputs[1]).shape
    window = window_of(step.node, tape.shape(step.inputs[0]), shape[2:])
    group = step.node.get("group", 1)
    return _transposed_conv(tape, step, gradient, weight, shape, window, group)


def _foldable(tape: Tape, weight: str) -> str:
    """Dequantise an 8-bit weight by plain arithmetic. ONNX Runtime folds no DequantizeLinear."""
    node = tape.graph.producer(weight)
    if node is None or node.op_type != "DequantizeLinear":
        return weight
    attributes, (levels, scale, zero, *_) = attributes_of(node), (*names(node.inputs), "")
    stored = tape.graph.constant(levels)
    if stored is None or stored.dtype not in (np.int8, np.uint8) or attributes.get("block_size"):
        return weight
    along = np.where(np.arange(stored.ndim) == attributes.get("axis", 1) % stored.ndim, -1, 1)
    centred = tape.as_float(levels)
    if zero:
        centred = tape.op("Sub", centred, tape.op("Reshape", tape.as_float(zero), along))
    return tape.op("Mul", centred, tape.op("Reshape", scale, along))


def _average_pool(tape: Tape, step: Step, _: int, gradient: str) -> str:
    shape = tape.shape(step.inputs[0])
    window = window_of(step.node, shape, step.node.get("kernel_shape"))
    if any(window.overhang):
        raise NoRuleError("an AveragePool whose last window overhangs")
    if any(window.before + window.after) and not step.node.get("count_include_pad"):
        counting_all = {**step.node.attributes, "count_include_pad": 1}
        inside = tape.op("AveragePool", np.ones((1, 1, *shape[2:])), **counting_all)
        gradient = tape.op("Div", gradient, inside)
    weight = np.full((shape[1], 1, *window.kernel), 1 / math.prod(window.kernel))
    return _transposed_conv(tape, step, gradient, weight, weight.shape, window, shape[1])


def _transposed_conv(
    tape: Tape,
    step: Step,
    gradient: str,
    weight: Operand,
    shape: Sequence[int],
    window: Window,
    group: int,
) -> str:
    """Write the transpose of a convolution whose weight has this `shape`."""
    reach = (np.array(window.kernel) - 1) * window.dilations
    pads = window.before + window.after
    rest = (np.tile(reach, 2) - pads).tolist()
    is_thin = group == 1 and shape[1] < _LEAST_CHANNELS
    if set(window.strides) == {1} and min(rest) >= 0 and not is_thin:  # Conv is the faster kernel.
        kernel = _reversed_kernel(tape, weight, shape, group)
        return tape.op("Conv", gradient, kernel, pads=rest, dilations=window.dilations, group=group)
    padded = np.array(tape.shape(step.inputs[0])[2:]) + window.before + window.after
    return tape.op(
        "ConvTranspose",
        gradient,
        weight,
        strides=window.strides,
        dilations=window.dilations,
        pads=pads,
        output_padding=((padded - reach - 1) % window.strides).tolist(),
        group=group,
    )


def _reversed_kernel(tape: Tape, weight: Operand, shape: Sequence[int], group: int) -> str:
    """Mirror a convolution's weight, and swap each group's inputs with its outputs.

    Operators on the weight add no weight to the file, and ONNX Runtime folds them at load.
    """
    outputs, inputs, *kernel = shape
    flat = tape.op("Reshape", weight, np.array([group, outputs // group, inputs, -1]))
    swapped = tape.op("Transpose", flat, perm=[0, 2, 1, 3])
    if (taps := math.prod(kernel)) > 1:
        swapped = tape.op("Slice", swapped, *np.array([[-1], [-1 - taps], [3], [-1]]))
    return tape.op("Reshape", swapped, np.array([group * inputs, outputs // group, *kernel]))


def max_pool(tape: Tape, step: Step, _: int, gradient: str, *, with_relu: bool = False) -> str:
    """The gradient through a MaxPool, which goes to the highest value of each window.

    `with_relu` also goes through a Relu before the pool, whose slope only those values need.
    """
    x, flat = step.inputs[0], np.array([FREE])
    attributes = {**step.node.attributes, "storage_order": 0}
    highest, winners = tape.op_with_indices("MaxPool", x, **attributes)
    if with_relu:
        gradient = tape.op("Mul", gradient, tape.is_positive(highest))
    zeros = tape.op("ConstantOfShape", tape.op("Reshape", tape.op("Size", x), flat))
    places, values = (tape.op("Reshape", name, flat) for name in (winners, gradient))
    return tape.reshape_like(tape.op("ScatterElements", zeros, places, values, reduction="add"), x)


def _batch_norm(tape: Tape, step: Step, _: int, gradient: str) -> str:
    scale, variance = tape.array(step.inputs[1]), tape.array(step.inputs[4])
    factor = scale / np.sqrt(variance + step.node.get("epsilon", 1e-5))
    trailing = [1] * (len(tape.shape(step.inputs[0])) - 2)
    return tape.op("Mul", gradient, factor.reshape(-1, *trailing))


def _normalisation(tape: Tape, step: Step, index: int, gradient: str) -> str:
    if index:
        raise NoRuleError(f"{step.op_type} by its weights")
    x, rank = step.inputs[0], len(tape.shape(step.inputs[0]))
    scale, axes = tape.array(step.inputs[1]), np.arange(step.node.get("axis", -1) % rank, rank)
    if step.op_type == "InstanceNormalization":
        scale, axes = scale.reshape(-1, *[1] * (rank - 2)), np.arange(2, rank)

    def mean(values: str) -> str:
        return tape.op("ReduceMean", values, axes)

    centred = tape.op("Sub", x, mean(x))
    epsilon = np.array(step.node.get("epsilon", 1e-5))
    deviation = tape.op("Sqrt", tape.op("Add", mean(tape.op("Mul", centred, centred)), epsilon))
    unit = tape.op("Div", centred, deviation)
    gradient = tape.op("Mul", gradient, scale)
    along = tape.op("Mul", unit, mean(tape.op("Mul", gradient, unit)))
    across = tape.op("Sub", tape.op("Sub", gradient, mean(gradient)), along)
    return tape.op("Div", across, deviation)


def _softmax(tape: Tape, step: Step, _: int, gradient: str) -> str:
    probabilities, axis = step.outputs[0], np.array([step.node.get("axis", -1)])
    mean = tape.op("ReduceSum", tape.op("Mul", gradient, probabilities), axis)
    return tape.op("Mul", probabilities, tape.op("Sub", gradient, mean))


def _log_softmax(tape: Tape, step: Step, _: int, gradient: str) -> str:
    total = tape.op("ReduceSum", gradient, np.array([step.node.get("axis", -1)]))
    return tape.op("Sub", gradient, tape.op("Mul", tape.op("Exp", step.outputs[0]), total))


# Operators that reduce whole axes.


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


def _l2_norm(tape: Tape, step: Step, _: int, gradient: str) -> str:
    rate = tape.op("Div", gradient, step.outputs[0])
    return tape.op("Mul", step.inputs[0], _with_kept_axes(tape, step, rate))


# Operators that move values without changing them.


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


def split_gradient(tape: Tape, step: Step, gradients: Sequence[str | None]) -> str:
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


RULES: dict[str, Rule] = {
    **{name: partial(_unary, slope) for name, slope in _SLOPES.items()},
    **dict.fromkeys(
        ("Add", "Div", "Expand", "Max", "Min", "Mul", "Sub", "Sum", "Where"), _broadcasting
    ),
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "Gemm": _gemm,
    "InstanceNormalization": _normalisation,
    "LayerNormalization": _normalisation,
    "LogSoftmax": _log_softmax,
    "MatMul": _matmul,
    "MaxPool": max_pool,
    "Softmax": _softmax,
    "ReduceL2": _l2_norm,
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean", "ReduceSum"), _sum_or_mean),
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax", "ReduceMin"), _extreme),
    "Concat": _concat,
    "Gather": _gather,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _same,
    "Transpose": _transpose,
    **dict.fromkeys(("Cast", "Dropout", "Identity"), _same),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
}
