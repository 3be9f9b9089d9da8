"""Convolution, pooling and padding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from calibration.graph.ops.registry import Node, Registry

operators = Registry()


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or a pool, with one entry for each spatial axis.

    `before` and `after` are the padding, and `overhang` is what ceil_mode adds past that.
    """

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    overhang: list[int]


def window_of(node: Node, shape: Sequence[int], kernel: Sequence[int]) -> Window:
    rank, auto_pad = len(kernel), node.get("auto_pad", "NOTSET")
    strides, dilations = node.get("strides", [1] * rank), node.get("dilations", [1] * rank)
    pads = node.get("pads", [0] * 2 * rank)
    before, after, overhang = pads[:rank], pads[rank:], [0] * rank
    for axis, (size, stride) in enumerate(zip(shape[2:], strides, strict=True)):
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            total = max(0, (math.ceil(size / stride) - 1) * stride + reach - size)
            before[axis] = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after[axis] = total - before[axis]
        elif node.get("ceil_mode"):
            padded = before[axis] + size + after[axis]
            last_start = math.ceil((padded - reach) / stride) * stride
            if last_start < before[axis] + size:  # A window may not start in the padding.
                overhang[axis] = last_start + reach - padded
    return Window(list(kernel), strides, dilations, before, after, overhang)


def _pad(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last axes. torch lists them last to first."""
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


@operators.add("Conv")
def conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window = window_of(node, x.shape, weight.shape[2:])
    padding = window.before
    if window.before != window.after:
        x, padding = _pad(x, window.before, window.after), [0] * len(padding)
    function = (functional.conv1d, functional.conv2d, functional.conv3d)[x.ndim - 3]
    return function(
        x, weight, bias, window.strides, padding, window.dilations, node.get("group", 1)
    )


@operators.add("ConvTranspose")
def conv_transpose(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rank = x.ndim - 2
    if node.get("output_shape") or node.get("auto_pad", "NOTSET").startswith("SAME"):
        raise NotImplementedError("ConvTranspose with implied padding")
    function = getattr(functional, f"conv_transpose{rank}d")
    strides, dilations = node.get("strides", 1), node.get("dilations", 1)
    full = function(x, weight, None, strides, 0, 0, node.get("group", 1), dilations)
    pads, extra = node.get("pads", [0] * 2 * rank), node.get("output_padding", [0] * rank)
    after = [more - less for more, less in zip(extra, pads[rank:], strict=True)]
    y = _pad(full, [-amount for amount in pads[:rank]], after)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


@operators.add("MaxPool")
def max_pool(node: Node, x: Tensor) -> Tensor:
    window = window_of(node, x.shape, node.get("kernel_shape"))
    after = [sum(pair) for pair in zip(window.after, window.overhang, strict=True)]
    function = (functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)[x.ndim - 3]
    padded = _pad(
        x, window.before, after, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    )
    pooled: Tensor = function(padded, window.kernel, window.strides, 0, window.dilations)
    return pooled


@operators.add("AveragePool")
def average_pool(node: Node, x: Tensor) -> Tensor:
    window = window_of(node, x.shape, node.get("kernel_shape"))
    if set(window.dilations) != {1}:
        raise NotImplementedError("AveragePool with dilations")
    function = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[x.ndim - 3]

    def pool(values: Tensor, padding_value: float) -> Tensor:
        padded = _pad(values, window.before, window.after, padding_value)
        padded = _pad(padded, [0] * len(window.kernel), window.overhang)
        return function(padded, window.kernel, window.strides)

    # The same pooling of ones gives the share of each window that counts.
    return pool(x, 0) / pool(torch.ones(1, 1, *x.shape[2:]), node.get("count_include_pad", 0))


@operators.add("GlobalAveragePool")
def global_average_pool(_: Node, x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operators.add("GlobalMaxPool")
def global_max_pool(_: Node, x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


@operators.add("Pad")
def pad(
    node: Node,
    x: Tensor,
    pads: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    amounts, padded_axes = node.argument("pads", pads), node.argument("axes", axes, range(x.ndim))
    before, after = [0] * x.ndim, [0] * x.ndim
    for index, axis in enumerate(padded_axes):
        before[axis], after[axis] = amounts[index], amounts[index + len(padded_axes)]
    mode = node.get("mode", "constant")
    if mode == "constant":
        fill = node.get("value", 0) if value is None else value.item()
        # A negative amount crops. It comes second, since it may reach into the other side's fill.
        for part in (max, min):
            x = _pad(x, [part(n, 0) for n in before], [part(n, 0) for n in after], fill)
        return x
    for axis, size in enumerate(x.shape):
        if before[axis] or after[axis]:
            # These modes repeat only what a crop leaves.
            first, stop = max(0, -before[axis]), size - max(0, -after[axis])
            positions = torch.arange(-before[axis], size + after[axis]) - first
            x = x.index_select(axis, first + _source(positions, stop - first, mode))
    return x


def _source(positions: Tensor, size: int, mode: str) -> Tensor:
    """The index that each position, inside the axis or past its ends, takes its value from."""
    if mode == "wrap":
        return positions % size
    if mode == "edge" or size == 1:
        return positions.clamp(0, size - 1)
    return size - 1 - (positions % (2 * size - 2) - (size - 1)).abs()
