"""Reading a model of any kind as ONNX, and its data in the form that the model takes."""

from dataclasses import replace

import numpy as np

from calibration.config import ProblemSettings
from calibration.data.dataset import Dataset, DataSource
from calibration.graph.bundled import bundled_file
from calibration.graph.importing import OnnxFile, read_onnx, read_proto
from calibration.inputs.base_config import BaseConfig
from calibration.inputs.native import check_codes, native_file, with_data_names
from calibration.inputs.segments import load_with_segments
from calibration.sources.hugging_face import INPUT, OUTPUT, Pretrained
from calibration.sources.native.table import NativeModel
from calibration.sources.opening import OnnxPath, OpenModel
from guard.bundle.folder import read_bundle
from guard.bundle.preprocessing import fits_layout, to_data_units
from guard.bundle.resize_crop import ResizeCrop
from guard.errors import GuardError, quote
from guard.rows.schema import white_of


def open_model_and_data(
    opened: "OpenModel | BaseConfig",
    data: DataSource,
    settings: ProblemSettings,
    base: BaseConfig | None,
) -> tuple[OnnxFile, Dataset]:
    """The model as ONNX, and the data, which is read to fit what the model says that it takes.

    `opened` is a `BaseConfig` where MODEL is a bundle.
    """
    reading = settings.reading if base is None else base.reading(settings.reading)
    if base is not None:  # eps is inherited, and with it the units that it is in.
        reading = replace(reading, white=white_of(base.manifest.preprocessing), has_bundle=True)
    inherited = () if base is None else base.record.settings.get("segments", ())

    def with_data(file: OnnxFile, names: tuple[str, ...] | None = None) -> tuple[OnnxFile, Dataset]:
        row_shape, input_map = file.encoder.row_shape, file.encoder.input_map
        usual = None if base is None else base.columns(row_shape)
        for_model = replace(
            reading,
            row_shape=row_shape,
            columns=reading.columns or input_map.columns or names or usual,
            vocabularies=input_map.texts if input_map.is_joined else (),
            takes_missing=file.takes_missing,
            split=tuple(n for n, lookup in enumerate(file.encoder.lookups) if lookup.split),
            in_float64=file.encoder.datatype == "FP64",
        )
        try:
            dataset = load_with_segments(data, settings.limit, for_model, inherited)
        except GuardError as error:
            if input_map.columns or not input_map.is_joined:
                raise
            raise GuardError(
                f"{error} (the inputs {quote([part.name for part in input_map.typed])} are taken "
                "as a table's columns, in that order; to measure one, give --input and --hold)"
            ) from error
        if len(for_model.columns or ()) == for_model.features and len(dataset.x.shape) == 2:
            # An array has no names, and later tables are matched by the model's.
            dataset = replace(dataset, columns=dataset.columns or for_model.columns)
        return file, dataset

    if isinstance(opened, BaseConfig):
        return with_data(bundled_file(read_bundle(opened.path), opened.record.class_names))
    choice = settings.input, settings.hold or {}
    if isinstance(opened, OnnxPath):
        return with_data(read_onnx(opened.path, *choice), opened.columns)
    if isinstance(opened, NativeModel):
        if any(choice):
            raise GuardError(
                f"--input and --hold cannot go with a model of {opened.library}, whose columns are "
                "measured together; leave them out"
            )
        file, dataset = with_data(native_file(opened), opened.columns)
        check_codes(opened, dataset)
        return with_data_names(file, dataset), dataset

    from torch import nn

    from calibration.sources import torch_module

    names, resize_crop = torch_module.Names(), None
    if isinstance(opened, Pretrained):
        names, resize_crop = torch_module.Names(INPUT, OUTPUT), opened.processor.resize_crop
        opened, reading = opened.module, replace(reading, resize_crop=resize_crop)
    elif not isinstance(opened, nn.Module):
        reading = replace(reading, row_shape=torch_module.row_shape(opened))
    dataset = load_with_segments(data, settings.limit, reading, inherited)
    if resize_crop is not None:
        _check_are_photos(dataset, resize_crop)
        dataset = replace(dataset, resize_crop=resize_crop)
    sample = to_data_units(dataset.x[np.arange(3) % len(dataset)])
    proto, original = torch_module.export(opened, sample, settings.output, names)
    return replace(read_proto(proto, *choice), original=original), dataset


def _check_are_photos(dataset: Dataset, resize_crop: ResizeCrop) -> None:
    """Refuse rows that lack the processor's size, since many modules would take any size.

    Rows of floats are taken to be resized already, as a capture's are.
    """
    size = resize_crop.crop or resize_crop.resize or (None, None)
    if len(dataset.x.shape) != 4 or not fits_layout(dataset.x.shape[1:], (3, *size)):
        raise GuardError(
            f"the data's rows are {dataset.x.dtype} of shape {list(dataset.x.shape[1:])}, and the "
            "model takes photos; give a folder of images, or an array of them in uint8"
        )
