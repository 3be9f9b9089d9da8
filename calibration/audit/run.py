"""An audit from start to end: flag the rows as the server does, attack them, and compare."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calibration.audit.overlap import CalibrationRows
from calibration.audit.tally import Cause, Tally, Verdict, decide, tally
from calibration.checks import enforce
from calibration.config import AuditSettings
from calibration.data.captures import EmptyCaptureError
from calibration.data.dataset import Dataset
from calibration.inputs.base_config import BaseConfig
from calibration.inputs.problem import bundle_problem
from calibration.inputs.segments import group_columns, load_with_segments
from calibration.inputs.sorted_limit import check_limit
from calibration.inputs.verifiers import check_provable
from calibration.margins.threats.threat_model import ThreatModel
from calibration.memory import naming_lack_of_memory
from calibration.progress import counted
from calibration.report.gates import AUDIT_GATES, SEGMENT_GAP, check_limits, run_gates
from calibration.running.measure import Margins, measure_by_attack
from calibration.running.proofs import has_tree_proofs, proof_figures
from calibration.running.provenance import row_digests
from calibration.running.trees_at_eps import verified_bounds
from calibration.running.triage import measure_at_eps
from calibration.running.work import ComputeTarget, Work, working
from calibration.stats.proofs import ProofFigures
from calibration.stats.segments import BySegment, JudgedRows, measure_segments
from calibration.stats.triage import Triage
from guard.bundle.folder import Bundle, read_bundle, served_name
from guard.bundle.gates import Gate
from guard.bundle.manifest import Manifest
from guard.errors import needs_extra
from guard.predictor import Guard, Predictor
from guard.rows.schema import Schema
from guard.tensors import Array

# This many of a tree model's proven rows are attacked too, as an independent check of the proofs.
_CHECKED_ROWS = 32


@dataclass(frozen=True)
class Audit(BySegment):
    """The result of an audit: what was audited, the verdict, and the counts behind it."""

    model: str
    calibration_id: str
    scorer: str
    norm: str
    eps: float
    effort: str
    timestamp: float  # In seconds since 1970.
    verdict: Verdict
    by_input: Tally  # Each distinct input counts once.
    by_request: Tally
    not_found_rows: int  # No attack could search around these, so they count as brittle.
    repeated_rows: int  # Copies of an earlier row.
    calibration_rows: int  # Left out, since they set the threshold.
    uncovered_rows: int  # Left out: the server flags them, and they have no margin.
    unreadable_rows: int  # Left out of a capture: damaged, or of an earlier shape.
    triage: Triage | None  # None where every row got the full attack, or for trees was verified.
    method: str  # How rows were found brittle: "attack", or for trees "branch and bound".
    proofs: ProofFigures | None  # Of distinct inputs: all for trees, and --prove N for a network.
    gates: list[Gate]


@needs_extra("calibrate")
@naming_lack_of_memory()
def audit(path: Path, data: Path, settings: AuditSettings, limits: Mapping[str, float]) -> Audit:
    """Measure the recall of the bundle at `path` on `data`, which is usually a capture.

    `limits` has each gate's limit by its name. A sidecar may serve another scorer than a plain
    server does, so the one that is audited follows the capture, unless `settings.sidecar` says
    which.

    Like the guarantee, an audit is relative to the attack. By default, rows far from the boundary
    are skipped. A brittle row among those is likely one that the flag misses too, which is why
    `settings.full` gives every row the full attack.
    """
    check_limits(limits, AUDIT_GATES, has_labels=False, has_segments=bool(settings.segments))
    compute = ComputeTarget(settings.device, settings.ray)
    bundle = read_bundle(path)
    seen = CalibrationRows.read(bundle.folder or path)  # Before a new bundle can take its place.
    edges = BaseConfig.read(path).record.segment_edges if settings.segments else {}
    schema = Schema.of_bundle(bundle.manifest.preprocessing, bundle.manifest.model.input_map)
    reading = settings.reading.for_bundle(schema)
    dataset = None
    try:
        dataset = load_with_segments(data, settings.limit, reading)
        capture, left_out = dataset.capture, dataset.left_out
    except EmptyCaptureError as error:
        capture, left_out = error.header, error.left_out
    if (sidecar := settings.sidecar) is None:
        sidecar = capture is not None and capture.sidecar
    served = bundle.for_sidecar() if sidecar else bundle
    manifest = served.manifest
    effort = settings.effort or manifest.effort

    flagged = brittle = in_doubt = distinct = np.zeros(0, bool)
    first_copy = np.zeros(0, int)
    calibration_rows = 0
    masked = False
    triage = proofs = None
    method = "attack"
    if dataset is not None:
        enforce([dataset.only_flagged], settings.accept)
        check_limit(served, dataset, settings.accept)
        flagged, uncovered = served_flags(served, dataset, progress=True)
        left_out = replace(left_out, uncovered=left_out.uncovered + int(uncovered.sum()))
        dataset = dataset.take(np.flatnonzero(~uncovered))
        flagged = flagged[~uncovered]
        if seen is not None and len(dataset):
            used = seen.among(row_digests(dataset, manifest.preprocessing))
            calibration_rows = int(used.sum())
            dataset, flagged = dataset.take(np.flatnonzero(~used)), flagged[~used]
    if dataset is not None and len(dataset):
        with working(
            bundle_problem(bundle, dataset, progress=True), compute, progress=True
        ) as work:
            check_provable(work.problem, settings.prove)
            if has_tree_proofs(work.problem):
                method = "branch and bound"
                threat = ThreatModel.of(manifest.norm, manifest.preprocessing)
                checked = None if settings.full else _CHECKED_ROWS
                bounds = verified_bounds(work, threat, manifest.eps, effort, manifest.seed, checked)
            else:
                margins = _attack(work, manifest, effort, settings.full)
                bounds, triage, masked = margins.bounds, margins.triage, margins.masked
            first_copy = work.first_copies()
            distinct = first_copy == np.arange(len(dataset))
            index = np.flatnonzero(distinct)
            proofs = proof_figures(work, manifest, bounds, index, flagged[index], settings.prove)
        brittle = bounds.brittle(manifest.eps)
        in_doubt = bounds.in_doubt

    by_input = tally(flagged[distinct], brittle[distinct])
    by_request = tally(flagged, brittle)
    why_unreliable: Cause | None = None
    if seen is None or masked:
        why_unreliable = "calibration_unknown" if seen is None else "gradient_masking"
    columns = dict.fromkeys(settings.segments, np.zeros(0)) if dataset is None else dataset.segments
    by_segment = measure_segments(
        group_columns(columns, manifest.preprocessing, first_copy, edges),
        JudgedRows(flagged, brittle, first_copy),
    )
    gates = run_gates(limits, {SEGMENT_GAP: by_segment.widest_gap}, None)
    verdict = decide(by_input, by_request, left_out, manifest.guarantee, why_unreliable)
    if verdict.outcome != "failed" and not all(gate.passed for gate in gates):
        verdict = replace(verdict, outcome="failed", cause="gate")
    return Audit(
        model=settings.name or (served_name(path) if capture is None else capture.model),
        calibration_id=bundle.manifest.calibration_id,
        scorer=manifest.scorer,
        norm=manifest.norm,
        eps=manifest.eps,
        effort=effort,
        timestamp=time.time(),
        verdict=verdict,
        by_input=by_input,
        by_request=by_request,
        not_found_rows=int(in_doubt[distinct].sum()),
        repeated_rows=by_request.rows - by_input.rows,
        calibration_rows=calibration_rows,
        uncovered_rows=left_out.uncovered,
        unreadable_rows=left_out.unreadable,
        triage=triage,
        method=method,
        proofs=proofs,
        gates=gates,
        **vars(by_segment),
    )


def _attack(work: Work, manifest: Manifest, effort: str, full: bool) -> Margins:
    threat = ThreatModel.of(manifest.norm, manifest.preprocessing)
    if full:
        return measure_by_attack(work, threat, effort, manifest.seed)
    return measure_at_eps(work, threat, manifest.eps, effort, manifest.seed)


def served_flags(bundle: Bundle, dataset: Dataset, progress: bool = False) -> tuple[Array, Array]:
    """Two masks [rows]: the rows that the server would flag, and those that are uncovered."""
    guard = Guard(Predictor(bundle))
    chunks = counted("Flagging", dataset.chunks(), len(dataset), shown=progress)
    parts = (guard.predict(guard._reader.prepare(chunk, dataset.is_resized)) for chunk in chunks)
    flagged, uncovered = np.hstack([(part.brittle, part.uncovered) for part in parts])
    return flagged, uncovered
