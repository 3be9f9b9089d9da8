"""A comparison in plain words."""

from calibration.report import segments
from calibration.report.comparison.figures import ClassChange, Comparison
from calibration.report.gates import gate_text
from calibration.report.terminal import aligned, paragraphs
from calibration.report.text import class_name
from calibration.report.units import eps_text
from calibration.stats.paired import PairedChange

_MOST_CLASSES = 12


def summary(comparison: Comparison) -> str:
    """The comparison's summary for a terminal."""
    heading = ["Old", "New", "Change, in points", "95% interval"]
    overall = [[name, *cells(change)] for name, change in shares(comparison).items()]
    classes = [
        [class_name(comparison, each.number), *cells(each.brittle)]
        for each in worst_classes(comparison, _MOST_CLASSES)
    ]
    title = f"Brittle, by {grouping(comparison)}"
    if len(classes) < len(comparison.classes):
        title += f": the worst {len(classes)}"
    closing = [
        on_attack(comparison),
        *(f"Warning: {warning}" for warning in comparison.warnings),
        *(f"Gate {gate_text(gate)}." for gate in comparison.gates),
    ]
    return "\n\n".join(
        [
            *paragraphs([f"{headline(comparison)} {on_rows(comparison)}"]),
            aligned([["Of all rows", *heading], *overall]),
            aligned([[title, *heading], *classes]),
            *segments.summary(comparison),
            *paragraphs(closing),
        ]
    )


def headline(comparison: Comparison) -> str:
    brittle = comparison.brittle
    verdict = {
        1: "more brittle than",
        0: "not clearly more or less brittle than",
        -1: "less brittle than",
    }[brittle.direction]
    return (
        f"The new model is {verdict} the old one: {brittle.new_ratio:.1%} of rows, against "
        f"{brittle.old_ratio:.1%}."
    )


def on_rows(comparison: Comparison) -> str:
    sentences = [
        f"Of {comparison.rows:,} rows, {comparison.changed_rows:,} changed their prediction, "
        f"{comparison.newly_brittle_rows:,} became brittle and {comparison.newly_robust_rows:,} "
        f"became robust, at {comparison.norm.capitalize()} eps {eps_text(comparison.eps)}.",
        "Each model is judged against its own prediction, so a row can count twice.",
    ]
    notes = {
        "{:,} rows repeat others, which widens the intervals.": comparison.repeated_rows,
        "{:,} more rows were left out, since a bundle does not cover them.": (
            comparison.uncovered_rows
        ),
    }
    return " ".join(sentences + [note.format(count) for note, count in notes.items() if count])


def on_attack(comparison: Comparison) -> str:
    sides = {"Old": comparison.old.triage, "New": comparison.new.triage}
    notes = [f"{side} model: {triage}" for side, triage in sides.items() if triage is not None]
    attack = "the attack" if notes else f"the {comparison.effort} attack"
    return " ".join(
        [f"Robust means that {attack} found no example within eps, which is no proof.", *notes]
    )


def shares(comparison: Comparison) -> dict[str, PairedChange]:
    named = {
        "Brittle": comparison.brittle,
        "Flagged": comparison.flagged,
        "Accuracy": comparison.accuracy,
        "Robust accuracy": comparison.robust_accuracy,
    }
    return {name: change for name, change in named.items() if change is not None}


def grouping(comparison: Comparison) -> str:
    return "old prediction" if comparison.accuracy is None else "label"


def worst_classes(comparison: Comparison, most: int) -> list[ClassChange]:
    """All classes in order, or if there are over `most`, those with the surest rise."""
    if len(comparison.classes) <= most:
        return comparison.classes
    return sorted(comparison.classes, key=lambda each: -each.brittle.interval[0])[:most]


def cells(change: PairedChange) -> list[str]:
    return [
        f"{change.old_ratio:.1%}",
        f"{change.new_ratio:.1%}",
        points(change.change),
        " to ".join(map(points, change.interval)),
    ]


def points(change: float) -> str:
    """A change of a share in percentage points, with its sign."""
    return f"{100 * change:+.1f}" if change else "0"
