"""Reading the flagged inputs that `guard serve --review-inputs` keeps, even while it runs.

`guard.capture.review` defines the files.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from calibration.data.captures import snapped
from calibration.data.images import opened, read_listed
from calibration.data.numpy_files import DAMAGED
from calibration.data.reading import Part, Reading, Source, as_name, text_array
from calibration.data.stored import StoredRows
from calibration.data.tabular.columns import read_table
from calibration.plurals import count_of
from guard.bundle.input_map import InputMap
from guard.bundle.preprocessing import AS_THEY_ARE
from guard.bundle.resize_crop import ResizeCrop
from guard.capture import review
from guard.capture.review import Cell, Record, ReviewHeader
from guard.detection.coverage import OF_VALUES
from guard.errors import GuardError, one_line, quote
from guard.rows.cells import ArrayCells
from guard.rows.reader import RowReader
from guard.rows.table import Table
from guard.tensors import Array

log = logging.getLogger(__name__)

_IMAGE_SUFFIXES = (".jpg", ".png", ".webp")
# A row that is uncovered for one of these reasons has values that no attack can start from.
_BAD_VALUE_REASONS = [each.label for each in OF_VALUES]


@dataclass(frozen=True)
class KeptInput:
    """A flagged input, with its verdict."""

    header: ReviewHeader
    record: Record
    path: Path  # The input's file. A table's row has none, so this is its record's.
    name: str  # That path within the folder.

    @property
    def is_image_file(self) -> bool:
        return self.record.suffix in _IMAGE_SUFFIXES

    @cached_property
    def cells(self) -> dict[str, Cell]:
        """A table's row by column name, in the units of calibration's data. Empty otherwise."""
        preprocessing, cells = self.header.preprocessing, self.record.cells or []
        if cells and preprocessing.normalises:
            sent = [np.nan if each is None or isinstance(each, str) else each for each in cells]
            values = self._in_data_units(np.array(sent, self.header.input.dtype))
            cells = [
                cell if np.isnan(value) else float(str(value))
                for cell, value in zip(cells, values, strict=True)
            ]
        return {preprocessing.feature_name(place): cell for place, cell in enumerate(cells)}

    def values(self, resize_crop: ResizeCrop | None = None) -> Array:
        """The row in data units and the model's layout. `resize_crop` overrides an image's own."""
        preprocessing = self.header.preprocessing
        if self.is_image_file:
            preprocessing = replace(preprocessing, framing=resize_crop or preprocessing.framing)
            reader = RowReader(self.header.input, InputMap(), preprocessing)
            with opened(self.path, 0, reader.resize_crop) as picture:
                return np.asarray(preprocessing.as_stored(reader.arranged_image(picture))[0])
        try:
            tensor = np.array(np.lib.format.open_memmap(self.path, "r"))
            if (tensor.shape, tensor.dtype) != (preprocessing.row_shape, self.header.input.dtype):
                raise ValueError("it is not the model's tensor")
        except DAMAGED as error:
            raise GuardError(f"{self.path} is damaged ({one_line(error)}); remove it") from error
        return self._in_data_units(tensor)

    def _in_data_units(self, tensor: Array) -> Array:
        preprocessing = self.header.preprocessing
        values = preprocessing.denormalise(tensor)
        if self.record.reason not in _BAD_VALUE_REASONS:
            values = snapped(values.clip(*preprocessing.limits()), preprocessing)
        return preprocessing.as_stored(values)


def is_review(files: Sequence[tuple[str, ...]]) -> bool:
    """Whether a folder with these files, as `visible_files` lists them, holds kept inputs."""
    folders = {name[:-1] for name in files if name[-1] == review.HEADER}
    return bool(folders) and any(name[:-1] in folders and _is_record(name) for name in files)


def kept_inputs(folder: Path, files: Sequence[tuple[str, ...]]) -> list[KeptInput]:
    """A folder's inputs, oldest first. A record whose input has been taken away is passed over."""
    headers = {
        name[:-1]: _header(folder.joinpath(*name)) for name in files if name[-1] == review.HEADER
    }
    present, kept, damaged = set(files), [], []
    for name in sorted(filter(_is_record, files), key=lambda name: name[-1]):
        header = headers.get(name[:-1])
        try:
            record = _record(folder.joinpath(*name), header)
        except FileNotFoundError:
            continue
        except (ValueError, RecursionError, msgspec.ValidationError):
            damaged.append("/".join(name))
            continue
        own = (*name[:-1], name[-1].removesuffix(review.RECORD) + (record.suffix or review.RECORD))
        if header is not None and own in present:
            kept.append(KeptInput(header, record, folder.joinpath(*own), as_name("/".join(own))))
    if damaged:
        message = "Left out: %s damaged records, such as %s."
        log.warning(message, f"{len(damaged):,}", quote(damaged[0]))
    if not kept:
        raise GuardError(
            f"{folder} holds no flagged inputs; give the folder of `guard serve --review-inputs`, "
            "once it has flagged some"
        )
    return kept


def read_review(folder: Path, files: Sequence[tuple[str, ...]], reading: Reading) -> Source:
    """The inputs, as the data that calibration had: image files, a table, or rows in data units."""
    kept = kept_inputs(folder, files)
    if len(models := {each.header.model for each in kept}) > 1:
        raise GuardError(
            f"{folder} holds the inputs of {len(models)} models; give one, such as "
            f"{kept[0].path.parents[1]}"
        )
    if not reading.marks_bad_rows:
        kept = _covered(folder, kept)
    ids = [each.name for each in kept]
    if all(each.is_image_file for each in kept):
        source = read_listed([each.path for each in kept], reading, ids)
    elif len({_form(each.header) for each in kept}) > 1:
        raise GuardError(
            f"{folder} holds rows of several forms; give those of one calibration, such as "
            f"{kept[-1].path.parent}"
        )
    elif kept[0].header.preprocessing.is_table:
        source = read_table(_table(folder, kept), reading, text_array(ids))
    else:
        source = _tensors(kept, text_array(ids), reading.resize_crop)
    return replace(source, is_flagged=True)


def _covered(folder: Path, kept: list[KeptInput]) -> list[KeptInput]:
    covered = [each for each in kept if each.record.reason not in _BAD_VALUE_REASONS]
    if not covered:
        raise GuardError(f"{folder} holds only rows that are uncovered; `guard review` shows why")
    if left_out := len(kept) - len(covered):
        log.warning("Left out: %s uncovered.", count_of(left_out, "row that was", "rows that were"))
    return covered


def _form(header: ReviewHeader) -> tuple[object, ...]:
    """What the rows of several calibrations must agree on to be read together."""
    preprocessing = header.preprocessing
    return preprocessing.row_shape, preprocessing.is_table, preprocessing.columns


def _table(folder: Path, kept: Sequence[KeptInput]) -> Table:
    names = kept[0].header.preprocessing.columns
    columns = zip(*(each.cells.values() for each in kept), strict=True)
    cells = ArrayCells([np.array(column, object) for column in columns])
    return Table.of(str(folder), None if names is None else list(names), cells)


def _tensors(kept: Sequence[KeptInput], ids: Array, resize_crop: ResizeCrop | None) -> Source:
    preprocessing = kept[0].header.preprocessing
    first = kept[0].values(resize_crop)

    def read(index: Array) -> Array:
        rows = [kept[row].values(resize_crop) for row in index.tolist()]
        return np.array(rows, first.dtype).reshape(len(rows), *first.shape)

    white = preprocessing.white if (preprocessing.white or 0) > AS_THEY_ARE else None
    rows = StoredRows((len(kept), *first.shape), first.dtype, read, white)
    return Source(
        len(kept),
        lambda index: Part(rows.take(index), ids[index]),
        resize_crop=resize_crop or preprocessing.framing,
    )


def _is_record(name: tuple[str, ...]) -> bool:
    stem = name[-1].removesuffix(review.RECORD)
    return stem != name[-1] and review.NAME.fullmatch(stem) is not None


def _record(path: Path, header: ReviewHeader | None) -> Record:
    """Read a record. One that does not fit its header raises `ValueError`, or msgspec's error."""
    record = msgspec.convert(json.loads(path.read_bytes()), Record)
    if header is None:
        raise ValueError
    if header.preprocessing.is_table:
        fits = record.suffix is None and (len(record.cells or ()),) == header.input.row_shape
    else:
        fits = record.suffix in (*_IMAGE_SUFFIXES, review.TENSOR)
    if not fits:
        raise ValueError
    return record


def _header(path: Path) -> ReviewHeader:
    try:
        fields = msgspec.convert(json.loads(path.read_bytes()), dict)
        if (version := fields.get("format_version")) not in range(1, review.FORMAT_VERSION + 1):
            raise GuardError(
                f"{path} has format_version {quote(version)}, and this release reads 1 to "
                f"{review.FORMAT_VERSION}; upgrade margin-guard"
            )
        return msgspec.convert(fields, ReviewHeader)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise GuardError(
            f"{path} is damaged ({one_line(error)}); remove it, and a server of that bundle "
            "writes it again"
        ) from error
