"""Reading a model and its data, as the flags say to take them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from calibration.config import ProblemSettings
from calibration.data.dataset import Dataset, DataSource, load_dataset
from calibration.data.reading import names_in
from calibration.data.scales import feature_place, with_features, with_origin
from calibration.data.units import (
    choose_preprocessing,
)
from calibration.graph.bundled import bundled_file
from calibration.graph.importing import OnnxFile, describe, read_onnx
from calibration.inputs.base_config import BaseConfig
from calibration.inputs.columns import with_columns
from calibration.inputs.levels import default_std
from calibration.sources import torch_module
from calibration.sources.opening import ModelSource, open_model
from guard.bundle.folder import read_bundle
from guard.bundle.preprocessing import Preprocessing, to_data_units
from guard.errors import GuardError, quote


def open_both(
    model: ModelSource, data: DataSource, settings: ProblemSettings, base: BaseConfig | None
) -> tuple[OnnxFile, Dataset]:
    """Open the model and the data, which is read to fit what the model says that it takes."""
    reading = settings.reading if base is None else base.reading(settings.reading)

    def with_data(file: OnnxFile) -> tuple[OnnxFile, Dataset]:
        row_shape, input_map = file.encoder.row_shape, file.encoder.input_map
        usual = None if base is None else base.columns(row_shape)
        fitting = replace(
            reading,
            row_shape=row_shape,
            columns=reading.columns or input_map.columns or usual,
            texts=input_map.texts if input_map.is_joined else (),
            gaps=file.takes_gaps,
            in_float64=file.encoder.datatype == "FP64",
        )
        try:
            return file, load_dataset(data, settings.limit, fitting)
        except GuardError as error:
            if input_map.columns or not input_map.is_joined:
                raise
            raise GuardError(
                f"{error} (the inputs {quote([part.name for part in input_map.typed])} are taken "
                "as a table's columns, in that order; to measure one, give --input and --hold)"
            ) from error

    if base is not None and (own := base.model_bundle) is not None:
        return with_data(bundled_file(read_bundle(own.path), own.record.class_names))
    choice = settings.input, settings.hold or {}
    opened = open_model(model, settings.trust_model)
    if isinstance(opened, Path):
        return with_data(read_onnx(opened, *choice))

    if not isinstance(opened, nn.Module):
        reading = replace(reading, row_shape=torch_module.row_shape(opened))
    dataset = load_dataset(data, settings.limit, reading)
    sample = to_data_units(dataset.x[np.arange(3) % len(dataset)])
    proto, original = torch_module.export(opened, sample, settings.output)
    return replace(describe(proto, *choice), original=original), dataset


def fit_preprocessing(
    file: OnnxFile, dataset: Dataset, settings: ProblemSettings, base: BaseConfig | None
) -> tuple[Preprocessing, list[str]]:
    """The preprocessing that fits this data to this model, and any warnings about its columns."""
    if dataset.framing is None and (settings.resize or settings.crop):
        raise GuardError("--resize and --crop are for a folder of images; leave them out")
    if base is not None:
        settings = ProblemSettings.of(
            {name: getattr(settings, name) for name in ProblemSettings.declared()},
            base.units(dataset, settings),
        )
    std = default_std(file.encoder.input_map, dataset, settings.std)
    preprocessing = choose_preprocessing(
        dataset, file.encoder.row_shape, settings.mean, std, settings.bounds
    )
    if file.encoder.datatype == "FP64" and len(preprocessing.row_shape) == 1:
        named = replace(preprocessing, columns=dataset.columns)
        categories = {
            feature_place("--categorical", named, n) for n in names_in(settings.categorical)
        }
        categories.update(n for n, lookup in enumerate(file.encoder.lookups) if lookup.encoded)
        preprocessing = with_origin(preprocessing, dataset, categories)
    preprocessing = with_features(
        preprocessing, dataset, settings.scale, settings.feature_bounds, settings.freeze
    )
    return with_columns(preprocessing, dataset, file, settings)
