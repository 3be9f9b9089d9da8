"""The files of a bundle that no verdict depends on: margins, held-out rows and the report."""

from dataclasses import replace

from calibration.data.tables import header, table_npz
from calibration.report.figures import Report
from calibration.report.findings import Findings
from calibration.report.page import page
from calibration.running.measure import Margins
from guard.bundle.folder import CLEVER, MARGINS, Bundle
from guard.bundle.gates import REPORT
from guard.bundle.held_out import HELD_OUT


def with_records(
    bundle: Bundle, margins: Margins, found: Findings, report: Report
) -> tuple[Bundle, Report]:
    """The finished bundle, and its report under the id that the finished manifest gives it."""
    manifest = replace(
        bundle.manifest,
        gates=tuple(report.gates),
        settings={name: value for name, value in report.settings.items() if name != "flag_share"},
        label_names=None if report.class_names is None else tuple(report.class_names),
    )
    report = replace(report, calibration_id=manifest.calibration_id)
    held_out = {
        "row": found.held_out,
        "prediction": found.problem.prediction[found.held_out],
        "margin": margins.columns["margin"][found.held_out],
        "score": found.score,
        "logits_only_score": found.logits_only_score,
        "unseen": found.unseen,
    }
    records = {
        MARGINS: table_npz(margins.anonymous, margins.header),
        HELD_OUT: table_npz(held_out, header("held-out")),
        REPORT: f"{report.to_json()}\n".encode(),
        "report.html": page(report, found.exhibits).encode(),
    }
    if (clever := found.clever) is not None:
        records[CLEVER] = table_npz({**clever.anonymous, "row": found.clever_rows}, clever.header)
    return Bundle(manifest, {**bundle.files, **records}), report
