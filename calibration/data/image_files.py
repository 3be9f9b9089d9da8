"""Decoding one image at its full depth. Pillow would cut deep colour to 8 bits."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from guard.bundle.framing import MAX_PIXELS
from guard.bundle.preprocessing import DEEP_WHITE, WHITE
from guard.errors import GuardError, needs_extra, one_line
from guard.tensors import Array

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_MAGIC = b"\x89PNG"
_PNG_DEPTH, _PNG_COLOUR = 24, 25  # Their places in the file.
_GREY_MODES = ("1", "L", "LA", "I", "F")
_ORIENTATION = 0x0112
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK = 0, 1, 2, 5  # TIFF's photometric interpretations.
_CHANNELS = {_WHITE_IS_ZERO: (1, 2), _BLACK_IS_ZERO: (1, 2, 3, 4), _RGB: (3, 4), _CMYK: (4,)}
_LUMA = np.array([0.299, 0.587, 0.114])  # As Pillow weighs them.


class Kind(NamedTuple):
    is_grey: bool
    white: int | None  # None for floats and signed numbers, which have no scale of their own.


def is_readable(path: Path) -> bool:
    """Whether a file holds an image, whatever its name."""
    try:
        inspect(path, 0)
    except GuardError:
        return False
    return True


def inspect(path: Path, row: int) -> Kind:
    """An image's kind, from its header alone."""
    with _open(path, row) as image:
        return image.kind


def decode(path: Path, row: int, grey: bool) -> Array:
    """[height, width, 1 or 3] of uint8, uint16 or float32, turned as its tag says."""
    with _open(path, row) as image:
        return image.pixels(grey)


class _Opened(NamedTuple):
    kind: Kind
    pixels: Callable[[bool], Array]  # In grey, or else in RGB.


@contextmanager
def _open(path: Path, row: int) -> Iterator[_Opened]:
    with _reading(path, row) as start:
        with _deep_tiff(path, row, start) as page:
            if page is not None:
                white = (1 << page.bitspersample) - 1 if page.dtype == np.uint16 else None
                kind = Kind(page.samplesperpixel < 3, white)
                yield _Opened(kind, lambda grey: _with_channels(_tiff_pixels(page, white), grey))
                return
        with _open_in_pillow(path, row) as image:
            yield _deep(path, image, start) or _Opened(
                Kind(image.mode in _GREY_MODES, WHITE), partial(_by_pillow, image)
            )


def _by_pillow(image: "ImageFile", grey: bool) -> Array:
    from PIL import ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    return np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB")))


def _deep(path: Path, image: "ImageFile", start: bytes) -> _Opened | None:
    """A PNG or Netpbm image of more than 8 bits."""
    read: Callable[[], Array]
    if start.startswith(_PNG_MAGIC) and start[_PNG_DEPTH] == 16:
        with needs_extra("data"):
            import imagecodecs

        kind = Kind(not start[_PNG_COLOUR] & 2, DEEP_WHITE)
        read = lambda: imagecodecs.png_decode(path.read_bytes())  # noqa: E731
    elif image.mode in ("I", "F"):
        kind = Kind(True, DEEP_WHITE if image.mode == "I" else None)
        read = partial(np.asarray, image, np.uint16 if image.mode == "I" else np.float32)
    elif start.startswith(b"P6") and (white := _ppm_white(image)) > WHITE:
        kind, shape = Kind(False, white), (image.height, image.width, 3)
        levels = np.memmap(path, ">u2", "r", image.tile[0].offset, shape)
        read = partial(np.array, levels, np.uint16)
    else:
        return None

    def pixels(grey: bool) -> Array:
        return _with_channels(_upright(read(), image.getexif().get(_ORIENTATION, 1)), grey)

    return _Opened(kind, pixels)


def _ppm_white(image: Any) -> int:
    """Pillow gives the greatest level to its decoder, unless that is 255."""
    arguments = image.tile[0].args
    return int(arguments[-1]) if image.tile[0].codec_name == "ppm" else WHITE


def _tiff_pixels(page: Any, white: int | None) -> Array:
    pixels = page.asarray(maxworkers=1)
    if not pixels.size:
        raise ValueError("it has no pixels")
    if "S" in page.axes:
        pixels = np.moveaxis(pixels, page.axes.index("S"), -1)
    if white is None:
        pixels = pixels.astype(np.float32)
    elif page.photometric in (_WHITE_IS_ZERO, _CMYK):
        pixels = white - pixels
        if page.photometric == _CMYK:
            pixels = (pixels[..., :3] * (pixels[..., 3:] / white)).round().astype(np.uint16)
    return _upright(pixels, page.tags.valueof(_ORIENTATION, 1))


def _upright(pixels: Array, orientation: int) -> Array:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def _with_channels(pixels: Array, grey: bool) -> Array:
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] < 3:
        return pixels[..., :1].repeat(1 if grey else 3, axis=2)
    if not grey:
        return pixels[..., :3]
    luma: Array = pixels[..., :3] @ _LUMA[:, None]
    return (luma if pixels.dtype.kind == "f" else luma.round()).astype(pixels.dtype)


def _too_large(path: Path, row: int) -> GuardError:
    return GuardError(
        f"{path} (row {row}) has over {MAX_PIXELS:,} pixels; resize it, or move it away"
    )


@contextmanager
def _reading(path: Path, row: int) -> Iterator[bytes]:
    """The file's first bytes. Whatever a decoder then raises gets the file's name."""
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise OSError("it is no file")
        with path.open("rb") as file:
            start = file.read(_PNG_COLOUR + 1)
        with warnings.catch_warnings(action="ignore"):
            yield start
    except GuardError:
        raise
    except Exception as error:  # The decoders' exceptions share no base class.
        raise GuardError(
            f"cannot read the image {path} (row {row}: {one_line(error)}); save it again, or move "
            "it away"
        ) from error


@contextmanager
def _deep_tiff(path: Path, row: int, start: bytes) -> Iterator[Any]:
    """Its first page, if it is a TIFF file of anything but 8 unsigned bits or fewer."""
    if not start.startswith(_TIFF_MAGIC):
        yield None
        return
    with needs_extra("data"):
        import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # It logs what it then raises.
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if page.dtype in (np.uint8, np.bool_):
            yield None
            return
        if page.imagewidth * page.imagelength > MAX_PIXELS:
            raise _too_large(path, row)
        is_known = page.samplesperpixel in _CHANNELS.get(page.photometric, ())
        has_no_white = page.photometric == _CMYK and page.dtype != np.uint16
        if not is_known or has_no_white or page.imagedepth > 1:
            raise GuardError(
                f"{path} (row {row}) has the shape {list(page.shape)}, and is neither grey nor "
                "RGB; convert it to one of those, or save the data as .npy"
            )
        yield page


@contextmanager
def _open_in_pillow(path: Path, row: int) -> Iterator["ImageFile"]:
    with needs_extra("data"):
        from PIL import Image

    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _too_large(path, row)
            yield image
    except Image.DecompressionBombError as error:
        raise _too_large(path, row) from error
