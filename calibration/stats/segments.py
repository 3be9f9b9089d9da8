"""The flagged share, the brittle share and the recall of each segment, and the gaps between them.

Shares count every request. Intervals are Clopper and Pearson's at 95%, on the effective number of
rows where inputs repeat (Korn and Graubard, Survey Methodology 24, 1998).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeAlias

import numpy as np

from calibration.stats.evaluation import share_interval
from calibration.stats.grouping import Group, Grouping, Kind
from calibration.stats.paired import PairedChange, design_effect
from guard.tensors import Array

Interval: TypeAlias = tuple[float, float]


@dataclass(frozen=True)
class JudgedRows:
    """Masks [rows] of the flagged and the brittle rows, from which segments get their figures."""

    flagged: Array
    brittle: Array
    first_copy: Array  # Rows with the same one are the same input.
    scored: Array | None = None  # Marks the rows whose flag counts, where some fitted the scorer.

    def scored_among(self, rows: Array) -> Array:
        """The row numbers among `rows` whose flag counts."""
        return rows if self.scored is None else rows[self.scored[rows]]


@dataclass(frozen=True)
class Segment:
    """One segment's figures, which JSON holds as `segments[COLUMN][NAME]`.

    Each interval is for this segment alone. A share of no rows is None, and so is its interval.
    Uncovered rows are in no segment, although the server flags them.
    """

    kind: Kind
    rows: int
    brittle_ratio: float | None
    brittle_ratio_interval: Interval | None
    scored_rows: int  # The rows whose flag counts. The flagged share is taken on these.
    flagged_ratio: float | None
    flagged_ratio_interval: Interval | None
    brittle_rows: int  # Among the scored ones. The recall is taken on these.
    recall: float | None
    recall_interval: Interval | None


@dataclass(frozen=True)
class ComparedSegment(Segment):
    """A new bundle's figures, with an old one's on the same rows."""

    old: Segment
    flagged: PairedChange
    brittle: PairedChange


@dataclass(frozen=True)
class Gap:
    """A column's highest flagged share less its lowest, and the names of those two segments."""

    gap: float
    interval: Interval  # At 95%. It allows for the two being picked among all.
    highest: str
    lowest: str


@dataclass(frozen=True)
class ComparedGap(Gap):
    """The new bundle's gap in a comparison, with the old bundle's."""

    old: Gap | None


@dataclass(frozen=True, kw_only=True)
class BySegment:
    """The figures that --segments adds to a result, by column. Without that flag, each is empty."""

    segments: Mapping[str, Mapping[str, Segment]] = field(default_factory=dict)
    """Each segment's figures, by column and then by the segment's name."""
    segment_gaps: Mapping[str, Gap | None] = field(default_factory=dict)
    """Each column's highest flagged share less its lowest, or None without two segments."""
    segment_edges: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """The edges of each column that is split into bands, which later runs use again."""

    @property
    def widest_gap(self) -> float | None:
        """The widest gap of all columns, or None if any has no two segments to compare."""
        gaps = [each.gap for each in self.segment_gaps.values() if each is not None]
        return max(gaps) if gaps and len(gaps) == len(self.segment_gaps) else None


def with_segments_last(keys: dict[str, Any]) -> dict[str, Any]:
    """A result's JSON with the keys of `BySegment` at its end, or without them if it has none."""
    ours = {each.name: keys[each.name] for each in fields(BySegment)}
    others = {name: value for name, value in keys.items() if name not in ours}
    return others | ours if ours["segments"] else others


def measure_segments(columns: Mapping[str, Grouping], judged: JudgedRows) -> BySegment:
    """The figures of each column's segments, and the gap between them."""
    return BySegment(
        segments={
            column: {name: _segment(group, judged) for name, group in each.groups.items()}
            for column, each in columns.items()
        },
        segment_gaps={column: _gap(each.groups, judged) for column, each in columns.items()},
        segment_edges={column: each.edges for column, each in columns.items() if each.edges},
    )


def compare_segments(
    columns: Mapping[str, Grouping], old: JudgedRows, new: JudgedRows
) -> BySegment:
    """The `new` figures, each with the `old` ones and the paired change."""
    before, after = measure_segments(columns, old), measure_segments(columns, new)

    def segment(column: str, name: str) -> ComparedSegment:
        rows = columns[column].groups[name].rows
        return ComparedSegment(
            **vars(after.segments[column][name]),
            old=before.segments[column][name],
            flagged=PairedChange.of(old.flagged[rows], new.flagged[rows], new.first_copy[rows]),
            brittle=PairedChange.of(old.brittle[rows], new.brittle[rows], new.first_copy[rows]),
        )

    return replace(
        after,
        segments={
            column: {name: segment(column, name) for name in names}
            for column, names in after.segments.items()
        },
        segment_gaps={
            column: gap and ComparedGap(**vars(gap), old=before.segment_gaps[column])
            for column, gap in after.segment_gaps.items()
        },
    )


def _segment(group: Group, judged: JudgedRows) -> Segment:
    def share(marks: Array, rows: Array) -> tuple[float | None, Interval | None]:
        if not len(rows):
            return None, None
        return float(marks[rows].mean()), _interval(marks[rows], judged.first_copy[rows])

    scored = judged.scored_among(group.rows)
    brittle = scored[judged.brittle[scored]]
    return Segment(
        group.kind,
        len(group.rows),
        *share(judged.brittle, group.rows),
        len(scored),
        *share(judged.flagged, scored),
        len(brittle),
        *share(judged.flagged, brittle),
    )


def _gap(groups: Mapping[str, Group], judged: JudgedRows) -> Gap | None:
    """The widest difference of any pair of segments, with an interval from those of all pairs.

    Each pair's is Newcombe's (Statistics in Medicine 17, 1998), with Bonferroni's correction.
    """
    scored = {name: judged.scored_among(g.rows) for name, g in groups.items() if not g.is_small}
    scored = {name: rows for name, rows in scored.items() if len(rows)}
    if len(scored) < 2:
        return None
    names, pairs = list(scored), math.comb(len(scored), 2)
    shares = np.array([judged.flagged[rows].mean() for rows in scored.values()])
    lows, highs = np.transpose(
        [_interval(judged.flagged[r], judged.first_copy[r], pairs) for r in scored.values()]
    )
    differences = shares[:, None] - shares
    below = np.hypot((shares - lows)[:, None], highs - shares)  # Its transpose lies above them.
    others = ~np.eye(len(names), dtype=bool)
    low, high = (differences - below).max(), (differences + below.T)[others].max()
    lowest, *_, highest = (names[place] for place in shares.argsort(kind="stable"))
    return Gap(float(differences.max()), (max(0.0, float(low)), float(high)), highest, lowest)


def _interval(marks: Array, first_copy: Array, among: int = 1) -> Interval:
    """The 95% interval of the share in the mask `marks`, widened where inputs repeat."""
    # One popular input pulls the mean its way and so hides its own variance. Kish's effect sees it.
    _, copies = np.unique(first_copy, return_counts=True)
    effect = max(design_effect(marks.astype(int), first_copy), int(copies @ copies) / len(marks))
    return share_interval(marks.sum() / effect, len(marks) / effect, among)
