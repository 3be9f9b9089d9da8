"""What the server tells Prometheus. docs/operating.md lists each series.

The counts are plain numbers that a scrape reads. The client library's own take a lock and a label
lookup for each row, which costs more than scoring it.
"""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import add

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


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def observe_margins(self, margins: Array, eps: float) -> None:
        """Alerts divide buckets by all rows, so an exempt row counts too, but not in the sum."""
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
    """The bundle in use. For a sidecar, `manifest` is that of the scorer that reads only logits."""

    calibration_id: str
    manifest: Manifest
    margins: _Histogram | None  # Of the held-out rows.
    classes: list[int]  # Those with series of their own: the most frequent in calibration.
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
    """One model's, through all its reloads. Written from the event loop only.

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
            elif (
                verdicts.why_uncovered is not None
            ):  # An uncovered row's -1 may be no decision at all.
                rows = (prediction >= 0) | ~verdicts.uncovered
                prediction, flags = prediction[rows], flags[rows]
            if len(flags) <= FEW_VALUES:
                for number, flag in zip(prediction.tolist(), flags.tolist()):  # noqa: B905
                    self.classes.get(number, self.other_classes)[flag] += 1
                return
            for code, count in _tally(2 * (prediction - ABSTAIN) + flags):
                self.classes.get(code // 2 + ABSTAIN, self.other_classes)[code % 2] += count

    def count_verified(self, verdicts: Verdicts) -> None:
        """Rows that were verified because their request asked."""
        for outcome in ("confirmed", "proven"):
            if (rows := getattr(verdicts, outcome)) is not None:
                self.verified_rows[outcome] += int(np.count_nonzero(rows))
        self.verified_rows["undecided"] += _undecided(verdicts)

    def count_request(self, code: str, seconds: float) -> None:
        self.requests[code] = self.requests.get(code, 0) + 1
        self.durations.observe(seconds)


class Metrics(Collector):
    def __init__(self, names: Sequence[str]) -> None:
        self.models = {name: ModelMetrics() for name in names}

    def collect(self) -> Iterator[Metric]:
        yield from self._of_requests()
        yield from self._of_rows()
        yield from self._of_actions()
        yield from self._of_calibrations()

    def _of_requests(self) -> Iterator[Metric]:
        requests = _counter("guard_requests", "Inference requests, by gRPC status code.", "code")
        durations = _histogram(
            "guard_request_duration_seconds",
            "From an inference request's arrival in the handler to its reply.",
        )
        for name, model in self.models.items():
            model.durations.add_to(durations, name)
            for code, count in model.requests.copy().items():
                requests.add_metric([name, code], count)
        yield from (requests, durations)

    def _of_rows(self) -> Iterator[Metric]:
        rows = _counter("guard_predictions", "Rows scored.")
        brittle = _counter("guard_brittle_predictions", "Rows flagged as brittle.")
        uncovered = _counter(
            "guard_uncovered_predictions", "Rows flagged because they cannot be judged.", "reason"
        )
        undecided = _counter(
            "guard_undecided_predictions", "Rows flagged because the verified scorer gave up."
        )
        verified = _counter("guard_verified_rows", "Rows verified on request.", "outcome")
        class_rows = _counter("guard_class_predictions", "Rows scored, by class.", "class")
        class_brittle = _counter(
            "guard_class_brittle_predictions", "Rows flagged as brittle, by class.", "class"
        )
        margins = _histogram("guard_margin_eps", "Each row's estimated margin, divided by eps.")
        for name, model, calibrated in self._loaded():
            with model.rows_lock:
                rows.add_metric([name], model.rows)
                brittle.add_metric([name], model.brittle_rows)
                undecided.add_metric([name], model.undecided_rows)
                for reason in Reason:
                    uncovered.add_metric([name, reason.label], model.uncovered_rows[reason])
                model.margins.add_to(margins, name)
                names = calibrated.manifest.class_names
                by_label = {
                    str(n) if names is None else names[n]: tuple(counts)
                    for n, counts in model.classes.items()
                    if n != ABSTAIN
                }
                others = {}
                if ABSTAIN in model.classes:
                    others[str(ABSTAIN) if names is None else ABSTAIN_NAME] = model.classes[ABSTAIN]
                if calibrated.manifest.model.decisions > MAX_CLASS_LABELS:
                    others[_OTHER_CLASSES] = model.other_classes
                for label, counts in others.items():  # A class may have that name.
                    by_label[label] = tuple(map(add, by_label.get(label, (0, 0)), counts))
            for label, (passed, flagged) in by_label.items():
                class_rows.add_metric([name, label], passed + flagged)
                class_brittle.add_metric([name, label], flagged)
            for outcome, count in model.verified_rows.items():
                verified.add_metric([name, outcome], count)
        yield from (
            rows,
            brittle,
            uncovered,
            undecided,
            verified,
            class_rows,
            class_brittle,
            margins,
        )

    def _of_actions(self) -> Iterator[Metric]:
        rejected = _counter("guard_rejected_requests", "Requests rejected for their flagged rows.")
        fallback = _counter("guard_fallback_rows", "Flagged rows sent to the fallback.", "outcome")
        review = _counter("guard_review_log_rows", "Flagged rows for the review log.", "outcome")
        kept = _counter("guard_review_input_rows", "Flagged rows for --review-inputs.", "outcome")
        for name, model, _ in self._loaded():
            rejected.add_metric([name], model.rejected_requests)
            for family, counts in (
                (fallback, model.fallback_rows),
                (review, model.review_rows),
                (kept, model.review_inputs),
            ):
                for outcome, count in counts.items():
                    family.add_metric([name, outcome], count)
        yield from (rejected, fallback, review, kept)

    def _of_calibrations(self) -> Iterator[Metric]:
        reloads = _counter("guard_reloads", "Attempts to reload the bundle.", "outcome")
        info = _gauge("guard_calibration_info", "Always 1; the calibration in use.", *_INFO_LABELS)
        eps = _gauge("guard_eps", "The calibrated eps, in data units.")
        threshold = _gauge("guard_threshold", "The highest estimated margin that is flagged.")
        expected = _gauge("guard_expected_brittle_ratio", "The share flagged in calibration.")
        rows = _gauge("guard_calibration_rows", "The held-out rows behind that share.")
        stale = _gauge("guard_calibration_stale", "1 while the model is not the calibrated one.")
        gates = _gauge("guard_calibration_failed_gates", "The gates that its calibration failed.")
        margins = _histogram(
            "guard_calibration_margin_eps", "Each held-out row's estimated margin, divided by eps."
        )
        # A managed Prometheus may keep only a histogram's growth, and that one never grows.
        shares = _gauge(
            "guard_calibration_margin_ratio",
            "The share of held-out rows with margin/eps <= up_to.",
            "up_to",
        )
        for name, model, calibrated in self._loaded():
            manifest = calibrated.manifest
            info.add_metric([name, *calibrated.labels], 1)
            eps.add_metric([name], manifest.eps)
            threshold.add_metric([name], manifest.threshold)
            expected.add_metric([name], manifest.expected_brittle_ratio)
            rows.add_metric([name], manifest.guarantee.rows)
            stale.add_metric([name], model.is_stale())
            gates.add_metric([name], calibrated.failed_gates)
            if calibrated.margins is not None:
                calibrated.margins.add_to(margins, name)
                buckets = calibrated.margins.buckets()
                for bound, count in buckets:
                    shares.add_metric([name, bound], count / max(buckets[-1][1], 1))
            for outcome, count in model.reloads.items():
                reloads.add_metric([name, outcome], count)
        yield from (reloads, info, eps, threshold, expected, rows, stale, gates, margins, shares)

    def _loaded(self) -> Iterator[tuple[str, ModelMetrics, Calibrated]]:
        for name, model in self.models.items():
            if (calibrated := model.calibrated) is not None:
                yield name, model, calibrated


def _tally(codes: Array) -> Iterator[tuple[int, int]]:
    """Each of some small whole numbers, none of them negative, with how often it occurs."""
    counts = np.bincount(codes)
    (present,) = counts.nonzero()
    return zip(present.tolist(), counts[present].tolist(), strict=True)


def _undecided(verdicts: Verdicts) -> int:
    """A row is never more than one of the other three."""
    others = (verdicts.confirmed, verdicts.proven, verdicts.uncovered)
    return len(verdicts) - sum(int(np.count_nonzero(each)) for each in others if each is not None)


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(name, text, labels=["model", *labels])


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, text, labels=["model", *labels])


def _histogram(name: str, text: str) -> HistogramMetricFamily:
    return HistogramMetricFamily(name, text, labels=["model"])
