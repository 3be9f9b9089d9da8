"""What the server tells Prometheus. docs/serving.md lists each series.

The counts are plain numbers that a scrape reads. The client library's own take a lock and a label
lookup for each row, which costs more than scoring it.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from guard.bundle.manifest import Manifest
from guard.verdicts import Verdicts

# A name that a caller made up never becomes a label, which would let callers create series.
UNKNOWN_MODEL = "(unknown)"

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

    def add_to(self, family: HistogramMetricFamily, model: str) -> None:
        bounds = map(floatToGoString, [*self._bounds, np.inf])
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        family.add_metric([model], buckets, self._sum)


class ModelMetrics:
    """One model's, through all its reloads. Written from the event loop only.

    Every series starts at 0, so that `rate()` sees the first event.
    """

    def __init__(self) -> None:
        self.rows = self.brittle_rows = 0
        self.margins, self.durations = _Histogram(_MARGIN_BUCKETS), _Histogram(_DURATION_BUCKETS)
        self.requests = dict.fromkeys(_CODES, 0)
        self.reloads = {"loaded": 0, "refused": 0}
        self.is_stale: Callable[[], bool] = bool
        self.calibration: tuple[list[str], float] | None = None

    def describe(
        self, calibration_id: str, manifest: Manifest, is_stale: Callable[[], bool]
    ) -> None:
        self.is_stale = is_stale
        promise = manifest.guarantee
        labels = [calibration_id, manifest.norm, f"{manifest.eps:g}", manifest.scorer]
        labels += [f"{promise.recall:g}", f"{promise.confidence:g}"]
        self.calibration = labels, manifest.expected_brittle_ratio

    def count_rows(self, verdicts: Verdicts, eps: float) -> None:
        self.rows += len(verdicts)
        self.brittle_rows += int(np.count_nonzero(verdicts.brittle))
        for margin in verdicts.margin.tolist():
            self.margins.observe(margin / eps)

    def count_request(self, code: str, seconds: float) -> None:
        self.requests[code] = self.requests.get(code, 0) + 1
        self.durations.observe(seconds)


class Metrics(Collector):
    def __init__(self, names: Sequence[str]) -> None:
        self.models = {name: ModelMetrics() for name in (*names, UNKNOWN_MODEL)}

    def collect(self) -> Iterator[Metric]:
        yield from self._of_requests()
        yield from self._of_calibrations()

    def _of_requests(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "guard_requests", "Inference requests, by gRPC status code.", labels=["model", "code"]
        )
        durations = HistogramMetricFamily(
            "guard_request_duration_seconds",
            "From an inference request's arrival in the handler to its reply.",
            labels=["model"],
        )
        for name, model in self.models.items():
            model.durations.add_to(durations, name)
            for code, count in model.requests.copy().items():
                requests.add_metric([name, code], count)
        yield from (requests, durations)

    def _of_calibrations(self) -> Iterator[Metric]:
        def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(name, text, labels=["model", *labels])

        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(name, text, labels=["model", *labels])

        rows = counter("guard_predictions", "Rows scored.")
        brittle = counter("guard_brittle_predictions", "Rows flagged as brittle.")
        reloads = counter("guard_reloads", "Attempts to reload the bundle.", "outcome")
        expected = gauge("guard_expected_brittle_ratio", "The share flagged in calibration.")
        stale = gauge("guard_calibration_stale", "1 while the model fails the bundle's probes.")
        info = gauge("guard_calibration_info", "Always 1; the calibration in use.", *_INFO_LABELS)
        margins = HistogramMetricFamily(
            "guard_margin_eps", "Each row's estimated margin, divided by eps.", labels=["model"]
        )
        for name, model in self.models.items():
            if model.calibration is None:
                continue
            labels, expected_ratio = model.calibration
            rows.add_metric([name], model.rows)
            brittle.add_metric([name], model.brittle_rows)
            expected.add_metric([name], expected_ratio)
            stale.add_metric([name], model.is_stale())
            info.add_metric([name, *labels], 1)
            model.margins.add_to(margins, name)
            for outcome, count in model.reloads.items():
                reloads.add_metric([name, outcome], count)
        yield from (rows, brittle, reloads, expected, stale, info, margins)
