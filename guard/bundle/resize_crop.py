"""Resizes and crops images. Files and arrays both come through here, so they cannot disagree."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

import numpy as np

from guard.errors import GuardError
from guard.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Interpolation: TypeAlias = Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]
Pixels: TypeAlias = "Array | Image"  # [height, width, 1 or 3], or in Pillow's mode L or RGB.

INTERPOLATIONS: tuple[Interpolation, ...] = get_args(Interpolation)
MAX_PIXELS = 1 << 26


@dataclass(frozen=True)
class ResizeCrop:
    """A resize, and then a crop from the centre. Sizes are (height, width).

    `convention` names the library that is followed where the two differ. torchvision rounds a
    crop's offset to the nearest even pixel, and transformers rounds it down. transformers also
    reads every file with 8 bits and three colours, and resizes even an array of the model's size.
    """

    resize: tuple[int, ...] | None = None  # One number is the shorter side.
    crop: tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"  # One of Pillow's filters.
    convention: Literal["torchvision", "transformers"] = "torchvision"

    @property
    def is_of_transformers(self) -> bool:
        return self.convention == "transformers"

    def apply(self, pixels: Pixels, name: str) -> Array:
        """Resize and crop one image, to [height, width, 1 or 3]. Errors call it `name`."""
        size = pixels.shape[:2] if isinstance(pixels, np.ndarray) else pixels.size[::-1]
        height, width = self.resized(size[0], size[1])
        check_pixels(height, width, f"{name}, once it is resized,")
        if (height, width) != size:
            pixels = _resize(pixels, height, width, self.interpolation)
        pixels = np.atleast_3d(np.asarray(pixels))
        if self.crop is None:
            return pixels
        if self.crop[0] > height or self.crop[1] > width:
            raise GuardError(
                f"{name} is {width}x{height} pixels, smaller than --crop; "
                f"give a larger image, or calibrate with --resize {max(self.crop)} or more"
            )
        whole = int if self.is_of_transformers else round
        top, left = whole((height - self.crop[0]) / 2), whole((width - self.crop[1]) / 2)
        return pixels[top : top + self.crop[0], left : left + self.crop[1]]

    def apply_to_rows(self, images: Array) -> Array:
        """Resize and crop a batch whose channels are first, last or absent. They come back last."""
        images = channels_last(images)
        if images.shape[-1] not in (1, 3):
            return images  # They are no images, and their shape is refused later.
        resized = np.stack([self.apply(image, f"row {row}") for row, image in enumerate(images)])
        return (
            resized.repeat(3 // resized.shape[-1], axis=-1) if self.is_of_transformers else resized
        )

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """An image's size before the crop."""
        if self.resize is None:
            return height, width
        if len(self.resize) == 2:
            return self.resize[0], self.resize[1]
        shorter = min(height, width)
        return self.resize[0] * height // shorter, self.resize[0] * width // shorter

    def pixels(self, height: int, width: int) -> int:
        """How many pixels an image of that size has after the resize and the crop."""
        height, width = self.crop or self.resized(height, width)
        return height * width


def channels_last(images: Array) -> Array:
    """[rows, height, width, channels], from images with their channels first, last or absent."""
    if images.ndim == 3:
        return images[..., None]
    return images if images.shape[-1] in (1, 3) else np.moveaxis(images, 1, -1)


def check_pixels(height: int, width: int, name: str) -> None:
    if height * width > MAX_PIXELS:
        raise too_many_pixels(name)


def too_many_pixels(name: str) -> GuardError:
    return GuardError(
        f"{name} has over {MAX_PIXELS:,} pixels, which is the limit; make it smaller, or leave "
        "it out"
    )


def in_pillow(pixels: Pixels) -> "Image":
    """`pixels` as an image of Pillow. They must have 8 bits, or be one plane of floats."""
    from PIL import Image

    if not isinstance(pixels, np.ndarray):
        return pixels
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _resize(pixels: Pixels, height: int, width: int, interpolation: Interpolation) -> Array:
    """Resize with Pillow. Integers stay integers, and no filter overshoots the pixels' range."""
    from PIL.Image import Resampling

    def resized(image: Pixels) -> Array:
        method = Resampling[interpolation.upper()]
        return np.asarray(in_pillow(image).resize((width, height), method))

    if not isinstance(pixels, np.ndarray) or pixels.dtype == np.uint8:
        return resized(pixels)
    planes = np.dstack([resized(plane) for plane in pixels.astype(np.float32).transpose(2, 0, 1)])
    if interpolation in ("bicubic", "lanczos"):
        planes = planes.clip(pixels.min(), pixels.max())
    return (planes if pixels.dtype.kind == "f" else planes.round()).astype(pixels.dtype)
