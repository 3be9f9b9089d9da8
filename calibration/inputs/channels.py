"""The order of the colours and the range of the pixels that a model of images takes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from calibration.checks import Alarm
from calibration.data.dataset import Dataset
from guard.bundle.preprocessing import Preprocessing, Shape
from guard.errors import GuardError

# The keys and values of ONNX's MetadataProps.md, in which case does not count.
_PIXEL_FORMAT, _PIXEL_RANGE = "image.bitmappixelformat", "image.nominalpixelrange"
_ORDERS: dict[str, Literal["rgb", "bgr"]] = {"rgb8": "rgb", "bgr8": "bgr"}
_RANGES = {
    "nominalrange_0_255": "--std 1/255",
    "normalized_1_1": "--mean 0.5 --std 0.5",
    "nominalrange_16_235": "--mean=-16/219 --std 1/219",
}


def channel_stride(dataset: Dataset, row_shape: Shape) -> int | None:
    """How many values apart a pixel's colours lie in the model's flat row, if it has three."""
    shape = row_shape if len(row_shape) == 3 else dataset.x.shape[1:]
    if len(shape) != 3 or len(row_shape) == 2 or 3 not in (shape[0], shape[-1]):
        return None
    return math.prod(shape[1:]) if shape[0] == 3 else 1


def with_channels(
    preprocessing: Preprocessing,
    dataset: Dataset,
    metadata: Mapping[str, str],
    given: str | None,
    own: Preprocessing | None,
    like: Preprocessing | None,
) -> Preprocessing:
    """Add the order of colours that the model takes. The data itself is always RGB.

    The flag, `given`, comes first. Next are `own`, the preprocessing of a bundle as MODEL, and the
    ONNX `metadata`. Last is `like`, the preprocessing of --like or of a capture.
    """
    stride = channel_stride(dataset, preprocessing.row_shape)
    earlier = next((each for each in (own, like) if each and each.channels), None)
    if stride is None and earlier is not None and earlier.row_shape == preprocessing.row_shape:
        stride = earlier.channel_stride
    if stride is None:
        if given == "bgr":
            raise GuardError("--channels is for images with three colours; leave it out")
        return preprocessing
    declared = _ORDERS.get(_declared(metadata, _PIXEL_FORMAT))
    if given is not None:
        order = _ORDERS.get(f"{given}8")
    elif earlier is not None and (earlier is own or declared in (None, earlier.channels)):
        order = earlier.channels
    elif declared == "bgr" and not dataset.is_image_files:
        raise GuardError(
            "the model declares that it takes BGR, and an array does not say which order it has; "
            "give --channels bgr to reverse an RGB array, or --channels rgb to leave it as it is"
        )
    else:
        order = declared
    return replace(preprocessing, channels=order, channel_stride=stride) if order else preprocessing


def declared_range(dataset: Dataset, metadata: Mapping[str, str]) -> Alarm | None:
    """An alarm if the model declares another range of pixels than the [0, 1] that it would get."""
    flags = _RANGES.get(_declared(metadata, _PIXEL_RANGE))
    if flags is None or dataset.white is None:
        return None
    return Alarm(
        "pixel-range",
        f"the model declares the pixel range {_declared(metadata, _PIXEL_RANGE)}, and would get "
        f"pixels from 0 to 1; give {flags}, or the values that it was trained with",
    )


def _declared(metadata: Mapping[str, str], key: str) -> str:
    return next((value.lower() for name, value in metadata.items() if name.lower() == key), "")
