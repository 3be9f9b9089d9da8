"""Rows that are plain numbers: arrays, tensors and lists, and the units of their whole numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from guard.bundle.preprocessing import AS_THEY_ARE, NO_PIXELS, WHITE
from guard.errors import GuardError, one_line
from guard.tensors import Array


def as_array(value: Any) -> Array:
    """`value` in numpy. A masked entry is a missing value."""
    if isinstance(value, np.ma.MaskedArray) and value.mask.any() and value.dtype.kind in "fiub":
        return np.where(value.mask, np.nan, value.data)
    if hasattr(value, "detach"):  # A tensor may need gradients, lie on a GPU, or be bfloat16.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    if isinstance(value, Mapping):
        raise GuardError("the data is a dictionary; give a list with one for each row, or a frame")
    if hasattr(value, "toarray"):
        raise GuardError(
            "the data is a sparse matrix; give its toarray(), with NaN for missing values"
        )
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise GuardError(
            f"cannot use the data ({one_line(error)[:200]}); give rows that all have one shape"
        ) from error


def check_rows(data: Array) -> None:
    if data.dtype.kind not in "fiub":
        raise GuardError(f"the data has type {data.dtype}; give real numbers")
    if data.ndim < 2 or data.size == 0:
        raise GuardError(
            f"the data has shape {list(data.shape)}; give one or more rows, as [rows, ...]"
        )


def as_bytes(levels: Array) -> Array:
    """Convert integer pixel levels of any type to uint8. Levels outside 0 to 255 are refused."""
    if levels.dtype != np.uint8 and not 0 <= levels.min() <= levels.max() <= WHITE:
        raise GuardError(
            f"the data spans [{levels.min()}, {levels.max()}], and the model takes 8-bit images; "
            f"give levels from 0 to {WHITE}"
        )
    return levels.astype(np.uint8, copy=False)


def in_units(data: Array, white: int | None) -> Array:
    """`data` as `Preprocessing.arrange` takes it: 8-bit pixels as uint8, or else in data units.

    `white` is the bundle's, so a number means the same whichever integer type holds it. Floats are
    in data units already.
    """
    if white is None or data.dtype.kind not in "iu":
        return data
    is_bytes = data.dtype == np.uint8
    if white == AS_THEY_ARE or (white == NO_PIXELS and not is_bytes):
        return data.astype(np.float32) if is_bytes else data
    if not is_bytes:
        return data.astype(np.float32) / np.float32(white)
    if white != WHITE:
        raise unlike_calibration(white)
    return data


def unlike_calibration(white: int) -> GuardError:
    """The error for pixels that no division brings into a bundle's units."""
    if white == NO_PIXELS:
        return GuardError(
            "the data is pixel levels, but the bundle was calibrated on floats of another range; "
            "give floats in that range, or calibrate on the plain images with --mean and --std"
        )
    return GuardError(
        f"the data is 8-bit pixels, but the bundle was calibrated on levels up to {white:,}; give "
        "such levels, or floats from 0 to 1"
    )
