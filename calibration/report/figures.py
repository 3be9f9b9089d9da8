"""The figures of a calibration, and the format of report.json.

report.json has the format `margin-guard-report`, version 1. Its other keys are the fields of
`Report`, and a stored report may lack some of them. Ratios lie between 0 and 1, intervals are at
95%, and a figure that is undefined is null. One seed gives the same file again, except for
`created` and each scorer's `cost`. The file is part of the bundle, so it holds no row of the data.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from calibration.config import CalibrateSettings
from calibration.inputs.base_config import Identity
from calibration.report.classes import ClassFigures, by_class, shortfalls
from calibration.report.curves import Curves, make_curves
from calibration.report.errors import Errors, count_errors
from calibration.report.evasion import Evasion
from calibration.report.everyday import EverydayChange
from calibration.report.examples import Example
from calibration.report.explanations import FeatureFigures
from calibration.report.findings import Findings
from calibration.report.gates import MASKED, SEGMENT_GAP, run_gates
from calibration.report.origin import Origin, now
from calibration.report.quality import Quality, quality, weaknesses
from calibration.report.threats import threat_in_words
from calibration.report.uncovered import uncovered_share
from calibration.stats.evaluation import (
    CleverCheck,
    GradientCheck,
    RiskBin,
    calibration_error,
    check_clever,
    kendall_tau,
    reliability,
    tau_interval,
)
from calibration.stats.proofs import ProofFigures
from calibration.stats.rules import HeldOut, threshold_at
from calibration.stats.segments import BySegment, with_segments_last
from calibration.stats.threshold import brittle_rows_needed
from calibration.stats.triage import Triage
from guard.bundle.decision import DecisionRule
from guard.bundle.gates import Gate
from guard.bundle.manifest import Guarantee, Verification
from guard.tensors import Array

FORMAT_VERSION = 1
_LIST_OF_NUMBERS = re.compile(r"\[\n[-+.,e\d\s]+\]")


@dataclass(frozen=True)
class LogitsOnly:
    """The held-out figures of the scorer that reads only logits, which a sidecar serves."""

    scorer: str
    recall: float
    false_positive_rate: float


@dataclass(frozen=True)
class ByInput:
    """The figures on the held-out inputs that fitting never saw, each counted once."""

    rows: int
    brittle_rows: int
    recall: float
    false_positive_rate: float | None


@dataclass(frozen=True)
class PerThousand:
    """The expected counts among 1,000 requests."""

    flags: int  # The sum of the next three.
    brittle_flags: int
    false_flags: int
    uncovered_flags: int
    missed: int  # Brittle, and not flagged.


@dataclass(frozen=True)
class Report(BySegment):
    """A calibration's figures. Each field is a key of report.json."""

    calibration_id: str  # From the manifest's digest, so it covers the settings and the gates.
    created: str  # In ISO 8601, and UTC. The time is no part of the id.
    written_by: str  # The release.
    model: Identity
    weights_sha256: str  # Of the graph with all its weights.
    data: Identity  # Without its name, which may tell whose data it is.
    norm: str
    eps: float
    effort: str
    threat_model: list[str]  # In sentences.
    settings: dict[str, Any]  # As they were asked for, and as --like inherits them.
    # Over all rows.
    rows: int
    accuracy: float | None
    brittle_ratio: float
    median_margin: float | None  # Of the rows that have an adversarial example.
    not_found_rows: int  # No attack could search around these, so they count as brittle.
    unbroken_rows: int  # The attack searched, and found no example at any distance.
    flat_rows: int  # The gradient is zero there.
    repeated_rows: int  # Copies of an earlier row.
    uncovered_ratio: float  # A leave-one-out estimate for like traffic.
    uncovered_ratio_interval: tuple[float, float]
    # Over the held-out rows, by request.
    scorer: str
    threshold: float
    guarantee: Guarantee
    flagged_ratio: float
    recall: float
    false_positive_rate: float
    per_thousand_requests: PerThousand
    errors: Errors | None  # Only with labels.
    everyday_changes: list[EverydayChange]  # Only for images, over a sample of those rows.
    by_distinct_input: ByInput
    scorers: dict[str, Quality]  # Each that was tried, by its name.
    # Over a subsample.
    clever: CleverCheck | None  # None without exact gradients, or for a large model.
    warnings: list[str]
    gradient_check: GradientCheck | None  # None without gradients.
    evasion: Evasion | None  # The adaptive attack. None without gradients, or if it was left out.
    proofs: ProofFigures | None  # Over held-out rows: all for trees, and --prove N for a network.
    verification: Verification | None  # What the bundle holds for proofs and examples.
    exact_margin_rows: int
    sampled_margin_rows: int | None  # Set if a proven flag's whole margins are of a sample only.
    has_margins: bool  # False for trees with --only-eps, whose rows have only a verdict.
    # The rest.
    gates: list[Gate]
    accepted: list[str]  # The checks that failed, and that --accept let pass.
    robust_accuracy: float | None
    # The least and the greatest eps that a request may name. None for the verified scorer, which
    # serves any, and with --only-eps, which serves no other.
    eps_range: tuple[float, float] | None
    triage: Triage | None  # With --only-eps: which rows were skipped, and the check of that.
    features_tensor: str | None  # The model's tensor that the scorer reads beside the logits.
    budget: float  # The cascade's, in passes of the model.
    gradient_ratio: float | None  # The share of held-out rows for which a cascade takes gradients.
    cascade_probes: bool  # Whether the scorer in use follows each gradient with a probe.
    gradients: str  # What the attack had: "exact", "stand-in" (a surrogate's) or "none".
    operators_without_derivative: list[str]  # They made the surrogate or the search necessary.
    why_no_gradients: str | None  # Why `scorers` lacks `gradient` and `cascade`.
    logits_only: LogitsOnly | None  # None if too few rows are brittle to set its threshold.
    risk_calibration_error: float  # The expected calibration error over `reliability`.
    reliability: list[RiskBin]  # The held-out rows in ten bins of their risk, less empty ones.
    classes: list[ClassFigures]
    examples: list[Example]  # The most brittle rows.
    features: list[FeatureFigures]  # For a table. Those that flip rows most often come first.
    decision: DecisionRule
    class_names: list[str] | None
    exempt_rows: int  # --flips counts no flip from their decision, so they are not brittle.
    curves: Curves

    @property
    def passed(self) -> bool:
        """Whether every gate passed."""
        return all(gate.passed for gate in self.gates)

    def to_json(self) -> str:
        fields = {"format": "margin-guard-report", "format_version": FORMAT_VERSION}
        fields |= with_segments_last(msgspec.to_builtins(self))
        text = msgspec.json.format(msgspec.json.encode(fields)).decode()
        return _LIST_OF_NUMBERS.sub(lambda found: f"[{' '.join(found[0][1:-1].split())}]", text)


def make_report(
    found: Findings,
    by_segment: BySegment,
    limits: Mapping[str, float],
    settings: CalibrateSettings,
    origin: Origin,
) -> Report:
    """Compute a calibration's figures, and check them against the gates' `limits`."""
    manifest = found.manifest
    bounds = found.bounds
    brittle, flagged = found.brittle, found.flagged
    eps = manifest.eps
    accuracy = found.problem.accuracy
    flags = _flags_by_scorer(found)
    scorers = {name: _quality(found, name, flags.get(name)) for name in found.scores}
    classes = by_class(found, flagged)
    false_positive_rate = float(flagged[~brittle].mean())
    brittle_ratio = float(bounds.brittle(eps).mean())
    uncovered, uncovered_interval = uncovered_share(manifest.preprocessing, found.problem.dataset)
    robust_accuracy = None if accuracy is None else found.robust_ratio(eps)
    gated = {
        "max_false_positive_rate": false_positive_rate,
        "max_flagged_ratio": manifest.expected_brittle_ratio,
        "max_brittle_ratio": brittle_ratio,
        "min_tau": scorers[manifest.scorer].kendall_tau,
        "min_robust_accuracy": robust_accuracy,
        SEGMENT_GAP: by_segment.widest_gap,
    }
    misled = found.gradient_check and found.gradient_check.warning
    masked = found.gradient_check is not None and found.gradient_check.misleading
    risk_bins = reliability(found.risk, brittle)
    return Report(
        calibration_id=manifest.calibration_id,
        created=now(),
        written_by=manifest.written_by,
        model=origin.model,
        weights_sha256=manifest.model.weights_sha256,
        data=replace(origin.data, name=None),
        norm=manifest.norm,
        eps=eps,
        effort=manifest.effort,
        threat_model=threat_in_words(manifest, eps),
        settings=origin.settings(settings),
        rows=len(found.problem),
        accuracy=accuracy,
        brittle_ratio=brittle_ratio,
        median_margin=bounds.median,
        not_found_rows=int(bounds.in_doubt.sum()),
        unbroken_rows=int((bounds.unbroken & ~found.problem.exempt).sum()),
        flat_rows=int(bounds.flat.sum()),
        repeated_rows=found.repeated_rows,
        uncovered_ratio=uncovered,
        uncovered_ratio_interval=uncovered_interval,
        scorer=manifest.scorer,
        threshold=manifest.threshold,
        guarantee=manifest.guarantee,
        flagged_ratio=manifest.expected_brittle_ratio,
        recall=_recall(flagged, brittle),
        false_positive_rate=false_positive_rate,
        per_thousand_requests=_per_thousand(flagged, brittle, uncovered),
        errors=_errors(found),
        everyday_changes=found.everyday_changes,
        by_distinct_input=_by_input(flagged[found.unseen], brittle[found.unseen]),
        scorers=scorers,
        clever=_clever(found),
        warnings=[
            *found.problem.warnings,
            *([misled] if misled else []),
            *shortfalls(found, classes, flags),
            *weaknesses(manifest.scorer, scorers, false_positive_rate),
        ],
        gradient_check=found.gradient_check,
        evasion=found.evasion,
        proofs=found.proofs,
        verification=manifest.verification,
        exact_margin_rows=int(bounds.exact.sum()),
        sampled_margin_rows=None if bounds.sample is None else int(bounds.sample.sum()),
        has_margins=bounds.has_margins,
        gates=run_gates(limits, gated, MASKED if masked else None),
        accepted=list(found.problem.accepted),
        robust_accuracy=robust_accuracy,
        eps_range=found.eps_range,
        triage=found.triage,
        features_tensor=manifest.features_tensor,
        budget=settings.budget,
        gradient_ratio=found.gradient_ratio,
        cascade_probes=found.cascade_probes,
        gradients=found.problem.classifier.gradients,
        operators_without_derivative=list(found.problem.classifier.nondifferentiable),
        why_no_gradients=found.why_no_gradients,
        logits_only=_logits_only(found),
        risk_calibration_error=calibration_error(risk_bins),
        reliability=risk_bins,
        classes=classes,
        examples=[exhibit.example for exhibit in found.exhibits],
        features=found.features,
        decision=manifest.model.decision,
        class_names=found.problem.dataset.classes,
        exempt_rows=int(found.problem.exempt.sum()),
        curves=make_curves(found),
        **vars(by_segment),
    )


def _flags_by_scorer(found: Findings) -> dict[str, Array]:
    """The held-out rows that each scorer would flag, at its own threshold for the same promise."""
    manifest, promise = found.manifest, found.manifest.guarantee
    flags = {manifest.scorer: found.flagged}
    if found.brittle[found.unseen].sum() < brittle_rows_needed(promise.recall, promise.confidence):
        return flags  # Only the verified scorer does with so few.
    for name, score in found.scores.items():
        if name not in flags:
            rows = HeldOut(score, found.bounds.margin[found.held_out], found.unseen)
            threshold = threshold_at(rows, manifest.eps, promise.recall, promise.confidence)
            flags[name] = score <= threshold
    return flags


def _quality(found: Findings, name: str, flagged: Array | None) -> Quality:
    margin = found.bounds.margin[found.held_out]
    if not found.bounds.has_margins:  # Estimates that are made of the logits would flatter tau.
        margin = np.where(found.brittle, 0, np.inf)
    ranking = quality(found.scores[name], margin, found.manifest.eps, found.costs[name])
    if found.bounds.sample is not None:  # As above, so tau is taken on the sample alone.
        some = found.bounds.sample[found.held_out]
        pair = found.scores[name][some], margin[some]
        ranking = replace(
            ranking, kendall_tau=kendall_tau(*pair), kendall_tau_interval=tau_interval(*pair)
        )
    if flagged is None:
        return ranking
    return replace(ranking, false_positive_rate=float(flagged[~found.brittle].mean()))


def _recall(flagged: Array, brittle: Array) -> float:
    """The flagged share of the brittle rows. It is 1 without any, which only a proof allows."""
    return float(flagged[brittle].mean()) if brittle.any() else 1.0


def _per_thousand(flagged: Array, brittle: Array, uncovered_ratio: float) -> PerThousand:
    covered = 1000 * (1 - uncovered_ratio)
    kinds = (flagged & brittle, flagged & ~brittle, ~flagged & brittle)
    right, false, missed = (round(covered * float(kind.mean())) for kind in kinds)
    uncovered = round(1000 * uncovered_ratio)
    return PerThousand(right + false + uncovered, right, false, uncovered, missed)


def _errors(found: Findings) -> Errors | None:
    problem = found.problem
    if problem.right is None:
        return None
    wrong = ~problem.right[found.held_out]
    return count_errors(problem.rule, problem.logits[found.held_out], wrong, found.flagged)


def _by_input(flagged: Array, brittle: Array) -> ByInput:
    others = None if brittle.all() else float(flagged[~brittle].mean())
    return ByInput(len(flagged), int(brittle.sum()), _recall(flagged, brittle), others)


def _clever(found: Findings) -> CleverCheck | None:
    if (clever := found.clever) is None:
        return None
    attacked = found.bounds.upper[found.clever_rows]
    capped, p_value = clever.columns["capped"], clever.columns["fit_p_value"]
    return check_clever(clever.bounds.lower, capped, p_value, attacked)


def _logits_only(found: Findings) -> LogitsOnly | None:
    if found.manifest.guarantee.proven and found.manifest.logits_only is None:
        return None
    variant = found.manifest.logits_only or found.manifest
    flagged = found.logits_only_score <= variant.threshold
    recall, others = (float(flagged[rows].mean()) for rows in (found.brittle, ~found.brittle))
    return LogitsOnly(variant.scorer, recall, others)
