"""A calibration's report in sentences, which the terminal's summary and the page share.

Each `on_` function returns what there is to say on one topic, which may be nothing.
"""

import math
import textwrap
from typing import Protocol

from calibration.checks import CHECKS
from calibration.plurals import count_of
from calibration.report import overview, segments
from calibration.report.classes import weakest_first
from calibration.report.explanations import on_features
from calibration.report.figures import Report
from calibration.report.gates import gate_text
from calibration.report.quality import SCORER_NAMES, better_scorer, is_weak
from calibration.report.terminal import aligned, paragraphs
from calibration.report.threats import is_by_column
from calibration.report.units import Unit, eps_text
from calibration.stats.threshold import brittle_rows_needed
from guard.bundle.decision import DecisionRule
from guard.errors import printable

_CLASSES_IN_SUMMARY = 10
_SENTENCES_IN_SUMMARY = 30
_UNCOVERED_ALERT = 0.01  # As in deploy/prometheus/rules.yml.
_OVER_BUDGET = 1.15  # A scorer's counted cost and its timed cost differ by up to this factor.
_NO_GRADIENTS = {
    "stand-in": "The model was attacked through a smooth surrogate. Each example was confirmed on "
    "the model itself, but nearer ones may exist, so margins may be somewhat too large.",
    "none": "The model was attacked by a search, without gradients. Each example was confirmed "
    "on it, but nearer ones may exist. Such margins are usually close for trees on a few dozen "
    "features, but much too large for networks, and more so for larger ones.",
}
_PROVEN_PROMISE = (
    "The promise is a proof: an input is flagged unless no change within eps alters its decision. "
    "So every brittle input is flagged, on any traffic and against any attack. That covers this "
    "model within this threat model, and does not say that an unflagged decision is right."
)
_PROVEN_EVASION = (
    "No attack within eps can change an unflagged decision. An input that was crafted before it "
    "arrived goes unflagged if its own decision is robust, so the flag is no detector of those."
)


class _Classes(Protocol):
    """A report or a comparison, as far as it can name a decision."""

    @property
    def decision(self) -> DecisionRule: ...
    @property
    def class_names(self) -> list[str] | None: ...


def summary(report: Report) -> str:
    """The report's summary for a terminal."""
    closing = [
        " ".join(on_scorers(report)),
        on_proofs(report),
        on_evasion(report),
        " ".join(on_margins(report)),
        on_features(report.features),
        *on_accepted(report),
        *(f"Warning: {warning}" for warning in report.warnings),
        *(f"Gate {gate_text(gate)}." for gate in report.gates),
    ]
    table = aligned(scorer_table(report))
    opening = [*paragraphs(verdict(report)), *_threat_model(report), *_recall_by_class(report)]
    return "\n\n".join([*opening, *segments.summary(report), table, *paragraphs(closing)])


def _threat_model(report: Report) -> list[str]:
    """The threat model with a sentence on each line, if it is more than eps and the norm."""
    first, *others = map(printable, report.threat_model)
    if (more := len(others) - _SENTENCES_IN_SUMMARY) > 0:
        others[_SENTENCES_IN_SUMMARY:] = [f"report.html has the other {more:,} sentences."]
    lines = (
        textwrap.fill(each, 96, initial_indent="  ", subsequent_indent="    ") for each in others
    )
    return ["\n".join([first, *lines])] if others else []


def verdict(report: Report) -> list[str]:
    """What will be flagged, what share is brittle, and what is promised."""
    return [
        overview.on_most_flagged(report),
        on_flags(report),
        on_brittleness(report),
        on_errors(report),
        overview.on_everyday_changes(report),
        on_promise(report),
        on_triage(report),
        on_coverage(report),
    ]


def on_flags(report: Report) -> str:
    promise = report.guarantee
    each = report.per_thousand_requests
    uncovered = f", {each.uncovered_flags} uncovered" if each.uncovered_flags else ""
    return (
        f"The flag marks {report.false_positive_rate:.1%} of the inputs that are not brittle, and "
        f"{report.recall:.1%} of those that are. So 1,000 requests bring about {each.flags:,} "
        f"flags: {each.brittle_flags} brittle{uncovered} and {each.false_flags} false. That is by "
        f"the {SCORER_NAMES[report.scorer]}, on {promise.rows:,} held-out rows, of which "
        f"{promise.brittle_rows:,} are brittle.{_on_repeats(report)}"
    )


def on_brittleness(report: Report) -> str:
    accuracy = ""
    if report.accuracy is not None:
        top = f"top-{report.decision.top_k} " * (report.decision.top_k > 1)
        accuracy = (
            f" The model's {top}accuracy is {report.accuracy:.1%}, and its robust accuracy "
            f"{report.robust_accuracy:.1%}."
        )
    chosen = ""
    if (share := report.settings["flag_share"]) is not None:
        chosen = f" That eps was chosen to flag about {100 * share:g}% of traffic."
    median = Unit.of(report.eps).text(report.median_margin or 0)
    median = f" The median margin is {median}." if report.has_margins else ""
    size = f"of at most {eps_text(report.eps)} in the {report.norm.capitalize()} norm"
    if is_by_column(report.threat_model):
        size = f"within the columns' tolerances, at eps {eps_text(report.eps)},"
    return (
        f"{report.brittle_ratio:.1%} of the {report.rows:,} rows are brittle: a change {size} "
        "flips the prediction."
        f"{chosen}{median}{accuracy}{_on_decision(report)}"
    )


def on_errors(report: Report) -> str:
    errors = report.errors
    if errors is None or not errors.rows:
        return ""
    return (
        f"The model is wrong on {errors.rows:,} of the held-out rows. The flag catches "
        f"{errors.flagged_rows:,} of those errors ({errors.flagged_rows / errors.rows:.1%}), and a "
        f"softmax threshold that flags as many rows catches {errors.softmax_flagged_rows:,} "
        f"({errors.softmax_flagged_rows / errors.rows:.1%})."
    )


def on_promise(report: Report) -> str:
    promise = report.guarantee
    if promise.proven:
        return _PROVEN_PROMISE
    return (
        f"The promise: with {100 * promise.confidence:g}% confidence, at least "
        f"{100 * promise.recall:g}% of brittle inputs are flagged. It covers inputs drawn like "
        "this data, and brittleness that this attack can find. It does not cover shifted or "
        "crafted inputs, and an unflagged input is not certified robust."
    )


def on_accepted(report: Report) -> list[str]:
    return [f"Accepted with --accept {check}: {CHECKS[check]}." for check in report.accepted]


def on_triage(report: Report) -> str:
    if not report.has_margins:
        return (
            "With --only-eps, each row was verified at this eps alone, so there is no median "
            "margin, no tau and no chart against eps."
        )
    if (sampled := report.sampled_margin_rows) is not None:
        return (
            "Every row was verified at this eps. The median margin, tau and the charts against eps "
            f"are from the whole margins of {sampled:,} random rows."
        )
    if report.triage is None:
        return ""
    return (
        f"{report.triage} With --only-eps, the other margins are estimates, and so are the median, "
        "tau and the charts that rest on them."
    )


def class_name(report: _Classes, decision: int | list[int]) -> str:
    return report.decision.name(decision, report.class_names)


def class_heading(report: Report) -> str:
    rule = report.decision
    if rule.top_k > 1:
        return f"Class in the top {rule.top_k}"
    return "Label that is on" if rule.multi_label else f"Predicted {rule.kind.noun}"


def on_classes(report: Report) -> str:
    """How many classes are clearly below the promise, and how many are too small to judge."""
    promise = report.guarantee
    if promise.proven:
        return "The proof covers every class."
    below = sum(each.below_promise for each in report.classes)
    count = {0: "No class is", 1: "One class is"}.get(below, f"{below:,} classes are")
    said = f"The promise covers all classes together. {count} clearly below it."
    needed = brittle_rows_needed(promise.recall, promise.confidence)
    few = sum(
        each.brittle_ratio > 0 and each.by_distinct_input.brittle_rows < needed
        for each in report.classes
        if not each.below_promise
    )
    if few:
        said += (
            f" A shortfall could go unseen in {few:,} {'class' if few == 1 else 'classes'} with "
            f"fewer than {needed:,} held-out brittle inputs."
        )
    return said


def _recall_by_class(report: Report) -> list[str]:
    """A paragraph and a table of the weakest classes, for a terminal."""
    if report.guarantee.proven:
        return []
    classes = weakest_first(report.classes)
    rows = [[class_heading(report), "Recall", "95% interval", "Brittle inputs", ""]]
    for each in classes[:_CLASSES_IN_SUMMARY]:
        inputs = each.by_distinct_input
        rows.append(
            [
                each.short_title(report.decision),
                f"{inputs.recall:.1%}",
                " to ".join(f"{end:.1%}" for end in inputs.recall_interval or ()),
                f"{inputs.brittle_rows:,}",
                "clearly below" * each.below_promise,
            ]
        )
    said = on_classes(report)
    if classes[_CLASSES_IN_SUMMARY:]:
        said += f" These are the {_CLASSES_IN_SUMMARY} weakest, and report.html has them all."
    return [*paragraphs([said]), aligned(rows)]


def _on_decision(report: Report) -> str:
    rule = report.decision
    described = rule.describe(report.class_names)
    said = "" if described is None else f" The prediction is {described}."
    if rule.flips:
        flips = (" to ".join(class_name(report, end) for end in flip) for flip in rule.flips)
        said += (
            f" Only a flip from {' or '.join(flips)} counts, so {report.exempt_rows:,} rows "
            "of other classes are not brittle."
        )
    return said


def _on_repeats(report: Report) -> str:
    if not report.repeated_rows:
        return ""
    distinct = report.by_distinct_input
    repeats = count_of(report.repeated_rows, "row repeats another", "rows repeat others")
    return (
        f" Those count every request, and {repeats}. Of "
        f"{distinct.brittle_rows:,} distinct brittle inputs, it flagged {distinct.recall:.1%}. The "
        "promise holds both ways."
    )


def on_coverage(report: Report) -> str:
    most = math.ceil(1000 * report.uncovered_ratio_interval[1]) / 1000  # A bound rounds up.
    if report.uncovered_ratio:
        alert = (
            f" GuardUncoveredRows fires at {_UNCOVERED_ALERT:.0%}, and a larger sample covers more."
        )
        return (
            "A row that this calibration does not cover, such as one with a category that it never "
            f"met, is always flagged. Expect that for {report.uncovered_ratio:.1%} of traffic like "
            f"this data, and for at most {most:.1%}."
        ) + alert * (report.uncovered_ratio > _UNCOVERED_ALERT)
    return (
        "A row that this calibration does not cover, such as one outside the bounds, is always "
        f"flagged. That was {report.uncovered_ratio:.1%} of this data, and should be at most "
        f"{most:.1%} of traffic like it."
    )


def scorer_table(report: Report, *, intervals: bool = False) -> list[list[str]]:
    """A heading, then a row for each scorer, on the held-out rows."""
    rows = [["Scorer", "False flags", "Kendall's tau", "AUROC", "AUPR", "Cost"]]
    for name, quality in report.scorers.items():
        tau = _figure(quality.kendall_tau)
        if intervals and quality.kendall_tau_interval is not None:
            tau += " ({:.3f} to {:.3f})".format(*quality.kendall_tau_interval)
        rows.append(
            [
                SCORER_NAMES[name] + (" (in use)" if name == report.scorer else ""),
                "undefined" if (rate := quality.false_positive_rate) is None else f"{rate:.1%}",
                tau,
                _figure(quality.auroc),
                _figure(quality.aupr),
                f"{quality.cost:.2f}x",
            ]
        )
    return rows


def on_scorers(report: Report) -> list[str]:
    found = []
    if report.scorer == "logit" and "pseudo" in report.scorers:
        found.append("The pseudo-margin did not beat the logit margin in cross-validation.")
    if report.scorer == "cascade":
        work = "gradients and a probe" if report.cascade_probes else "gradients"
        found.append(f"The cascade takes {work} for {report.gradient_ratio:.0%} of rows.")
        if (report.scorers["cascade"].cost or 0) > _OVER_BUDGET * report.budget:
            found.append(
                f"It was timed above its budget of {report.budget:g}x, as happens where a model is "
                "so small that the fixed cost of each call counts."
            )
    if report.why_no_gradients is not None:
        found.append(f"The gradient scorers were not tried: {report.why_no_gradients}.")
    better = better_scorer(report.scorer, report.scorers)
    if better and not is_weak(report.scorers[report.scorer]):  # Or the warning says it.
        found.append(better)
    return found


def on_proofs(report: Report) -> str:
    """The shares that are confirmed, proven and undecided, and why any proofs are missing."""
    return " ".join(filter(None, [str(report.proofs or ""), on_missing_proofs(report)]))


def on_proven_recall(report: Report) -> str:
    proofs = report.proofs
    if proofs is None or proofs.recall_against_any_attack is None:
        return ""
    low, high = proofs.recall_against_any_attack_interval
    return (
        f"On these rows, recall against any attack is at least "
        f"{proofs.recall_against_any_attack:.1%} (95% interval {low:.1%} to {high:.1%}). That "
        "counts each unflagged row that is not proven as a miss."
    )


def on_missing_proofs(report: Report) -> str:
    """Why the report has no proofs, or the bundle serves no adversarial examples."""
    verification = report.verification
    if verification is None:
        return ""
    said = []
    if verification.why_no_proofs is not None:
        said.append(f"No row can be proven robust, since {verification.why_no_proofs}.")
    elif report.proofs is None:
        said.append("No proofs were tried; --prove N tries them on N random rows.")
    if (why := verification.why_no_examples) is not None:
        reason = "for the same reason" if why == verification.why_no_proofs else f"since {why}"
        said.append(f"The bundle serves no adversarial examples, {reason}.")
    return " ".join(said)


def on_exact_margins(report: Report) -> str:
    others = (report.sampled_margin_rows or report.rows) - report.exact_margin_rows
    if not others:
        return "Every measured margin is exact, by branch and bound on the trees."
    return (
        f"{report.exact_margin_rows:,} margins are exact, by branch and bound on the trees. Its "
        f"budget ran out on the other {others:,}, whose margins are upper bounds."
    )


def on_evasion(report: Report) -> str:
    if report.guarantee.proven:
        return _PROVEN_EVASION
    if report.evasion is None:
        return "The flag is no defence against crafted inputs."
    rows, flipped, evaded = vars(report.evasion).values()
    outcome = (
        f"It got {evaded} of them through, with a wrong class and no flag."
        if evaded
        else "It got none through without a flag, though a stronger attacker might."
    )
    return (
        f"An attacker who knows the guard moved {rows} brittle rows by up to eps, and changed the "
        f"class of {flipped}. {outcome} The flag is no defence against crafted inputs."
    )


def on_margins(report: Report) -> list[str]:
    found = [_NO_GRADIENTS[report.gradients]] if report.gradients in _NO_GRADIENTS else []
    if operators := report.operators_without_derivative:
        found.insert(0, f"We have no useful derivative of {printable(', '.join(operators))}.")
    if report.exact_margin_rows or not report.has_margins:
        found = [on_exact_margins(report)] if report.has_margins else []
    if (clever := report.clever) is not None:
        found.append(
            f"CLEVER, an estimated lower bound, is typically {clever.median_ratio:.2f} times the "
            f"attack's margin on {clever.rows} rows, and ranks them with tau "
            f"{_figure(clever.kendall_tau)}. The attack beat it on {clever.above_attack_ratio:.0%} "
            f"of them, its radius capped {clever.capped_ratio:.0%}, and its Weibull fit was poor "
            f"on {clever.poor_fit_ratio:.0%}."
        )
    if (check := report.gradient_check) is not None and not check.beaten_rows:
        found.append(f"A gradient-free search beat the attack on none of {check.rows} rows.")
    notes = {
        "At {:,} rows the gradient is zero, so a search from other classes took over.": (
            report.flat_rows
        ),
        "No attack changed the class of {:,} rows at any distance that the threat model allows, "
        "so they are not brittle.": report.unbroken_rows,
        "No attack could search around {:,} rows. They were counted as brittle.": (
            report.not_found_rows
        ),
    }
    found += [note.format(count) for note, count in notes.items() if count]
    return found


def _figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3f}"
