"""A bundle's reader: from a caller's rows to the model's tensor."""

from dataclasses import replace
from typing import Any

import numpy as np

from guard.bundle.input_map import InputMap
from guard.bundle.preprocessing import (
    AS_THEY_ARE,
    DEEP_WHITE,
    FEWEST_PIXELS,
    Preprocessing,
    finite_range,
    fits_layout,
)
from guard.bundle.resize_crop import ResizeCrop
from guard.errors import GuardError, ShapeError
from guard.rows.arrays import as_array, as_bytes, check_rows, in_units
from guard.rows.features import feature_columns, read_features
from guard.rows.images import ImageSource, Picture, as_images, in_data_units, name_of, open_image
from guard.rows.schema import Schema
from guard.rows.table import Table, as_table
from guard.tensors import Array, TensorSpec


class RowReader:
    """Converts arrays, frames, records and image files to the tensor of one bundle's model."""

    def __init__(self, spec: TensorSpec, input_map: InputMap, preprocessing: Preprocessing) -> None:
        self.spec = spec
        self.input_map = input_map
        self.preprocessing = preprocessing
        self.schema = Schema.of_bundle(preprocessing, input_map)
        # Trees that compare in float64 may put a value's nearest float32 in another leaf.
        is_plain = preprocessing.is_table and not preprocessing.normalises
        self._keeps_digits = is_plain and spec.datatype == "FP64"
        if self._keeps_digits:
            self.schema = replace(self.schema, in_float64=True)
        self.resize_crop = preprocessing.framing or ResizeCrop()

    @property
    def takes_images(self) -> bool:
        """Whether the model's rows may be images."""
        shape, white = self.preprocessing.row_shape, self.schema.white
        if self.input_map.is_joined or self.preprocessing.is_table:
            return False
        return len(shape) > 1 or shape[0] >= FEWEST_PIXELS or (white or 0) > AS_THEY_ARE

    def prepare(self, data: Any, is_resized: bool = False) -> Array:
        """The tensor for rows like the calibration's data. Values out of bounds are refused."""
        preprocessing = self.preprocessing
        rows = self.arranged(data, is_resized)
        stored = preprocessing.as_stored(rows)
        numbers = stored[:, ~preprocessing.is_text] if preprocessing.is_text.any() else stored
        preprocessing.check_range(
            *finite_range(
                numbers.astype(np.float32, copy=False), takes_missing=self.schema.takes_missing
            )
        )
        preprocessing.check_features(rows.astype(np.float32, copy=False))
        return self.input_map.prepared(self.spec, preprocessing.normalise(rows))

    def arranged(self, data: Any, is_resized: bool = False) -> Array:
        """Rows in data units and the model's layout, whatever their values.

        They are float32, unless they are a table's and the model takes float64.
        """
        if (images := as_images(data)) is not None:
            return np.concatenate([self._image(each, row) for row, each in enumerate(images)])
        if (table := as_table(data, wanted=self.schema.columns)) is not None:
            array = self._features(table, self.schema)
        elif self.schema.resize_crop is not None and _has_several_sizes(data):
            return np.concatenate([self.arranged(as_array(image)[None]) for image in data])
        else:
            array = as_array(data)
        check_rows(array)
        array = in_units(array if is_resized else self._resized(array), self.schema.white)
        is_deep = array.dtype == np.uint16 and self.preprocessing.bounds == (0, 1)
        if self.schema.white is None and is_deep and array.max() > 1:  # An older bundle's images.
            array = in_units(array, DEEP_WHITE)
        rows = self.preprocessing.arrange(array)
        if self._keeps_digits and array.dtype == np.float64:
            return np.asarray(array.reshape(rows.shape) - np.array(self.preprocessing.origin or 0))
        return rows

    def arranged_image(self, picture: Picture) -> Array:
        """Decode, resize and crop an image as calibration did, for a batch of one arranged row."""
        schema, resize_crop = self.schema, self.resize_crop
        pixels = resize_crop.pixels(picture.height, picture.width)
        if schema.features not in (pixels, 3 * pixels):  # Its header tells, so nothing is decoded.
            raise self._wrong_size(picture)
        resized = resize_crop.apply(picture.decode(bool(schema.takes_grey(pixels))), picture.name)
        if not fits_layout(resized.shape, self.preprocessing.row_shape):
            raise self._wrong_size(picture)
        return self.preprocessing.arrange(in_data_units(resized, picture.white, schema.white)[None])

    def check_takes_images(self) -> None:
        if not self.takes_images:
            raise GuardError(
                "got an image file, but the bundle was calibrated on rows that are no pixels; give "
                "rows like those, or calibrate on the plain images"
            )

    def tensor(self, batch: Any) -> Array:
        """The model's tensor for `predict`: the caller's own, checked, or a table's or images'."""
        if type(batch) is np.ndarray:  # A subclass may hold a mask.
            spec = self.spec
            is_ready = batch.dtype is spec.dtype and batch.shape[1:] == spec.row_shape
            if is_ready and batch.size and batch.flags.c_contiguous:
                return batch
            return self._coerced(batch)
        if as_images(batch) is not None:
            return self.input_map.coerce(self.spec, self.prepare(batch))
        if (table := as_table(batch, wanted=self.schema.columns)) is None:
            return self._coerced(as_array(batch))
        x = self._features(table, replace(self.schema, takes_missing=True, in_float64=True))
        are_pixels = self.schema.white not in (None, AS_THEY_ARE) and x.dtype.kind != "f"
        if are_pixels or self.preprocessing.normalises or self.preprocessing.channels == "bgr":
            raise GuardError(
                "predict takes the model's own tensor, and this bundle converts rows to make it, "
                "so a table may be either; give prepare(table), or an array that is converted"
            )
        return self.spec.coerce(x.astype(self.spec.dtype))

    def _coerced(self, array: Array) -> Array:
        if array.dtype.kind in "OUST" and (self.preprocessing.is_table or self.input_map.is_joined):
            raise GuardError(
                f"got an array of type {array.dtype}, which does not name its columns; give a "
                "frame, such as frame.iloc[[0]] for one row, or a list of dicts"
            )
        return self.input_map.coerce(self.spec, array)

    @staticmethod
    def _features(table: Table, schema: Schema) -> Array:
        if not len(table):
            raise GuardError(f"{table.title} holds no rows; give one or more")
        return read_features(table, feature_columns(table, schema), schema).x

    def _image(self, source: ImageSource, row: int) -> Array:
        self.check_takes_images()
        with open_image(source, name_of(source, row), self.resize_crop) as picture:
            return self.arranged_image(picture)

    def _wrong_size(self, picture: Picture) -> GuardError:
        return ShapeError(
            f"the image in {picture.name} is {picture.width}x{picture.height} pixels, and the "
            f"model takes {list(self.preprocessing.row_shape)}; give that size, or calibrate with "
            "--resize and --crop to take any"
        )

    def _resized(self, data: Array) -> Array:
        """Resize and crop a batch of images, unless they have the model's size already.

        For a model of transformers, integer levels are resized and cropped whatever their size.
        """
        row_shape, resize_crop = self.preprocessing.row_shape, self.schema.resize_crop
        if self.resize_crop.is_of_transformers and data.dtype.kind in "iu":
            data = as_bytes(data)
        elif fits_layout(data.shape[1:], row_shape):
            return data
        is_one_image = data.ndim == 2 or (
            data.ndim == 3 and (data.shape[-1] <= 4 or (data.shape[0] == 3 and 3 in row_shape))
        )
        if fits_layout(data.shape, row_shape) or (resize_crop is not None and is_one_image):
            raise GuardError(
                f"the data has shape {list(data.shape)}, which is one row without a batch axis; "
                "give a list or an array of rows, such as [image]"
            )
        if resize_crop is None or data.ndim > 4:
            return data
        # One image first, so that rows which cannot fit are refused before all are resized.
        first = resize_crop.apply_to_rows(data[:1])
        is_worth_it = len(data) > 1 and fits_layout(first.shape[1:], row_shape)
        return resize_crop.apply_to_rows(data) if is_worth_it else first


def _has_several_sizes(data: object) -> bool:
    """Whether `data` is a list of arrays that differ in shape."""
    if not isinstance(data, list | tuple):
        return False
    sizes = {getattr(each, "shape", None) for each in data}
    return len(sizes) > 1
