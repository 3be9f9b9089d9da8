"""The figures by segment of a calibration and of a comparison."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from calibration.audit.overlap import CalibrationRows
from calibration.inputs.base_config import BaseConfig
from calibration.inputs.problem import Problem
from calibration.inputs.segments import group_columns, lacking_segments
from calibration.report.comparison.outcomes import Outcomes
from calibration.report.findings import Findings
from calibration.report.gates import SEGMENT_GAP
from calibration.running.provenance import row_digests
from calibration.running.work import Work
from calibration.stats.segments import BySegment, JudgedRows, compare_segments, measure_segments
from guard.bundle.gates import gate_flag
from guard.errors import GuardError, quote

_MATCHING_BY_CHANCE = 0.2  # A bundle's short digests match up to an eighth of all rows.


def with_checked_segments(
    problem: Problem, names: Sequence[str], gates: Mapping[str, float]
) -> Problem:
    """Warn of an inherited column that the data lacks, or stop where a gate rests on it."""
    if not (lacking := lacking_segments(problem.dataset, names)):
        return problem
    cause = f"has no column {' or '.join(map(quote, lacking))}, which the bundle's --segments names"
    if SEGMENT_GAP in gates:
        raise GuardError(
            f"the data {cause} and {gate_flag(SEGMENT_GAP)} needs; give data that has it, or name "
            "other columns with --segments"
        )
    warning = f"The data {cause}, so the report is not split by that."
    return replace(problem, warnings=(*problem.warnings, warning))


def segments_of_calibration(work: Work, found: Findings, base: BaseConfig | None) -> BySegment:
    """A calibration's figures by segment.

    The flagged share and the recall are over the held-out rows, since the others fitted the scorer.
    For a proven flag, all rows are held out.
    """
    problem = work.problem
    if not problem.dataset.segments:
        return BySegment()
    flagged, scored = np.zeros((2, len(problem)), bool)
    flagged[found.held_out], scored[found.held_out] = found.flagged, True
    first_copy = work.first_copies()
    edges = {} if base is None else base.record.segment_edges
    return measure_segments(
        group_columns(problem.dataset.segments, problem.preprocessing, first_copy, edges),
        JudgedRows(flagged, found.bounds.brittle(found.manifest.eps), first_copy, scored),
    )


def segments_of_comparison(found: Outcomes) -> BySegment:
    """Both bundles' figures by segment, in the new bundle's bands, or else in the old one's."""
    problem, sides = found.new.problem, (found.old, found.new)
    edges = found.old.bundle.record.segment_edges | found.new.bundle.record.segment_edges
    return compare_segments(
        group_columns(problem.dataset.segments, problem.preprocessing, found.first_copy, edges),
        *(JudgedRows(each.flagged, each.brittle, found.first_copy) for each in sides),
    )


def fitted_rows_warnings(found: Outcomes) -> Iterator[str]:
    """A warning for each estimated flag whose recall by segment rests on rows that it saw."""
    for side, outcome in (("old", found.old), ("new", found.new)):
        problem, bundle = outcome.problem, outcome.bundle
        if not problem.dataset.segments or bundle.manifest.guarantee.proven:
            continue
        if (seen := CalibrationRows.read(bundle.path)) is not None:
            share = seen.among(row_digests(problem.dataset, problem.preprocessing)).mean()
            if share > _MATCHING_BY_CHANCE:
                yield (
                    f"{share:.0%} of the rows match those that calibrated the {side} bundle, so "
                    "its recall by segment may be too high. Compare on other rows."
                )
