"""Telling a long calibration what --only-eps would save, from the time that a few rows take."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibration.config import CalibrateSettings
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.margin_file import remember
from calibration.running.measure import EXACT_COLUMNS, attack_tasks, pilot_rows
from calibration.running.proofs import exact_task, verify_task
from calibration.running.tasks import Task
from calibration.running.triage import can_attack_at_eps, first_pgd_task, rows_checked
from calibration.running.work import Work
from guard.tensors import Array

log = logging.getLogger(__name__)

LONG_SECONDS = 180
_LEAST_SAVING = 1.5
_LARGE_ROWS_ATTACKED = 2  # The advice should not wait for a whole pilot that takes minutes.


@dataclass(frozen=True)
class Forecast:
    """The wall time in seconds to measure `rows` rows, in `full` and with --only-eps."""

    rows: int
    full: float
    only_eps: float
    loss: str = "the bundle would serve this eps alone"

    def __str__(self) -> str:
        return (
            f"Measuring the margins of {self.rows:,} rows will take about {duration(self.full)}. "
            f"With --only-eps it would take about {duration(self.only_eps)}, and {self.loss}. "
            "To change over, press Ctrl-C and run again with that flag."
        )


def suggest_only_eps(
    work: Work, threat: ThreatModel, settings: CalibrateSettings, reuse: Sequence[Path]
) -> None:
    """Warn if the run will be long, and --only-eps would save at least a third of its time."""
    found = forecast(work, threat, settings, reuse)
    if found is not None and found.full >= _LEAST_SAVING * found.only_eps:
        log.warning("%s", found)


def forecast(
    work: Work,
    threat: ThreatModel,
    settings: CalibrateSettings,
    reuse: Sequence[Path] = (),
    least_seconds: float = LONG_SECONDS,
) -> Forecast | None:
    """The run's time with and without --only-eps, from the pilot's rows, which it needs anyway.

    Returns None for a run under `least_seconds`, and where no row can be attacked at eps or timed.
    """
    classifier = work.problem.classifier
    counted = np.flatnonzero(~work.problem.exempt)
    pilot = pilot_rows(work, counted)
    if not len(pilot) or work.runner.workers is None:
        return None
    if (exact := exact_task(work.problem, threat, settings.effort, examples=False)) is not None:
        remember(work, exact, reuse, EXACT_COLUMNS)
        rows = len(work.pending(exact, counted))
        full = rows * _seconds_a_row(work, exact, work.pending(exact, pilot))
        if full <= least_seconds:
            return None
        verify = verify_task(work.problem, threat.norm_name, settings.eps)
        only_eps = len(counted) * _seconds_a_row(work, verify, work.pending(verify, pilot))
        return Forecast(rows, full, only_eps, "the report would have no margins")
    if not can_attack_at_eps(work.problem):
        return None
    attack, _ = attack_tasks(work, threat, settings.effort, settings.seed, reuse)
    timed = work.pending(attack, pilot)[: _LARGE_ROWS_ATTACKED if classifier.is_large else None]
    attack_seconds = _seconds_a_row(work, attack, timed) / work.runner.workers
    rows = len(work.pending(attack, counted))
    if rows * attack_seconds <= least_seconds:
        return None

    at_eps = first_pgd_task(work, threat, settings.eps, settings.effort)
    at_eps_seconds = _seconds_a_row(work, at_eps, work.pending(at_eps, pilot)) / work.runner.workers
    undecided = np.mean(work.run(at_eps, pilot)[:, -1] == 0)
    in_full = undecided * rows + sum(rows_checked(rows, classifier.is_large))
    only_eps = len(work.pending(at_eps, counted)) * at_eps_seconds + in_full * attack_seconds
    return Forecast(rows, rows * attack_seconds, float(only_eps))


def duration(seconds: float) -> str:
    for unit, size in (("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def _seconds_a_row(work: Work, task: Task, index: Array) -> float:
    """A row's CPU time. Wall time would mislead, since so few rows may leave cores idle."""
    if not len(index):
        return 0
    start = time.process_time()
    work.run(task, index)
    return (time.process_time() - start) / len(index)
