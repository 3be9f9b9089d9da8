"""Reading an image processor of transformers as a resize, a crop, a mean, a std and a colour order.

`calibration.inputs.pretrained` checks the reading against the processor itself. The reference is
the processor's Pillow backend, since the server resizes with Pillow, and the torchvision backend
rounds differently.
"""

import io
import os
from dataclasses import dataclass
from typing import Any, Literal, Self, cast

import numpy as np
from PIL import Image

from guard.bundle.resize_crop import Interpolation, ResizeCrop
from guard.errors import GuardError, quote
from guard.rows.images import ImageSource
from guard.tensors import Array

_DIGITS = 6  # Of a mean or a std that is read off float32 tensors.
_PROBE_SIDE = 64
_CONVNEXT_WARPS_FROM = 384  # At this size or more, it resizes to a square, and crops nothing.
_LEVIT_ENLARGES = 256 / 224


@dataclass(frozen=True)
class ImageProcessor:
    """The `original` processor of transformers, with the steps by which a server reproduces it."""

    original: Any
    resize_crop: ResizeCrop
    mean: tuple[float, ...]  # In the model's order of colours.
    std: tuple[float, ...]
    channels: Literal["rgb", "bgr"]

    @classmethod
    def of(cls, processor: Any, model: str) -> Self:
        """Read a processor's sizes from its settings, and its arithmetic from plain colours.

        Processors rescale, offset, normalise and reorder under many names, and some do so twice.
        """
        resize_crop = _resize_crop(processor, model)
        black, white, red = (
            _centre(_tensor(processor, Image.new("RGB", (_PROBE_SIDE, _PROBE_SIDE), colour)), model)
            for colour in ("black", "white", "red")
        )
        if not (white > black).all():
            raise cannot_reproduce(model, "its tensor does not rise with a pixel's level")
        mean, std = _short(-black / (white - black)), _short(1 / (white - black))
        return cls(processor, resize_crop, mean, std, "bgr" if red[0] == black[0] else "rgb")

    def tensor(self, source: ImageSource) -> Array:
        """The tensor [3, height, width] that transformers' own pipeline makes of an image."""
        from transformers.image_utils import load_image

        if isinstance(source, Image.Image):
            return _tensor(self.original, load_image(source))
        # Not by its name, which transformers might take for an address.
        is_path = isinstance(source, str | os.PathLike)
        with Image.open(cast(Any, source) if is_path else io.BytesIO(cast(Any, source))) as image:
            return _tensor(self.original, load_image(image))


def cannot_reproduce(model: str, cause: str) -> GuardError:
    return GuardError(
        f"a step of the preprocessing of {model} cannot be reproduced: {cause}. A server can "
        "resize, crop the centre and normalise; give a model that needs no more, or calibrate the "
        "torch module on its own tensors, and have clients send those"
    )


def _tensor(processor: Any, image: Image.Image) -> Array:
    outputs = processor(images=image, return_tensors="np")
    return np.asarray(outputs["pixel_values"][0] if list(outputs) == ["pixel_values"] else ())


def _centre(tensor: Array, model: str) -> Array:
    if tensor.ndim != 3 or len(tensor) != 3:
        raise cannot_reproduce(model, "it gives more or less than one tensor of three colours")
    return tensor[:, tensor.shape[1] // 2, tensor.shape[2] // 2].astype(np.float64)


def _short(values: Array) -> tuple[float, ...]:
    return tuple(float(f"{value:.{_DIGITS}g}") + 0.0 for value in values)


def _resize_crop(processor: Any, model: str) -> ResizeCrop:
    resize, crop = None, None
    if getattr(processor, "do_center_crop", None):
        crop = _sides(processor.crop_size)
    if getattr(processor, "do_resize", None):
        resize, own_crop = _resize(processor, model)
        crop = own_crop or crop
    if resize is not None and crop is None and len(resize) == 1:
        raise cannot_reproduce(model, "it crops nothing, so each photo gives another shape")
    if resize and crop and (crop[0] > resize[0] or crop[1] > resize[-1]):
        raise cannot_reproduce(model, "its crop is larger than its resized image, which it pads")
    resample = getattr(processor, "resample", None)
    name = "bilinear" if resample is None else Image.Resampling(resample).name.lower()
    return ResizeCrop(resize, crop, cast(Interpolation, name), "transformers")


def _resize(processor: Any, model: str) -> tuple[tuple[int, ...], tuple[int, int] | None]:
    """The size that a processor resizes to, and any crop that is part of that step."""
    size, kind = processor.size, type(processor).__name__
    shorter, sides = size.get("shortest_edge"), _sides(size)
    if size.get("longest_edge") or not (shorter or sides):
        stated = {key: value for key, value in dict(size).items() if value}
        raise cannot_reproduce(model, f"it resizes to {quote(stated)}")
    share = getattr(processor, "crop_pct", None)
    if kind.startswith("ConvNext"):
        if shorter >= _CONVNEXT_WARPS_FROM:
            return (shorter, shorter), None
        return (int(shorter / share),), (shorter, shorter)
    if kind.startswith("PoolFormer") and share:
        return tuple(dict.fromkeys(int(side / share) for side in sides or [shorter])), None
    if kind.startswith("Levit") and shorter:
        return (int(_LEVIT_ENLARGES * shorter),), None
    return (shorter,) if shorter else cast(tuple[int, int], sides), None


def _sides(size: Any) -> tuple[int, int] | None:
    height, width = size.get("height"), size.get("width")
    return (height, width) if height and width else None
