"""A model and data that fit each other. Bad input is refused here, before any long work."""

import gc
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from calibration.checks import enforce
from calibration.config import ProblemSettings
from calibration.data.dataset import Dataset, DataSource
from calibration.data.stored import StoredRows
from calibration.graph.batching import BatchedModel
from calibration.graph.bundled import bundled_model, served_original
from calibration.graph.importing import import_model
from calibration.graph.model import ImportedModel
from calibration.graph.original import Original
from calibration.graph.parity import Parity
from calibration.inputs.base_config import BaseConfig, resolve
from calibration.inputs.decisions import (
    read_class_names,
    stated_rule,
    with_flips,
    with_matched_labels,
)
from calibration.inputs.input_types import rounded_within_leaves, with_all_digits, within_levels
from calibration.inputs.opening import open_model_and_data
from calibration.inputs.order_checks import with_class_order
from calibration.inputs.preflight import ROWS_TO_JUDGE, Trial, find_alarms, find_warnings
from calibration.inputs.preprocessing import fit_preprocessing, states_normalisation, states_order
from calibration.inputs.pretrained import check_parity, with_pretrained_settings
from calibration.inputs.reference import check_reference
from calibration.inputs.sorted_limit import sorted_limit
from calibration.margins.bounds.proof import ProofModel, read_proof_model
from calibration.models.building import build_classifier
from calibration.models.classifier import Classifier
from calibration.progress import counted
from calibration.sources.hugging_face import Pretrained
from calibration.sources.native.table import NativeModel
from calibration.sources.opening import ModelSource, OnnxPath, open_model
from guard.bundle.decision import DecisionRule
from guard.bundle.folder import Bundle
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError
from guard.tensors import Array, first_non_finite_row

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 7
_TRIAL_ROWS = 500
_HEAD_ROWS = 256
_HEAD_VALUES = 1 << 16
_PARITY_ROWS = 4096
_PARITY_PASSES = 16
_PARITY_PAIRS = 16
_LIBRARY_VALUES = 1 << 24  # The most cells that are checked against a native model's library.
_ANCHORS_A_CLASS = 8
_MAX_ANCHORS = 64
_MAX_ANCHOR_VALUES = 1 << 21
_CHEAP_ROWS_PER_PASS = 4


@dataclass(frozen=True)
class Problem:
    """A model, its data and its logits on every row, with the threat model in `preprocessing`."""

    dataset: Dataset  # Its labels are decisions.
    preprocessing: Preprocessing
    model: BatchedModel
    imported: ImportedModel
    classifier: Classifier  # On the CPU.
    logits: Array  # ONNX Runtime's, [rows, classes].
    original: Original
    label_outputs: tuple[str, ...]  # The original's outputs that follow from the decision.
    warnings: tuple[str, ...] = ()
    accepted: tuple[str, ...] = ()  # The checks that failed, and that --accept let pass.
    class_names: tuple[str, ...] | None = None  # As the user, or a Hub model's files, gave them.
    model_name: str | None = None  # Only of a model of transformers.

    def __len__(self) -> int:
        return len(self.dataset)

    def rows(self, index: slice | Array) -> Array:
        """Float32 [N, features] in data units, flattened from the model's layout."""
        rows = self.preprocessing.arrange(self.dataset.x[index])
        return rows.reshape(len(rows), -1)

    def batch(self, index: slice | Array) -> Array:
        """The rows at `index`, as the model takes them."""
        return self.imported.tensor(self.rows(index))

    def as_stored(self, rows: StoredRows) -> StoredRows:
        """Rows in data units, such as examples, with their values as the user knows them."""
        convert = self.preprocessing.as_stored
        dtype = rows.dtype if self.preprocessing.origin is None else np.dtype(np.float64)
        return StoredRows(rows.shape, dtype, lambda some: convert(rows[some]))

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

    @property
    def parity(self) -> Parity:
        return Parity(self.model, self.imported, self.original, self.label_outputs, self.anchors())

    @cached_property
    def proof_model(self) -> ProofModel:
        return read_proof_model(self.parity)

    @property
    def has_gradients(self) -> bool:
        """Whether an attack has gradients, either the model's own or a surrogate's."""
        return self.classifier.gradients != "none"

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
        """Whether each row's decision is its label, or holds it. None without labels."""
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
    """Call `open_problem` with the keywords of `ProblemSettings`."""
    settings, base = resolve(ProblemSettings, model, {"effort": effort, **keywords})
    return open_problem(model, data, settings, base, progress)


def open_problem(
    model: ModelSource,
    data: DataSource,
    settings: ProblemSettings,
    base: BaseConfig | None,
    progress: bool = False,
) -> Problem:
    """Read a model and its data, check them, and classify every row.

    The preflight runs on a sample first, so that a mistake is reported before the long work.
    """
    bundle = None if base is None else base.model_bundle
    opened = bundle or open_model(model, settings.trust_model)
    if pretrained := opened if isinstance(opened, Pretrained) else None:
        settings = with_pretrained_settings(pretrained, settings, base)
    stated = stated_rule(settings, None if bundle is None else bundle.manifest.model)
    class_names = read_class_names(settings.class_names)
    file, dataset = open_model_and_data(opened, data, settings, base)
    if isinstance(opened, OnnxPath | NativeModel) and opened.columns and not settings.columns:
        settings = replace(settings, columns=dataset.columns or ())  # They were matched by name.
    preprocessing, alarms, warnings = fit_preprocessing(file, dataset, settings, base)
    alarms += [dataset.only_flagged] * settings.makes_promise
    accepted = enforce(alarms, settings.accept)
    encoder = file.encoder
    preprocessing = within_levels(preprocessing, encoder.input_map, dataset)
    if file.original.is_module:  # Its export has only the output that was chosen.
        stated = replace(stated, output=None, drop_output=())

    sample = preprocessing.normalise(_sample(dataset, preprocessing))
    count = min(_HEAD_ROWS, _HEAD_VALUES // (sample[0].size * (encoder.batch or 1)), len(dataset))
    more = preprocessing.normalise(preprocessing.arrange(dataset.x[dataset.spread(max(1, count))]))
    rows = np.concatenate([sample, more])
    batched, head = import_model(file, sample, rows, stated)
    spec, original, labels, own_labels = batched.spec, file.original, head.labels, head.class_labels
    warnings += [head.note] if head.note else []
    if pretrained is not None:
        check_parity(pretrained, dataset, preprocessing, batched)
    model_name = None if pretrained is None else pretrained.name
    del file, head, opened, pretrained
    dataset, unmatched = with_matched_labels(dataset, spec, own_labels, class_names)
    problem = _without_logits(batched, dataset, preprocessing, original, labels)
    if problem.imported.has_trees and _has_more_digits(problem):
        problem = replace(problem, dataset=rounded_within_leaves(dataset, preprocessing, batched))

    problem, tried = _preflight(replace(problem, model_name=model_name), settings, base)
    dataset = problem.dataset  # Its classes may be in another order now.
    namings = [dataset.classes, list(map(str, own_labels or ()))]
    rule = with_flips(spec.decision, settings.flips, spec.decisions, namings)
    if base is not None and not settings.flips:
        rule = replace(rule, flips=base.flips(spec))
    problem = problem.with_rule(rule)
    warnings += [*unmatched, *problem.warnings]
    for warning in warnings:
        log.warning(warning)

    _fill_logits(problem, np.setdiff1d(np.arange(len(dataset)), tried), progress)
    _check_parity(problem)
    if (column := settings.reference_column) is not None:
        check_reference(column, dataset, preprocessing, batched, problem.logits, namings)
    if problem.imported.is_too_large_for_proofs:  # So the original graph is needed no longer.
        served = replace(served_original(batched), library=original.library)
        problem = replace(problem, original=served)
        gc.collect()  # Its weights are held by graphs, which have cycles.
    accepted = (*dataset.accepted, *accepted, *problem.accepted)
    return replace(problem, warnings=tuple(warnings), accepted=accepted, class_names=class_names)


def _preflight(
    problem: Problem, settings: ProblemSettings, base: BaseConfig | None
) -> tuple[Problem, Array]:
    """Classify some rows, and stop at a sign of a mistake. Returns those rows' numbers too."""
    dataset, preprocessing, classifier = problem.dataset, problem.preprocessing, problem.classifier
    cheap = classifier.rows_per_pass >= _CHEAP_ROWS_PER_PASS
    count = _TRIAL_ROWS if cheap else ROWS_TO_JUDGE
    tried = np.sort(np.random.default_rng(0).choice(len(dataset), min(len(dataset), count), False))
    _fill_logits(problem, tried)

    def decide(rows: StoredRows) -> Array:
        logits = [problem.model.logits(preprocessing.prepare(chunk)) for chunk in rows.chunks()]
        return problem.rule.decide(np.concatenate(logits))

    lopsided = sorted_limit(dataset, decide, count) if settings.makes_promise else None
    dataset, misordered = with_class_order(dataset, tried, problem.logits[tried].argmax(axis=1))
    is_inherited = dataset.capture is not None or base is not None
    trial = Trial(
        dataset,
        preprocessing,
        problem.model.spec,
        tried,
        problem.logits[tried],
        problem.model.logits,
        cheap,
        ordered=states_order(settings, base, dataset, problem.model.spec.input_map),
        normalised=states_normalisation(settings, base, dataset),
        is_pretrained=problem.model_name is not None,
        makes_promise=settings.makes_promise,
        eps=None if is_inherited else getattr(settings, "eps", None),
    )
    accepted = enforce(chain([lopsided], find_alarms(trial, misordered)), settings.accept)
    is_solved = problem.imported.has_trees and settings.norm == "linf"
    warnings = find_warnings(
        trial,
        is_stepwise=not classifier.is_smooth,
        scaled=settings.scale is not None or settings.tolerances is not None or is_inherited,
        search_effort=settings.effort if classifier.gradients == "none" and not is_solved else None,
    )
    dataset = replace(dataset, cut=None)  # It holds on to the rows that were left out.
    return replace(problem, dataset=dataset, warnings=tuple(warnings), accepted=accepted), tried


def bundle_problem(bundle: Bundle, dataset: Dataset, progress: bool = False) -> Problem:
    """The problem of the model that a bundle serves, on other data and with no preflight."""
    batched = bundled_model(bundle)
    original = served_original(batched)
    problem = _without_logits(batched, dataset, bundle.manifest.preprocessing, original, ())
    _fill_logits(problem, np.arange(len(dataset)), progress)
    return replace(problem, class_names=bundle.manifest.class_names)


def _check_parity(problem: Problem) -> None:
    """Stop unless the guarded decision is the model's own, on as many rows as take a few passes."""
    rows = problem.classifier.rows_per_pass * (4 if problem.classifier.gradients == "none" else 1)
    index = problem.dataset.spread(min(len(problem), _PARITY_ROWS, _PARITY_PASSES * rows))
    pairs = min(_PARITY_PAIRS, 2 * rows)
    parity = problem.parity
    if problem.original.library is not None:  # It takes many rows in a call, unlike a graph here.
        count = min(len(problem), _LIBRARY_VALUES // problem.imported.sample.shape[1])
        parity.check_library(_as_sent(problem, problem.dataset.spread(count)), "rows of the data")
        index = index[:: -(-len(index) // _HEAD_ROWS)]
    parity.check_decisions(_as_sent(problem, index), problem.logits[index], pairs)


def _has_more_digits(problem: Problem) -> bool:
    """Whether the model takes a table in float64, and the data holds one."""
    tensor = problem.model.spec.input
    is_flat = len(tensor.row_shape) == 1
    return tensor.datatype == "FP64" and is_flat and problem.dataset.x.dtype.itemsize == 8


def _as_sent(problem: Problem, index: Array) -> Array:
    """The rows at `index` as a client would send them, with all the digits that the model takes."""
    if _has_more_digits(problem):
        return with_all_digits(problem.preprocessing, problem.dataset.x[index])
    return problem.batch(index)


def _without_logits(
    batched: BatchedModel,
    dataset: Dataset,
    preprocessing: Preprocessing,
    original: Original,
    labels: tuple[str, ...],
) -> Problem:
    """A problem whose `logits` are allocated, and still have to be filled by `_fill_logits`."""
    sample = _sample(dataset, preprocessing)
    imported = ImportedModel(
        batched.proto, batched.spec, preprocessing, sample.reshape(len(sample), -1)
    )
    logits = np.empty((len(dataset), batched.spec.classes), np.float32)
    classifier = build_classifier(imported)
    return Problem(dataset, preprocessing, batched, imported, classifier, logits, original, labels)


def _fill_logits(problem: Problem, index: Array, progress: bool = False) -> None:
    start = 0
    chunks = problem.dataset.x.take(index).chunks()
    for chunk in counted("Classifying", chunks, len(index), shown=progress):
        some = index[start : start + len(chunk)]
        start += len(chunk)
        problem.logits[some] = logits = problem.model.logits(problem.preprocessing.prepare(chunk))
        if (row := first_non_finite_row(logits)) is not None:
            raise GuardError(
                f"the model returns NaN or infinity on row {problem.dataset.numbers[some[row]]}; "
                "remove it, fill in any missing value, or check --mean and --std"
            )


def _sample(dataset: Dataset, preprocessing: Preprocessing) -> Array:
    """Rows from all over the data. They must differ, or a graph that mixes them would pass."""
    rows = preprocessing.arrange(dataset.x[dataset.spread(_SAMPLE_ROWS)])
    shades = np.linspace(1, 0.9, _SAMPLE_ROWS, dtype=np.float32)
    shaded: Array = (rows.T * shades).T
    for place, column in enumerate(preprocessing.table or ()):
        if column.integer or column.categories is not None:
            shaded[:, place] = rows[:, place]
    return np.ascontiguousarray(shaded)
