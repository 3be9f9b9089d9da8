"""The served models: loading them, keeping them checked, and swapping them under load.

A bundle's hashes are checked, and its model is warmed up, before it takes a request. In a reload,
requests in flight finish on the old bundle, so both are in memory for a moment.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from guard.bundle.folder import BACKWARD, GRADIENT, MODEL, PROOF, Bundle, read_bundle
from guard.capture.recorder import Capture, today
from guard.detection.model_copy import ModelCopy
from guard.detection.probes import DEFAULT_TOLERANCE, StoredProbes
from guard.detection.verdicts import Verdicts
from guard.errors import GuardError, UnknownModelError, quote
from guard.metrics import Calibrated, Metrics
from guard.predictor import Predictor
from guard.protocol.infer_types import Headers
from guard.server.core.actions.policy import Policy
from guard.server.core.aliases import Aliases
from guard.server.core.embedded import EmbeddedRunner
from guard.server.core.failures import ForbiddenError
from guard.server.core.images import Decoders
from guard.server.core.memory import Memory, resident_bytes
from guard.server.core.probing import Prober
from guard.server.core.runner import ModelRunner, OnScored
from guard.server.core.served import ServedModel
from guard.server.core.sidecar import SidecarRunner, check_has_scores
from guard.server.core.upstream import Upstream
from guard.tensors import Array

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0
_FIRST_CHECK_SECONDS = 2.0  # A silent upstream must not keep the server from starting.
_COPIES_TO_OPEN_A_MODEL = 2
_COPIES_TO_OPEN_GRADIENTS = 5  # Their graph is made whole, and each kernel is also reversed.


@dataclass(frozen=True)
class ModelSettings:
    """The flags of `guard serve` that apply to each of its models."""

    device: str = "cpu"
    probe_seconds: float = 30
    probe_tolerance: float = DEFAULT_TOLERANCE
    probe_headers: Headers = ()
    watch: bool = False
    allow_examples: bool = False
    allow_model_control: bool = False


class _Refusal(NamedTuple):
    """Why a reload failed, and when --watch will try it again."""

    cause: str
    pause: float  # In seconds.
    retry_at: float


class Models:
    """Every `ServedModel` by its name, with the tasks that probe and reload them."""

    def __init__(
        self,
        paths: Mapping[str, Path],
        settings: ModelSettings,
        metrics: Metrics,
        policy: Policy,
        memory: Memory,
        upstream: Upstream | None,
        capture: Capture | None,
    ) -> None:
        self._paths = paths
        self._settings = settings
        self._metrics = metrics
        self._policy = policy
        self._memory = memory
        self._decoders = Decoders(memory)
        self._upstream = upstream
        self._capture = capture
        self.by_name: dict[str, ServedModel] = {}
        self._fingerprints: dict[str, object] = {}
        self._refusals: dict[str, _Refusal] = {}
        self._reloading = asyncio.Lock()
        self._connected = upstream is None
        self._sidecars: dict[str, SidecarRunner] = {}
        self._aliases = None
        if upstream is not None and policy.acts:
            headers = settings.probe_headers
            self._aliases = Aliases(self._sidecars, policy.fallback, upstream, headers)

    @property
    def ready(self) -> bool:
        """Whether any model is ready. One that the upstream lacks must not stop the others."""
        return self._connected and any(model.runner.ready for model in self.by_name.values())

    def find(self, name: str) -> ServedModel:
        if name not in self.by_name:
            raise UnknownModelError(
                f"expected a model among {list(self._paths)}, got {quote(name)}"
            )
        return self.by_name[name]

    async def guarding(self, name: str, version: str) -> ServedModel | None:
        """The model that guards a sidecar's request, or None if it passes as it is."""
        if name in self.by_name or self._aliases is None:
            return self.by_name.get(name)
        own_name = await self._aliases.resolve(name, version)
        return None if own_name is None else self.by_name[own_name]

    @contextlib.contextmanager
    def controlling(self) -> Iterator[None]:
        """Wrap a client's call that loads or unloads a model of the upstream.

        The call is refused without --allow-model-control. After it, every model is probed again.
        """
        if not self._settings.allow_model_control:
            raise ForbiddenError(
                "loading and unloading could swap a guarded model, so it is off; call the "
                "upstream itself, or start the sidecar with --allow-model-control"
            )
        try:
            yield
        finally:
            self.upstream_changed()

    async def load(self) -> None:
        for name in self._paths:
            await self._load(name)
        self._memory.measure()

    @property
    def is_loading(self) -> bool:
        return self._reloading.locked()

    async def reload(self) -> None:
        for name in self._paths:
            await self._reload(name)

    def upstream_changed(self, connected: bool | None = None) -> None:
        """Probe again, since the upstream connected, went away, or was told to load a model."""
        self._connected = self._connected if connected is None else connected
        for model in self.by_name.values():
            model.runner.forget()
        if self._aliases is not None:
            self._aliases.forget()

    async def keep_probing(self) -> None:
        while True:
            await asyncio.sleep(self._settings.probe_seconds)
            await asyncio.gather(*map(_check, self.by_name.values()))
            if self._aliases is not None:
                self._aliases.forget()

    async def keep_watching(self) -> None:
        """With --watch, keep reloading the bundles that change, and retry those that failed."""
        while self._settings.watch:
            await asyncio.sleep(_WATCH_SECONDS)
            for name, mark in (await asyncio.to_thread(self._read_fingerprints)).items():
                refusal = self._refusals.get(name)
                if mark != self._fingerprints[name]:
                    await self._reload(name)
                elif refusal is not None and refusal.retry_at < time.monotonic():
                    await self._reload(name, refusal)

    async def close(self) -> None:
        for model in self.by_name.values():
            await model.runner.close()

    def _read_fingerprints(self) -> dict[str, object]:
        return {name: _fingerprint(path) for name, path in self._paths.items()}

    async def _reload(self, name: str, earlier: _Refusal | None = None) -> None:
        """Reload a bundle. One that cannot be loaded is logged, and leaves the old one serving.

        The cause may be a permission or a shortage that passes, so a retry is set, after a pause
        that doubles. A retry reports only a new cause.
        """
        reloads = self._metrics.models[name].reloads
        async with self._reloading:
            try:
                await self._load(name)
            except Exception as error:  # Whatever it is, the server must go on.
                cause = str(error) if isinstance(error, GuardError) else type(error).__name__
                pause = 2 * (_WATCH_SECONDS if earlier is None else earlier.pause)
                pause = min(pause, _LONGEST_RETRY_SECONDS)
                self._refusals[name] = _Refusal(cause, pause, time.monotonic() + pause)
                if earlier is None or earlier.cause != cause:
                    fields = {"model": name, "cause": cause}
                    log.error("the new bundle is refused, and the old one serves on", extra=fields)
                    reloads["refused"] += 1
            else:
                self._refusals.pop(name, None)
                reloads["loaded"] += 1

    async def _load(self, name: str) -> None:
        """Load a bundle on another thread, and swap it in within one step of the event loop."""
        path = self._paths[name]
        metrics = self._metrics.models[name]
        self._fingerprints[name] = await asyncio.to_thread(_fingerprint, path)
        if name in self.by_name:
            self._check_room(path)
        bundle = await asyncio.to_thread(read_bundle, path)
        sidecar = self._upstream is not None
        served = bundle.for_sidecar() if sidecar else bundle
        baseline = await asyncio.to_thread(bundle.baseline, sidecar)
        await self._policy.check(name, served)

        offer: Callable[[Array], None] | None = None

        def record(batch: Array | None, verdicts: Verdicts) -> None:
            metrics.count_rows(verdicts, eps)
            if offer is not None and batch is not None:
                offer(batch)

        eps = served.manifest.eps
        runner = await self._start_runner(name, served, record)
        if self._capture is not None:
            offer = self._capture.recorders[name].follow(bundle.manifest, sidecar, today())
        calibration_id = bundle.manifest.calibration_id
        actions = self._policy.actions(
            name, served.manifest, calibration_id, metrics, runner, self.by_name
        )
        old = self.by_name.get(name)
        if isinstance(runner, SidecarRunner):
            self._sidecars[name] = runner
        self.by_name[name] = ServedModel(
            name,
            served.manifest,
            metrics,
            runner,
            actions,
            self._policy.fail_closed,
            self._settings.allow_examples,
            self._decoders,
        )
        calibrated = Calibrated.of(
            calibration_id, served.manifest, baseline, len(bundle.failed_gates)
        )
        metrics.describe(calibrated, lambda: runner.stale)

        fields = {"model": name, "calibration_id": calibration_id, "scorer": served.manifest.scorer}
        log.info("the bundle is loaded", extra=fields)
        if baseline.score is None:
            message = (
                "the bundle has no held-out scores, so no shift is alerted on; calibrate again"
            )
            log.warning(message, extra={"model": name})
        if old is not None:
            await old.runner.close()

    async def _start_runner(self, name: str, bundle: Bundle, record: OnScored) -> ModelRunner:
        tolerance, upstream = self._settings.probe_tolerance, self._upstream
        if upstream is None:
            predictor = await asyncio.to_thread(Predictor, bundle, self._settings.device)
            embedded = EmbeddedRunner(name, predictor, StoredProbes(bundle, tolerance), record)
            await embedded.check()
            return embedded
        check_has_scores(name, bundle.manifest.model)
        copy = await asyncio.to_thread(ModelCopy, bundle, tolerance)
        prober = Prober(bundle.manifest, upstream, self._settings.probe_headers)
        sidecar = SidecarRunner(name, bundle, copy, record, upstream, prober, self._policy.acts)
        await asyncio.to_thread(sidecar.warm_up)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(sidecar.check(), _FIRST_CHECK_SECONDS)
        self._connected |= sidecar.ready
        return sidecar

    def _check_room(self, path: Path) -> None:
        """Refuse a reload if the new files and the copies of their weights would not fit."""
        if self._memory.limit is None or not (path / MODEL).is_file():
            return
        files = (MODEL, GRADIENT, BACKWARD, PROOF)
        sizes = {name: (path / name).stat().st_size for name in files if (path / name).is_file()}
        copies = _COPIES_TO_OPEN_A_MODEL
        if GRADIENT in sizes and self._upstream is None:
            copies += _COPIES_TO_OPEN_GRADIENTS
        needed = sum(sizes.values()) + copies * sizes[MODEL]
        if resident_bytes() + needed > self._memory.limit:
            raise GuardError(
                f"loading it beside the old one takes about {needed >> 20} MiB, which does not fit "
                f"in {self._memory.limit >> 20}; restart the server, or raise --max-memory-mb"
            )


async def _check(model: ServedModel) -> None:
    try:
        await model.runner.check()
    except Exception:
        log.exception("the probes could not be run", extra={"model": model.name})


def _fingerprint(folder: Path) -> object:
    """A value that changes when a file in the folder does, or the folder that a link leads to."""
    try:
        paths = sorted(folder.iterdir())
    except OSError:
        return None
    marks = []
    for path in paths:
        with contextlib.suppress(OSError):  # Such as a link that leads nowhere.
            stat = path.stat()
            marks.append((path.name, stat.st_ino, stat.st_size, stat.st_mtime_ns))
    return marks
