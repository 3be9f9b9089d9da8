"""A model and data that fit each other. Bad input is refused here, before any long work."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from calibration.config import ProblemSettings
from calibration.data.dataset import Dataset, DataSource
from calibration.graph.batching import BatchedModel
from calibration.graph.bundled import already_batched, bundled_file
from calibration.graph.head.own_label import Labelled, OwnLabel, follow_label
from calibration.graph.model import ImportedModel
from calibration.inputs.base_config import BaseConfig, resolve
from calibration.inputs.decisions import (
    batch_model,
    read_class_names,
    read_cutoffs,
    with_cutoffs,
    with_flips,
    with_matched_labels,
    with_selection,
)
from calibration.inputs.levels import within_levels
from calibration.inputs.opening import fit_preprocessing, open_both
from calibration.inputs.preflight import ROWS_TO_JUDGE, Trial, find_warnings
from calibration.margins.bounds.proof import ProofModel, read_proof_model
from calibration.models.building import build_classifier
from calibration.models.classifier import Classifier
from calibration.progress import counted
from calibration.sources.opening import ModelSource
from guard.bundle.decision import DecisionRule
from guard.bundle.folder import Bundle
from guard.bundle.preprocessing import Preprocessing
from guard.detection.verdicts import as_logits
from guard.errors import GuardError
from guard.tensors import Array, first_non_finite_row

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 7
_TRIAL_ROWS = 500
_ANCHORS_A_CLASS = 8
_MAX_ANCHORS = 64
_MAX_ANCHOR_VALUES = 1 << 21
_CHEAP_ROWS_PER_PASS = 4


@dataclass(frozen=True)
class Problem:
    dataset: Dataset  # Its labels are decisions.
    preprocessing: Preprocessing
    model: BatchedModel
    imported: ImportedModel
    classifier: Classifier  # On the CPU.
    logits: Array  # ONNX Runtime's, [rows, classes].
    warnings: tuple[str, ...] = ()
    class_names: tuple[str, ...] | None = None  # As the user gave them.

    def __len__(self) -> int:
        return len(self.dataset)

    def rows(self, index: slice | Array) -> Array:
        """Float32 [N, features] in data units, flattened from the model's layout."""
        rows = self.preprocessing.arrange(self.dataset.x[index])
        return rows.reshape(len(rows), -1)

    def batch(self, index: slice | Array) -> Array:
        """The rows at `index`, as the model takes them."""
        return self.imported.tensor(self.rows(index))

    def anchors(self) -> Array:
        """The first few rows of each class, toward which a search without gradients can move."""
        _, kinds = np.unique(self.prediction, axis=0, return_inverse=True)
        firsts = [np.flatnonzero(kinds == kind)[:_ANCHORS_A_CLASS] for kind in np.unique(kinds)]
        ranks = np.concatenate([np.arange(len(some)) for some in firsts])
        in_turns = np.concatenate(firsts)[ranks.argsort(kind="stable")]
        room = max(2, _MAX_ANCHOR_VALUES // self.imported.sample.shape[1])
        return self.rows(in_turns[: min(_MAX_ANCHORS, room)])

    def class_name(self, number: int) -> str | None:
        return None if self.dataset.classes is None else self.dataset.classes[number]

    @cached_property
    def proof_model(self) -> ProofModel:
        return read_proof_model(self.imported)

    @property
    def rule(self) -> DecisionRule:
        return self.model.spec.decision

    @property
    def prediction(self) -> Array:
        return self.rule.decide(self.logits)

    @property
    def decision_scores(self) -> Array:
        """The logits as scorers read them."""
        return self.rule.decision_scores(self.logits)

    @property
    def exempt(self) -> Array:
        """The rows from whose decision no flip counts."""
        return self.rule.exempt(self.prediction)

    @property
    def right(self) -> Array | None:
        """The rows whose decision is their label, or holds it, where there are labels."""
        labels = self.dataset.labels
        return None if labels is None else self.rule.right(self.prediction, labels)

    @property
    def accuracy(self) -> float | None:
        return None if (right := self.right) is None else float(right.mean())

    def with_rule(self, rule: DecisionRule) -> "Problem":
        spec = replace(self.model.spec, decision=rule)
        return replace(
            self,
            model=replace(self.model, spec=spec),
            imported=replace(self.imported, spec=spec),
            classifier=replace(self.classifier, rule=rule),
        )


def load_problem(
    model: ModelSource,
    data: DataSource,
    effort: str | None = None,
    progress: bool = False,
    **keywords: Any,
) -> Problem:
    """`open_problem`, from the keywords of `ProblemSettings`."""
    settings, base = resolve(ProblemSettings, model, {"effort": effort, **keywords})
    return open_problem(model, data, settings, base, progress)


def open_problem(
    model: ModelSource,
    data: DataSource,
    settings: ProblemSettings,
    base: BaseConfig | None,
    progress: bool = False,
) -> Problem:
    """Read a model and its data, and classify the rows. Warnings are logged before all are run."""
    cutoffs = read_cutoffs(settings.cutoff)
    class_names = read_class_names(settings.class_names)
    file, dataset = open_both(model, data, settings, base)
    preprocessing, warnings = fit_preprocessing(file, dataset, settings, base)
    preprocessing = within_levels(preprocessing, file.input_map, dataset)
    if file.input_map.typed and dataset.texts:  # With those that only the data has.
        file = replace(file, input_map=replace(file.input_map, texts=dataset.texts))

    sample = preprocessing.normalise(_sample(dataset, preprocessing))
    if base is None or base.model_bundle is None:
        batched = batch_model(file, sample, settings)
    else:
        batched = already_batched(file, base.model_bundle.manifest.model)
    own_labels = file.class_labels
    del file  # It may hold a second copy of the weights.
    spec = replace(batched.spec, decision=with_cutoffs(batched.spec, cutoffs))
    dataset, unmatched = with_matched_labels(dataset, spec, own_labels, class_names)
    namings = [dataset.classes, list(map(str, own_labels or ()))]
    rule = with_flips(spec.decision, settings.flips, spec.decisions, namings)
    if base is not None and not settings.flips:
        rule = replace(rule, flips=base.flips(spec))
    # The graph's own label is one class, so the selection is only checked here, and added last.
    with_selection(rule, batched.spec, settings)
    problem = _without_logits(batched, dataset, preprocessing).with_rule(rule)

    label = OwnLabel.find(batched.proto.graph, spec, own_labels)
    decisions = rule.decide(np.zeros_like(problem.logits))  # For its shape: the label fills it.
    cheap = problem.classifier.rows_per_pass >= _CHEAP_ROWS_PER_PASS
    count = min(len(dataset), _TRIAL_ROWS if cheap else ROWS_TO_JUDGE)
    tried = np.sort(np.random.default_rng(0).choice(len(dataset), count, replace=False))
    _fill_logits(problem, tried, label, decisions)
    is_settled = dataset.capture is not None or base is not None
    trial = Trial(
        dataset,
        preprocessing,
        tried,
        problem.logits[tried],
        batched.logits,
        cheap,
        ordered=bool(spec.input_map.columns or is_settled or settings.columns),
        scaled=settings.scale is not None or is_settled,
        spec=spec,
        has_label=label is not None,
        jumps=not problem.classifier.is_smooth,
        search_effort=settings.effort if problem.classifier.gradients == "none" else None,
    )
    warnings += [*unmatched, *find_warnings(trial)]
    for warning in warnings:
        log.warning(warning)

    _fill_logits(problem, np.setdiff1d(np.arange(len(dataset)), tried), label, decisions, progress)
    if label is not None:
        rule, theirs = follow_label(rule, _labelled(problem, label, decisions), bool(cutoffs))
        for warning in theirs:
            log.warning(warning)
        warnings += theirs
    problem = problem.with_rule(with_selection(rule, batched.spec, settings))
    return replace(problem, warnings=(*dataset.warnings, *warnings), class_names=class_names)


def bundle_problem(bundle: Bundle, dataset: Dataset, progress: bool = False) -> Problem:
    """The model that a bundle serves, on other data."""
    batched = already_batched(bundled_file(bundle, None), bundle.manifest.model)
    problem = _without_logits(batched, dataset, bundle.manifest.preprocessing)
    _fill_logits(problem, np.arange(len(dataset)), progress=progress)
    return replace(problem, class_names=bundle.manifest.class_names)


def _labelled(problem: Problem, label: OwnLabel, decisions: Array) -> Labelled:
    def between(first: Array, second: Array, share: Array) -> tuple[Array, Array]:
        start = problem.rows(first)
        rows = start + share[:, None].astype(np.float32) * (problem.rows(second) - start)
        outputs = problem.model.outputs(problem.imported.tensor(rows))
        return as_logits(outputs[problem.model.spec.logits_tensor]), label.decisions(outputs)

    return Labelled(label, problem.model.proto.graph, problem.logits, decisions, between)


def _without_logits(
    batched: BatchedModel, dataset: Dataset, preprocessing: Preprocessing
) -> Problem:
    sample = _sample(dataset, preprocessing)
    imported = ImportedModel(
        batched.proto, batched.spec, preprocessing, sample.reshape(len(sample), -1)
    )
    logits = np.empty((len(dataset), batched.spec.classes), np.float32)
    return Problem(dataset, preprocessing, batched, imported, build_classifier(imported), logits)


def _fill_logits(
    problem: Problem,
    index: Array,
    label: OwnLabel | None = None,
    decisions: Array | None = None,
    progress: bool = False,
) -> None:
    """Fill in the logits at `index`, and the `decisions` of the graph's own `label`, if any."""
    start = 0
    chunks = problem.dataset.x.take(index).chunks()
    for chunk in counted("Classifying", chunks, len(index), shown=progress):
        some = index[start : start + len(chunk)]
        start += len(chunk)
        outputs = problem.model.outputs(problem.preprocessing.prepare(chunk))
        problem.logits[some] = logits = as_logits(outputs[problem.model.spec.logits_tensor])
        if label is not None and decisions is not None:
            decisions[some] = label.decisions(outputs)
        if (row := first_non_finite_row(logits)) is not None:
            raise GuardError(
                f"the model returns NaN or infinity on row {some[row]}; "
                "remove it, fill in any gap, or check --mean and --std"
            )


def _sample(dataset: Dataset, preprocessing: Preprocessing) -> Array:
    """Rows from all over the data. They must differ, or a graph that mixes them would pass."""
    index = np.linspace(0, len(dataset) - 1, _SAMPLE_ROWS).astype(int)
    rows = preprocessing.arrange(dataset.x[index])
    shades = np.linspace(1, 0.9, _SAMPLE_ROWS, dtype=np.float32)
    shaded: Array = (rows.T * shades).T
    for place, column in enumerate(preprocessing.table or ()):
        if column.integer or column.categories is not None:
            shaded[:, place] = rows[:, place]
    return np.ascontiguousarray(shaded)
