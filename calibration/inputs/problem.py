"""A model and data that fit each other. Bad input is refused here, before any long work."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict, Unpack

import numpy as np
import onnx
from torch import nn

from calibration.data.dataset import Dataset, DataSource, load_dataset
from calibration.data.labels import match_labels
from calibration.data.reading import Reading, Size
from calibration.data.scales import FeatureBounds, ScaleChoice, with_features
from calibration.data.units import (
    BoundsChoice,
    Numbers,
    choose_preprocessing,
)
from calibration.inputs.preflight import ROWS_TO_JUDGE, Trial, find_doubts
from calibration.models import torch_module
from calibration.models.batching import BatchedModel, make_batched
from calibration.models.building import build_classifier
from calibration.models.classifier import Classifier, Recipe
from calibration.models.onnx_file import Choice, OnnxFile, describe, read_onnx
from calibration.models.outputs import ClassLabels
from calibration.models.sources import ModelSource, open_model
from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.folder import MODEL, Bundle
from guard.bundle.preprocessing import Preprocessing, to_data_units
from guard.errors import GuardError, printable, quote
from guard.tensors import Array, first_non_finite_row

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 7
_TRIAL_ROWS = 500
_MANY_FEATURES = 100
_ANCHORS_A_CLASS = 8
_MAX_ANCHORS = 64
_MAX_ANCHOR_VALUES = 1 << 21
_CHEAP_ROWS_PER_PASS = 4


class Inputs(TypedDict, total=False):
    """How to take the model and the data. docs/commands.md explains each, as a flag."""

    mean: Numbers | None
    std: Numbers | None
    bounds: BoundsChoice
    limit: int | None
    input: str | None
    output: str | None
    hold: Mapping[str, float] | None
    trust_model: bool
    label_column: str | None
    id_column: str | None
    columns: Iterable[str]
    drop_columns: Iterable[str]
    resize: Size
    crop: Size
    scale: ScaleChoice
    feature_bounds: FeatureBounds
    freeze: Iterable[str | int]


@dataclass(frozen=True)
class Problem:
    dataset: Dataset  # Its labels are places in the model's output.
    preprocessing: Preprocessing
    model: BatchedModel
    recipe: Recipe
    classifier: Classifier  # On the CPU.
    logits: Array  # ONNX Runtime's, [rows, classes].
    doubts: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.dataset)

    def rows(self, index: slice | Array) -> Array:
        """Float32 [N, features] in data units, flattened from the model's layout."""
        rows = self.preprocessing.arrange(self.dataset.x[index])
        return rows.reshape(len(rows), -1)

    def batch(self, index: slice | Array) -> Array:
        """The same rows, as the model takes them."""
        return self.recipe.tensor(self.rows(index))

    def anchors(self) -> Array:
        """The first few rows of each class, toward which a search without gradients can move."""
        prediction = self.prediction
        firsts = [np.flatnonzero(prediction == c)[:_ANCHORS_A_CLASS] for c in np.unique(prediction)]
        ranks = np.concatenate([np.arange(len(some)) for some in firsts])
        in_turns = np.concatenate(firsts)[ranks.argsort(kind="stable")]
        room = max(2, _MAX_ANCHOR_VALUES // self.recipe.sample.shape[1])
        return self.rows(in_turns[: min(_MAX_ANCHORS, room)])

    def class_name(self, number: int) -> str | None:
        return None if self.dataset.classes is None else self.dataset.classes[number]

    @property
    def prediction(self) -> Array:
        prediction: Array = self.logits.argmax(axis=1)
        return prediction

    @property
    def accuracy(self) -> float | None:
        labels = self.dataset.labels
        return None if labels is None else float(np.mean(self.prediction == labels))


def load_problem(model: ModelSource, data: DataSource, **inputs: Unpack[Inputs]) -> Problem:
    """It warns of its doubts before it runs the model on all rows."""
    if unknown := inputs.keys() - Inputs.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    file, dataset = _read(model, data, inputs)
    if dataset.framing is None and (inputs.get("resize") or inputs.get("crop")):
        raise GuardError("--resize and --crop are for a folder of images; leave them out")
    units = inputs.get("mean"), inputs.get("std"), inputs.get("bounds", "auto")
    preprocessing = choose_preprocessing(dataset, file.declared_row_shape, *units)
    features = inputs.get("scale"), inputs.get("feature_bounds"), inputs.get("freeze") or ()
    preprocessing = with_features(preprocessing, dataset, *features)

    batched = make_batched(file, preprocessing.normalise(_sample(dataset, preprocessing)))
    own_labels = file.class_labels
    del file  # It may hold a second copy of the weights.
    dataset, doubts = _with_matched_labels(dataset, batched.spec.classes, own_labels)
    problem = _without_logits(batched, dataset, preprocessing)

    cheap = problem.classifier.rows_per_pass >= _CHEAP_ROWS_PER_PASS
    count = min(len(dataset), _TRIAL_ROWS if cheap else ROWS_TO_JUDGE)
    tried = np.sort(np.random.default_rng(0).choice(len(dataset), count, replace=False))
    _fill_logits(problem, tried)
    ordered = bool(batched.spec.input_map.columns or dataset.capture or Reading.of(inputs).columns)
    logits = problem.logits[tried]
    trial = Trial(dataset, preprocessing, tried, logits, batched.logits, cheap, ordered)
    doubts += find_doubts(trial)
    count = problem.recipe.sample.shape[1]
    if problem.classifier.gradients == "none" and count > _MANY_FEATURES:
        doubts.append(
            f"The model has no gradients, and a search among {count:,} features may find margins "
            "well above the true ones: --effort thorough searches longer."
        )
    for doubt in doubts:
        log.warning(doubt)
    _fill_logits(problem, np.setdiff1d(np.arange(len(dataset)), tried))
    return replace(problem, doubts=tuple(doubts))


def bundle_problem(bundle: Bundle, dataset: Dataset) -> Problem:
    """The model that a bundle serves, on other data."""
    spec = bundle.manifest.model
    graph = bundle.files[MODEL]
    runtime = OnnxGraph(graph, fixed_batch=spec.fixed_batch)
    batched = BatchedModel(onnx.load_model_from_string(graph), spec, runtime)
    problem = _without_logits(batched, dataset, bundle.manifest.preprocessing)
    _fill_logits(problem, np.arange(len(dataset)))
    return problem


def _read(model: ModelSource, data: DataSource, inputs: Inputs) -> tuple[OnnxFile, Dataset]:
    """The data is read to fit the model, where the model says what it takes."""
    reading = Reading.of(inputs)
    limit = inputs.get("limit")
    output = inputs.get("output")
    choice = Choice(inputs.get("input"), output, inputs.get("hold") or {})
    opened = open_model(model, inputs.get("trust_model", False))
    if isinstance(opened, Path):
        file = read_onnx(opened, choice)
        columns = reading.columns or file.input_map.columns or None
        reading = replace(reading, row_shape=file.declared_row_shape, columns=columns)
        return file, load_dataset(data, limit, reading)

    if not isinstance(opened, nn.Module):
        reading = replace(reading, row_shape=torch_module.row_shape(opened))
    dataset = load_dataset(data, limit, reading)
    sample = to_data_units(dataset.x[np.arange(3) % len(dataset)])
    if isinstance(opened, nn.Module):
        proto = torch_module.export_module(opened, sample, output)
    else:
        proto = torch_module.export_program(opened, sample, output)
    return describe(proto, replace(choice, output=None)), dataset


def _with_matched_labels(
    dataset: Dataset, classes: int, own: ClassLabels | None
) -> tuple[Dataset, list[str]]:
    """And with one name for each of the model's classes, or none."""
    if own is not None and len(own) != classes:
        own = None
    names = dataset.classes if dataset.classes and len(dataset.classes) == classes else None
    if own is not None and own != tuple(range(classes)):
        names = list(map(printable, own))
    if dataset.labels is None:
        return replace(dataset, classes=names), []
    labels = match_labels(dataset.labels, dataset.classes, classes, own)
    doubts = []
    if labels is None:
        seen = dataset.classes or np.unique(dataset.labels).tolist()
        doubts.append(
            f"The labels {quote(seen)} cannot be matched to the model's {classes:,} classes, so "
            "accuracy is not measured: to have it, name them by their class numbers."
        )
    return replace(dataset, labels=labels, classes=names), doubts


def _without_logits(
    batched: BatchedModel, dataset: Dataset, preprocessing: Preprocessing
) -> Problem:
    sample = _sample(dataset, preprocessing)
    recipe = Recipe(batched.proto, batched.spec, preprocessing, sample.reshape(len(sample), -1))
    logits = np.empty((len(dataset), batched.spec.classes), np.float32)
    return Problem(dataset, preprocessing, batched, recipe, build_classifier(recipe), logits)


def _fill_logits(problem: Problem, index: Array) -> None:
    start = 0
    for chunk in problem.dataset.x.take(index).chunks():
        some = index[start : start + len(chunk)]
        start += len(chunk)
        problem.logits[some] = logits = problem.model.logits(problem.preprocessing.prepare(chunk))
        if (row := first_non_finite_row(logits)) is not None:
            raise GuardError(
                f"the model returns NaN or infinity on row {some[row]}; "
                "remove it, or check --mean and --std"
            )


def _sample(dataset: Dataset, preprocessing: Preprocessing) -> Array:
    """Rows from all over the data. They must differ, or a graph that mixes them would pass."""
    index = np.linspace(0, len(dataset) - 1, _SAMPLE_ROWS).astype(int)
    rows = preprocessing.arrange(dataset.x[index])
    shades = np.linspace(1, 0.9, _SAMPLE_ROWS, dtype=np.float32)
    shaded: Array = (rows.T * shades).T
    return np.ascontiguousarray(shaded)
