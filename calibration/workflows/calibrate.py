"""A calibration from start to end."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calibration.config import CalibrateSettings
from calibration.data.dataset import DataSource
from calibration.data.tables import write_table
from calibration.inputs.base_config import resolve
from calibration.inputs.problem import open_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.memory import naming_lack_of_memory
from calibration.report.figures import Report, make_report
from calibration.report.gates import check_limits
from calibration.report.origin import Origin
from calibration.report.text import summary
from calibration.running.journal import Journal
from calibration.running.measure import Margins, measure_margins
from calibration.running.triage import measure_at_eps
from calibration.running.work import Place, Work, working
from calibration.scorers.inputs import gather_scorer_inputs
from calibration.sources.opening import ModelSource
from calibration.stats.share import check_rows_for_share, eps_of_quantile
from calibration.stats.split import check_pilot, check_row_count, split_rows
from calibration.stats.threshold import brittle_rows_needed
from calibration.workflows.assemble import assemble
from calibration.workflows.examine import examine
from calibration.workflows.fit import fit_candidates
from calibration.workflows.flag_share import choose_eps
from calibration.workflows.forecast import suggest_only_eps
from calibration.workflows.records import with_records
from calibration.workflows.verified import assemble_verified, takes_verified
from guard.bundle.folder import CLEVER, MARGINS, Bundle, check_destination, write_bundle
from guard.errors import GuardError
from guard.tensors import Array


class Calibration:
    """A finished calibration. `print` it for the summary in plain words."""

    def __init__(self, bundle: Bundle, report: Report) -> None:
        self._bundle = bundle
        self.report = report
        """The figures, under the names that report.json gives them."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bundle, or replace the one at `path` in one step."""
        write_bundle(self._bundle, Path(path))

    def __str__(self) -> str:
        return summary(self.report)


@CalibrateSettings.as_keywords
@naming_lack_of_memory()
def calibrate(
    model: ModelSource,
    data: DataSource,
    *,
    out: str | os.PathLike[str] | None = None,
    gates: Mapping[str, float] | None = None,
    progress: bool = False,
    **keywords: Any,
) -> Calibration:
    """Calibrate a flag for `model`, an ONNX file or a torch module, as `guard calibrate` does.

    `data` is a path, an array, a tensor, a DataFrame, a pair `(x, y)` or a DataLoader. `eps` and
    `bounds` are in data units, and the model receives `(data - mean) / std`.

    With `out`, the bundle is written there, and margins are kept and reused between runs, even
    killed ones. `gates` is such as `{"max_false_positive_rate": 0.05}`, and sets `report.passed`.
    A bundle as `like`, or as `model`, gives its settings wherever no keyword does. Bad input raises
    `guard.GuardError`.
    """
    settings, base = resolve(CalibrateSettings, model, keywords)
    scorer, flag_share = settings.scorer, settings.flag_share
    gates = ({} if base is None else base.gates) | dict(gates or {})
    place = Place(settings.device, settings.ray)
    folder = None
    if out is not None:
        check_destination(Path(out))
        folder = Path(out).resolve()

    # Whatever can be refused is refused before the long work.
    problem = open_problem(model, data, settings, base, progress)
    threat = ThreatModel.of(settings.norm, problem.preprocessing)
    needed = brittle_rows_needed(settings.recall, settings.confidence)
    verified = takes_verified(problem, settings)
    least = 0 if verified else needed  # Of brittle rows. A proof takes none.
    settings.check_eps_within(problem.preprocessing)
    if flag_share is not None:
        check_rows_for_share(len(problem), flag_share, least)
    check_row_count(len(problem), scorer, least)
    check_limits(gates, has_labels=problem.dataset.labels is not None)
    scorer_inputs = gather_scorer_inputs(problem, settings)
    origin = Origin.of(model, data, base)

    with working(problem, place, out=folder, progress=progress) as work:
        first_copy = work.first_copies()
        distinct_rows = len(np.unique(first_copy))
        check_row_count(distinct_rows, scorer, least, "distinct rows")
        reuse = [] if folder is None else [_kept(folder), folder / MARGINS, folder / CLEVER]
        if base is not None:
            reuse += [base.path / MARGINS, base.path / CLEVER]
        pilot = None
        if flag_share is None:
            pilot = _pilot_check(work.journal, settings.eps, distinct_rows, least)
        margins = _measure(work, threat, settings, reuse, pilot)
        margin = margins.bounds.margin

        with _keeping(margins, folder, work.journal):
            rng = np.random.default_rng(settings.seed)
            if flag_share is not None and verified:
                settings = replace(settings, eps=eps_of_quantile(margin, flag_share))
            if flag_share is None or verified:
                split = split_rows(
                    margin, first_copy, settings.eps, scorer, needed, rng, problem.exempt, least
                )
                candidates = fit_candidates(
                    work, scorer_inputs, threat, margin, split.fit, settings, rng
                )
            else:
                settings, split, candidates = choose_eps(
                    work, scorer_inputs, threat, margin, settings, flag_share, rng
                )
            put_together = assemble_verified if verified else assemble
            assembly = put_together(
                work, settings, scorer_inputs, candidates, split, margins.bounds
            )
            found = examine(
                work, scorer_inputs, margins, split, candidates, assembly, settings, reuse
            )
            report = make_report(found, gates, settings, origin)
            calibration = Calibration(*with_records(assembly.bundle, margins, found, report))
            if out is not None:
                calibration.save(out)
    return calibration


def _measure(
    work: Work,
    threat: ThreatModel,
    settings: CalibrateSettings,
    reuse: Sequence[Path],
    pilot: Callable[[Array], None] | None,
) -> Margins:
    attack = (settings.effort, settings.seed)
    if settings.only_eps:
        return measure_at_eps(work, threat, settings.eps, *attack, reuse=reuse, check_pilot=pilot)
    if settings.flag_share is None:
        suggest_only_eps(work, threat, settings, reuse)
    return measure_margins(work, threat, *attack, reuse=reuse, check_pilot=pilot)


def _pilot_check(journal: Journal, eps: float, rows: int, needed: int) -> Callable[[Array], None]:
    def check(margin: Array) -> None:
        try:
            check_pilot(margin, eps, rows, needed)
        except GuardError:
            journal.spent = not journal.resumed  # A few rows are not worth a file.
            raise

    return check


@contextmanager
def _keeping(margins: Margins, folder: Path | None, journal: Journal) -> Iterator[None]:
    """Keep the margins, which are the long work, in a file while anything else can fail."""
    if folder is None:
        yield
        return
    kept = _kept(folder)
    write_table(kept, margins.anonymous, margins.header)
    try:
        yield
    except GuardError as error:
        journal.spent = True
        raise GuardError(f"{error} (the margins are kept in {kept}, and will be reused)") from error
    kept.unlink(missing_ok=True)


def _kept(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.kept-{MARGINS}")
