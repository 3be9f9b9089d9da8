"""Reading audits' metrics, which the server exports because an audit's own job ends too soon.

`guard audit --metrics-file` writes them in Prometheus' text format. The server looks only at the
`.prom` files that lie directly in its `--capture` folder, and takes from them only the gauges named
`guard_audit_*` whose `model` label is a name that it serves.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

PREFIX = "guard_audit_"
TIMESTAMP = f"{PREFIX}timestamp_seconds"
_MAX_BYTES = 1 << 20  # A column of 50 segments takes about 50 KB.


def audit_stamps(folder: Path) -> set[tuple[int, int, int]]:
    """A value that changes whenever a `.prom` file does, and costs far less than reading them."""
    stamps = set()
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".prom") and entry.is_file():
                stat = entry.stat()
                stamps.add((stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return stamps


def read_audits(folder: Path, models: Collection[str]) -> list[Metric]:
    """The metrics of each model's latest audit. A file that cannot be read is skipped."""
    audits = []
    with contextlib.suppress(OSError):
        audits = [_read(path) for path in folder.glob("*.prom") if path.is_file()]
    stamps = [(s, audit) for audit in audits for s in _samples(audit) if s.name == TIMESTAMP]
    stamps.sort(key=lambda pair: pair[0].value)
    latest = {stamp.labels.get("model"): audit for stamp, audit in stamps}

    merged: dict[str, Metric] = {}
    for model in models:
        for family in latest.get(model, []):
            ours = merged.setdefault(
                family.name, Metric(family.name, family.documentation, "gauge")
            )
            ours.samples += [s for s in family.samples if s.labels.get("model") == model]
    return list(merged.values())


def _read(path: Path) -> list[Metric]:
    try:
        with path.open(encoding="utf-8") as file:
            families = text_string_to_metric_families(file.read(_MAX_BYTES))
        return [f for f in families if f.name.startswith(PREFIX) and f.type == "gauge"]
    except (OSError, ValueError, LookupError):
        return []  # GuardAuditOverdue tells of it.


def _samples(audit: list[Metric]) -> list[Sample]:
    return [sample for family in audit for sample in family.samples]
