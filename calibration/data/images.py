"""Reading a folder of images, with or without a subfolder for each class."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from calibration.data.reading import Reading, Source, as_name
from calibration.data.stored import StoredRows
from guard.bundle.framing import MAX_PIXELS, Framing
from guard.errors import GuardError, needs_extra, one_line, quote
from guard.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm"),
)
_SYSTEM_NAMES = ("thumbs.db", "desktop.ini", "__macosx")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")


def read_folder(folder: Path, reading: Reading) -> Source:
    """uint8 [rows, height, width, channels], in the order of the paths."""
    names = _image_names(folder)
    paths, framing = [folder.joinpath(*name) for name in names], reading.framing or Framing()
    height, width, _ = _decode(paths[0], 0, False, framing).shape
    grey = _model_is_grey(reading, height * width)
    if grey is None:
        grey = all(_is_grey(path, number) for number, path in enumerate(paths))
    shape = (height, width, 1 if grey else 3)

    def read(index: Array) -> Array:
        rows = np.empty((len(index), *shape), np.uint8)
        for row, number in zip(rows, index, strict=True):
            pixels = _decode(paths[number], number, grey, framing)
            if pixels.shape != shape:
                raise GuardError(
                    f"{paths[number]} (row {number}) is {pixels.shape[1]}x{pixels.shape[0]} "
                    f"pixels, but {paths[0]} is {width}x{height}; bring all to the model's size, "
                    "such as with --resize 256 --crop 224"
                )
            row[:] = pixels
        return rows

    folders = [name[0] for name in names]
    has_classes = all(len(name) > 1 for name in names) and len(set(folders)) > 1
    return Source(
        StoredRows((len(names), *shape), np.dtype(np.uint8), read),
        labels=np.array(folders) if has_classes else None,
        ids=np.array([as_name("/".join(name)) for name in names]),
        framing=reading.framing,
    )


def _image_names(folder: Path) -> list[tuple[str, ...]]:
    """Each image's path below `folder`, in parts."""
    files = sorted(_visible_files(folder))
    names = [name for name in files if name[-1].lower().endswith(_SUFFIXES)]
    if not names:
        raise GuardError(
            f"{folder} holds no images; give a folder of PNG or JPEG files, or one file of rows"
        )
    if others := sorted(set(files).difference(names)):
        example = quote("/".join(others[0]))
        log.warning("Passed over as no images: %s files, such as %s.", f"{len(others):,}", example)
    return names


def _visible_files(folder: Path) -> Iterator[tuple[str, ...]]:
    def refuse(error: OSError) -> None:
        raise GuardError(f"cannot read {error.filename}: {error.strerror}; check its permissions")

    def visible(names: list[str]) -> list[str]:
        return [name for name in names if name[0] != "." and name.lower() not in _SYSTEM_NAMES]

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        parts = here.relative_to(folder).parts
        # A link may lead to a class's folder, but not back to one that it lies in.
        above = {folder.joinpath(*parts[:depth]).resolve() for depth in range(len(parts) + 1)}
        folders[:] = [name for name in visible(folders) if (here / name).resolve() not in above]
        yield from ((*parts, name) for name in visible(files))


def _model_is_grey(reading: Reading, pixels: int) -> bool | None:
    """None where its shape does not tell."""
    shape = reading.row_shape or ()
    if reading.features in (pixels, 3 * pixels):
        return reading.features == pixels
    channels = {shape[0], shape[-1]} & {1, 3} if len(shape) == 3 else set()
    return 1 in channels if len(channels) == 1 else None


def _is_grey(path: Path, row: int) -> bool:
    with _opened(path, row) as image:
        return image.mode in _GREY_MODES


def _decode(path: Path, row: int, grey: bool, framing: Framing) -> Array:
    with _opened(path, row) as image:
        from PIL import Image, ImageOps

        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise GuardError(f"{path} holds floating-point pixels; save the data as .npy")
        if image.mode.startswith("I"):  # 16 bits, which Pillow's conversion would clip to 8.
            image = Image.fromarray(
                np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8)
            )
        pixels = np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB")))
    return framing.apply(pixels, f"{path} (row {row})")


def _too_large(path: Path, row: int) -> GuardError:
    return GuardError(
        f"{path} (row {row}) has over {MAX_PIXELS:,} pixels; resize it, or move it away"
    )


@contextmanager
def _opened(path: Path, row: int) -> Iterator["Image"]:
    with needs_extra("data", "PIL"):
        from PIL import Image

    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise OSError("it is no file")
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _too_large(path, row)
            yield image
    except Image.DecompressionBombError as error:
        raise _too_large(path, row) from error
    except (OSError, ValueError, SyntaxError, EOFError, KeyError) as error:
        raise GuardError(
            f"cannot read the image {path} (row {row}: {one_line(error)}); save it again, or move "
            "it away"
        ) from error
