"""Piecewise constant operators: quantisation, Round and Sign.

Their values are the real ones, and their slopes a smooth surrogate's. Rounding passes the gradient
straight through (Bengio et al., arXiv 1308.3432; Athalye et al., arXiv 1802.00420). A quantised
tensor is held as floats, so that autograd can follow it.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import torch
from torch import Tensor

from calibration.graph.ops import arithmetic, convolution, layers, recurrent
from calibration.graph.ops.registry import Node, Registry

operators = Registry()

# How far from 0 a Sign's slope reaches: as a share of its inputs' typical size, or where an attack
# softens it, of the width that a Relu would get.
_SIGN_WIDTH, _SOFTENED_WIDTH = 0.1, 0.3


def _straight_through(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    fixed = x.detach()
    return function(fixed) + (x - fixed)


@operators.add("Round")
def round_(_: Node, x: Tensor) -> Tensor:
    return _straight_through(torch.round, x)


@operators.add("Sign")
def sign(_: Node, x: Tensor) -> Tensor:
    return soft_sign(None, x) if x.is_floating_point() and x.ndim else x.sign()


def soft_relu(sharpness: Tensor, x: Tensor) -> Tensor:
    """A Relu whose slope is `clip(0.5 + sharpness * x, 0, 1)`."""
    fixed = x.detach()
    slope = (fixed * sharpness.reshape(-1, *[1] * (x.ndim - 1)) + 0.5).clamp_(0, 1)
    return fixed.relu() + (x - fixed) * slope


def soft_sign(sharpness: Tensor | None, x: Tensor) -> Tensor:
    """A Sign with a surrogate slope, which is steepest for the inputs nearest 0.

    A row's mean slope is that of a Sign on normal inputs of the same size. `sharpness` [rows]
    narrows the peak.
    """
    fixed, row = x.detach(), list(range(min(1, x.ndim - 1), x.ndim))
    size = fixed.square().mean(row, keepdim=True).sqrt().clamp(min=1e-20)
    width = _SIGN_WIDTH * size
    if sharpness is not None:
        width = (_SOFTENED_WIDTH / sharpness).reshape(size.shape).clamp(1e-5 * size, size)
    bump = 1 / (1 + (fixed / width).square())
    slope = bump / bump.mean(row, keepdim=True) * math.sqrt(2 / math.pi) / size
    return fixed.sign() + (x - fixed) * slope


def _broadcast(node: Node, x: Tensor, values: Tensor, axis: int | None = None) -> Tensor:
    """Broadcast scales or zero points to `x`. They are per tensor, per axis or per block."""
    if values.numel() == 1:
        return values.reshape(()).float()
    axis = node.get("axis", 1) if axis is None else axis
    if block := node.get("block_size"):
        return values.repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis]).float()
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)).float()


@operators.add("QuantizeLinear")
def quantise(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    if zero is None:
        kind = node.get("output_dtype") or onnx.TensorProto.UINT8
        zero = torch.from_numpy(np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(kind)))
    levels = torch.iinfo(zero.dtype)
    rounded = _straight_through(torch.round, x / _broadcast(node, x, scale))
    return (rounded + _broadcast(node, x, zero)).clamp(levels.min, levels.max)


@operators.add("DequantizeLinear")
def dequantise(
    node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int | None = None
) -> Tensor:
    return _centred(node, x, zero, axis) * _broadcast(node, x, scale, axis)


def _centred(node: Node, x: Tensor, zero: Tensor | None, axis: int | None) -> Tensor:
    return x.float() if zero is None else x.float() - _broadcast(node, x, zero, axis)


@operators.add("DynamicQuantizeLinear")
def quantise_dynamically(_: Node, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().amin().clamp(max=0), x.detach().amax().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    zero = (-low / scale).round()
    return (_straight_through(torch.round, x / scale) + zero).clamp(0, 255), scale, zero


@operators.add("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _centred(node, a, a_zero, -2) @ _centred(node, b, b_zero, -1)


@operators.add("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return convolution.conv(node, _centred(node, x, x_zero, 1), _centred(node, w, w_zero, 0))


@operators.add("com.microsoft.DynamicQuantizeLSTM")
def quantised_lstm(node: Node, x: Tensor, *inputs: Tensor) -> list[Tensor]:
    """An LSTM on dequantised weights, whose scales and zero points are the last inputs.

    Unlike ONNX Runtime, it does not round the activations.
    """

    def weights(values: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        shape = (len(values), 1, -1)
        return ((values.float() - zero.reshape(shape)) * scale.reshape(shape)).mT

    weight, recurrence = weights(inputs[0], *inputs[7:9]), weights(inputs[1], *inputs[9:11])
    return recurrent.recurrent("LSTM", node, x, weight, recurrence, *inputs[2:7])


# From here on, each tensor comes as three inputs: its values, its scale and its zero point.


@operators.add("QLinearConv")
def qlinear_conv(node: Node, *inputs: Tensor) -> Tensor:
    x, weight = dequantise(node, *inputs[:3]), dequantise(node, *inputs[3:6], axis=0)
    has_bias = len(inputs) > 8 and inputs[8] is not None
    bias = inputs[8] * inputs[1] * inputs[4] if has_bias else None
    return quantise(node, convolution.conv(node, x, weight, bias), *inputs[6:8])


@operators.add("QLinearMatMul")
def qlinear_matmul(node: Node, *inputs: Tensor) -> Tensor:
    product = dequantise(node, *inputs[:3], axis=-2) @ dequantise(node, *inputs[3:6], axis=-1)
    return quantise(node, product, *inputs[6:])


@operators.add("com.microsoft.QGemm")
def qgemm(node: Node, *inputs: Tensor) -> Tensor:
    b = dequantise(node, *inputs[3:6], axis=0 if node.get("transB") else 1)
    y = layers.gemm(node, dequantise(node, *inputs[:3]), b)
    if len(inputs) > 6 and inputs[6] is not None:
        y = y + inputs[6] * inputs[1] * inputs[4] * node.get("alpha", 1.0)
    return y if len(inputs) < 8 or inputs[7] is None else quantise(node, y, *inputs[7:])


@operators.add("com.microsoft.QLinearConcat")
def qlinear_concat(node: Node, scale: Tensor, zero: Tensor, *inputs: Tensor) -> Tensor:
    parts = [dequantise(node, *inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return quantise(node, torch.cat(parts, node.get("axis")), scale, zero)


def _in_floats(function: Callable[..., Tensor], arity: int, node: Node, *inputs: Tensor) -> Tensor:
    if node.get("channels_last"):
        raise NotImplementedError("a quantised pool with channels_last")
    tensors = (dequantise(node, *inputs[3 * n : 3 * n + 3]) for n in range(arity))
    return quantise(node, function(node, *tensors), *inputs[3 * arity :])


_IN_FLOATS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "Add": (lambda _, a, b: a + b, 2),
    "AveragePool": (convolution.average_pool, 1),
    "GlobalAveragePool": (convolution.global_average_pool, 1),
    "LeakyRelu": (arithmetic.leaky_relu, 1),
    "Mul": (lambda _, a, b: a * b, 2),
    "Sigmoid": (lambda _, x: x.sigmoid(), 1),
    "Softmax": (lambda node, x: x.softmax(node.get("axis", -1)), 1),
}
operators.update(
    {f"com.microsoft.QLinear{name}": partial(_in_floats, *how) for name, how in _IN_FLOATS.items()}
)
