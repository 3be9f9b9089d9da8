"""Reading a folder of images, with or without a subfolder for each class."""

import logging
from pathlib import Path

import numpy as np

from calibration.checks import Alarm, enforce
from calibration.data.image_files import Kind, decode, inspect, is_readable
from calibration.data.reading import Part, Reading, Source, as_name, text_array
from calibration.data.stored import StoredRows
from guard.bundle.framing import Framing
from guard.bundle.preprocessing import AS_THEY_ARE, NO_PIXELS, WHITE
from guard.errors import GuardError, quote
from guard.rows.arrays import unlike_calibration
from guard.tensors import Array

log = logging.getLogger(__name__)

_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm"),
)
_UNREAD_SUFFIXES = (
    *(".heic", ".heif", ".jp2", ".j2k", ".jxl", ".exr", ".hdr", ".tga", ".pbm", ".pnm", ".pfm"),
    *(".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
_SNIFFED_FILES = 100


def is_image(name: tuple[str, ...]) -> bool:
    return name[-1].lower().endswith(_SUFFIXES)


def read_images(folder: Path, files: list[tuple[str, ...]], reading: Reading) -> Source:
    """The images among `files`, as [rows, height, width, channels] in the order of their paths."""
    names = list(filter(is_image, files))

    def take(index: Array) -> Part:
        paths = {number: folder.joinpath(*names[number]) for number in index.tolist()}
        ids = [as_name("/".join(names[number])) for number in paths]
        return Part(_stored(paths, reading), text_array(ids))

    folders = [name[0] for name in names]
    has_classes = all(len(name) > 1 for name in names) and len(set(folders)) > 1
    return Source(
        len(names),
        take,
        labels=text_array(folders) if has_classes else None,
        framing=reading.framing,
        accepted=enforce([_other_files(folder, files)], reading.accept),
        is_image_files=True,
    )


def _stored(paths: dict[int, Path], reading: Reading) -> StoredRows:
    """The images at `paths`, by row number: uint8 if all have 8 bits, or else in data units."""
    numbers, framing = list(paths), reading.framing or Framing()
    kinds = [inspect(path, number) for number, path in paths.items()]
    white = _common_white(list(paths.values()), kinds)
    if white is not None and reading.white == NO_PIXELS:
        raise unlike_calibration(NO_PIXELS)

    def framed(number: int, grey: bool) -> Array:
        return framing.apply(decode(paths[number], number, grey), f"{paths[number]} (row {number})")

    height, width, _ = framed(numbers[0], False).shape
    grey = _model_is_grey(reading, height * width)
    if grey is None:
        grey = all(kind.is_grey for kind in kinds)
    shape = (height, width, 1 if grey else 3)
    # A file says what its white is. A bundle that was calibrated on plain levels gets them so.
    keeps_levels = reading.white == AS_THEY_ARE
    is_bytes = white == WHITE and reading.white in (None, WHITE)
    dtype = np.dtype(np.uint8 if is_bytes else np.float32)

    def read(index: Array) -> Array:
        rows = np.empty((len(index), *shape), dtype)
        for row, place in zip(rows, index.tolist(), strict=True):
            pixels = framed(number := numbers[place], grey)
            if pixels.shape != shape:
                raise GuardError(
                    f"{paths[number]} (row {number}) is {pixels.shape[1]}x{pixels.shape[0]} "
                    f"pixels, but {paths[numbers[0]]} is {width}x{height}; bring all to the "
                    "model's size, such as with --resize 256 --crop 224"
                )
            row[:] = pixels if is_bytes or keeps_levels else pixels / (kinds[place].white or 1)
        return rows

    return StoredRows((len(paths), *shape), dtype, read, None if keeps_levels else white)


def _common_white(paths: list[Path], kinds: list[Kind]) -> int | None:
    whites = [kind.white for kind in kinds]
    if all(whites) or not any(whites):
        return max(filter(None, whites), default=None)
    scaled = next(path for path, white in zip(paths, whites, strict=False) if white)
    raise GuardError(
        f"{paths[whites.index(None)]} holds floats or signed numbers, which are taken as they are, "
        f"but {scaled} holds levels, which are read as [0, 1]; save all in one way"
    )


def _other_files(folder: Path, files: list[tuple[str, ...]]) -> Alarm | None:
    """An alarm for images among the files that are not read, since the rows would lack them."""
    names = [name for name in files if not is_image(name)]
    unread = [name for name in names if name[-1].lower().endswith(_UNREAD_SUFFIXES)]
    sniffed = names[:: 1 + len(names) // _SNIFFED_FILES]
    if unread := unread or [name for name in sniffed if is_readable(folder.joinpath(*name))]:
        message = (
            f"{folder} has images that are not read, such as {quote('/'.join(unread[0]))}; save "
            "them as .png or .jpg, or move them away"
        )
        return Alarm("other-images", message)
    if names:
        example = quote("/".join(names[0]))
        log.warning("Passed over as no images: %s files, such as %s.", f"{len(names):,}", example)
    return None


def _model_is_grey(reading: Reading, pixels: int) -> bool | None:
    """None where its shape does not tell."""
    shape = reading.row_shape or ()
    if reading.features in (pixels, 3 * pixels):
        return reading.features == pixels
    channels = {shape[0], shape[-1]} & {1, 3} if len(shape) == 3 else set()
    return 1 in channels if len(channels) == 1 else None
