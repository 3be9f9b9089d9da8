"""The files in which a calibration records its run, inside the bundle and beside it.

The bundle holds no row of the data. The page with examples goes beside it, and so do the rows'
whole digests where someone could guess a row and confirm it by its digest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from calibration.audit.overlap import CalibrationRows
from calibration.data.result_files import header, table_npz
from calibration.inputs.problem import Problem
from calibration.report.figures import Report
from calibration.report.findings import Findings
from calibration.report.origin import Origin
from calibration.report.page import pages
from calibration.running.measure import Margins
from calibration.stats.disclosure import are_guessable
from guard.bundle.folder import CLEVER, DIGESTS, MARGINS, PAGE, Bundle
from guard.bundle.gates import REPORT
from guard.bundle.held_out import HELD_OUT

_SAMPLE_ROWS = 256
_SAMPLE_VALUES = 1 << 22


@dataclass(frozen=True)
class Records:
    """A finished bundle, its report, and the files that must not be shipped with it."""

    bundle: Bundle
    report: Report  # Under the id of the finished manifest.
    private: Mapping[str, bytes]  # The files that go beside the bundle, by name.


def make_records(
    bundle: Bundle, margins: Margins, found: Findings, report: Report, origin: Origin
) -> Records:
    """Finish the bundle. Where rows could be guessed, their whole digests stay beside it."""
    tables = {MARGINS: (margins.anonymous, margins.header)}
    if (clever := found.clever) is not None:
        tables[CLEVER] = {**clever.anonymous, "row": found.clever_rows}, clever.header
    files = {name: table_npz(*table) for name, table in tables.items()}
    private = {}
    if _has_guessable_rows(found.problem):
        private = files
        files = {
            name: table_npz({key: c for key, c in columns.items() if key != "row_digest"}, about)
            for name, (columns, about) in tables.items()
        }
        digests = list(map(bytes, margins.columns["row_digest"]))
        files[DIGESTS] = CalibrationRows.blurred(digests).to_npz()
    files[HELD_OUT] = _held_out(margins, found)

    manifest = replace(
        bundle.manifest,
        gates=tuple(report.gates),
        accepted=tuple(report.accepted),
        settings={name: value for name, value in report.settings.items() if name != "flag_share"},
        label_names=None if report.class_names is None else tuple(report.class_names),
    )
    report = replace(report, calibration_id=manifest.calibration_id)
    files[REPORT] = f"{report.to_json()}\n".encode()
    files[PAGE], private[PAGE] = (
        each.encode() for each in pages(report, found.exhibits, origin.data)
    )
    return Records(Bundle(manifest, {**bundle.files, **files}), report, private)


def _has_guessable_rows(problem: Problem) -> bool:
    most_rows = max(2, _SAMPLE_VALUES // problem.imported.sample.shape[1])
    some = np.random.default_rng(0).permutation(len(problem))[: min(_SAMPLE_ROWS, most_rows)]
    return are_guessable(problem.rows(np.sort(some)))


def _held_out(margins: Margins, found: Findings) -> bytes:
    """The content of held_out.npz: one entry for each held-out request.

    `score` is the served score. `unseen` marks one request for each input that fitting never saw.
    """
    held_out = {
        "row": found.held_out,
        "prediction": found.problem.prediction[found.held_out],
        "margin": margins.columns["margin"][found.held_out],
        "score": found.score,
        "logits_only_score": found.logits_only_score,
        "unseen": found.unseen,
    }
    return table_npz(held_out, header("held-out"))
