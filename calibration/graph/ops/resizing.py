"""Resize and Upsample, which are linear along each axis, and so one matrix product for each."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from calibration.graph.ops.registry import Node, Registry
from guard.tensors import Array

operators = Registry()

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_REACH = {"linear": 1, "cubic": 2}


@operators.add("Upsample")
def upsample(node: Node, x: Tensor, scales: Tensor | None = None) -> Tensor:
    factors = node.argument("scales", scales)
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    node = Node({**node.attributes, **old}, node.opset, node.output_count)
    return _resized(node, x, range(x.ndim), factors, None)


@operators.add("Resize")
def resize(
    node: Node,
    x: Tensor,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
) -> Tensor:
    if node.opset < 11:  # The scales came second.
        return upsample(node, x, region)
    axes = node.get("axes", range(x.ndim))
    if scales is not None and scales.numel():
        return _resized(node, x, axes, scales.tolist(), None)
    if sizes is None or node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotImplementedError("Resize that keeps the aspect ratio")
    factors = [size / x.shape[axis] for axis, size in zip(axes, sizes.tolist(), strict=True)]
    return _resized(node, x, axes, factors, sizes.tolist())


def _resized(
    node: Node, x: Tensor, axes: Sequence[int], factors: list[float], sizes: list[int] | None
) -> Tensor:
    # ONNX Runtime works out sizes and places in float32, and copies a tensor that keeps its shape.
    old = [x.shape[axis] for axis in axes]
    sizes = (
        sizes or (np.array(old, np.float32) * np.array(factors, np.float32)).astype(int).tolist()
    )
    if sizes == old:
        return x
    for axis, factor, size in zip(axes, factors, sizes, strict=True):
        if factor != 1:
            weights = torch.tensor(_weights(node, x.shape[axis], size, factor), dtype=x.dtype)
            x = (x.movedim(axis, -1) @ weights.T).movedim(-1, axis)
    return x


def _weights(node: Node, old: int, new: int, factor: float) -> Array:
    """The interpolation matrix [new, old] for one axis."""
    places, mode = _places(node, old, new, factor), node.get("mode", "nearest")
    if mode == "nearest":
        nearest = _NEAREST[node.get("nearest_mode", "round_prefer_floor")](places)
        picked: Array = np.eye(old)[nearest.clip(0, old - 1).astype(int)]
        return picked
    stretch = max(1, 1 / factor) if node.get("antialias") else 1
    margin = math.ceil(_REACH[mode] * stretch) + 1
    taps = np.arange(-margin, old + margin)
    d = np.abs(places[:, None] - taps) / stretch
    if mode == "linear":
        kernel = np.maximum(0, 1 - d)
    else:
        a = node.get("cubic_coeff_a", -0.75)
        inner, outer = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        kernel = np.select([d <= 1, d < 2], [inner, outer])
    if node.get("exclude_outside"):
        kernel *= (taps >= 0) & (taps < old)
    weights: Array = kernel / kernel.sum(1, keepdims=True) @ np.eye(old)[taps.clip(0, old - 1)]
    return weights


def _places(node: Node, old: int, new: int, factor: float) -> Array:
    """Where each new index lies along the old axis."""
    index = np.arange(new, dtype=np.float32)
    mode = node.get("coordinate_transformation_mode", "half_pixel")
    centred: Array = (index + 0.5) / factor - 0.5
    places: dict[str, Array] = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (old * factor)),
        "pytorch_half_pixel": centred * (new > 1),
        "tf_half_pixel_for_nn": centred + 0.5,
        "align_corners": index * (old - 1) / max(1, new - 1),
        "asymmetric": index / factor,
    }
    if mode not in places:
        raise NotImplementedError(f"Resize with {mode}")
    return places[mode]
