"""A model and data that fit each other. Bad input is refused here, before any long work."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from torch import nn

from calibration.data.dataset import Dataset, DataSource, load_dataset
from calibration.data.units import BoundsChoice, Numbers, choose_preprocessing
from calibration.models.batching import BatchedModel, make_batched
from calibration.models.classifier import Classifier, Recipe, build_classifier
from calibration.models.onnx_file import describe, read_onnx
from calibration.models.torch_module import export_module
from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.folder import MODEL, Bundle
from guard.errors import GuardError
from guard.preprocessing import Preprocessing, to_data_units
from guard.tensors import Array, first_non_finite_row

ModelSource: TypeAlias = str | os.PathLike[str] | nn.Module

_SAMPLE_ROWS = 7
_ROWS_TO_JUDGE = 50
_NEAR_CHANCE = 0.08


@dataclass(frozen=True)
class Problem:
    dataset: Dataset
    preprocessing: Preprocessing
    model: BatchedModel
    recipe: Recipe
    classifier: Classifier  # On the CPU.
    logits: Array  # ONNX Runtime's, [rows, classes].

    def __len__(self) -> int:
        return len(self.dataset)

    def rows(self, index: slice | Array) -> Array:
        """Float32 [N, features] in data units, flattened from the model's layout."""
        rows = self.preprocessing.arrange(self.dataset.x[index])
        return rows.reshape(len(rows), -1)

    def batch(self, index: slice | Array) -> Array:
        """The same rows, as the model takes them."""
        return self.recipe.tensor(self.rows(index))

    def class_name(self, number: int) -> str | None:
        """Folders name the classes only if there is one for each."""
        names = (self.dataset.names and self.dataset.names.classes) or []
        return names[number] if len(names) == self.model.spec.classes else None

    @property
    def prediction(self) -> Array:
        prediction: Array = self.logits.argmax(axis=1)
        return prediction

    @property
    def accuracy(self) -> float | None:
        labels = self.dataset.labels
        return None if labels is None else float(np.mean(self.prediction == labels))


def load_problem(
    model: ModelSource,
    data: DataSource,
    *,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    bounds: BoundsChoice = "auto",
    limit: int | None = None,
) -> Problem:
    if isinstance(model, nn.Module):
        dataset = load_dataset(data, limit)
        content = export_module(model, to_data_units(dataset.x[np.arange(3) % len(dataset)]))
        file = describe(onnx.load_model_from_string(content), content)
    elif isinstance(model, str | os.PathLike):
        file, dataset = read_onnx(Path(model)), load_dataset(data, limit)
    else:
        raise GuardError(
            f"the model is a {type(model).__name__}; give the path of an ONNX file, "
            "or a torch.nn.Module"
        )
    preprocessing = choose_preprocessing(dataset, file.declared_row_shape, mean, std, bounds)

    batched = make_batched(file, preprocessing.normalise(_sample(dataset, preprocessing)))
    return _problem(batched, dataset, preprocessing)


def bundle_problem(bundle: Bundle, dataset: Dataset) -> Problem:
    """The model that a bundle serves, on other data."""
    spec, graph = bundle.manifest.model, bundle.files[MODEL]
    runtime = OnnxGraph(graph, fixed_batch=spec.fixed_batch)
    batched = BatchedModel(onnx.load_model_from_string(graph), spec, runtime)
    return _problem(batched, dataset, bundle.manifest.preprocessing)


def _problem(batched: BatchedModel, dataset: Dataset, preprocessing: Preprocessing) -> Problem:
    sample = _sample(dataset, preprocessing)
    recipe = Recipe(batched.proto, batched.spec, preprocessing, sample.reshape(len(sample), -1))
    classifier = build_classifier(recipe)
    logits = np.concatenate([batched.logits(preprocessing.prepare(x)) for x in dataset.chunks()])
    if (row := first_non_finite_row(logits)) is not None:
        raise GuardError(
            f"the model returns NaN or infinity on row {row}; remove it, or check --mean and --std"
        )
    return Problem(dataset, preprocessing, batched, recipe, classifier, logits)


def doubts(problem: Problem) -> list[str]:
    """Signs of a mistake that are not proof of one."""
    found = []
    dataset, logits, accuracy = problem.dataset, problem.logits, problem.accuracy
    if len(problem) >= _ROWS_TO_JUDGE:
        if accuracy is not None and accuracy < 1 / logits.shape[1] + _NEAR_CHANCE:
            found.append(f"Accuracy is {accuracy:.1%}, near chance: check --mean and --std.")
        elif len(np.unique(problem.prediction)) == 1:
            found.append("Every row gets the same class: check --mean and --std.")
    if logits.min() >= 0 and np.allclose(logits.sum(axis=1), 1, atol=1e-3):
        found.append(
            "The model's scores look like probabilities, whose gradients vanish, and no final "
            "Softmax was found to look behind: export the model so that it returns logits."
        )
    if problem.preprocessing.bounds is None and dataset.low == 0 and dataset.high == 1:
        found.append(
            "The data spans [0, 1] but has no bounds, so attacks may leave that range: "
            "if it cannot be left, give --bounds 0,1."
        )
    return found


def _sample(dataset: Dataset, preprocessing: Preprocessing) -> Array:
    """Rows from all over the data. They must differ, or a graph that mixes them would pass."""
    index = np.linspace(0, len(dataset) - 1, _SAMPLE_ROWS).astype(int)
    rows = preprocessing.arrange(dataset.x[index])
    shades = np.linspace(1, 0.9, _SAMPLE_ROWS, dtype=np.float32)
    shaded: Array = (rows.T * shades).T
    return np.ascontiguousarray(shaded)
