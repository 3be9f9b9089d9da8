"""Operators that find, pick or place values by their indices."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from calibration.graph.ops.registry import Node, Registry

operators = Registry()


@operators.add("Gather")
def gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.get("axis", 0) % x.ndim
    taken = x.index_select(axis, indices.reshape(-1) % x.shape[axis])
    return taken.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


@operators.add("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.get("axis", 0)
    return x.gather(axis, indices.long() % x.shape[axis])


@operators.add("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    batch = [
        torch.arange(indices.shape[axis]).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis in range(node.get("batch_dims", 0))
    ]
    return x[(*batch, *indices.unbind(-1))]


@operators.add("ScatterND")
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    reduction = node.get("reduction", "none")
    if reduction not in ("none", "add"):
        raise NotImplementedError(f"ScatterND with the reduction {reduction}")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


def _arg(function: Callable[..., Tensor], node: Node, x: Tensor) -> Tensor:
    axis, keep = node.get("axis", 0), bool(node.get("keepdims", 1))
    if node.get("select_last_index"):
        last: Tensor = x.shape[axis] - 1 - function(x.flip(axis), axis, keep)
        return last
    return function(x, axis, keep)


operators["ArgMax"] = partial(_arg, torch.argmax)
operators["ArgMin"] = partial(_arg, torch.argmin)


@operators.add("TopK")
def top_k(node: Node, x: Tensor, count: Tensor | None = None) -> tuple[Tensor, ...]:
    axis, k = node.get("axis", -1), node.get("k") if count is None else int(count.item())
    ordered = x.sort(dim=axis, descending=bool(node.get("largest", 1)), stable=True)
    return tuple(part.narrow(axis, 0, k) for part in ordered)


@operators.add("Trilu")
def triangle(node: Node, x: Tensor, diagonal: Tensor | None = None) -> Tensor:
    offset = 0 if diagonal is None else int(diagonal.item())
    return x.triu(offset) if node.get("upper", 1) else x.tril(offset)
