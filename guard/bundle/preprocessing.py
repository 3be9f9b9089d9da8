"""From the user's rows to the model's tensor: units, layout and normalisation.

Rows pass through three forms. *As stored*, they are as the user has them. *Arranged*, they are
float32 in the model's layout and in data units, in which eps, bounds and margins are stated.
*Normalised*, they are what the model receives.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from guard.bundle.columns import Column
from guard.bundle.relations import Relations
from guard.bundle.resize_crop import ResizeCrop
from guard.errors import GuardError, quote
from guard.tensors import Array, first_non_finite_row

Bounds: TypeAlias = tuple[float, float]
FeatureRanges: TypeAlias = tuple[tuple[float | None, float | None], ...]
Shape: TypeAlias = tuple[int, ...]

# Values of `Preprocessing.white`: 8-bit pixels, 16-bit pixels, and plain numbers. `NO_PIXELS` is
# for images that were normalised already. It is as `AS_THEY_ARE`, but refuses 8-bit pixels.
WHITE, DEEP_WHITE, AS_THEY_ARE, NO_PIXELS = 255, 65535, 1, 0
FEWEST_PIXELS = 64  # A flat row with fewer values is not taken for an image.
_FAR_PAST_WHITE = 16


@dataclass(frozen=True)
class Preprocessing:
    """How a bundle turns data into the model's input, and how each feature may change.

    The model receives `(data - mean) / std`, in rows of `row_shape`. `mean` and `std` hold one
    value, or one for each index along `axis` of a row. The fields' names are keys of the manifest.
    """

    row_shape: Shape
    mean: tuple[float, ...]
    std: tuple[float, ...]
    axis: int
    bounds: Bounds | None
    # For flat rows, one for each feature. A distance is the norm of the changes over their scales,
    # and a feature whose scale is 0 cannot change. A side of a bound that is None is open.
    scale: tuple[float, ...] | None = None
    feature_bounds: FeatureRanges | None = None
    columns: tuple[str, ...] | None = None
    framing: ResizeCrop | None = None  # For image files. The name is a stored key.
    # One for each feature, where the model takes missing values or some are not continuous.
    table: tuple[Column, ...] | None = None
    # For a float64 model with values that float32 would round, such as dates like 20240115: the
    # number from which each feature's data units count. Bounds are on the values as stored.
    origin: tuple[float, ...] | None = None
    # What whole numbers are divided by, in any integer type: for pixels, the level of white.
    # Format versions before 6 have None, and then the type decides.
    white: int | None = None
    # The order in which the model takes colours, where that is known. Data is always RGB.
    channels: Literal["rgb", "bgr"] | None = None
    channel_stride: int = 1  # How many values apart a pixel's colours lie in the model's flat row.
    relations: Relations | None = None  # Among a table's columns. They go with a `table`.

    def __post_init__(self) -> None:
        if not 0 <= self.axis < len(self.row_shape):
            raise ValueError(f"axis {self.axis} is outside a row")
        if not {len(self.mean), len(self.std)} <= {1, self.row_shape[self.axis]}:
            raise ValueError("mean and std do not fit a row")
        for each in (self.scale, self.feature_bounds, self.columns, self.table, self.origin):
            if each is not None and len(each) != math.prod(self.row_shape):
                raise ValueError("the features' settings do not fit a row")
        if (self.white or 0) < 0 or self.channel_stride < 1:
            raise ValueError("white or channel_stride is out of range")
        if self.channels == "bgr" and math.prod(self.row_shape) % (3 * self.channel_stride):
            raise ValueError("the channels do not fit a row")
        if self.relations is not None:
            self.relations.check(list(map(self.feature_name, range(len(self.table or ())))))

    def limits(self) -> tuple[Array, Array]:
        """The least and the greatest valid values in data units, as [features] or [1]."""
        low, high = value_limits(self.bounds, self.feature_bounds, self.origin)
        if (text := self.is_text).any():
            return np.where(text, -np.inf, low), np.where(text, np.inf, high)
        return low, high

    @property
    def is_table(self) -> bool:
        has_columns = self.columns is not None or self.table is not None
        return has_columns and len(self.row_shape) == 1

    @property
    def is_text(self) -> Array:
        return np.array([column.vocabulary is not None for column in self.table or ()], bool)

    @property
    def normalises(self) -> bool:
        return any(self.mean) or set(self.std) != {1}

    @property
    def needs_search(self) -> bool:
        """Whether an attack must search without gradients, as for categories."""
        return self.has_rules or any(column.needs_search for column in self.table or ())

    @property
    def has_rules(self) -> bool:
        """Whether tolerances make the threat model more than a norm's ball over scaled features."""
        couples = self.relations is not None and self.relations.couples_changes
        return couples or any(column.has_own_rules for column in self.table or ())

    def feature_name(self, number: int) -> str:
        return str(number) if self.columns is None else self.columns[number]

    def broadcast(self, values: Sequence[float]) -> Array:
        """`mean` or `std` as float32 that broadcasts against a batch."""
        trailing = (1,) * (len(self.row_shape) - self.axis - 1)
        return np.array(values, np.float32).reshape(-1, *trailing)

    @property
    def centre(self) -> Array:
        """The value in data units that the model receives as 0. It broadcasts against a batch."""
        mean = self.broadcast(self.mean)
        return mean if self.origin is None else mean - np.array(self.origin)

    def as_stored(self, rows: Array) -> Array:
        """Arranged rows, with their values as the user knows them."""
        return self.swap_channels(rows if self.origin is None else rows + np.array(self.origin))

    def swap_channels(self, rows: Array) -> Array:
        """Convert rows in the model's layout from RGB to its order of colours, or back."""
        if self.channels != "bgr":
            return rows
        swapped = rows.reshape(-1, 3, self.channel_stride)[:, ::-1]
        return np.ascontiguousarray(swapped).reshape(rows.shape)

    def arrange(self, data: Array) -> Array:
        """Convert stored rows to float32 in data units and the model's layout."""
        _, order = match_layout(data.shape[1:], self.row_shape)
        if order is not None:
            data = data.transpose(0, *(axis + 1 for axis in order))
        if self.origin is not None:
            data = data.reshape(len(data), -1) - np.array(self.origin)
        return self.swap_channels(to_data_units(data).reshape(len(data), *self.row_shape))

    def normalise(self, rows: Array) -> Array:
        """Convert arranged rows to what the model receives."""
        with np.errstate(all="ignore"):  # Whoever runs the model refuses what is not finite.
            centred = rows - self.centre
            # This gives whole pixel levels back, where dividing would miss some by a rounding.
            is_raw = self.std == (1 / 255,)
            normalised: Array = centred * 255 if is_raw else centred / self.broadcast(self.std)
        return normalised

    def denormalise(self, batch: Array) -> Array:
        """Convert what the model receives to float32 in data units."""
        with np.errstate(all="ignore"):
            rows: Array = batch * self.broadcast(self.std) + self.centre
            return rows.astype(np.float32, copy=False)

    def prepare(self, data: Array) -> Array:
        """Convert stored rows to what the model receives."""
        return self.normalise(self.arrange(data))

    def check_features(self, rows: Array, numbers: Array | None = None) -> None:
        if self.feature_bounds is None:
            return
        flat, (low, high) = rows.reshape(len(rows), -1), self.limits()
        is_stated = np.array([not each.inferred_minimum for each in self.table or (Column(),)])
        for row, feature in np.argwhere((flat < low) & is_stated | (flat > high))[:1]:
            flat, low, high = map(self.as_stored, (flat, low, high))
            number = row if numbers is None else numbers[row]
            raise GuardError(
                f"row {number} has {flat[row, feature]:g} for the feature "
                f"{quote(self.feature_name(feature))}, outside its bounds [{low[feature]:g}, "
                f"{high[feature]:g}]; repair the row, or calibrate with other --feature-bounds"
            )

    def is_far_past_white(self, highest: Array | float) -> Array:
        """Whether values in data units are too high for the pixels that the model takes."""
        return np.asarray((highest >= _FAR_PAST_WHITE) & ((self.white or 0) > AS_THEY_ARE))

    def check_range(self, low: float, high: float) -> None:
        """Refuse data whose range, from `low` to `high`, cannot be in the bundle's data units."""
        if self.bounds is None:
            if self.is_far_past_white(high):
                raise GuardError(
                    f"the data reaches {high:.4g}, but the bundle was calibrated on pixels from 0 "
                    f"to 1; give floats in that range, or integer levels up to {self.white:,}"
                )
            return
        # The data is float32, in which a value at a bound such as 0.1 lies just past it.
        if low < np.float32(self.bounds[0]) or high > np.float32(self.bounds[1]):
            raise GuardError(
                f"the data spans [{low:.4g}, {high:.4g}], outside the bounds "
                f"[{self.bounds[0]:g}, {self.bounds[1]:g}]; give data that is not yet normalised, "
                "or calibrate with --bounds LO,HI or --bounds none"
            )


def value_limits(
    bounds: Bounds | None, ranges: FeatureRanges | None, origin: Sequence[float] | None = None
) -> tuple[Array, Array]:
    """The least and the greatest valid values, as float32 of shape [features] or [1]."""
    low, high = bounds or (-math.inf, math.inf)
    own = np.array(ranges or [(None, None)], np.float64)  # None becomes NaN.
    sides = np.array([np.fmax(own[:, 0], low), np.fmin(own[:, 1], high)]) - np.array(origin or 0)
    with np.errstate(over="ignore"):
        return sides[0].astype(np.float32), sides[1].astype(np.float32)


def finite_range(
    rows: Array, numbers: Array | None = None, takes_missing: bool = False
) -> tuple[float, float]:
    """The least and the greatest value. Infinity is refused, and NaN unless `takes_missing`.

    An error calls the rows by their `numbers`.
    """
    if takes_missing:
        missing = np.isnan(rows)
        if missing.all():
            return math.inf, -math.inf
        rows = np.where(missing, rows[~missing][0], rows)
    if (row := first_non_finite_row(rows)) is not None:
        number = row if numbers is None else numbers[row]
        raise GuardError(f"row {number} of the data holds NaN or infinity; remove or repair it")
    return float(rows.min()), float(rows.max())


def to_data_units(data: Array) -> Array:
    """A float32 copy, in which uint8 pixels become [0, 1] and anything else is as it was."""
    with np.errstate(over="ignore"):
        values = np.array(data, dtype=np.float32, order="C")
    if data.dtype == np.uint8:
        values /= 255
    return values


def fits_layout(data: Shape, model: Sequence[int | None]) -> bool:
    try:
        match_layout(data, model)
    except GuardError:
        return False
    return True


def match_layout(data: Shape, model: Sequence[int | None]) -> tuple[Shape, Shape | None]:
    """The model's row shape for such data, and the axis order that gets there (None: reshape).

    `model` holds None where a size is free. Two sizes are never exchanged by a reshape, which
    would scramble an image.
    """

    def fits(shape: Shape) -> bool:
        return len(shape) == len(model) and all(
            wanted in (None, size) for wanted, size in zip(model, shape, strict=True)
        )

    for shape in (data, (1, *data), (*data, 1)):
        if fits(shape):
            return shape, None
    if len(data) == 3:
        for order in ((2, 0, 1), (1, 2, 0)):
            if fits(shape := tuple(data[axis] for axis in order)):
                return shape, order
    known = tuple(size for size in model if size is not None)
    if len(known) == len(model) and math.prod(known) == math.prod(data):
        ours, theirs = ([size for size in shape if size != 1] for shape in (data, known))
        if ours == theirs or 1 in (len(ours), len(theirs)):
            return known, None
    shown = ", ".join("?" if size is None else str(size) for size in model)
    raise GuardError(
        f"the data's rows have shape {list(data)}, but the model takes [{shown}]; "
        "resize the data (--resize and --crop do that for image files), or check that it belongs "
        "to this model"
    )
