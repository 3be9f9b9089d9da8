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


def with_records(bundle: Bundle, margins: Margins, found: Findings, report: Report) -> Bundle:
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
    return replace(bundle, files={**bundle.files, **records})
