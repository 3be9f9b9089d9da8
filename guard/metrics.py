"""The Prometheus metrics: their declarations, and the server's counts behind them.

The counts are plain numbers that a scrape reads. The client library's own take a lock and a label
lookup for each row, which costs more than scoring it.
"""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from guard.bundle.decision import ABSTAIN_NAME, EXEMPT, DecisionRule
from guard.bundle.decision_kinds import ABSTAIN
from guard.bundle.held_out import Baseline
from guard.bundle.manifest import Manifest
from guard.detection.coverage import Reason
from guard.detection.verdicts import Verdicts
from guard.tensors import FEW_VALUES, Array

# A name that a caller made up never becomes a label, which would let callers create series.
UNKNOWN_MODEL = "(unknown)"
MAX_CLASS_LABELS = 50
_OTHER_CLASSES = "other"

_CODES = (
    *("OK", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED", "CANCELLED", "INTERNAL"),
    *("DEADLINE_EXCEEDED", "UNAVAILABLE", "FAILED_PRECONDITION"),
)
_MARGIN_BUCKETS = (0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 16)
_DURATION_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_INFO_LABELS = ("calibration_id", "norm", "eps", "scorer", "recall", "confidence")
_REASONS = ", ".join(reason.label for reason in Reason)
_FAMILIES = {
    "counter": CounterMetricFamily,
    "gauge": GaugeMetricFamily,
    "histogram": HistogramMetricFamily,
}


class Declaration(NamedTuple):
    """A metric, as a scrape and docs/reference.md describe it."""

    name: str
    type: str
    meaning: str
    labels: tuple[str, ...]


def _served(name: str, kind: str, meaning: str, *labels: str) -> Declaration:
    return Declaration(name, kind, meaning, ("model", *labels))


def _audited(name: str, meaning: str, *labels: str) -> Declaration:
    return Declaration(name, "gauge", meaning, ("model", "calibration_id", *labels))


SERVER_METRICS = (
    _served("guard_predictions_total", "counter", "Rows that were scored."),
    _served(
        "guard_brittle_predictions_total",
        "counter",
        "Rows that were flagged. Rows count at the calibrated eps, whichever eps their request "
        "asked for.",
    ),
    _served(
        "guard_uncovered_predictions_total",
        "counter",
        "Rows that were flagged because the calibration does not cover them. The reason is one "
        f"of {_REASONS}.",
        "reason",
    ),
    _served(
        "guard_undecided_predictions_total",
        "counter",
        "Rows that the verified scorer flagged because its budget ran out or its bound was too "
        "loose. For trees, calibrating with a larger --max-nodes decides more of them.",
    ),
    _served(
        "guard_verified_rows_total",
        "counter",
        "Rows whose request asked for a proof or an example. The outcome is confirmed, proven or "
        "undecided.",
        "outcome",
    ),
    _served(
        "guard_class_predictions_total",
        "counter",
        "Rows that were scored, by predicted class, under the class's name if it has one. With "
        "several labels or --top-k, a row counts for each class in its set. Only the 50 classes "
        "that were most frequent in calibration have a series of their own, and the rest count "
        "as 'other'.",
        "class",
    ),
    _served(
        "guard_class_brittle_predictions_total",
        "counter",
        "Rows that were flagged, by predicted class, with the same classes as "
        "guard_class_predictions_total.",
        "class",
    ),
    _served(
        "guard_margin_eps",
        "histogram",
        "Each row's estimated margin, divided by eps. A row that --flips exempts is in the last "
        "bucket, and not in the sum.",
    ),
    _served(
        "guard_requests_total",
        "counter",
        "Inference requests over any transport, by gRPC status code. Those for a model that is "
        "not served have the model '(unknown)'. A message that gRPC itself refuses for its size "
        "is not counted.",
        "code",
    ),
    _served(
        "guard_request_duration_seconds",
        "histogram",
        "Each inference request's time in the server, including its time in the queue.",
    ),
    _served(
        "guard_rejected_requests_total",
        "counter",
        "Requests that --on-brittle rejected for a flagged row. They also count in "
        "guard_requests_total, as FAILED_PRECONDITION.",
    ),
    _served(
        "guard_fallback_rows_total",
        "counter",
        "Flagged rows that were sent to the fallback. The outcome is answered, failed or late.",
        "outcome",
    ),
    _served(
        "guard_review_log_rows_total",
        "counter",
        "Flagged rows for --review-log. The outcome is written, failed, or dropped because the "
        "disk was too slow.",
        "outcome",
    ),
    _served(
        "guard_review_input_rows_total",
        "counter",
        "Flagged rows for --review-inputs. The outcome is written, failed, dropped, over_quota, "
        "or unreadable where a sidecar could not read the request.",
        "outcome",
    ),
    _served(
        "guard_reloads_total",
        "counter",
        "Attempts to reload the bundle. The outcome is loaded or refused.",
        "outcome",
    ),
    _served(
        "guard_calibration_info",
        "gauge",
        "Always 1. The labels describe the calibration in use.",
        *_INFO_LABELS,
    ),
    _served("guard_eps", "gauge", "The calibrated eps, in data units."),
    _served("guard_threshold", "gauge", "The highest estimated margin that is flagged."),
    _served(
        "guard_expected_brittle_ratio",
        "gauge",
        "The share of the held-out rows that were flagged in calibration.",
    ),
    _served("guard_calibration_rows", "gauge", "The number of held-out rows in calibration."),
    _served(
        "guard_calibration_stale",
        "gauge",
        "1 while the model does not give the calibrated logits, and so every row is flagged. "
        "Otherwise 0.",
    ),
    _served(
        "guard_calibration_failed_gates",
        "gauge",
        "The number of gates that the bundle in use failed.",
    ),
    _served(
        "guard_calibration_margin_eps",
        "histogram",
        "Each held-out row's estimated margin, divided by eps. This histogram never grows.",
    ),
    _served(
        "guard_calibration_margin_ratio",
        "gauge",
        "The share of held-out rows whose estimated margin, divided by eps, is at most up_to. "
        "The alert rules read this gauge, since a managed Prometheus may keep only a histogram's "
        "growth.",
        "up_to",
    ),
)
# `guard audit --metrics-file` writes these, and a server exports them from its capture's folder.
AUDIT_METRICS = (
    _audited("guard_audit_timestamp_seconds", "The Unix time at which the latest audit ended."),
    _audited("guard_audit_failed", "1 if the audit failed, and otherwise 0."),
    _audited("guard_audit_inconclusive", "1 if the audit was inconclusive, and otherwise 0."),
    _audited(
        "guard_audit_promise_shown",
        "1 if the recall was significantly above the promise, and otherwise 0.",
    ),
    _audited(
        "guard_audit_uncovered_rows",
        "Rows that the audit left out because the calibration does not cover them.",
    ),
    _audited("guard_audit_rows", "Distinct rows that the audit attacked."),
    _audited("guard_audit_brittle_rows", "Distinct rows that the audit found brittle."),
    _audited("guard_audit_promised_recall_ratio", "The recall that calibration promised."),
    _audited(
        "guard_audit_confirmed_ratio",
        "The share of rows with an adversarial example within eps. It is given for trees, or "
        "with --prove.",
    ),
    _audited(
        "guard_audit_proven_ratio",
        "The share of rows that are proven robust. It is given for trees, or with --prove.",
    ),
    _audited(
        "guard_audit_undecided_ratio",
        "The share of rows with neither an example nor a proof. It is given for trees, or with "
        "--prove.",
    ),
    _audited(
        "guard_audit_recall_ratio",
        "The share of distinct brittle inputs that were flagged. The bound is estimate, or low "
        "or high for the 95% interval.",
        "bound",
    ),
    _audited(
        "guard_audit_request_recall_ratio",
        "The share of brittle requests that were flagged, where an input counts each time that "
        "it came.",
        "bound",
    ),
    _audited(
        "guard_audit_false_positive_ratio",
        "The share that were flagged of the distinct inputs that are not brittle.",
        "bound",
    ),
    _audited(
        "guard_audit_segment_gap_ratio",
        "With --segments, the highest flagged share among a column's segments less the lowest.",
        "column",
        "bound",
    ),
    _audited(
        "guard_audit_segment_flagged_ratio",
        "With --segments, the share of a segment's requests that were flagged.",
        "column",
        "segment",
        "bound",
    ),
    _audited(
        "guard_audit_segment_recall_ratio",
        "With --segments, the share of a segment's brittle requests that were flagged.",
        "column",
        "segment",
        "bound",
    ),
)


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def observe_margins(self, margins: Array, eps: float) -> None:
        """Count margins in multiples of eps.

        Alerts divide buckets by all rows, so an exempt row counts too, but not in the sum.
        """
        if len(margins) <= FEW_VALUES:
            for margin in margins.tolist():
                self._counts[bisect_left(self._bounds, margin / eps)] += 1
                self._sum += margin / eps if margin < EXEMPT else 0
            return
        relative = margins.astype(np.float64) / eps
        for place, count in _tally(np.searchsorted(self._bounds, relative)):
            self._counts[place] += count
        self._sum += float(relative[margins < EXEMPT].sum())

    def buckets(self) -> list[tuple[str, int]]:
        bounds = map(floatToGoString, [*self._bounds, np.inf])
        return list(zip(bounds, accumulate(self._counts), strict=True))

    def add_to(self, family: HistogramMetricFamily, model: str) -> None:
        family.add_metric([model], self.buckets(), self._sum)


@dataclass(frozen=True)
class Calibrated:
    """What the metrics say of the bundle in use.

    For a sidecar, `manifest` is that of the scorer that reads only logits.
    """

    calibration_id: str
    manifest: Manifest
    margins: _Histogram | None  # Of the held-out rows.
    classes: list[int]  # The classes with series of their own: the most frequent ones.
    failed_gates: int

    @classmethod
    def of(
        cls, calibration_id: str, manifest: Manifest, baseline: Baseline, failed_gates: int = 0
    ) -> "Calibrated":
        margins = None
        if baseline.score is not None:
            margins = _Histogram(_MARGIN_BUCKETS)
            margins.observe_margins(baseline.score, manifest.eps)
        rule = manifest.model.decision
        seen: Counter[int] = Counter()
        if baseline.prediction is not None:
            seen.update(rule.members(baseline.prediction)[1].tolist())
        classes = sorted(range(manifest.model.decisions), key=lambda number: -seen[number])
        classes = classes[:MAX_CLASS_LABELS] + [ABSTAIN] * (rule.min_confidence is not None)
        return cls(calibration_id, manifest, margins, sorted(classes), failed_gates)

    @property
    def labels(self) -> list[str]:
        manifest, promise = self.manifest, self.manifest.guarantee
        labels = [self.calibration_id, manifest.norm, f"{manifest.eps:g}", manifest.scorer]
        return [*labels, f"{promise.recall:g}", f"{promise.confidence:g}"]


class ModelMetrics:
    """One model's counts, which last through its reloads. Only the event loop writes them.

    Every series starts at 0, so that `rate()` sees the first event.
    """

    def __init__(self) -> None:
        # The alerts divide one count of rows by another, so a scrape must not split a batch.
        self.rows_lock = threading.Lock()
        self.rows = self.brittle_rows = self.undecided_rows = 0
        self.uncovered_rows: Counter[int] = Counter()  # By reason.
        self.margins, self.durations = _Histogram(_MARGIN_BUCKETS), _Histogram(_DURATION_BUCKETS)
        # Each holds two counts: the rows that were not flagged, and those that were.
        self.classes: dict[int, list[int]] = {}
        self.other_classes = [0, 0]
        self.requests = dict.fromkeys(_CODES, 0)
        self.rejected_requests = 0
        self.fallback_rows = {"answered": 0, "failed": 0, "late": 0}
        self.review_rows = {"written": 0, "failed": 0, "dropped": 0}
        self.review_inputs = {**self.review_rows, "over_quota": 0, "unreadable": 0}
        self.verified_rows = {"confirmed": 0, "proven": 0, "undecided": 0}
        self.reloads = {"loaded": 0, "refused": 0}
        self.is_stale: Callable[[], bool] = bool
        self.calibrated: Calibrated | None = None
        self._rule = DecisionRule()

    def describe(self, calibrated: Calibrated, is_stale: Callable[[], bool]) -> None:
        self.classes = {number: self.classes.get(number, [0, 0]) for number in calibrated.classes}
        self.calibrated, self.is_stale = calibrated, is_stale
        self._rule = calibrated.manifest.model.decision

    def count_rows(self, verdicts: Verdicts, eps: float) -> None:
        prediction, flags = verdicts.prediction, verdicts.brittle
        with self.rows_lock:
            self.rows += len(flags)
            self.brittle_rows += flags.tobytes().count(1)
            if verdicts.why_uncovered is not None:
                self.uncovered_rows.update(dict(_tally(verdicts.why_uncovered)))
            if verdicts.proven is not None:
                self.undecided_rows += _undecided(verdicts)
            self.margins.observe_margins(verdicts.margin, eps)
            if prediction.ndim > 1:  # A row counts for each class or label in its decision.
                rows, prediction = self._rule.members(prediction)
                flags = flags[rows]
            elif verdicts.why_uncovered is not None:
                # An uncovered row's -1 may be no decision at all.
                rows = (prediction >= 0) | ~verdicts.uncovered
                prediction, flags = prediction[rows], flags[rows]
            if len(flags) <= FEW_VALUES:
                for number, flag in zip(prediction.tolist(), flags.tolist()):  # noqa: B905
                    self.classes.get(number, self.other_classes)[flag] += 1
                return
            for code, count in _tally(2 * (prediction - ABSTAIN) + flags):
                self.classes.get(code // 2 + ABSTAIN, self.other_classes)[code % 2] += count

    def count_verified(self, verdicts: Verdicts) -> None:
        """Count rows that were verified because their request asked for it."""
        for outcome in ("confirmed", "proven"):
            if (rows := getattr(verdicts, outcome)) is not None:
                self.verified_rows[outcome] += int(np.count_nonzero(rows))
        self.verified_rows["undecided"] += _undecided(verdicts)

    def count_request(self, code: str, seconds: float) -> None:
        self.requests[code] = self.requests.get(code, 0) + 1
        self.durations.observe(seconds)


class Metrics(Collector):
    """The collector of `SERVER_METRICS` for all the models of a server."""

    def __init__(self, names: Sequence[str]) -> None:
        self.models = {name: ModelMetrics() for name in names}

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Any] = {
            each.name: _FAMILIES[each.type](each.name, each.meaning, labels=each.labels)
            for each in SERVER_METRICS
        }
        for name, model in self.models.items():
            model.durations.add_to(families["guard_request_duration_seconds"], name)
            _add_counts(families["guard_requests_total"], name, model.requests.copy())
            if (calibrated := model.calibrated) is not None:
                _add_rows(families, name, model, calibrated.manifest)
                _add_outcomes(families, name, model)
                _add_calibration(families, name, calibrated, model.is_stale())
        yield from families.values()


def _add_counts(family: CounterMetricFamily, name: str, counts: Mapping[str, int]) -> None:
    for label, count in counts.items():
        family.add_metric([name, label], count)


def _add_rows(families: dict[str, Any], name: str, model: ModelMetrics, manifest: Manifest) -> None:
    with model.rows_lock:
        families["guard_predictions_total"].add_metric([name], model.rows)
        families["guard_brittle_predictions_total"].add_metric([name], model.brittle_rows)
        families["guard_undecided_predictions_total"].add_metric([name], model.undecided_rows)
        model.margins.add_to(families["guard_margin_eps"], name)
        uncovered = {reason.label: model.uncovered_rows[reason] for reason in Reason}
        by_class = _by_class_label(model, manifest)
    _add_counts(families["guard_uncovered_predictions_total"], name, uncovered)
    for label, (passed, flagged) in by_class.items():
        families["guard_class_predictions_total"].add_metric([name, label], passed + flagged)
        families["guard_class_brittle_predictions_total"].add_metric([name, label], flagged)


def _by_class_label(model: ModelMetrics, manifest: Manifest) -> dict[str, tuple[int, ...]]:
    """The counts of unflagged and flagged rows for each value of the label `class`."""
    names = manifest.class_names
    by_label = {
        str(n) if names is None else names[n]: tuple(counts)
        for n, counts in model.classes.items()
        if n != ABSTAIN
    }
    others = {}
    if ABSTAIN in model.classes:
        others[str(ABSTAIN) if names is None else ABSTAIN_NAME] = model.classes[ABSTAIN]
    if manifest.model.decisions > MAX_CLASS_LABELS:
        others[_OTHER_CLASSES] = model.other_classes
    for label, counts in others.items():  # A class may have that name.
        by_label[label] = tuple(map(add, by_label.get(label, (0, 0)), counts))
    return by_label


def _add_outcomes(families: dict[str, Any], name: str, model: ModelMetrics) -> None:
    families["guard_rejected_requests_total"].add_metric([name], model.rejected_requests)
    _add_counts(families["guard_verified_rows_total"], name, model.verified_rows)
    _add_counts(families["guard_fallback_rows_total"], name, model.fallback_rows)
    _add_counts(families["guard_review_log_rows_total"], name, model.review_rows)
    _add_counts(families["guard_review_input_rows_total"], name, model.review_inputs)
    _add_counts(families["guard_reloads_total"], name, model.reloads)


def _add_calibration(
    families: dict[str, Any], name: str, calibrated: Calibrated, is_stale: bool
) -> None:
    manifest = calibrated.manifest
    families["guard_calibration_info"].add_metric([name, *calibrated.labels], 1)
    for metric, value in (
        ("guard_eps", manifest.eps),
        ("guard_threshold", manifest.threshold),
        ("guard_expected_brittle_ratio", manifest.expected_brittle_ratio),
        ("guard_calibration_rows", manifest.guarantee.rows),
        ("guard_calibration_stale", is_stale),
        ("guard_calibration_failed_gates", calibrated.failed_gates),
    ):
        families[metric].add_metric([name], value)
    if calibrated.margins is not None:
        calibrated.margins.add_to(families["guard_calibration_margin_eps"], name)
        buckets = calibrated.margins.buckets()
        for bound, count in buckets:
            share = count / max(buckets[-1][1], 1)
            families["guard_calibration_margin_ratio"].add_metric([name, bound], share)


def _tally(codes: Array) -> Iterator[tuple[int, int]]:
    """Each distinct value among small whole numbers, none negative, with how often it occurs."""
    counts = np.bincount(codes)
    (present,) = counts.nonzero()
    return zip(present.tolist(), counts[present].tolist(), strict=True)


def _undecided(verdicts: Verdicts) -> int:
    """Count the rows that are not confirmed, proven or uncovered, which exclude each other."""
    others = (verdicts.confirmed, verdicts.proven, verdicts.uncovered)
    return len(verdicts) - sum(int(np.count_nonzero(each)) for each in others if each is not None)
