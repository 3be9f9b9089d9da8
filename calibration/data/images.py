"""Reading images from a folder, a list or an array.

Images keep their depth. Those of up to 16 bits are read as [0, 1], and those of floats or signed
numbers are taken as they are, so one set cannot mix the two kinds. They are made grey or RGB as the
model takes them. Where the model does not say, they are grey if all of them are. All must have one
size after the resize and crop. `guard.rows.images` decodes each file.
"""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibration.checks import Alarm, enforce
from calibration.data.reading import Part, Reading, Source, as_name, text_array
from calibration.data.stored import StoredRows
from guard.bundle.preprocessing import AS_THEY_ARE, WHITE
from guard.bundle.resize_crop import ResizeCrop, channels_last, in_pillow
from guard.errors import GuardError, quote
from guard.rows.arrays import as_bytes
from guard.rows.images import ImageSource, Picture, in_data_units, name_of, open_image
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
    """Whether a path from `visible_files` has the suffix of an image format that is read."""
    return name[-1].lower().endswith(_SUFFIXES)


def read_images(folder: Path, files: list[tuple[str, ...]], reading: Reading) -> Source:
    """The images among `files`, as [rows, height, width, channels] in the order of their paths.

    If every image lies in a subfolder, and there are several, the subfolders are the labels.
    """
    names = list(filter(is_image, files))
    folders = [name[0] for name in names]
    has_classes = all(len(name) > 1 for name in names) and len(set(folders)) > 1
    paths = [folder.joinpath(*name) for name in names]
    return replace(
        read_listed(paths, reading, ["/".join(name) for name in names]),
        labels=text_array(folders) if has_classes else None,
        is_folder_of_classes=has_classes,
        accepted=enforce([_other_files(folder, files)], reading.accept),
    )


def read_listed(
    images: Sequence[ImageSource], reading: Reading, ids: Sequence[str] | None = None
) -> Source:
    """A source of these images, each of which is a path, a file's bytes or an image of Pillow."""

    def take(index: Array) -> Part:
        numbers = index.tolist()
        rows = _stored({number: images[number] for number in numbers}, reading)
        return Part(rows, None if ids is None else text_array(as_name(ids[n]) for n in numbers))

    return Source(len(images), take, resize_crop=reading.resize_crop, images=images, ids=ids)


def resized_arrays(rows: StoredRows, resize_crop: ResizeCrop) -> StoredRows:
    """Arrays of pixel levels, resized and cropped as a model of transformers takes them."""

    def read(index: Array) -> Array:
        return resize_crop.apply_to_rows(as_bytes(rows[index]))

    def source(row: int) -> ImageSource:
        return in_pillow(channels_last(as_bytes(rows[row : row + 1]))[0])

    first = read(np.arange(1))
    return StoredRows((len(rows), *first.shape[1:]), first.dtype, read, source=source)


@contextmanager
def opened(source: ImageSource, row: int, resize_crop: ResizeCrop) -> Iterator[Picture]:
    """Open the image of a row. A decoder's warnings change no pixel, so they are silenced."""
    with (
        warnings.catch_warnings(action="ignore"),
        open_image(source, name_of(source, row), resize_crop) as picture,
    ):
        yield picture


def _stored(sources: Mapping[int, ImageSource], reading: Reading) -> StoredRows:
    """The images as rows that are decoded on demand: uint8 if all have 8 bits, or else float32.

    `sources` has each image by its row's number. Floats are in data units.
    """
    numbers, resize_crop = list(sources), reading.resize_crop or ResizeCrop()
    whites: dict[int | None, str] = {}  # With the name of the first image that has each.
    are_grey = True
    for number, source in sources.items():
        with opened(source, number, resize_crop) as picture:
            whites.setdefault(picture.white, picture.name)
            are_grey &= picture.is_grey
    white = _common_white(whites)

    with opened(sources[numbers[0]], numbers[0], resize_crop) as first:
        height, width, _ = resize_crop.apply(first.decode(False), first.name).shape
    if (grey := reading.takes_grey(height * width)) is None:
        grey = are_grey and not resize_crop.is_of_transformers
    shape = (height, width, 1 if grey else 3)
    is_bytes = white == WHITE and reading.white in (None, WHITE)
    dtype = np.dtype(np.uint8 if is_bytes else np.float32)

    def read(index: Array) -> Array:
        rows = np.empty((len(index), *shape), dtype)
        for row, place in zip(rows, index.tolist(), strict=True):
            with opened(sources[numbers[place]], numbers[place], resize_crop) as picture:
                pixels = resize_crop.apply(picture.decode(grey), picture.name)
            if pixels.shape != shape:
                raise GuardError(
                    f"{picture.name} is {pixels.shape[1]}x{pixels.shape[0]} pixels, but "
                    f"{first.name} is {width}x{height}; bring all to the model's size, such as "
                    "with --resize 256 --crop 224"
                )
            row[:] = pixels if is_bytes else in_data_units(pixels, picture.white, reading.white)
        return rows

    white = None if reading.white == AS_THEY_ARE else white
    return StoredRows((len(numbers), *shape), dtype, read, white, lambda n: sources[numbers[n]])


def _common_white(whites: Mapping[int | None, str]) -> int | None:
    """The greatest of the images' levels of white. `whites` has an image's name for each."""
    levels = [white for white in whites if white is not None]
    if levels and None in whites:
        raise GuardError(
            f"{whites[None]} holds floats or signed numbers, which are taken as they are, but "
            f"{whites[levels[0]]} holds levels, which are read as [0, 1]; save all in one way"
        )
    return max(levels, default=None)


def _other_files(folder: Path, files: list[tuple[str, ...]]) -> Alarm | None:
    """An alarm for images among the files that are not read, since the rows would lack them."""
    names = [name for name in files if not is_image(name)]
    unread = [name for name in names if name[-1].lower().endswith(_UNREAD_SUFFIXES)]
    sniffed = names[:: 1 + len(names) // _SNIFFED_FILES]
    if unread := unread or [name for name in sniffed if _is_readable(folder.joinpath(*name))]:
        message = (
            f"{folder} has images that are not read, such as {quote('/'.join(unread[0]))}; save "
            "them as .png or .jpg, or move them away"
        )
        return Alarm("other-images", message)
    if names:
        example = quote("/".join(names[0]))
        log.warning("Passed over as no images: %s files, such as %s.", f"{len(names):,}", example)
    return None


def _is_readable(path: Path) -> bool:
    """Whether a file holds an image, whatever its name."""
    try:
        with opened(path, 0, ResizeCrop()):
            return True
    except GuardError:
        return False
