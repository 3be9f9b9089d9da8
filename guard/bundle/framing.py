"""Bringing images to one size. Files and arrays both come through here, so they cannot disagree."""

from dataclasses import dataclass

import numpy as np

from guard.errors import GuardError, needs_extra
from guard.tensors import Array

MAX_PIXELS = 1 << 26


@dataclass(frozen=True)
class Framing:
    """Sizes are (height, width)."""

    resize: tuple[int, ...] | None = None  # One number is the shorter side, as in torchvision.
    crop: tuple[int, int] | None = None  # From the centre, after that.

    def apply(self, pixels: Array, name: str) -> Array:
        """To one image [height, width, 1 or 3], which errors call `name`."""
        height, width = self._resized(*pixels.shape[:2])
        if height * width > MAX_PIXELS:
            raise GuardError(f"{name} has over {MAX_PIXELS:,} pixels; resize it, or move it away")
        if (height, width) != pixels.shape[:2]:
            pixels = _resize(pixels, height, width)
        if self.crop is None:
            return pixels
        if self.crop[0] > height or self.crop[1] > width:
            raise GuardError(
                f"{name} is {width}x{height} pixels, smaller than --crop; "
                f"give --resize {max(self.crop)} or more"
            )
        top = round((height - self.crop[0]) / 2)
        left = round((width - self.crop[1]) / 2)
        return pixels[top : top + self.crop[0], left : left + self.crop[1]]

    def apply_to_rows(self, images: Array) -> Array:
        """To images with their channels first, last or absent. They come back last."""
        if images.ndim == 3:
            images = images[..., None]
        elif images.shape[-1] not in (1, 3):
            images = np.moveaxis(images, 1, -1)
        if images.shape[-1] not in (1, 3):
            return images  # They are no images, and their shape is refused later.
        return np.stack([self.apply(image, f"row {row}") for row, image in enumerate(images)])

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if self.resize is None:
            return height, width
        if len(self.resize) == 2:
            return self.resize[0], self.resize[1]
        shorter = min(height, width)
        return self.resize[0] * height // shorter, self.resize[0] * width // shorter


def _resize(pixels: Array, height: int, width: int) -> Array:
    """Whole levels stay whole."""
    with needs_extra("data"):
        from PIL import Image

    def resized(plane: Array) -> Array:
        return np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))

    if pixels.dtype == np.uint8:
        return np.atleast_3d(resized(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
    planes = np.dstack([resized(plane) for plane in pixels.astype(np.float32).transpose(2, 0, 1)])
    return (planes if pixels.dtype.kind == "f" else planes.round()).astype(pixels.dtype)
