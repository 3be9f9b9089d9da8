"""Reading a model and its data, as the flags say to take them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from calibration.data.dataset import Dataset, DataSource, load_dataset
from calibration.data.reading import Reading, ReadingKeywords, names_in
from calibration.data.scales import FeatureBounds, ScaleChoice, with_features
from calibration.data.units import (
    BoundsChoice,
    Numbers,
    choose_preprocessing,
)
from calibration.graph.bundled import bundled_file
from calibration.graph.importing import Choice, OnnxFile, describe, read_onnx
from calibration.inputs.columns import Costs, with_columns
from calibration.inputs.decisions import (
    ClassNames,
    Flips,
)
from calibration.inputs.levels import default_std
from calibration.inputs.precedent import Precedent, bundle_folder, unless_given
from calibration.sources import torch_module
from calibration.sources.opening import ModelSource, open_model
from guard.bundle.folder import read_bundle
from guard.bundle.preprocessing import Preprocessing, to_data_units
from guard.errors import GuardError


class Inputs(ReadingKeywords, total=False):
    """How to take the model and the data. docs/commands.md explains each, as a flag."""

    mean: Numbers | None
    std: Numbers | None
    bounds: BoundsChoice
    limit: int | None
    input: str | None
    output: str | None
    hold: Mapping[str, float] | None
    trust_model: bool
    scale: ScaleChoice
    feature_bounds: FeatureBounds
    freeze: Iterable[str | int]
    integer: Iterable[str | int] | None
    categorical: Costs | None
    may_be_missing: Costs | None
    cutoff: Numbers | None
    multi_label: bool
    flips: Flips | None
    class_names: ClassNames | None
    like: str | os.PathLike[str] | None


def open_both(
    model: ModelSource, data: DataSource, inputs: Inputs, precedent: Precedent | None
) -> tuple[OnnxFile, Dataset]:
    """The data is read to fit the model, where the model says what it takes."""
    reading = Reading.of(inputs)
    limit = inputs.get("limit")
    if precedent is not None:
        reading = precedent.reading(reading)

    def with_data(file: OnnxFile) -> tuple[OnnxFile, Dataset]:
        usual = None if precedent is None else precedent.columns(file.declared_row_shape)
        fitting = replace(
            reading,
            row_shape=file.declared_row_shape,
            columns=reading.columns or file.input_map.columns or usual,
            texts=file.input_map.texts if file.input_map.columns else (),
            gaps=file.takes_gaps,
        )
        return file, load_dataset(data, limit, fitting)

    if (folder := bundle_folder(model)) is not None:
        return with_data(_open_bundle(folder, inputs))
    tensors = inputs if precedent is None else unless_given(inputs, precedent.tensors)
    output = tensors.get("output")
    choice = Choice(tensors.get("input"), output, tensors.get("hold") or {})
    opened = open_model(model, inputs.get("trust_model", False))
    if isinstance(opened, Path):
        return with_data(read_onnx(opened, choice))

    if not isinstance(opened, nn.Module):
        reading = replace(reading, row_shape=torch_module.row_shape(opened))
    dataset = load_dataset(data, limit, reading)
    sample = to_data_units(dataset.x[np.arange(3) % len(dataset)])
    if isinstance(opened, nn.Module):
        proto = torch_module.export_module(opened, sample, output)
    else:
        proto = torch_module.export_program(opened, sample, output)
    return describe(proto, replace(choice, output=None)), dataset


def fit_preprocessing(
    file: OnnxFile, dataset: Dataset, inputs: Inputs, precedent: Precedent | None
) -> tuple[Preprocessing, list[str]]:
    """And the warnings that the columns raise."""
    if dataset.framing is None and (inputs.get("resize") or inputs.get("crop")):
        raise GuardError("--resize and --crop are for a folder of images; leave them out")
    if precedent is not None:
        inputs = unless_given(inputs, precedent.units(dataset, inputs))
    std = default_std(file.input_map, dataset, inputs.get("std"))
    units = inputs.get("mean"), std, inputs.get("bounds", "auto")
    preprocessing = choose_preprocessing(dataset, file.declared_row_shape, *units)
    frozen = names_in(inputs.get("freeze"))
    preprocessing = with_features(
        preprocessing, dataset, inputs.get("scale"), inputs.get("feature_bounds"), frozen
    )
    return with_columns(preprocessing, dataset, file, {**inputs, "freeze": frozen})


def _open_bundle(folder: Path, inputs: Inputs) -> OnnxFile:
    bundle = read_bundle(folder)
    is_multi_label = bundle.manifest.model.decision.multi_label
    fixed = {
        "--input": inputs.get("input"),
        "--hold": inputs.get("hold"),
        "--output": inputs.get("output"),
        "--multi-label": inputs.get("multi_label") and not is_multi_label,
    }
    for flag in filter(fixed.get, fixed):
        raise GuardError(
            f"{flag} cannot change the model in a bundle; give the model's own file as MODEL, "
            f"with --like {folder}"
        )
    return bundled_file(bundle, Precedent.read(folder).record.class_names)
