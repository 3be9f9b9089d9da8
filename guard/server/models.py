"""The served models: loading them, keeping them checked, and swapping them under load."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from pathlib import Path

from guard.backends.upstream import Upstream
from guard.bundle.folder import read_bundle
from guard.bundle.held_out import read_baseline
from guard.capture.recorder import Capture, today
from guard.errors import GuardError, UnknownModelError, quote
from guard.metrics import Calibrated, Metrics
from guard.predictor import Predictor
from guard.server.embedded import EmbeddedModel
from guard.server.served import ServedModel
from guard.server.settings import Settings
from guard.server.sidecar import SidecarModel

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_FIRST_CHECK_SECONDS = 2.0  # A silent upstream must not keep the server from starting.


class Models:
    def __init__(
        self,
        paths: Mapping[str, Path],
        settings: Settings,
        metrics: Metrics,
        upstream: Upstream | None,
        capture: Capture | None,
    ) -> None:
        self._paths, self._settings = paths, settings
        self._metrics, self._upstream, self._capture = metrics, upstream, capture
        self.by_name: dict[str, ServedModel] = {}
        self._fingerprints: dict[str, object] = {}
        self._reloading, self._wake = asyncio.Lock(), asyncio.Event()
        self._connected = upstream is None

    @property
    def ready(self) -> bool:
        """One model that the upstream lacks must not take the others out of service."""
        return self._connected and any(model.ready for model in self.by_name.values())

    def find(self, name: str) -> ServedModel:
        if name not in self.by_name:
            raise UnknownModelError(
                f"expected a model among {list(self._paths)}, got {quote(name)}"
            )
        return self.by_name[name]

    async def load(self) -> None:
        for name in self._paths:
            await self._load(name)

    async def reload(self, *, only_changed: bool = False) -> None:
        """A bundle that cannot be loaded leaves the old one serving."""
        async with self._reloading:
            for name, path in self._paths.items():
                if only_changed and _fingerprint(path) == self._fingerprints[name]:
                    continue
                outcome = "refused"
                try:
                    await self._load(name)
                    outcome = "loaded"
                except Exception as error:
                    cause = str(error) if isinstance(error, GuardError) else type(error).__name__
                    fields = {"model": name, "cause": cause}
                    log.error("the new bundle is refused, and the old one serves on", extra=fields)
                self._metrics.models[name].reloads[outcome] += 1

    def upstream_changed(self, connected: bool | None = None) -> None:
        """It connected, or went away, or was told to load a model. So check it again, soon."""
        self._connected = self._connected if connected is None else connected
        for model in self.by_name.values():
            if isinstance(model, SidecarModel):
                model.forget()
        self._wake.set()

    async def maintain(self) -> None:
        """For ever: probe the models, and with --watch, reload the bundles that change."""
        period, due = self._settings.probe_seconds, time.monotonic() + self._settings.probe_seconds
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), min(period, _TICK_SECONDS))
            if everyone := self._wake.is_set() or time.monotonic() >= due:
                due = time.monotonic() + period
            self._wake.clear()
            models = self.by_name.values()
            await asyncio.gather(*(self._check(m) for m in models if everyone or not m.ready))
            if self._settings.watch:
                await self.reload(only_changed=True)

    async def close(self) -> None:
        for model in self.by_name.values():
            await model.close()

    async def _load(self, name: str) -> None:
        """The slow parts run on another thread, and the swap is one step of the event loop."""
        path, settings, metrics = self._paths[name], self._settings, self._metrics.models[name]
        self._fingerprints[name] = _fingerprint(path)
        bundle = await asyncio.to_thread(read_bundle, path)
        sidecar = self._upstream is not None
        baseline = await asyncio.to_thread(read_baseline, path, bundle.manifest, sidecar)
        model: ServedModel
        if self._upstream is None or settings.upstream is None:
            predictor = await asyncio.to_thread(Predictor, bundle, settings.device)
            model = EmbeddedModel(name, bundle, metrics, settings.probe_tolerance, predictor)
            await model.check()
        else:
            variant, headers = bundle.logits_only(), settings.upstream.probe_headers
            model = SidecarModel(
                name, variant, metrics, settings.probe_tolerance, self._upstream, headers
            )
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(model.check(), _FIRST_CHECK_SECONDS)
            self._connected |= model.ready

        if self._capture is not None:
            model.capture = self._capture.recorders[name].follow(bundle.manifest, sidecar, today())
        old, self.by_name[name] = self.by_name.get(name), model
        calibration_id = bundle.manifest.calibration_id
        failed_gates = len(bundle.failed_gates)
        calibrated = Calibrated.of(calibration_id, model.manifest, baseline, failed_gates)
        metrics.describe(calibrated, lambda: model.stale)
        fields = {"model": name, "calibration_id": calibration_id, "scorer": model.manifest.scorer}
        log.info("the bundle is loaded", extra=fields)
        if baseline.score is None:
            message = (
                "the bundle has no held-out scores, so no shift is alerted on; calibrate again"
            )
            log.warning(message, extra={"model": name})
        if old is not None:
            await old.close()

    async def _check(self, model: ServedModel) -> None:
        try:
            await model.check()
        except Exception:
            log.exception("the probes could not be run", extra={"model": model.name})


def _fingerprint(folder: Path) -> object:
    """It changes when a file in the folder does, or the folder that a link leads to."""
    try:
        stats = [(path.name, path.stat()) for path in sorted(folder.iterdir())]
    except OSError:
        return None
    return [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
