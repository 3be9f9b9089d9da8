"""The input schema: what the reader must know of a model to read rows for it."""

import math
from dataclasses import dataclass
from typing import Self, TypeAlias

from guard.bundle.input_map import InputMap
from guard.bundle.preprocessing import AS_THEY_ARE, FEWEST_PIXELS, Preprocessing
from guard.bundle.resize_crop import ResizeCrop

Vocabularies: TypeAlias = tuple[tuple[str, ...] | None, ...]  # None for a number.


@dataclass(frozen=True)
class Schema:
    """What a model takes, as far as that is known."""

    row_shape: tuple[int | None, ...] | None = None
    columns: tuple[str, ...] | None = None
    vocabularies: Vocabularies = ()  # An unknown text gets the code past the end.
    takes_missing: bool = False  # A number may be missing.
    split: tuple[int, ...] = ()  # The features on whose own numbers trees split.
    in_float64: bool = False  # A table's numbers keep all their digits.
    white: int | None = None  # As in `Preprocessing`. None leaves it to the data's type.
    resize_crop: ResizeCrop | None = None

    @classmethod
    def of_bundle(cls, preprocessing: Preprocessing, input_map: InputMap) -> Self:
        table = preprocessing.table or ()
        return cls(
            row_shape=preprocessing.row_shape,
            columns=preprocessing.columns or input_map.columns or None,
            vocabularies=tuple(column.vocabulary for column in table),
            takes_missing=preprocessing.table is not None,
            split=tuple(place for place, column in enumerate(table) if column.split),
            in_float64=preprocessing.origin is not None,
            white=white_of(preprocessing),
            resize_crop=preprocessing.framing,
        )

    @property
    def features(self) -> int | None:
        if self.row_shape is None or None in self.row_shape:
            return None
        return math.prod(size or 1 for size in self.row_shape)

    def takes_grey(self, pixels: int) -> bool | None:
        """Whether the model takes an image of that many pixels in grey. None if no shape tells."""
        shape = self.row_shape or ()
        if self.features in (pixels, 3 * pixels):
            return self.features == pixels
        channels = {shape[0], shape[-1]} & {1, 3} if len(shape) == 3 else set()
        return 1 in channels if len(channels) == 1 else None


def white_of(preprocessing: Preprocessing) -> int | None:
    """What a bundle divides integers by, or None if the data's type decides.

    Bundles before format version 6 do not store it. They divide uint8 by 255, unless the rows are a
    table's or the bounds reach 2.
    """
    if preprocessing.white is not None or preprocessing.bounds == (0, 1):
        return preprocessing.white
    shape = preprocessing.row_shape
    is_table = len(shape) == 1 and (preprocessing.columns is not None or shape[0] < FEWEST_PIXELS)
    has_wide_bounds = preprocessing.bounds is not None and preprocessing.bounds[1] >= 2
    return AS_THEY_ARE if is_table or has_wide_bounds else None
