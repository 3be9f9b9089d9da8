"""The rules that rewrite each arithmetic operator as layers. Tensors hold a batch of one row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import torch

from calibration.graph.ops import OPERATORS
from calibration.graph.ops.convolution import Window, window_of
from calibration.graph.ops.registry import Node
from calibration.graph.to_layers.stack import Computed, Operand, Stack
from guard.tensors import Array

_OUTSIDE = -1  # The id of a pool's own padding, which unlike a padded 0 is no value.
_OPEN = 2.0**126  # No proof holds for larger values, so such a bound is none.


class UnboundedError(Exception):
    """Raised for a use of an operator that has no rule. The message follows the operator's name."""


@dataclass(frozen=True)
class Site:
    """The node that a rule rewrites, and the stack to which the rule adds its layers."""

    stack: Stack
    node: Node
    shape: tuple[int, ...]  # Of the result.


Rule: TypeAlias = Callable[..., Computed]
RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _computed(x: Operand) -> Computed:
    if not isinstance(x, Computed):
        raise UnboundedError("whose weights depend on the input")
    return x


def _constant(x: Operand) -> Array:
    if isinstance(x, Computed):
        raise UnboundedError("whose weights depend on the input")
    return x


def _computed_first(*operands: Operand) -> list[Any]:
    return sorted(operands, key=lambda each: not isinstance(each, Computed))


@_rule("Cast")
def _unchanged(_: Site, x: Computed) -> Computed:
    return x


@_rule("Imputer")
def _imputer(site: Site, x: Computed) -> Computed:
    """Pass numbers through, since no missing value gets this far in a row that is proven."""
    if not np.isnan(site.node.get("replaced_value_float", 0.0)):
        raise UnboundedError("that replaces a number")
    return x


@_rule("Add", "Sum")
def _add(site: Site, *terms: Operand) -> Computed:
    result: Computed = reduce(site.stack.add, _computed_first(*terms))
    return result


@_rule("Sub")
def _subtract(site: Site, first: Operand, second: Operand) -> Computed:
    return _add(site, first, site.stack.negated(second))


@_rule("Neg")
def _negate(site: Site, x: Computed) -> Computed:
    return site.stack.times(x, -1)


@_rule("Mul")
def _multiply(site: Site, *factors: Operand) -> Computed:
    x, factor = _computed_first(*factors)
    return site.stack.times(x, _constant(factor))


@_rule("Div")
def _divide(site: Site, x: Computed, divisor: Operand) -> Computed:
    return site.stack.times(x, 1 / _constant(divisor).astype(np.float64))


@_rule("BatchNormalization")
def _batch_norm(site: Site, x: Computed, *statistics: Operand) -> Computed:
    if site.node.get("training_mode"):
        raise UnboundedError("in training mode")
    shape = (-1, *[1] * (len(site.shape) - 2))
    gain, bias, mean, variance = (_constant(each).reshape(shape) for each in statistics)
    factor = gain / np.sqrt(variance.astype(np.float64) + site.node.get("epsilon", 1e-5))
    return site.stack.add(site.stack.times(site.stack.add(x, -mean), factor), bias)


@_rule("MatMul")
def _matmul(site: Site, first: Operand, second: Operand) -> Computed:
    x, weight = _computed_first(first, second)
    if _constant(weight).ndim > 2:
        raise UnboundedError("with a stack of matrices")
    if x is first:
        return site.stack.dense(_computed(x), np.atleast_2d(weight.T))
    columns = x.ids if x.ids.ndim > 1 else x.ids[:, None]
    return Computed(site.stack.dense(Computed(columns.mT), np.atleast_2d(weight)).ids.mT)


@_rule("Gemm")
def _gemm(site: Site, first: Operand, second: Operand, bias: Operand | None = None) -> Computed:
    def transposed(x: Operand, flag: str) -> Operand:
        if not site.node.get(flag):
            return x
        return Computed(x.ids.T) if isinstance(x, Computed) else x.T

    product = _matmul(site, transposed(first, "transA"), transposed(second, "transB"))
    product = site.stack.times(product, site.node.get("alpha", 1.0))
    if bias is None:
        return product
    return site.stack.add(product, _constant(bias).astype(np.float64) * site.node.get("beta", 1.0))


@_rule("Relu")
def _relu(site: Site, x: Computed) -> Computed:
    return site.stack.relu(x)


@_rule("LeakyRelu", "PRelu")
def _leaky_relu(site: Site, x: Computed, slope: Operand | None = None) -> Computed:
    stack = site.stack
    leak = np.array(site.node.get("alpha", 0.01) if slope is None else _constant(slope), float)
    return stack.add(stack.times(stack.relu(x), 1 - leak), stack.times(x, leak))


@_rule("Max")
def _max(site: Site, *operands: Operand) -> Computed:
    result: Computed = reduce(site.stack.maximum, _computed_first(*operands))
    return result


@_rule("Min")
def _min(site: Site, *operands: Operand) -> Computed:
    result: Computed = reduce(site.stack.minimum, _computed_first(*operands))
    return result


@_rule("Clip")
def _clip(
    site: Site, x: Computed, least: Operand | None = None, most: Operand | None = None
) -> Computed:
    low = np.array(site.node.get("min", -np.inf)) if least is None else _constant(least)
    high = np.array(site.node.get("max", np.inf)) if most is None else _constant(most)
    if low > -_OPEN:
        x = site.stack.maximum(x, low)
    return site.stack.minimum(x, high) if high < _OPEN else x


@_rule("Conv")
def _conv(site: Site, x: Operand, weight: Operand, bias: Operand | None = None) -> Computed:
    result = _convolved(site, _computed(x), _constant(weight))
    if bias is None:
        return result
    return site.stack.add(result, _constant(bias).reshape(-1, *[1] * (len(site.shape) - 2)))


@_rule("AveragePool")
def _average_pool(site: Site, x: Computed) -> Computed:
    kernel = site.node.get("kernel_shape")
    sums = _convolved(site, x, np.ones((site.shape[1], 1, *kernel), np.float32))
    # Windows at an edge differ in how many values they hold, and in how many they count.
    held = sum(ids != _OUTSIDE for ids in _taps(site, x))
    share = np.asarray(OPERATORS["AveragePool"](site.node, torch.ones(x.ids.shape)))
    return site.stack.times(sums, 1 / np.round(held / share))


@_rule("MaxPool")
def _max_pool(site: Site, x: Computed) -> Computed:
    taps = np.stack(_taps(site, x))
    candidates = [Computed(ids) for ids in np.where(taps == _OUTSIDE, taps.max(axis=0), taps)]
    while len(candidates) > 1:
        candidates.append(site.stack.maximum(candidates.pop(0), candidates.pop(0)))
    return candidates[0]


@_rule("GlobalAveragePool")
def _global_average_pool(site: Site, x: Computed) -> Computed:
    rows = Computed(x.ids.reshape(site.shape[1], -1))
    return site.stack.times(site.stack.sum_rows(rows), 1 / rows.ids.shape[1])


@_rule("ReduceSum")
def _reduce_sum(site: Site, x: Computed, given: Array | None = None) -> Computed:
    axes = site.node.get("axes", []) if given is None else given.tolist()
    if not axes and site.node.get("noop_with_empty_axes"):
        return x
    axes = axes or list(range(x.ids.ndim))
    last = np.moveaxis(x.ids, axes, range(-len(axes), 0))
    return site.stack.sum_rows(Computed(last.reshape(np.prod(site.shape, dtype=int), -1)))


@_rule("ReduceMean")
def _reduce_mean(site: Site, x: Computed, given: Array | None = None) -> Computed:
    sums = _reduce_sum(site, x, given)
    return site.stack.times(sums, sums.ids.size / x.ids.size)


def _window(site: Site, x: Computed, kernel: tuple[int, ...]) -> Window:
    if len(kernel) > 2 or len(x.ids) > 1:
        raise UnboundedError("over a volume, or over several images a row")
    return window_of(site.node, x.ids.shape, kernel)


def _convolved(site: Site, x: Computed, weight: Array) -> Computed:
    window = _window(site, x, weight.shape[2:])
    flat = 4 - weight.ndim  # A signal is an image of height 1.
    result = site.stack.convolve(
        Computed(x.ids.reshape(x.ids.shape[1], -1, x.ids.shape[-1])),
        weight.reshape(*weight.shape[:2], -1, weight.shape[-1]),
        [1] * flat + list(site.shape[2:]),
        [1] * flat + window.strides,
        [1] * flat + window.dilations,
        [0] * flat + window.before,
    )
    return Computed(result.ids.reshape(site.shape))


def _taps(site: Site, x: Computed) -> list[Array]:
    """For each place in a pool's window, the ids there in the result's shape."""
    window = _window(site, x, site.node.get("kernel_shape"))
    sides = zip(window.before, np.add(window.after, window.overhang), strict=True)
    padded = np.pad(x.ids, [(0, 0), (0, 0), *sides], constant_values=_OUTSIDE)
    taps = []
    for tap in np.ndindex(*window.kernel):
        axes = zip(tap, window.dilations, site.shape[2:], window.strides, strict=True)
        taps.append(
            padded[..., *np.ix_(*(n * dilation + np.arange(k) * by for n, dilation, k, by in axes))]
        )
    return taps
