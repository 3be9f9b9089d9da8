"""A calibration from start to end.

The steps are to open the problem, measure each row's margin, split the rows, fit the scorers on one
part, set the threshold on the held-out part, and write the report and the bundle.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calibration.checks import enforce
from calibration.config import CalibrateSettings
from calibration.data.dataset import DataSource
from calibration.data.result_files import write_table
from calibration.inputs.base_config import resolve
from calibration.inputs.problem import open_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.memory import naming_lack_of_memory
from calibration.report.figures import make_report
from calibration.report.gates import check_limits
from calibration.report.origin import Origin
from calibration.report.text import summary
from calibration.running.journal import Journal
from calibration.running.measure import Margins, measure_margins
from calibration.running.proofs import has_tree_proofs
from calibration.running.trees_at_eps import eps_by_verdicts, margin_sample, measure_trees_at_eps
from calibration.running.triage import can_attack_at_eps, measure_at_eps
from calibration.running.work import ComputeTarget, Work, working
from calibration.scorers.inputs import gather_scorer_inputs
from calibration.sources.opening import ModelSource
from calibration.stats.flag_share import check_held_out, check_rows_for_share, eps_of_quantile
from calibration.stats.split import check_pilot, check_row_count, check_split, split_rows
from calibration.stats.threshold import brittle_rows_needed
from calibration.workflows.assemble import assemble
from calibration.workflows.examine import examine
from calibration.workflows.fit import fit_candidates
from calibration.workflows.flag_share import choose_eps, choose_eps_first
from calibration.workflows.forecast import suggest_only_eps
from calibration.workflows.records import Records, make_records
from calibration.workflows.segments import segments_of_calibration, with_checked_segments
from calibration.workflows.verified import assemble_verified, takes_verified
from guard.atomic import replacing_file
from guard.bundle.folder import (
    MARGINS,
    beside,
    check_destination,
    destination_on_failure,
    margin_files,
    write_bundle,
)
from guard.errors import GuardError, needs_extra
from guard.tensors import Array

log = logging.getLogger(__name__)


class Calibration:
    """A finished calibration. `print` it for the summary in plain words."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self.report = records.report
        """The figures, under the names that report.json gives them."""
        self.path: Path | None = None
        """The folder that the bundle was last written to."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the bundle in one step, with the page of examples beside it. Returns its folder.

        That is `path`, unless a gate failed and `path` holds a bundle: then it is `path.failed`.
        """
        folder = Path(path) if self.report.passed else destination_on_failure(Path(path))
        write_bundle(self._records.bundle, folder)
        self.path = folder
        for name, content in self._records.private.items():
            with replacing_file(beside(folder, name)) as file:
                file.write(content)
        return folder

    def __str__(self) -> str:
        return summary(self.report)


@CalibrateSettings.as_keywords
@needs_extra("calibrate")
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
    """Calibrate a flag for `model`, as `guard calibrate` does.

    `model` is a torch module, or anything that the command takes as MODEL. `data` is a path, a
    list of images, an array, a tensor, a frame of pandas, Polars or Arrow, a pair `(x, y)`, a
    torch Dataset, or a DataLoader or other iterator of batches. A batch is `x`, `(x, y)`, or a
    mapping with keys such as `pixel_values` and `labels`. Batches are read once, into memory.
    Give them unnormalised, with `mean` and `std`, so that `eps` is in your data's units.

    With `out`, the bundle is written there, and margins are kept and reused between runs, even
    killed ones. `gates` holds limits, as in `{"max_false_positive_rate": 0.05}`, and sets
    `report.passed`. If a gate fails and `out` holds a bundle, that one stays, and the new one
    goes to `out.failed`. `progress` shows a progress bar. A bundle as `like`, or as `model`,
    gives its settings wherever no keyword does. Bad input raises `guard.GuardError`.

    Where a flag takes a list, its keyword takes Python values:

    - `columns`, `drop_columns`, `drop_output`, `freeze`, `segments` and `accept` take lists of
      names. `integer` also takes "auto" or "none", and `class_names` also takes a path.
    - `bounds` takes `(0, 1)`, `None` or "auto".
    - `scale` and `hold` take `{"age": 5}`. `scale` also takes a sequence, "std" or "range".
    - `feature_bounds` takes `{"age": (18, 120), "income": (0, None)}`, or a sequence of pairs.
    - `categorical` and `may_be_missing` take `["region"]`, or with costs `{"region": 0.5}`.
    - `tolerances` takes a file's path, or a dictionary of the same shape as the file.
    - `cutoff` takes `0.2` or `(0.2, 0.6)`, and `flips` takes `[(1, 0)]` or "bad:good".
    - `resize` and `crop` take `256` or `(224, 224)`.
    """
    settings, base = resolve(CalibrateSettings, model, keywords)
    scorer, flag_share = settings.scorer, settings.flag_share
    gates = ({} if base is None else base.gates) | dict(gates or {})
    compute = ComputeTarget(settings.device, settings.ray)
    folder = None
    reuse = [] if base is None else margin_files(base.path)
    if out is not None:
        check_destination(Path(out))
        folder, on_failure = Path(out).resolve(), destination_on_failure(Path(out))
        if gates:
            check_destination(on_failure)
        reuse += [_kept(folder), *margin_files(folder), *margin_files(on_failure)]

    # Whatever can be refused is refused before the long work.
    accepted = enforce([] if base is None else [base.lost_report], settings.accept)
    problem = open_problem(model, data, settings, base, progress)
    problem = replace(problem, accepted=(*accepted, *problem.accepted))
    problem = with_checked_segments(problem, settings.segments, gates)
    threat = ThreatModel.of(settings.norm, problem.preprocessing)
    needed = brittle_rows_needed(settings.recall, settings.confidence)
    verified = takes_verified(problem, settings)
    least = 0 if verified else needed  # Of brittle rows. A proof takes none.
    chooses_first = settings.only_eps and not verified and can_attack_at_eps(problem)
    only_verdicts = settings.only_eps and has_tree_proofs(problem)
    if only_verdicts and "min_tau" in gates:
        log.warning("--min-tau needs whole margins, so they are measured in spite of --only-eps.")
        settings, only_verdicts = replace(settings, only_eps=False), False
    is_exact = verified and has_tree_proofs(problem) and settings.norm == "linf"
    may_sample = is_exact and not settings.only_eps and "min_tau" not in gates
    settings.check_eps_within(problem.preprocessing)
    if flag_share is not None:
        check_rows_for_share(len(problem), flag_share, least, chooses_first)
    check_row_count(len(problem), least)
    has_labels = problem.dataset.labels is not None
    check_limits(gates, has_labels=has_labels, has_segments=bool(settings.segments))
    scorer_inputs = gather_scorer_inputs(problem, settings, verified)
    origin = Origin.of(model, data, base, problem.model_name)

    with working(problem, compute, out=folder, progress=progress) as work:
        first_copy = work.first_copies()
        distinct_rows = len(np.unique(first_copy))
        check_row_count(distinct_rows, least, "distinct rows")
        rng, choice = np.random.default_rng(settings.seed), None
        sample = margin_sample(work, problem.proof_model.leaves) if may_sample else None
        if flag_share is not None and verified and (only_verdicts or sample is not None):
            eps = eps_by_verdicts(work, threat, flag_share, settings.effort, settings.seed)
            settings, flag_share = replace(settings, eps=eps), None
        if sample is not None:
            attack = settings.effort, settings.seed
            margins = measure_trees_at_eps(work, threat, settings.eps, *attack, sample)
        elif flag_share is None:
            pilot = _pilot_check(work.journal, settings.eps, distinct_rows, least)
            margins = _measure(work, threat, settings, reuse, pilot)
        elif chooses_first:
            choice = choose_eps_first(work, scorer_inputs, threat, settings, flag_share, rng)
            if choice is not None:
                margins = _measure(work, threat, choice.settings, reuse, None)
        # Gradients that mislead the attack have misled the choice of eps too.
        if flag_share is not None and (choice is None or margins.masked):
            choice = None
            margins = measure_margins(work, threat, settings.effort, settings.seed, reuse=reuse)
        margin = margins.bounds.margin

        with _keeping(margins, folder, work.journal):
            if flag_share is not None and verified:
                settings = replace(settings, eps=eps_of_quantile(margin, flag_share))
            if flag_share is None or verified:
                split = split_rows(
                    margin,
                    first_copy,
                    settings.eps,
                    "logit" if verified else scorer,  # A proven flag learns no score.
                    needed,
                    rng,
                    problem.exempt,
                    problem.has_gradients,
                )
                check_split(margin, first_copy, problem.exempt, split, settings.eps, scorer, least)
                candidates = fit_candidates(work, scorer_inputs, margin, split.fit, settings, rng)
            else:
                settings, split, candidates = choice or choose_eps(
                    work, scorer_inputs, margin, settings, flag_share, rng
                )
                check_held_out(margin, split, settings.eps, flag_share, needed)
            put_together = assemble_verified if verified else assemble
            assembly = put_together(
                work, settings, scorer_inputs, candidates, split, margins.bounds
            )
            found = examine(
                work, scorer_inputs, margins, split, candidates, assembly, settings, reuse
            )
            by_segment = segments_of_calibration(work, found, base)
            report = make_report(found, by_segment, gates, settings, origin)
            calibration = Calibration(make_records(assembly.bundle, margins, found, report, origin))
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
    suggest_only_eps(work, threat, settings, reuse)
    return measure_margins(work, threat, *attack, reuse=reuse, check_pilot=pilot)


def _pilot_check(journal: Journal, eps: float, rows: int, needed: int) -> Callable[[Array], None]:
    """A check that stops the run if the first few margins show that eps is far off."""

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
    return beside(folder, f"kept-{MARGINS}")
