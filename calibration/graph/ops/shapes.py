"""Operators that make constants, or move values without changing them."""

import math

import torch
from torch import Tensor

from calibration.graph.ops.registry import Node, Registry, from_array

operators = Registry()


@operators.add("Constant")
def constant(node: Node) -> Tensor:
    ((name, value),) = node.attributes.items()
    return from_array(value) if name == "value" else torch.tensor(value)


@operators.add("ConstantOfShape")
def constant_of_shape(node: Node, sizes: Tensor) -> Tensor:
    value = (
        torch.zeros(1, device="cpu") if node.get("value") is None else from_array(node.get("value"))
    )
    return torch.full(sizes.tolist(), value.item(), dtype=value.dtype)


@operators.add("Range")
def range_(_: Node, start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    return torch.arange(start.item(), limit.item(), step.item(), dtype=start.dtype)


@operators.add("Shape")
def shape(node: Node, x: Tensor) -> Tensor:
    sizes = x.shape[node.get("start") : node.get("end")]
    return torch.tensor(sizes, dtype=torch.int64, device="cpu")


@operators.add("Size")
def size(_: Node, x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), device="cpu")


@operators.add("Reshape")
def reshape(node: Node, x: Tensor, sizes: Tensor) -> Tensor:
    wanted = sizes.tolist()
    if not node.get("allowzero"):
        wanted = [size or x.shape[axis] for axis, size in enumerate(wanted)]
    return x.reshape(wanted)


@operators.add("Flatten")
def flatten(node: Node, x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[: node.get("axis", 1)]), -1)


@operators.add("Transpose")
def transpose(node: Node, x: Tensor) -> Tensor:
    return x.permute(node.get("perm") or list(reversed(range(x.ndim))))


@operators.add("Squeeze")
def squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    dims = node.argument("axes", axes)
    return x.squeeze() if dims is None else x.squeeze(dims)


@operators.add("Unsqueeze")
def unsqueeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    dims = node.argument("axes", None if axes is None else axes.reshape(-1))
    for dim in sorted(dim % (x.ndim + len(dims)) for dim in dims):
        x = x.unsqueeze(dim)
    return x


@operators.add("Expand")
def expand(_: Node, x: Tensor, sizes: Tensor) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, sizes.tolist()))


@operators.add("Tile")
def tile(_: Node, x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(repeats.tolist())


@operators.add("Concat")
def concat(node: Node, *inputs: Tensor) -> Tensor:
    return torch.cat(inputs, node.get("axis"))


@operators.add("Split")
def split(node: Node, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = node.get("axis", 0)
    even = math.ceil(x.shape[axis] / node.output_count)
    return torch.split(x, node.argument("split", sizes, even), axis)


@operators.add("DepthToSpace")
def depth_to_space(node: Node, x: Tensor) -> Tensor:
    block = node.get("blocksize")
    if node.get("mode", "DCR") == "DCR":
        x = x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, block)


@operators.add("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor) -> Tensor:
    moved = torch.pixel_unshuffle(x, node.get("blocksize"))
    if node.get("mode", "DCR") == "DCR":
        moved = moved.unflatten(1, (x.shape[1], -1)).transpose(1, 2).flatten(1, 2)
    return moved


@operators.add("Slice")
def slice_(
    node: Node,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = node.argument("starts", starts)
    for axis, start, end, step in zip(
        node.argument("axes", axes, range(len(firsts))),
        firsts,
        node.argument("ends", ends),
        node.argument("steps", steps, [1] * len(firsts)),
        strict=True,
    ):
        span = slice(*slice(start, end, step).indices(x.shape[axis]))
        if step > 0:
            x = x[(slice(None),) * (axis % x.ndim) + (span,)]
        else:  # torch has no negative strides.
            indices = torch.tensor(range(span.start, span.stop, step), dtype=torch.int64)
            x = x.index_select(axis, indices)
    return x
