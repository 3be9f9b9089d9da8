"""Derivatives of dense layers, convolutions, pools, normalisations and softmax."""

import math
from collections.abc import Sequence

import numpy as np

from calibration.graph.analysis import attributes_of, names
from calibration.graph.ops.windows import Window, window_of
from calibration.graph.to_backward.tape import FREE, NoRuleError, Rule, Tape
from calibration.graph.to_torch.interpreter import Step
from calibration.graph.writer import Operand

_LEAST_CHANNELS = 8  # A Conv pads fewer to a whole block, as it would an image's colours.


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
    return _spread(tape, step, gradient, weight, shape, window, group)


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
    return _spread(tape, step, gradient, weight, weight.shape, window, shape[1])


def _spread(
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
    shares, axis = step.outputs[0], np.array([step.node.get("axis", -1)])
    mean = tape.op("ReduceSum", tape.op("Mul", gradient, shares), axis)
    return tape.op("Mul", shares, tape.op("Sub", gradient, mean))


def _log_softmax(tape: Tape, step: Step, _: int, gradient: str) -> str:
    total = tape.op("ReduceSum", gradient, np.array([step.node.get("axis", -1)]))
    return tape.op("Sub", gradient, tape.op("Mul", tape.op("Exp", step.outputs[0]), total))


rules: dict[str, Rule] = {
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
}
