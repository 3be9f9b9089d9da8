"""What a calibration leaves on record: in the bundle, which holds no row, and beside it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from calibration.audit.overlap import CalibrationRows
from calibration.data.tables import header, table_npz, to_npz
from calibration.inputs.problem import Problem
from calibration.report.curves import Points
from calibration.report.figures import Report
from calibration.report.findings import Findings
from calibration.report.origin import Origin
from calibration.report.page import pages
from calibration.running.measure import Margins
from calibration.stats.disclosure import are_guessable, coarse, coarse_rules
from calibration.workflows.assemble import hashes
from guard.bundle.folder import CLEVER, DIGESTS, LOGITS_ONLY, MARGINS, PAGE, RULES, Bundle
from guard.bundle.gates import REPORT
from guard.bundle.held_out import HELD_OUT
from guard.detection.rules import supported_range

_SAMPLE_ROWS = 256
_SAMPLE_VALUES = 1 << 22


@dataclass(frozen=True)
class Records:
    bundle: Bundle
    report: Report  # Under the id of the finished manifest.
    private: Mapping[str, bytes]  # The files that go beside the bundle, by name.


def make_records(
    bundle: Bundle, margins: Margins, found: Findings, report: Report, origin: Origin
) -> Records:
    """Finish the bundle. Where rows could be guessed, it gets no exact figure of each."""
    files = _row_by_row(margins, found)
    private = {}
    if _has_guessable_rows(found.problem):
        bundle = _with_coarse_rules(bundle)
        report = _coarse_report(report, bundle)
        digests = CalibrationRows.blurred(list(map(bytes, margins.columns["row_digest"])))
        private, files = files, {DIGESTS: digests.to_npz(), HELD_OUT: _baseline(found)}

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
    fitting = max(2, _SAMPLE_VALUES // problem.imported.sample.shape[1])
    some = np.random.default_rng(0).permutation(len(problem))[: min(_SAMPLE_ROWS, fitting)]
    return are_guessable(problem.rows(np.sort(some)))


def _row_by_row(margins: Margins, found: Findings) -> dict[str, bytes]:
    held_out = {
        "row": found.held_out,
        "prediction": found.problem.prediction[found.held_out],
        "margin": margins.columns["margin"][found.held_out],
        "score": found.score,
        "logits_only_score": found.logits_only_score,
        "unseen": found.unseen,
    }
    files = {
        MARGINS: table_npz(margins.anonymous, margins.header),
        HELD_OUT: table_npz(held_out, header("held-out")),
    }
    if (clever := found.clever) is not None:
        files[CLEVER] = table_npz({**clever.anonymous, "row": found.clever_rows}, clever.header)
    return files


def _baseline(found: Findings) -> bytes:
    """What the alerts need. Each column is sorted alone, so that it is only a histogram."""
    manifest = found.manifest
    plain = manifest.logits_only or manifest
    prediction = found.problem.prediction[found.held_out]
    columns = {
        "prediction": np.sort(prediction, axis=0),
        "score": np.sort(coarse(found.score, manifest.threshold)),
        "logits_only_score": np.sort(coarse(found.logits_only_score, plain.threshold)),
    }
    return table_npz(columns, header("held-out"))


def _with_coarse_rules(bundle: Bundle) -> Bundle:
    if bundle.manifest.only_eps:
        return bundle
    files = dict(bundle.files)
    for name in files.keys() & {RULES, LOGITS_ONLY[RULES]}:
        files[name] = to_npz(coarse_rules(bundle.arrays(name), bundle.manifest.eps))
    return Bundle(replace(bundle.manifest, sha256=hashes(files)), files)


def _coarse_report(report: Report, bundle: Bundle) -> Report:
    def rounded(values: list[float], cut: float) -> list[float]:
        return [float(each) for each in coarse(np.array(values, float), cut)]

    def scatter(points: Points, y_cut: float) -> Points:
        return Points(rounded(points.x, report.eps), rounded(points.y, y_cut))

    curves = report.curves
    return replace(
        report,
        eps_range=report.eps_range and supported_range(bundle.arrays(RULES)["eps"]),
        examples=[
            replace(each, margin=rounded([each.margin], report.eps)[0]) for each in report.examples
        ],
        curves=replace(
            curves,
            score_against_margin=scatter(curves.score_against_margin, report.threshold),
            clever_against_attack=scatter(curves.clever_against_attack, report.eps),
        ),
    )
