"""A comparison's figures. docs/releases.md describes them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import numpy as np

from calibration.config import CalibrateSettings
from calibration.data.reading import as_name
from calibration.inputs.base_config import Identity
from calibration.report.comparison.outcomes import Outcome, Outcomes, find_warnings, why_unreliable
from calibration.report.gates import SEGMENT_GAP, run_gates
from calibration.report.origin import now
from calibration.report.threats import threat_in_words
from calibration.stats.paired import PairedChange
from calibration.stats.segments import BySegment, with_segments_last
from calibration.stats.triage import Triage
from guard.bundle.decision import DecisionRule
from guard.bundle.decision_kinds import ABSTAIN
from guard.bundle.folder import served_name
from guard.bundle.gates import Gate
from guard.tensors import Array
from guard.version import __version__

FORMAT_VERSION = 1
_MOST_TRANSITIONS = 10


@dataclass(frozen=True)
class Side:
    name: str  # Of the bundle's folder.
    calibration_id: str
    model: Identity
    weights_sha256: str
    scorer: str
    median_margin: float | None
    not_found_rows: int  # They count as brittle.
    triage: Triage | None  # None where every row got the full attack.

    @classmethod
    def of(cls, outcome: Outcome) -> Self:
        manifest = outcome.bundle.manifest
        margins = outcome.margins
        return cls(
            name=as_name(served_name(outcome.bundle.path)),
            calibration_id=manifest.calibration_id,
            model=outcome.bundle.record.model,
            weights_sha256=manifest.model.weights_sha256,
            scorer=manifest.scorer,
            median_margin=margins.bounds.median if margins.triage is None else None,
            not_found_rows=int(margins.bounds.in_doubt.sum()),
            triage=margins.triage,
        )


@dataclass(frozen=True)
class ClassChange:
    number: int
    name: str | None
    rows: int
    changed_rows: int
    brittle: PairedChange


@dataclass(frozen=True)
class Transition:
    old: int | list[int]  # With several labels, 0 or 1 for each.
    new: int | list[int]
    rows: int


@dataclass(frozen=True)
class Comparison(BySegment):
    """The fields of `guard compare --json`, and in `table` the columns of its `-o`."""

    rows: int
    changed_rows: int
    newly_brittle_rows: int
    newly_robust_rows: int
    repeated_rows: int
    uncovered_rows: int  # By either bundle. They are in no other figure.
    brittle: PairedChange
    flagged: PairedChange
    accuracy: PairedChange | None
    robust_accuracy: PairedChange | None
    classes: list[ClassChange]  # By label where there is accuracy, and else by the old prediction.
    transitions: list[Transition]  # The most frequent changes of the prediction.
    old: Side
    new: Side
    data: Identity
    norm: str
    eps: float
    effort: str
    threat_model: list[str]
    decision: DecisionRule  # The new bundle's.
    class_names: list[str] | None
    created: str
    written_by: str
    warnings: list[str]
    gates: list[Gate]
    passed: bool
    table: dict[str, Array] = field(repr=False, compare=False)

    def to_json(self) -> str:
        fields = asdict(replace(self, table={}))
        del fields["table"]
        kind = {"format": "margin-guard-comparison", "format_version": FORMAT_VERSION}
        return json.dumps(kind | with_segments_last(fields))


def make_comparison(
    found: Outcomes,
    by_segment: BySegment,
    settings: CalibrateSettings,
    data: Identity,
    uncovered_rows: int,
    limits: Mapping[str, float],
) -> Comparison:
    old = found.old
    new = found.new
    rows = len(found.numbers)
    brittle = PairedChange.of(old.brittle, new.brittle, found.first_copy)
    flagged = PairedChange.of(old.flagged, new.flagged, found.first_copy)
    accuracy = robust_accuracy = None
    if old.problem.right is not None and new.problem.right is not None:
        accuracy = PairedChange.of(old.problem.right, new.problem.right, found.first_copy)
        robust_accuracy = PairedChange.of(
            old.problem.right & ~old.brittle, new.problem.right & ~new.brittle, found.first_copy
        )
    gated = {
        "max_changed_ratio": float(found.changed.mean()),
        "max_newly_brittle_ratio": brittle.gained_rows / rows,
        "max_brittle_increase": brittle.change,
        "max_flagged_increase": flagged.change,
        "max_accuracy_drop": _drop(accuracy),
        "max_robust_accuracy_drop": _drop(robust_accuracy),
        SEGMENT_GAP: by_segment.widest_gap,
    }
    gates = run_gates(limits, gated, why_unreliable(found))
    manifest = new.bundle.manifest
    return Comparison(
        rows=rows,
        changed_rows=int(found.changed.sum()),
        newly_brittle_rows=brittle.gained_rows,
        newly_robust_rows=brittle.lost_rows,
        repeated_rows=rows - len(np.unique(found.first_copy)),
        uncovered_rows=uncovered_rows,
        brittle=brittle,
        flagged=flagged,
        accuracy=accuracy,
        robust_accuracy=robust_accuracy,
        classes=list(_by_class(found, by_label=accuracy is not None)),
        transitions=_transitions(found),
        old=Side.of(old),
        new=Side.of(new),
        data=data,
        norm=settings.norm,
        eps=settings.eps,
        effort=settings.effort,
        threat_model=threat_in_words(manifest, settings.eps),
        decision=manifest.model.decision,
        class_names=found.class_names,
        created=now(),
        written_by=__version__,
        warnings=find_warnings(found, settings.eps),
        gates=gates,
        passed=all(gate.passed for gate in gates),
        table=found.columns(),
        **vars(by_segment),
    )


def _drop(share: PairedChange | None) -> float | None:
    return None if share is None else -share.change + 0  # Adding 0 turns -0 into 0.


def _by_class(found: Outcomes, by_label: bool) -> Iterator[ClassChange]:
    """The change in each class. A row counts for each class or label that it has."""
    problem = found.old.problem
    labels = problem.dataset.labels
    classes = labels if by_label and labels is not None else problem.prediction
    changed = found.changed
    row, member = (np.arange(len(classes)), classes)
    if classes.ndim > 1:
        row, member = problem.rule.members(classes)
    abstaining = [ABSTAIN] * (classes is not labels and problem.rule.min_confidence is not None)
    for number in (*range(problem.model.spec.decisions), *abstaining):
        rows = row[member == number]
        if len(rows):
            flags = (found.old.brittle[rows], found.new.brittle[rows])
            yield ClassChange(
                number=number,
                name=problem.rule.name(number, found.class_names) if found.class_names else None,
                rows=len(rows),
                changed_rows=int(changed[rows].sum()),
                brittle=PairedChange.of(*flags, found.first_copy[rows]),
            )


def _transitions(found: Outcomes) -> list[Transition]:
    sides = [each.problem.prediction[found.changed] for each in (found.old, found.new)]
    pairs, counts = np.unique(np.stack(sides, axis=1), axis=0, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:_MOST_TRANSITIONS]
    return [Transition(pairs[n, 0].tolist(), pairs[n, 1].tolist(), int(counts[n])) for n in order]
