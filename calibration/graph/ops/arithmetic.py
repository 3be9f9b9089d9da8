"""Operators on each element, and reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from calibration.graph.ops.registry import Node, Registry

operators = Registry()

_DIRECT: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Atan": torch.atan,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "IsNaN": torch.isnan,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Mean": lambda *xs: reduce(torch.add, xs) / len(xs),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Mish": functional.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Pow": lambda x, power: torch.pow(x, power).to(x.dtype),
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Sum": lambda *xs: reduce(torch.add, xs),
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}


def _product(x: Tensor, dim: int | list[int], keepdim: bool = False) -> Tensor:
    for axis in sorted(np.atleast_1d(dim) % x.ndim, reverse=True):
        x = x.prod(int(axis), keepdim)
    return x


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": lambda x, **how: x.abs().sum(**how),
    "ReduceL2": torch.linalg.vector_norm,
    "ReduceLogSum": lambda x, **how: x.sum(**how).log(),
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceProd": _product,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, **how: x.square().sum(**how),
}


def _apply(function: Callable[..., Tensor], _: Node, *inputs: Tensor) -> Tensor:
    return function(*inputs)


def _reduce(
    function: Callable[..., Tensor], node: Node, x: Tensor, axes: Tensor | None = None
) -> Tensor:
    dims = node.argument("axes", axes)
    if not dims and node.get("noop_with_empty_axes"):
        return function(x.unsqueeze(0), dim=0)
    return function(x, dim=dims or list(range(x.ndim)), keepdim=bool(node.get("keepdims", 1)))


operators.update({name: partial(_apply, function) for name, function in _DIRECT.items()})
operators.update({name: partial(_reduce, function) for name, function in _REDUCTIONS.items()})


@operators.add("Div")
def div(_: Node, a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@operators.add("Mod")
def mod(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return torch.fmod(a, b) if node.get("fmod") else torch.remainder(a, b)


@operators.add("CumSum")
def cumulative_sum(node: Node, x: Tensor, axis: Tensor) -> Tensor:
    dim = int(axis.item())
    sums = x.flip(dim).cumsum(dim).flip(dim) if node.get("reverse") else x.cumsum(dim)
    return (sums - x if node.get("exclusive") else sums).to(x.dtype)


@operators.add("Cast")
def cast(node: Node, x: Tensor) -> Tensor:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(node.get("to"))
    return x.float() if dtype.kind in "fV" else x.to(torch.from_numpy(np.empty(0, dtype)).dtype)


@operators.add("CastLike")
def cast_like(_: Node, x: Tensor, like: Tensor) -> Tensor:
    return x.to(like.dtype)


@operators.add("Clip")
def clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if low is None and high is None:
        return x.clamp(node.get("min", -math.inf), node.get("max", math.inf)).to(x.dtype)
    return x.clamp(low, high)


@operators.add("LeakyRelu")
def leaky_relu(node: Node, x: Tensor) -> Tensor:
    return functional.leaky_relu(x, node.get("alpha", 0.01))


@operators.add("Elu")
def elu(node: Node, x: Tensor) -> Tensor:
    return functional.elu(x, node.get("alpha", 1.0))


@operators.add("Celu")
def celu(node: Node, x: Tensor) -> Tensor:
    return functional.celu(x, node.get("alpha", 1.0))


@operators.add("Swish")
def swish(node: Node, x: Tensor) -> Tensor:
    return x * torch.sigmoid(x * node.get("alpha", 1.0))


@operators.add("ThresholdedRelu")
def thresholded_relu(node: Node, x: Tensor) -> Tensor:
    return torch.where(x > node.get("alpha", 1.0), x, 0)


@operators.add("Selu")
def selu(node: Node, x: Tensor) -> Tensor:
    gamma: float = node.get("gamma", 1.0507009873554805)
    return gamma * functional.elu(x, node.get("alpha", 1.6732632423543772))


@operators.add("Gelu")
def gelu(node: Node, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate=node.get("approximate", "none"))


@operators.add("HardSigmoid")
def hard_sigmoid(node: Node, x: Tensor) -> Tensor:
    return torch.clamp(x * node.get("alpha", 0.2) + node.get("beta", 0.5), 0, 1)
