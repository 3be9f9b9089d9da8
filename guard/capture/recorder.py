"""Writing sampled rows to a capture, on a thread that no request waits for.

A request only draws random numbers, and copies the few rows that are chosen. The thread writes each
second while the day has few rows, and at least once a minute when it has thousands. It does not
wait that long after a burst, and it writes what is left when the server stops.

A slow disk makes the sample smaller. A full disk or a kill loses the rows that were not yet
written. Neither fails a request, or harms the rows that are stored.

A sidecar does not capture rows that have another shape, or another value for a held input.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from guard.bundle.manifest import Manifest
from guard.capture.audit_metrics import audit_stamps, read_audits
from guard.capture.layout import Header, model_folder
from guard.capture.sampler import Sampler
from guard.capture.store import DISK_FULL, Quota, Store
from guard.errors import GuardError
from guard.tensors import Array

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0
_AUDIT_SECONDS = 4.0  # How often to look for a new audit.
_EXPIRE_SECONDS = 60.0
# A write lists the day's folder, since replicas share it. To keep that a small part of the work,
# new rows wait until they are a share of the stored ones, or for a time that grows with those.
_STORED_PER_NEW_ROW = 16
_STORED_PER_SECOND = 64
_STOP_SECONDS = 3.0  # A disk that hangs must not keep the server from stopping.
_MAX_WAITING_BYTES = 64 << 20


@dataclass(frozen=True)
class CaptureSettings:
    """The values of --capture, --capture-rows and --capture-mb."""

    folder: Path
    rows: int = 4000  # For each model and day.
    megabytes: int = 1024  # For the whole folder.


class Recorder:
    """The writer of one model's capture, which lasts through that model's reloads.

    Only `flush` and `create` touch the disk. `rows` is the number of stored rows as of the last
    flush, even one that failed, and includes those of other replicas.
    """

    def __init__(self, name: str, root: Path, quota: Quota, rng: np.random.Generator) -> None:
        self._name, self._quota, self._rng = name, quota, rng
        self._root = root
        self._store = Store(model_folder(root, name), quota)
        self._samplers: list[Sampler] = []  # The last is in use. The others get one more flush.
        self._switching = threading.Lock()
        self._expired = ("", 0.0)  # For which day's folder, and when.
        self._flushed: tuple[date | None, float] = (None, 0.0)  # On which day, and when.
        self.rows = self.failures = 0
        self._failing = False

    def create(self) -> None:
        """Make the model's folder, and refuse one that cannot be written.

        A full disk must stop no server. Each flush then tries again, and logs and counts its
        failure.
        """
        try:
            self._store.check()
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise GuardError(
                    f"cannot capture into {self._root}: {error.strerror}; give --capture a folder "
                    "that this user may write to"
                ) from error

    def follow(self, manifest: Manifest, sidecar: bool, today: date) -> Callable[[Array], None]:
        """Start sampling for this bundle. Returns the function to call with each scored batch."""
        tensor = manifest.model.input
        if not self._quota.rows_of(tensor):
            raise GuardError(f"--capture-mb has no room for a row of {self._name!r}; raise it")
        self._switch(today, Header(self._name, tensor, manifest.preprocessing, sidecar))
        header = self._samplers[-1].header

        def offer(batch: Array) -> None:
            # A request that began before a reload may bring rows of the old form.
            if (sampler := self._samplers[-1]).header is header:
                sampler.offer(batch)

        return offer

    def is_due(self, today: date) -> bool:
        """Whether a flush is worth its cost now."""
        if not self._samplers:
            return False
        sampler, (day, when) = self._samplers[-1], self._flushed
        if day != today or len(self._samplers) > 1:
            return True
        stored, waited = self._store.rows_on(sampler.folder_name), time.monotonic() - when
        is_late = waited * _STORED_PER_SECOND >= stored
        needed = 1 if is_late else stored // _STORED_PER_NEW_ROW
        return waited > _EXPIRE_SECONDS or sampler.holds(needed)

    def flush(self, today: date) -> None:
        """Write the waiting rows and remove expired days. A failure is logged and counted."""
        if not self._samplers:
            return
        self._flushed = (today, time.monotonic())
        self._switch(today)
        with self._switching:
            samplers, self._samplers = self._samplers, self._samplers[-1:]
        try:
            self._write(samplers, today)
        except OSError as error:
            if not self._failing:
                fields = {"model": self._name, "cause": error.strerror}
                log.error("rows cannot be captured; requests are not affected", extra=fields)
            self.failures, self._failing = self.failures + 1, True
            self._store.recount()
        self.rows = self._store.rows

    def _switch(self, today: date, header: Header | None = None) -> None:
        """Start a new sampler if the day or the form of the rows has changed."""
        with self._switching:
            header = header or self._samplers[-1].header
            name = header.folder_name(today)
            if not self._samplers or self._samplers[-1].folder_name != name:
                room = max(1, _MAX_WAITING_BYTES // header.input.row_bytes)
                room = min(room, self._quota.rows_of(header.input))
                self._samplers = [*self._samplers, Sampler(header, name, room, self._rng)]

    def _write(self, samplers: list[Sampler], today: date) -> None:
        taken = [(sampler, *sampler.take()) for sampler in samplers]
        current, now = samplers[-1], time.monotonic()
        due = self._expired[0] != current.folder_name or now > self._expired[1] + _EXPIRE_SECONDS
        for sampler, rows, cut in taken:
            if expires := sampler is current and due:  # Before today's rows, to make room for them.
                self._store.create()
                self._store.expire(current.folder_name, today)
                self._expired = (current.folder_name, now)
            if rows or expires:
                sampler.lower_cut(self._store.add(sampler.header, sampler.folder_name, rows, cut))
                self._failing &= not rows


class Capture(Collector):
    """Every model's recorder, and their metrics. A scrape reads no file."""

    def __init__(self, settings: CaptureSettings, names: Sequence[str]) -> None:
        self._folder = settings.folder
        quota = Quota(settings.rows, (settings.megabytes << 20) // (2 * len(names)))
        self.recorders = {
            name: Recorder(name, settings.folder, quota, np.random.default_rng()) for name in names
        }
        self._audits: list[Metric] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the writing thread inside the block, and flush once more on leaving it."""
        for recorder in self.recorders.values():
            recorder.create()
        stop = threading.Event()
        thread = threading.Thread(target=self._work, args=[stop], name="capture", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(_STOP_SECONDS)

    def collect(self) -> Iterator[Metric]:
        rows = GaugeMetricFamily(
            "guard_capture_rows",
            "Rows in the capture's folder, from all the replicas that share it.",
            labels=["model"],
        )
        failures = CounterMetricFamily(
            "guard_capture_failures",
            "Writes to the capture that failed, at most one a second.",
            labels=["model"],
        )
        for name, recorder in self.recorders.items():
            rows.add_metric([name], recorder.rows)
            failures.add_metric([name], recorder.failures)
        yield from (rows, failures, *self._audits)

    def _work(self, stop: threading.Event) -> None:
        last, audited, looked = False, None, -math.inf
        while not last:
            last = stop.wait(_FLUSH_SECONDS)
            for recorder in self.recorders.values():
                if last or recorder.is_due(today()):
                    recorder.flush(today())
            if (now := time.monotonic()) > looked + _AUDIT_SECONDS:
                looked, stamps = now, audit_stamps(self._folder)
                if stamps != audited:
                    audited, self._audits = stamps, read_audits(self._folder, self.recorders)


def today() -> date:
    """The date in UTC."""
    return datetime.now(UTC).date()
