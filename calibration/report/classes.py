"""The brittle share and the recall of each predicted class.

The guarantee covers all classes together, so the inputs that the flag misses may gather in one. A
class that is clearly below the promise gets a warning, which changes neither the threshold nor the
exit code. The test is `clearly_below`, on the held-out brittle inputs that fitting never saw, each
counted once. The intervals are not corrected for the number of classes, so among many a few lie
below the promise without being named. A class with few brittle inputs may fall short unnoticed.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from calibration.data.reading import as_name
from calibration.report.findings import Findings
from calibration.stats.evaluation import clearly_below, share_interval
from guard.bundle.decision import DecisionRule
from guard.bundle.decision_kinds import ABSTAIN
from guard.tensors import Array

_MOST_NAMED = 5
_NAME_LENGTH = 48


@dataclass(frozen=True)
class ClassRecall:
    """The recall on one class's brittle rows, with its 95% interval. Both are None without any."""

    brittle_rows: int
    recall: float | None
    recall_interval: tuple[float, float] | None


@dataclass(frozen=True)
class ClassFigures:
    """One predicted class's entry under `classes` in report.json."""

    number: int  # `ABSTAIN` for the rows whose decision holds no class or label.
    name: str | None
    # Over all rows.
    rows: int
    brittle_ratio: float
    # Over the held-out rows, by request.
    brittle_rows: int
    recall: float | None
    recall_interval: tuple[float, float] | None
    # Over the held-out inputs that fitting never saw, each once.
    by_distinct_input: ClassRecall
    below_promise: bool

    def title(self, rule: DecisionRule) -> str:
        return rule.name(self.number, None) if self.name is None else self.name

    def short_title(self, rule: DecisionRule) -> str:
        """The name on one line, without control characters, for a sentence or a terminal."""
        title = as_name(self.title(rule))
        return title if len(title) <= _NAME_LENGTH else f"{title[:_NAME_LENGTH]}..."


def by_class(found: Findings, flagged: Array) -> list[ClassFigures]:
    """The figures of each class that is predicted. `flagged` is a mask of the held-out rows.

    A row counts for each class in its decision: each of its top K, or each label that is on. A row
    without any counts for "no class" or "no label".
    """
    problem, classes = found.problem, found.manifest.model.decisions
    rule, held_out = problem.rule, problem.prediction[found.held_out]

    def count(decisions: Array) -> Array:
        """The rows in each class [classes + 1]. The last, at `ABSTAIN`, counts those in none."""
        row, number = rule.members(decisions)
        empty = len(decisions) - len(np.unique(row))
        return np.append(np.bincount(number, minlength=classes), empty)

    rows = count(problem.prediction)
    brittle = count(problem.prediction[found.bounds.brittle(found.manifest.eps)])
    requests, caught_requests, inputs, caught_inputs = (
        count(held_out[found.brittle & chosen])
        for chosen in (True, flagged, found.unseen, found.unseen & flagged)
    )
    below = clearly_below(caught_inputs, inputs, found.manifest.guarantee.recall)
    empty_name = rule.name([] if rule.multi_label else ABSTAIN, None)
    return [
        ClassFigures(
            number=c,
            name=empty_name if c == ABSTAIN else problem.class_name(c),
            rows=int(rows[c]),
            brittle_ratio=float(brittle[c] / rows[c]),
            **vars(_recall(int(caught_requests[c]), int(requests[c]))),
            by_distinct_input=_recall(int(caught_inputs[c]), int(inputs[c])),
            below_promise=bool(below[c]),
        )
        for c in (*range(classes), ABSTAIN)
        if rows[c]
    ]


def weakest_first(classes: list[ClassFigures]) -> list[ClassFigures]:
    """The classes with a recall: those below the promise first, then by their intervals' tops."""

    def order(each: ClassFigures) -> tuple[bool, float, int]:
        inputs = each.by_distinct_input
        _, top = inputs.recall_interval or (0, 1)
        return not each.below_promise, top, -inputs.brittle_rows

    return sorted((each for each in classes if each.by_distinct_input.brittle_rows), key=order)


def shortfalls(
    found: Findings, classes: list[ClassFigures], flags: Mapping[str, Array]
) -> list[str]:
    """A warning that names the classes clearly below the promise, or none.

    `flags` has, for each scorer that could be served, the held-out rows that it would flag.
    """
    below = [each for each in weakest_first(classes) if each.below_promise]
    if not below:
        return []
    named = [_in_words(each, found.problem.rule) for each in below[:_MOST_NAMED]]
    if others := len(below[_MOST_NAMED:]):
        named.append(f"and {others:,} more")
    return [
        f"Recall is clearly below the promised {100 * found.manifest.guarantee.recall:g}% where "
        f"the prediction {'holds' if found.problem.prediction.ndim > 1 else 'is'} "
        f"{'; '.join(named)}. The promise covers only all classes together, so do not rely on "
        f"the flag for {'these predictions' if below[1:] else 'this prediction'}. "
        f"{_remedy(found, below, flags)}"
    ]


def _recall(caught: int, brittle: int) -> ClassRecall:
    if not brittle:
        return ClassRecall(0, None, None)
    return ClassRecall(brittle, caught / brittle, share_interval(caught, brittle))


def _in_words(each: ClassFigures, rule: DecisionRule) -> str:
    inputs, title = each.by_distinct_input, each.short_title(rule)
    low, high = inputs.recall_interval or (0, 1)
    shown = title if each.name is None else f'"{title}"'
    return (
        f"{shown}: {inputs.recall:.1%} of {inputs.brittle_rows:,} brittle inputs "
        f"(95% interval {low:.1%} to {high:.1%})"
    )


def _remedy(found: Findings, below: list[ClassFigures], flags: Mapping[str, Array]) -> str:
    """A sentence that recommends a scorer that leaves no class below, or else a higher --recall."""
    weak = {each.number for each in below}
    rates = {name: float(flagged[~found.brittle].mean()) for name, flagged in flags.items()}
    for name in sorted(rates, key=rates.__getitem__):
        theirs = by_class(found, flags[name])
        if not any(each.below_promise for each in theirs):
            least = min(c.by_distinct_input.recall or 0 for c in theirs if c.number in weak)
            share = f"at least {least:.1%}" if len(weak) > 1 and least < 1 else f"{least:.1%}"
            return (
                f"--scorer {name} would flag {share} there, and "
                f"leave no class clearly below, with {rates[name]:.1%} false flags."
            )
    return (
        "To catch more there, calibrate with a higher --recall, which brings more false flags in "
        "every class."
    )
