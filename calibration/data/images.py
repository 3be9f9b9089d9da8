"""Reading a folder of images, with or without a subfolder for each class."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from calibration.data.image_files import WHITE, Kind, decode, in_unit_range, inspect
from calibration.data.reading import Reading, Source, as_name
from calibration.data.stored import StoredRows
from guard.bundle.framing import Framing
from guard.errors import GuardError, quote
from guard.tensors import Array

log = logging.getLogger(__name__)

_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm"),
)
_SYSTEM_NAMES = ("thumbs.db", "desktop.ini", "__macosx")


def read_folder(folder: Path, reading: Reading, limit: int | None = None) -> Source:
    """[rows, height, width, channels], in the order of the paths.

    They are uint8, unless one of the first `limit` is deeper. Then they are float32 in data units.
    """
    names = _image_names(folder)
    paths, framing = [folder.joinpath(*name) for name in names], reading.framing or Framing()
    kinds = [inspect(path, number) for number, path in enumerate(paths[:limit])]
    white = _common_white(paths, kinds)
    height, width, _ = framing.apply(decode(paths[0], 0, False), f"{paths[0]} (row 0)").shape
    grey = _model_is_grey(reading, height * width)
    if grey is None:
        grey = all(kind.is_grey for kind in kinds)
    shape = (height, width, 1 if grey else 3)
    dtype = np.dtype(np.uint8 if white == WHITE else np.float32)

    def read(index: Array) -> Array:
        rows = np.empty((len(index), *shape), dtype)
        for row, number in zip(rows, index, strict=True):
            pixels = decode(paths[number], number, grey)
            pixels = framing.apply(pixels, f"{paths[number]} (row {number})")
            if pixels.shape != shape:
                raise GuardError(
                    f"{paths[number]} (row {number}) is {pixels.shape[1]}x{pixels.shape[0]} "
                    f"pixels, but {paths[0]} is {width}x{height}; bring all to the model's size, "
                    "such as with --resize 256 --crop 224"
                )
            row[:] = pixels if white == WHITE else in_unit_range(pixels)
        return rows

    folders = [name[0] for name in names]
    has_classes = all(len(name) > 1 for name in names) and len(set(folders)) > 1
    return Source(
        StoredRows((len(names), *shape), dtype, read, white),
        labels=np.array(folders) if has_classes else None,
        ids=np.array([as_name("/".join(name)) for name in names]),
        framing=reading.framing,
    )


def _common_white(paths: list[Path], kinds: list[Kind]) -> int | None:
    whites = [kind.white for kind in kinds]
    if all(whites) or not any(whites):
        return max(filter(None, whites), default=None)
    scaled = next(path for path, white in zip(paths, whites, strict=False) if white)
    raise GuardError(
        f"{paths[whites.index(None)]} holds floats or signed numbers, which are taken as they are, "
        f"but {scaled} holds levels, which are read as [0, 1]; save all in one way"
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
