"""Dense layers, normalisations and softmax."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from calibration.graph.ops.registry import Node, Registry

operators = Registry()


@operators.add("Gemm")
def gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    product = (a.mT if node.get("transA") else a) @ (b.mT if node.get("transB") else b)
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    if alpha != 1:
        product = product * alpha
    return product if c is None else torch.add(product, c, alpha=beta)


@operators.add("Einsum")
def einsum(node: Node, *inputs: Tensor) -> Tensor:
    return torch.einsum(node.get("equation"), *inputs)


@operators.add("Dropout")
def dropout(
    _: Node, x: Tensor, _ratio: Tensor | None = None, train: Tensor | None = None
) -> Tensor:
    if train is not None and train.item():
        raise NotImplementedError("Dropout in training mode")
    return x


@operators.add("BatchNormalization")
def batch_norm(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    if node.get("training_mode"):
        raise NotImplementedError("BatchNormalization in training mode")
    return functional.batch_norm(x, mean, variance, scale, bias, eps=node.get("epsilon", 1e-5))


@operators.add("InstanceNormalization")
def instance_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return functional.instance_norm(x, weight=scale, bias=bias, eps=node.get("epsilon", 1e-5))


@operators.add("LayerNormalization")
def layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    shape = x.shape[node.get("axis", -1) :]
    scaled = functional.layer_norm(x, shape, eps=node.get("epsilon", 1e-5)) * scale
    return scaled if bias is None else scaled + bias


@operators.add("GroupNormalization")
def group_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    # Before opset 21 they hold a value for each group, not each channel.
    scale, bias = (each.repeat_interleave(x.shape[1] // len(each)) for each in (scale, bias))
    return functional.group_norm(x, node.get("num_groups"), scale, bias, node.get("epsilon", 1e-5))


@operators.add("RMSNormalization")
def rms_norm(node: Node, x: Tensor, scale: Tensor) -> Tensor:
    axes = list(range(node.get("axis", -1) % x.ndim, x.ndim))
    return x * torch.rsqrt(x.square().mean(axes, True) + node.get("epsilon", 1e-5)) * scale


@operators.add("LpNormalization")
def lp_norm(node: Node, x: Tensor) -> Tensor:
    return functional.normalize(x, node.get("p", 2), node.get("axis", -1), eps=1e-30)


@operators.add("LRN")
def local_response_norm(node: Node, x: Tensor) -> Tensor:
    size = node.get("size")
    squares = functional.pad(x.square().movedim(1, -1), ((size - 1) // 2, size // 2))
    mean = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return x / torch.pow(
        mean * node.get("alpha", 1e-4) + node.get("bias", 1), node.get("beta", 0.75)
    )


@operators.add("Attention")
def attention(
    node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *cache: Tensor | None
) -> Tensor:
    windowed = max(node.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0
    if windowed or any(each is not None for each in cache):
        raise NotImplementedError("Attention with a cache or a window")
    if flat := q.ndim == 3:
        q = q.unflatten(2, (node.get("q_num_heads"), -1)).transpose(1, 2)
        k, v = (
            each.unflatten(2, (node.get("kv_num_heads"), -1)).transpose(1, 2) for each in (k, v)
        )
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * node.get("scale", q.shape[-1] ** -0.5)
    if cap := node.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    if node.get("is_causal"):
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    mixed: Tensor = scores.softmax(-1).nan_to_num(0) @ v  # A query that may see nothing gets 0.
    return mixed.transpose(1, 2).flatten(2) if flat else mixed


def _softmax(function: Callable[[Tensor, int], Tensor], node: Node, x: Tensor) -> Tensor:
    if node.opset >= 13:
        return function(x, node.get("axis", -1))
    # Older opsets normalise over `axis` and every axis after it.
    return function(x.flatten(node.get("axis", 1)), -1).reshape(x.shape)


operators["Softmax"] = partial(_softmax, torch.softmax)
operators["LogSoftmax"] = partial(_softmax, torch.log_softmax)
