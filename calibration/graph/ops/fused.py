"""The fused operators that ONNX Runtime's optimiser makes of a transformer.

Its fused convolutions and dense layers are rewritten by `unfusing` instead.
"""

import torch
from torch import Tensor
from torch.nn import functional

from calibration.graph.ops import layers
from calibration.graph.ops.registry import Node, Registry

operators = Registry()

_MASKED = -10000.0


@operators.add("com.microsoft.Gelu")
@operators.add("com.microsoft.BiasGelu")
def bias_gelu(_: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.gelu(_plus(x, bias))


@operators.add("com.microsoft.FastGelu")
def fast_gelu(_: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.gelu(_plus(x, bias), approximate="tanh")


@operators.add("com.microsoft.QuickGelu")
def quick_gelu(node: Node, x: Tensor) -> Tensor:
    return x * torch.sigmoid(x * node.get("alpha", 1.702))


@operators.add("com.microsoft.FusedMatMul")
def fused_matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    def transposed(x: Tensor, side: str) -> Tensor:
        x = x.movedim(0, -2) if node.get(f"transBatch{side}") else x
        return x.mT if node.get(f"trans{side}") and x.ndim > 1 else x

    product: Tensor = transposed(a, "A") @ transposed(b, "B") * node.get("alpha", 1.0)
    return product


operators["SimplifiedLayerNormalization"] = layers.rms_norm


@operators.add("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    node: Node,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
) -> list[Tensor]:
    """A residual sum and its layer norm. The operator's other two outputs are for training."""
    total = _plus(x + skip, bias)
    epsilon = node.get("epsilon", 1e-12)
    normalised = functional.layer_norm(total, total.shape[-1:], scale, shift, epsilon)
    return [normalised, torch.empty(0), torch.empty(0), total]


@operators.add("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    node: Node, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    total = _plus(x + skip, bias)
    normalised = functional.rms_norm(total, total.shape[-1:], scale, node.get("epsilon", 1e-12))
    return [normalised, torch.empty(0), torch.empty(0), total]


@operators.add("com.microsoft.Attention")
def packed_attention(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, *masks: Tensor | None
) -> Tensor:
    projected = _plus(x @ weight, bias)
    sizes = node.get("qkv_hidden_sizes") or projected.shape[-1] // 3
    return _attend(node, projected.split(sizes, -1), masks)


@operators.add("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    node: Node, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, *masks: Tensor | None
) -> Tensor:
    parts = (q, k, v)
    biases = [None] * 3 if bias is None else bias.split([each.shape[-1] for each in parts])
    return _attend(node, tuple(map(_plus, parts, biases)), masks)


def _attend(node: Node, parts: tuple[Tensor, ...], masks: tuple[Tensor | None, ...]) -> Tensor:
    """Attention on (query, key, value). `masks` may start with one that is 0 for padded keys."""
    keys, *others = masks or [None]
    is_plain = all(each is None for each in others) and (keys is None or keys.ndim == 2)
    if not is_plain or node.get("do_rotary"):
        raise NotImplementedError("attention with a cache, a bias or rotation")
    heads = node.get("num_heads")
    attributes = {"q_num_heads": heads, "kv_num_heads": heads}
    attributes["is_causal"] = node.get("unidirectional")
    if node.get("scale"):
        attributes["scale"] = node.get("scale")
    mask = None if keys is None else (keys == 0) * node.get("mask_filter_value", _MASKED)
    mask = None if mask is None else mask[:, None, None]
    q, k, v = parts
    return layers.attention(Node(attributes, node.opset, 1), q, k, v, mask)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias
