"""Two bundles on the same rows: flag them as each is served, attack both models, and compare."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calibration.audit.run import served_flags
from calibration.config import EFFORTS, CalibrateSettings, CompareSettings, FilePath
from calibration.data.dataset import DataSource
from calibration.data.result_files import check_table_path, header, write_table
from calibration.inputs.base_config import BaseConfig
from calibration.inputs.comparable import check_comparable, load_for_both, with_labels
from calibration.inputs.problem import bundle_problem
from calibration.inputs.sorted_limit import check_limit
from calibration.margins.threats.threat_model import ThreatModel
from calibration.memory import naming_lack_of_memory
from calibration.report.comparison.figures import Comparison, make_comparison
from calibration.report.comparison.outcomes import Outcome, Outcomes
from calibration.report.comparison.page import page
from calibration.report.gates import COMPARISON_GATES, check_limits
from calibration.report.origin import describe
from calibration.report.templates import check_page_path
from calibration.running.journal import open_journal
from calibration.running.measure import Margins, measure_margins
from calibration.running.proofs import has_tree_proofs
from calibration.running.trees_at_eps import margin_sample, measure_trees_at_eps
from calibration.running.triage import measure_at_eps
from calibration.running.work import ComputeTarget, Work, working
from calibration.workflows.segments import fitted_rows_warnings, segments_of_comparison
from guard.atomic import replacing_file
from guard.bundle.folder import margin_files, read_bundle
from guard.errors import GuardError, needs_extra
from guard.tensors import Array


@CompareSettings.as_keywords
@needs_extra("calibrate")
@naming_lack_of_memory()
def compare(
    old: FilePath,
    new: FilePath,
    data: DataSource,
    *,
    gates: Mapping[str, float] | None = None,
    out: FilePath | None = None,
    report: FilePath | None = None,
    progress: bool = False,
    **keywords: Any,
) -> Comparison:
    """Attack the models of the bundles `old` and `new` on `data`, as `guard compare` does.

    `out` gets the rows and `report` the page. `gates` is such as `{"max_brittle_increase": 0.01}`,
    and sets `passed`. Bundles that cannot be compared raise `guard.GuardError`.
    """
    asked = CompareSettings.of(keywords)
    gates = gates or {}
    compute = ComputeTarget(asked.device, asked.ray)
    rows_file = None if out is None else Path(out)
    page_file = None if report is None else Path(report)
    _check_destinations(rows_file, page_file, data)
    pair = BaseConfig.read(Path(old)), BaseConfig.read(Path(new))
    check_comparable(*pair, has_eps=asked.eps is not None)
    settings = _settings(*pair, asked)
    datasets = load_for_both(data, asked.limit, asked.reading, *pair)
    identity = describe(data)

    bundles = [read_bundle(each.path) for each in pair]
    check_limit(bundles[1], datasets[1], asked.accept)
    flags, uncovered = zip(*map(served_flags, bundles, datasets, [progress] * 2), strict=True)
    covered = np.flatnonzero(~np.any(uncovered, axis=0))
    if not len(covered):
        raise GuardError(
            "no row is covered by both bundles, as happens with missing values or categories "
            "that a calibration never saw; give data like theirs, or calibrate both on this data"
        )
    names = pair[1].class_names or pair[0].class_names
    problems = [
        with_labels(bundle_problem(bundle, dataset.take(covered), progress), names)
        for bundle, dataset in zip(bundles, datasets, strict=True)
    ]
    has_labels = all(each.right is not None for each in problems)
    check_limits(gates, COMPARISON_GATES, has_labels=has_labels, has_segments=bool(asked.segments))

    outcomes: list[Outcome] = []
    are_proven = all(each.manifest.guarantee.proven for each in pair)
    are_exact = are_proven and settings.norm == "linf" and all(map(has_tree_proofs, problems))
    may_sample = are_exact and not settings.only_eps
    sample = None
    with open_journal(rows_file or page_file) as journal:  # One, so that a kill loses neither.
        for bundle, problem, flagged in zip(pair, problems, flags, strict=True):
            with working(problem, compute, progress=progress) as work:
                if may_sample and not outcomes:  # Both models get the same rows.
                    sample = margin_sample(work, max(p.proof_model.leaves for p in problems))
                margins = _measure(replace(work, journal=journal), bundle, settings, sample)
            brittle = margins.bounds.brittle(settings.eps)
            outcomes.append(Outcome(bundle, problem, margins, brittle, flagged[covered]))
        found = Outcomes(outcomes[0], outcomes[1], problems[1].dataset.numbers, work.first_copies())
        left_out = len(datasets[0]) - len(covered) + datasets[0].left_out.uncovered
        by_segment = segments_of_comparison(found)
        comparison = make_comparison(found, by_segment, settings, identity, left_out, gates)
        comparison.warnings.extend(fitted_rows_warnings(found))
        if rows_file is not None:
            write_table(rows_file, comparison.table, _header(comparison))
        if page_file is not None:
            with replacing_file(page_file) as file:
                file.write(page(comparison, found, settings).encode())
    return comparison


def _check_destinations(rows_file: Path | None, page_file: Path | None, data: DataSource) -> None:
    if rows_file is not None:
        if rows_file.suffix.lower() == ".html":
            raise GuardError(f"-o is for the rows; for a page, give --report {rows_file}")
        check_table_path(rows_file, Path(data if isinstance(data, str | os.PathLike) else ""))
    if page_file is not None:
        check_page_path(page_file)


def _settings(old: BaseConfig, new: BaseConfig, asked: CompareSettings) -> CalibrateSettings:
    """The settings of the one attack that both models get, as a weaker one would flatter."""
    manifest = new.manifest
    settings = CalibrateSettings(
        eps=asked.eps or manifest.eps,
        norm=manifest.norm,
        effort=asked.effort or max(old.manifest.effort, manifest.effort, key=EFFORTS.index),
        seed=manifest.seed,
        only_eps=asked.only_eps,
        report_examples=asked.report_examples,
    )
    settings.check_eps_within(manifest.preprocessing)
    return settings


def _measure(
    work: Work, bundle: BaseConfig, settings: CalibrateSettings, sample: Array | None
) -> Margins:
    threat = ThreatModel.of(settings.norm, work.problem.preprocessing)
    attack = (settings.effort, settings.seed)
    reuse = margin_files(bundle.path)
    if settings.only_eps:
        return measure_at_eps(work, threat, settings.eps, *attack, reuse=reuse)
    if sample is not None:
        return measure_trees_at_eps(work, threat, settings.eps, *attack, sample)
    return measure_margins(work, threat, *attack, reuse=reuse)


def _header(comparison: Comparison) -> str:
    return header(
        "comparison",
        old=comparison.old.calibration_id,
        new=comparison.new.calibration_id,
        norm=comparison.norm,
        eps=comparison.eps,
        effort=comparison.effort,
    )
