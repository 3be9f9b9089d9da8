"""The one decoder of images, for calibration and for serving, so that a file gives one tensor.

Each image is turned as its EXIF tag says, loses any alpha channel, and is made grey or RGB. It
keeps its full depth, which takes other libraries where Pillow would cut it to 8 bits. AVIF is the
exception, and is decoded to 8 bits. So is every file for a model of transformers, which reads them
that way itself.
"""

import io
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np

from guard.bundle.preprocessing import AS_THEY_ARE, DEEP_WHITE, NO_PIXELS, WHITE
from guard.bundle.resize_crop import Pixels, ResizeCrop, check_pixels, too_many_pixels
from guard.errors import GuardError, needs_extra, one_line
from guard.rows.arrays import unlike_calibration
from guard.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

# A file's path or its bytes, or an image that Pillow holds.
ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | Image"

SENT_FORMATS = ("JPEG", "PNG", "WEBP")  # In requests. Each further decoder is one more to trust.
_FORMATS = (*SENT_FORMATS, "BMP", "GIF", "TIFF", "AVIF", "PPM")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_MAGIC = b"\x89PNG"
_PNG_DEPTH, _PNG_COLOUR = 24, 25  # Their places in the file.
_GREY_MODES = ("1", "L", "LA")
_ORIENTATION = 0x0112
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK = 0, 1, 2, 5  # TIFF's photometric interpretations.
_CHANNELS = {_WHITE_IS_ZERO: (1, 2), _BLACK_IS_ZERO: (1, 2, 3, 4), _RGB: (3, 4), _CMYK: (4,)}
_LUMA = np.array([0.299, 0.587, 0.114])  # As Pillow weighs them.
# Each scan of a progressive JPEG is a pass over all its pixels, and encoders write about ten.
_MAX_SCANS, _START_OF_SCAN = 500, b"\xff\xda"
# The most that is held at once for each pixel, by the decoder, a rotation and a conversion.
_BYTES_A_PIXEL = {"8 bits": 14, "WEBP": 24, "deep": 48}


@dataclass(frozen=True)
class Picture:
    """An open image, of which only the header has been read. Errors call it `name`."""

    name: str
    height: int
    width: int
    is_grey: bool
    white: int | None  # None for floats and signed numbers, which have no scale of their own.
    decode: Callable[[bool], Pixels]  # Turned as its tag says: in grey, or else in RGB.
    bytes_a_pixel: int = _BYTES_A_PIXEL["deep"]

    def peak_bytes(self, resize_crop: ResizeCrop) -> int:
        """A bound on the memory that decoding, resizing and cropping the image take."""
        height, width = resize_crop.resized(self.height, self.width)
        check_pixels(height, width, f"{self.name}, once it is resized,")
        between = max(height * self.width, width * self.height)  # One axis is resized at a time.
        pixels = max(self.height * self.width, between) + height * width
        return self.bytes_a_pixel * pixels


@contextmanager
def open_image(
    source: ImageSource, name: str, resize_crop: ResizeCrop, formats: Sequence[str] = _FORMATS
) -> Iterator[Picture]:
    """Open an image and read its header.

    Whatever a decoder raises, here or in the block, becomes a `GuardError` with the image's `name`.
    """
    try:
        with ExitStack() as stack:
            picture = _open(stack, source, name, formats, resize_crop.is_of_transformers)
            check_pixels(picture.height, picture.width, name)
            yield picture
    except (GuardError, MemoryError):
        raise
    except Exception as error:  # The decoders' exceptions share no base class.
        raise _refusal(error, name, formats) from error


def as_images(data: Any) -> list[ImageSource] | None:
    """`data` as a list, if it is one or more paths, files' bytes or images of Pillow."""
    items = list(data) if isinstance(data, list | tuple) and data and _is_image(data[0]) else [data]
    return items if all(map(_is_image, items)) else None


def sendable_files(data: object) -> list[bytes] | None:
    """The content of each file in `data`, if all are files in formats that a request may carry."""
    files = []
    for source in as_images(data) or ():
        if isinstance(source, bytes | bytearray | memoryview):
            files.append(bytes(source))
        elif isinstance(source, str | os.PathLike) and os.path.isfile(source):  # noqa: PTH113
            files.append(Path(source).read_bytes())
        else:
            return None
    return files if files and all(map(sent_suffix, files)) else None


def name_of(source: ImageSource, row: int) -> str:
    return f"{source} (row {row})" if isinstance(source, str | os.PathLike) else f"row {row}"


def sent_suffix(start: bytes) -> str | None:
    """The usual suffix of a file that starts so, if a request may carry its format."""
    if start.startswith(b"RIFF") and start[8:12] == b"WEBP":
        return ".webp"
    return ".jpg" if start.startswith(b"\xff\xd8") else ".png" if start[:4] == _PNG_MAGIC else None


def in_data_units(pixels: Array, white: int | None, bundle_white: int | None) -> Array:
    """Pixels as float32 over their `white`, or as levels if the bundle takes plain numbers."""
    if white is not None and bundle_white == NO_PIXELS:
        raise unlike_calibration(NO_PIXELS)
    values = pixels.astype(np.float32)
    return values if white is None or bundle_white == AS_THEY_ARE else values / np.float32(white)


def _is_image(item: object) -> bool:
    is_file = isinstance(item, str | os.PathLike | bytes | bytearray | memoryview)
    return is_file or hasattr(item, "getbands")


def _open(
    stack: ExitStack, source: ImageSource, name: str, formats: Sequence[str], has_8_bits: bool
) -> Picture:
    from PIL import Image

    if isinstance(source, Image.Image):
        return _in_pillow(source, name, has_8_bits, is_ours=False)
    file: BinaryIO
    if not isinstance(source, str | os.PathLike):
        file = io.BytesIO(source)
    elif Path(source).is_file():
        file = stack.enter_context(Path(source).open("rb"))  # noqa: SIM115
    elif Path(source).is_dir():
        raise GuardError(
            f"{name} is a folder; give a list of its image files, such as "
            "sorted(Path(folder).rglob('*.png'))"
        )
    else:  # Opening a pipe would wait for ever.
        raise GuardError(f"cannot read the image in {name}: it is no file; check the path")
    start = file.read(_PNG_COLOUR + 1)
    file.seek(0)
    may_be_deep_tiff = start.startswith(_TIFF_MAGIC) and "TIFF" in formats and not has_8_bits
    if may_be_deep_tiff and (picture := _deep_tiff(stack, file, name)) is not None:
        return picture
    image = stack.enter_context(Image.open(file, formats=tuple(formats)))
    if image.info.get("progressive") and _content(file).count(_START_OF_SCAN) > _MAX_SCANS:
        raise OSError(f"it has over {_MAX_SCANS} scans, which is the limit")
    deep = None if has_8_bits else _deep_colour(image, file, start, name)
    return deep or _in_pillow(image, name, has_8_bits, is_ours=True)


def _in_pillow(image: "Image", name: str, has_8_bits: bool, is_ours: bool) -> Picture:
    """A `Picture` that Pillow decodes. Unless `is_ours`, the caller's image is not modified."""
    from PIL import ImageOps

    if image.mode.startswith(("I", "F")):
        if has_8_bits:
            raise GuardError(
                f"{name} is grey with more than 8 bits, which the model's own preprocessing would "
                "clip to white; save it with 8 bits"
            )
        is_whole = image.mode != "F"
        read = partial(np.asarray, image, np.uint16 if is_whole else np.float32)
        return _deep(image, name, True, DEEP_WHITE if is_whole else None, read)

    def decode(grey: bool) -> Pixels:
        upright = image if is_ours else image.copy()
        ImageOps.exif_transpose(upright, in_place=True)
        upright.info.pop("transparency", None)  # It is dropped either way, and so without warning.
        mode = "L" if grey else "RGB"
        return upright if upright.mode == mode else upright.convert(mode)

    size = _BYTES_A_PIXEL["WEBP" if image.format == "WEBP" else "8 bits"]
    return Picture(name, image.height, image.width, image.mode in _GREY_MODES, WHITE, decode, size)


def _deep_colour(image: Any, file: BinaryIO, start: bytes, name: str) -> Picture | None:
    """A PNG or Netpbm image with several channels of more than 8 bits."""
    if start.startswith(_PNG_MAGIC) and start[_PNG_DEPTH] == 16 and start[_PNG_COLOUR]:
        with needs_extra("data"):
            from imagecodecs import png_decode

        is_grey = not start[_PNG_COLOUR] & 2
        return _deep(image, name, is_grey, DEEP_WHITE, lambda: png_decode(_content(file)))
    if start.startswith(b"P6") and (white := _ppm_white(image)) > WHITE:
        shape = (image.height, image.width, 3)

        def read() -> Array:
            return np.ndarray(shape, ">u2", _content(file), image.tile[0].offset).astype(np.uint16)

        return _deep(image, name, False, white, read)
    return None


def _deep(
    image: "Image", name: str, is_grey: bool, white: int | None, read: Callable[[], Array]
) -> Picture:
    def decode(grey: bool) -> Array:
        return _with_channels(_upright(read(), image.getexif().get(_ORIENTATION, 1)), grey)

    return Picture(name, image.height, image.width, is_grey, white, decode)


def _deep_tiff(stack: ExitStack, file: BinaryIO, name: str) -> Picture | None:
    """A TIFF's first page, or None if it has 8 unsigned bits or fewer, which Pillow reads."""
    with needs_extra("data"):
        import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # It logs what it then raises.
    page = stack.enter_context(tifffile.TiffFile(file)).pages.first
    if page.dtype in (np.uint8, np.bool_):
        return None
    is_known = page.samplesperpixel in _CHANNELS.get(page.photometric, ())
    has_no_white = page.photometric == _CMYK and page.dtype != np.uint16
    if not is_known or has_no_white or page.imagedepth > 1:
        raise GuardError(
            f"{name} has the shape {list(page.shape)}, and is neither grey nor RGB; convert it to "
            "one of those, or save the data as .npy"
        )
    white = (1 << page.bitspersample) - 1 if page.dtype == np.uint16 else None

    def decode(grey: bool) -> Array:
        return _with_channels(_tiff_pixels(page, white), grey)

    return Picture(name, page.imagelength, page.imagewidth, page.samplesperpixel < 3, white, decode)


def _content(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()


def _ppm_white(image: Any) -> int:
    """A PPM's greatest level, which Pillow shows only in its decoder's arguments."""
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


def _refusal(error: Exception, name: str, formats: Sequence[str]) -> GuardError:
    from PIL import Image, UnidentifiedImageError

    if isinstance(error, Image.DecompressionBombError):
        return too_many_pixels(name)
    cause = one_line(error)[:200]
    if isinstance(error, UnidentifiedImageError):
        cause = f"it is damaged, or is none of {', '.join(formats)}"
    return GuardError(f"cannot read the image in {name}: {cause}; save it again, or leave it out")
