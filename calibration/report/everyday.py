"""How many decisions an everyday change to a photo flips, and how many of those were flagged.

The changes are JPEG compression before the resize, a shift by one pixel after it, another
interpolation filter, and more brightness. A flip counts as caught if the unchanged image is
flagged. These changes are mostly far larger than eps, so the guarantee says nothing of them, and a
softmax threshold may do as well.
"""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from calibration.data.images import opened
from calibration.inputs.problem import Problem
from calibration.progress import in_batches
from calibration.report.errors import count_errors
from calibration.report.examples import pixel_order
from guard.bundle.preprocessing import AS_THEY_ARE, WHITE
from guard.bundle.resize_crop import ResizeCrop, in_pillow
from guard.tensors import Array

_ROWS = {False: 2000, True: 150}  # By whether the model is large.
_LARGE_PHOTO_ROWS = 500  # Decoding and compressing them takes longer than a small model does.
_BATCH_VALUES = 1 << 19
_JPEG_QUALITY = 75
_MOST_JPEG_SIDE = 65_500
_BRIGHTER = 1.05


@dataclass(frozen=True)
class EverydayChange:
    """The effect of one change on a sample of the held-out rows, as report.json gives it."""

    name: str  # jpeg, shift, interpolation or brightness.
    description: str
    rows: int
    flipped_rows: int
    flipped_ratio: float
    caught_ratio: float | None  # Of the flipped rows, the share that was flagged.
    caught_interval: tuple[float, float] | None
    softmax_caught_ratio: float | None  # By a threshold that flags as many of the sample.


@dataclass(frozen=True)
class _Photo:
    """An image [height, width, channels]: `pixels` as stored, and `resized` with its crop."""

    pixels: Array
    resized: Array
    white: float
    resize_crop: ResizeCrop


def everyday_changes(
    problem: Problem, held_out: Array, flagged: Array, seed: int, progress: bool
) -> list[EverydayChange]:
    """Try each change on a sample of the rows at `held_out`, which the mask `flagged` is over.

    The list is empty unless the rows are images that are not normalised already.
    """
    order, white = pixel_order(problem), _white_in_data_units(problem)
    if order is None or white is None:
        return []
    resize_crop = problem.preprocessing.framing if problem.dataset.x.source else None
    changes = _changes(resize_crop or ResizeCrop())
    most = min(
        _ROWS[problem.classifier.is_large], _LARGE_PHOTO_ROWS if resize_crop else len(held_out)
    )
    some = np.sort(np.random.default_rng(seed).permutation(len(held_out))[:most])
    index = held_out[some]

    decisions = []
    size = max(1, _BATCH_VALUES // (len(changes) * order.size))
    for part in in_batches("Trying everyday changes", index, size, shown=progress):
        rows = np.empty((len(part), len(changes), order.size), np.float32)
        for changed, photo in zip(rows, _photos(problem, part, order, white), strict=True):
            for row, (_, change) in zip(changed, changes.values(), strict=True):
                row[order] = white * change(photo)
        batch = problem.imported.tensor(rows.reshape(-1, order.size))
        decided = problem.rule.decide(problem.model.logits(batch))
        decisions.append(decided.reshape(len(part), len(changes), *decided.shape[1:]))

    logits, found = problem.logits[index], []
    afters = np.concatenate(decisions).swapaxes(0, 1)
    for (name, (description, _)), after in zip(changes.items(), afters, strict=True):
        flipped = problem.rule.flipped(problem.rule.decide(logits), after)
        counts = count_errors(problem.rule, logits, flipped, flagged[some])
        found.append(
            EverydayChange(
                name=name,
                description=description,
                rows=len(index),
                flipped_rows=counts.rows,
                flipped_ratio=counts.rows / len(index),
                caught_ratio=counts.flagged_rows / counts.rows if counts.rows else None,
                caught_interval=counts.flagged_interval,
                softmax_caught_ratio=(
                    counts.softmax_flagged_rows / counts.rows if counts.rows else None
                ),
            )
        )
    return found


def _white_in_data_units(problem: Problem) -> int | None:
    """The value of white in data units, or None where the rows are not known to be pixels."""
    dataset, white = problem.dataset, problem.preprocessing.white or 0
    if white > AS_THEY_ARE:
        return 1 if 0 <= dataset.low <= dataset.high <= 1 else None
    is_in_levels = white == AS_THEY_ARE and dataset.low >= 0 and WHITE / 2 < dataset.high <= WHITE
    return WHITE if is_in_levels and len(problem.preprocessing.row_shape) == 3 else None


def _photos(problem: Problem, index: Array, order: Array, white: int) -> Iterator[_Photo]:
    """Yield the images at `index` one at a time, since each may be large."""
    source, resize_crop = problem.dataset.x.source, problem.preprocessing.framing
    if source is None or resize_crop is None:
        shades = problem.rows(index)[:, order] / white
        levels = np.rint(WHITE * shades)
        if np.allclose(levels, WHITE * shades, rtol=0, atol=0.01):
            shades = levels.astype(np.uint8)
        own_white = WHITE if shades.dtype == np.uint8 else 1
        yield from (_Photo(each, each, own_white, ResizeCrop()) for each in shades)
        return
    for row in index.tolist():
        with opened(source(row), row, resize_crop) as picture:
            pixels = ResizeCrop().apply(picture.decode(order.shape[2] == 1), picture.name)
        resized = resize_crop.apply(pixels, picture.name)
        yield _Photo(pixels, resized, picture.white or 1, resize_crop)


def _changes(resize_crop: ResizeCrop) -> dict[str, tuple[str, Callable[[_Photo], Array]]]:
    """Each change by name: its description, and a function that gives the image from 0 to 1."""
    resized = "Enlarged bicubically, and reduced again"
    if resize_crop.resize is not None:
        other = _with_other_filter(resize_crop).interpolation
        resized = f"Resized with {other} interpolation in place of {resize_crop.interpolation}"
    return {
        "jpeg": (f"Saved as JPEG at quality {_JPEG_QUALITY}", _jpeg),
        "shift": ("Shifted by one pixel", _shift),
        "interpolation": (resized, _interpolation),
        "brightness": (f"Made {_BRIGHTER - 1:.0%} brighter", _brightness),
    }


def _jpeg(photo: _Photo) -> Array:
    pixels = photo.pixels[:_MOST_JPEG_SIDE, :_MOST_JPEG_SIDE]
    if pixels.dtype != np.uint8:
        pixels = np.rint(pixels * (WHITE / photo.white)).astype(np.uint8)
    file = io.BytesIO()
    in_pillow(pixels).save(file, "JPEG", quality=_JPEG_QUALITY)
    with Image.open(file) as saved:
        return photo.resize_crop.apply(saved, "the image") / WHITE


def _shift(photo: _Photo) -> Array:
    """The image moved right by one pixel of the model's input, with its left edge repeated."""
    shifted: Array = np.hstack([photo.resized[:, :1], photo.resized[:, :-1]])
    return shifted / photo.white


def _interpolation(photo: _Photo) -> Array:
    if photo.resize_crop.resize is not None:
        return _with_other_filter(photo.resize_crop).apply(photo.pixels, "the image") / photo.white
    height, width, _ = photo.resized.shape
    larger = ResizeCrop((2 * height, 2 * width), None, "bicubic").apply(photo.resized, "the image")
    return ResizeCrop((height, width)).apply(larger, "the image") / photo.white


def _brightness(photo: _Photo) -> Array:
    brighter = np.minimum(photo.resized * _BRIGHTER, photo.white)
    levels: Array = brighter if photo.resized.dtype.kind == "f" else np.rint(brighter)
    return levels / photo.white


def _with_other_filter(resize_crop: ResizeCrop) -> ResizeCrop:
    is_bilinear = resize_crop.interpolation == "bilinear"
    return replace(resize_crop, interpolation="bicubic" if is_bilinear else "bilinear")
