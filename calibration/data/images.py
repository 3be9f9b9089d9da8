"""Reading a folder of images, with or without a subfolder for each class."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from calibration.data.stored import StoredRows
from guard.errors import GuardError, needs_extra, one_line
from guard.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 26
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")


@dataclass(frozen=True)
class Names:
    """Users' text, made printable."""

    rows: list[str]  # Each image's path below the folder.
    classes: list[str] | None  # The subfolders, where their order gives the labels.


def read_folder(folder: Path) -> tuple[StoredRows, Array | None, Names]:
    """uint8 [rows, height, width, channels] in the order of the paths, any labels, and names.

    There is one channel if every image is grey, and otherwise three.
    """
    names = sorted(_image_names(folder))
    if not names:
        raise GuardError(
            f"{folder} holds no images; give a folder of PNG or JPEG files, an .npy file, "
            "or an .npz with x"
        )
    grey = all(_is_grey(folder.joinpath(*name)) for name in names)
    first = folder.joinpath(*names[0])
    shape = _decode(first, grey).shape

    def read(index: Array) -> Array:
        rows = np.empty((len(index), *shape), np.uint8)
        for row, number in zip(rows, index, strict=True):
            pixels = _decode(path := folder.joinpath(*names[number]), grey)
            if pixels.shape != shape:
                raise GuardError(
                    f"{path} (row {number}) is {pixels.shape[1]}x{pixels.shape[0]} pixels, but "
                    f"{first} is {shape[1]}x{shape[0]}; resize all to the size that the model takes"
                )
            row[:] = pixels
        return rows

    labels, classes = _labels(names)
    stored = StoredRows((len(names), *shape), np.dtype(np.uint8), read)
    return stored, labels, Names([one_line("/".join(name)) for name in names], classes)


def _image_names(folder: Path) -> Iterator[tuple[str, ...]]:
    """Each image's path below `folder`, in parts. Other files, and hidden ones, are no rows."""

    def refuse(error: OSError) -> None:
        raise GuardError(f"cannot read {error.filename}: {error.strerror}; check its permissions")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        parts = here.relative_to(folder).parts
        # A link may lead to a class's folder, but not back to one that it lies in.
        above = {folder.joinpath(*parts[:depth]).resolve() for depth in range(len(parts) + 1)}
        folders[:] = [n for n in folders if n[0] != "." and (here / n).resolve() not in above]
        yield from ((*parts, n) for n in files if n[0] != "." and n.lower().endswith(_SUFFIXES))


def _labels(names: list[tuple[str, ...]]) -> tuple[Array | None, list[str] | None]:
    """A subfolder named by a number is that class. Otherwise classes go by the names' order."""
    folders = [name[0] for name in names]
    if any(len(name) == 1 for name in names) or len(set(folders)) == 1:
        return None, None
    if all(folder.isdecimal() and len(folder) < 10 for folder in folders):
        return np.array(list(map(int, folders))), None
    classes, labels = np.unique(folders, return_inverse=True)
    return labels, list(map(one_line, classes))


def _is_grey(path: Path) -> bool:
    with _opened(path) as image:
        return image.mode in _GREY_MODES


def _decode(path: Path, grey: bool) -> Array:
    with _opened(path) as image:
        from PIL import ImageOps

        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16 bits, which Pillow's conversion would clip to 8.
            pixels = np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8)
            return np.repeat(pixels[..., None], 1 if grey else 3, axis=2)
        if image.mode == "F":
            raise GuardError(f"{path} holds floating-point pixels; save the data as .npy")
        return np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB")))


@contextmanager
def _opened(path: Path) -> Iterator["Image"]:
    with needs_extra("calibrate", "PIL"):
        from PIL import Image

    too_large = GuardError(f"{path} has over {MAX_PIXELS:,} pixels; resize it, or move it away")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise GuardError(
            f"cannot read the image {path} ({one_line(error)}); save it again, or move it away"
        ) from error
