"""The server's metrics and its capture, for a `Guard` in the user's own process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from guard.bundle.folder import Bundle
from guard.bundle.held_out import Baseline
from guard.capture.recorder import Capture, CaptureSettings, today
from guard.detection.verdicts import Verdicts
from guard.errors import GuardError
from guard.metrics import Calibrated, Metrics
from guard.tensors import Array


class _Guards(Collector):
    """The collector for all guards of one registry, which may hold each metric only once."""

    def __init__(self) -> None:
        self.by_name: dict[str, list[Collector]] = {}

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for collectors in self.by_name.copy().values():
            for family in (family for each in collectors for family in each.collect()):
                empty = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, empty).samples.extend(family.samples)
        yield from merged.values()


_registered: WeakKeyDictionary[CollectorRegistry, _Guards] = WeakKeyDictionary()
_registering = threading.Lock()


class Monitor:
    """One `Guard`'s metrics and capture, which threads may share.

    A later monitor with the same name and registry takes this one's series over.
    """

    def __init__(
        self,
        name: str,
        bundle: Bundle,
        baseline: Baseline,
        stale: bool,
        registry: CollectorRegistry | None,
        capture: Path | None,
    ) -> None:
        manifest = bundle.manifest
        self._eps = manifest.eps
        self._counting = threading.Lock()
        self._stack = ExitStack()
        metrics = Metrics([name])
        self._metrics = metrics.models[name]
        failed_gates = len(bundle.failed_gates)
        calibrated = Calibrated.of(manifest.calibration_id, manifest, baseline, failed_gates)
        self._metrics.describe(calibrated, lambda: stale)

        collectors: list[Collector] = [metrics]
        self._offer: Callable[[Array], None] | None = None
        if capture is not None:
            captured = Capture(CaptureSettings(capture), [name])
            self._offer = captured.recorders[name].follow(manifest, False, today())
            self._stack.enter_context(captured.running())
            collectors.append(captured)
        if registry is not None:
            self._stack.enter_context(_exported(registry, name, collectors))

    @contextmanager
    def request(self) -> Iterator[None]:
        """Count the block as one request, under the status that the server would give it."""
        start = perf_counter()
        code = "INTERNAL"
        try:
            yield
            code = "OK"
        except GuardError:
            code = "INVALID_ARGUMENT"
            raise
        finally:
            with self._counting:
                self._metrics.count_request(code, perf_counter() - start)

    def record(self, batch: Array, verdicts: Verdicts) -> None:
        """Count a batch's verdicts, which are at the calibrated eps, and offer it for capture."""
        self._metrics.count_rows(verdicts, self._eps)
        if self._offer is not None:
            self._offer(batch)

    def close(self) -> None:
        self._offer = None
        self._stack.close()


@contextmanager
def _exported(registry: CollectorRegistry, name: str, ours: list[Collector]) -> Iterator[None]:
    with _registering:
        if registry not in _registered:
            _registered[registry] = _Guards()
            registry.register(_registered[registry])
        by_name = _registered[registry].by_name
        by_name[name] = ours
    yield
    with _registering:
        if by_name.get(name) is ours:
            del by_name[name]
