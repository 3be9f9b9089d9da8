"""The figures of a comparison, and the format of `guard compare --json`.

The JSON has the format `margin-guard-comparison`, version 1. Its other keys are the fields of
`Comparison`, without `table`.
"""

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
    """One of the two bundles in a comparison, and how the attack on its model went."""

    name: str  # Of the bundle's folder.
    calibration_id: str
    model: Identity
    weights_sha256: str
    scorer: str
    # None where rows were attacked only at eps. For proven flags on many rows, it is of a sample.
    median_margin: float | None
    not_found_rows: int  # No attack could search around these, so they count as brittle.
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
    """How the rows of one class changed."""

    number: int
    name: str | None
    rows: int
    changed_rows: int
    brittle: PairedChange


@dataclass(frozen=True)
class Transition:
    """A change from the `old` prediction to the `new` one, and how many rows made it."""

    old: int | list[int]  # With several labels, 0 or 1 for each.
    new: int | list[int]
    rows: int


@dataclass(frozen=True)
class Comparison(BySegment):
    """How a new bundle differs from an old one on the same rows, as `compare` returns it.

    Each model is judged against its own prediction, so no labels are needed. A row counts as robust
    if the attack found no adversarial example within eps, which is no proof.

    `brittle`, `flagged`, `accuracy` and `robust_accuracy` each describe a share of the rows. Each
    has the counts `old_rows`, `new_rows`, `gained_rows` and `lost_rows`, the shares `old_ratio` and
    `new_ratio`, their difference `change`, and that difference's 95% `interval`. The interval
    covers the choice of rows, and says nothing of another training run.

    If you asked for segments, `segments[column][name]` has both bundles' figures for each one,
    `segment_gaps[column]` the gap between the most and the least flagged, and
    `segment_edges[column]` the edges of a numeric column's bands.
    """

    rows: int
    """The number of rows that were compared. Every copy of an input counts."""
    changed_rows: int
    """The number of rows whose prediction changed. They may be in the next two counts too."""
    newly_brittle_rows: int
    """The number of rows that are brittle for the new model, and not for the old one."""
    newly_robust_rows: int
    """The number of rows that are brittle for the old model, and not for the new one."""
    repeated_rows: int
    """The number of rows that are copies of an earlier row. They widen the intervals."""
    uncovered_rows: int
    """The number of rows that were left out because either bundle does not cover them."""
    brittle: PairedChange
    """The change in the share of rows that are brittle."""
    flagged: PairedChange
    """The change in the share of rows that are flagged, by each bundle at its own eps."""
    accuracy: PairedChange | None
    """The change in accuracy, or None without labels."""
    robust_accuracy: PairedChange | None
    """The change in the share of rows that are correct and robust, or None without labels."""
    classes: list[ClassChange]
    """The changes for each label, or without labels for each prediction of the old model."""
    transitions: list[Transition]
    """The ten most frequent changes of the prediction, each with `old`, `new` and `rows`."""
    old: Side
    """The old bundle's `name`, `calibration_id`, `model`, `scorer` and `median_margin`."""
    new: Side
    """The new bundle, described as `old` is."""
    data: Identity
    """The `name` and `sha256` of the data's file. Both are None for data in memory."""
    norm: str
    """The norm in which both models were attacked."""
    eps: float
    """The size of change, in data units, within which a flip makes a row brittle."""
    effort: str
    """The effort of the attack on both models."""
    threat_model: list[str]
    """What the attack was allowed to change, as sentences."""
    decision: DecisionRule
    """The new bundle's decision rule."""
    class_names: list[str] | None
    """A name for each class, or None if the classes have only numbers."""
    created: str
    """When the comparison was made, in ISO 8601 and UTC."""
    written_by: str
    """The release of margin-guard that made the comparison."""
    warnings: list[str]
    """Sentences on what could make the comparison mislead, or break the old bundle's clients."""
    gates: list[Gate]
    """Each gate that you set, with its `name`, `limit`, `value` and whether it `passed`."""
    passed: bool
    """Whether every gate passed. It is True if you set none."""
    table: dict[str, Array] = field(repr=False, compare=False)
    """An array for each column that `guard compare -o` writes, with an entry for each row.

    `row` is the row's place in the data, from 0. `changed`, `newly_brittle` and `newly_robust`
    follow. Then come each bundle's `prediction`, `class`, `margin`, `brittle` and `flagged`, as
    `old_margin`, `new_margin` and so on, and last any `label`, `id` or `line`.
    """

    def to_json(self) -> str:
        """The text that `guard compare --json` prints, which has every field but `table`."""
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
    """Compute a comparison's figures, and check them against the gates' `limits`."""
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
