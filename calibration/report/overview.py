"""A report's first screen, for a reader who knows neither the model nor the method."""

import re

from calibration.report.figures import Report
from calibration.report.threats import is_by_column
from calibration.report.units import Unit
from guard.bundle.preprocessing import WHITE

_MOST = 0.5
_UNSEEN_LEVELS = 2.001
_REVIEWABLE_SHARE = 0.1


def noun(report: Report) -> str:
    """The report's word for one row: "image" or "input"."""
    return "image" if report.everyday_changes else "input"


def model_name(report: Report) -> str:
    """The model's name without a Hub model's commit, which the page gives further down."""
    return re.sub(r"^(hf:.*)@.*", r"\1", report.model.name or "")


def flags_most(report: Report) -> bool:
    return report.per_thousand_requests.flags > 1000 * _MOST


def headline(report: Report) -> str:
    flags, inputs = report.per_thousand_requests.flags, f"{noun(report)}s"
    if flags_most(report):
        return on_most_flagged(report)
    few = f"{flags / 10:.0f} in 100" if flags >= 50 else f"{flags} in 1,000"
    return (
        f"{'About ' + few if flags else 'Fewer than 1 in 1,000'} {inputs} would be flagged for "
        f"review, among them {int(100 * report.recall)}% of those with a brittle decision."
    )


def on_most_flagged(report: Report) -> str:
    """Advice to give --flag-share if over half of the traffic is flagged, or else nothing."""
    if not flags_most(report):
        return ""
    remedy = "a smaller --flag-share" if report.settings["flag_share"] else "--flag-share"
    return (
        f"The flag would mark most of the traffic: {report.per_thousand_requests.flags / 10:.0f} "
        f"in 100 {noun(report)}s. To review fewer, calibrate with {remedy}, such as "
        f"{_REVIEWABLE_SHARE}."
    )


def meaning(report: Report) -> str:
    """What brittle means for this model and this data."""
    return (
        f"A decision is brittle if a small change to the {noun(report)} can make the model decide "
        f"otherwise. Here, small means that {_limit(report)}. A brittle decision need not be "
        "wrong, but it is a close call."
    )


def _limit(report: Report) -> str:
    if is_by_column(report.threat_model):
        return 'each column keeps to the tolerance that "What was measured" lists'
    size = Unit.of(report.eps).text(report.eps)
    if report.norm != "linf":
        total = "add up to" if report.norm == "l1" else "have a root sum of squares of"
        return f"the changes of all its values {total} at most {size}{_in_units(report)}"
    if report.everyday_changes and report.eps < 1:
        levels = report.eps * WHITE
        unseen = ", which is too little to see" if levels <= _UNSEEN_LEVELS else ""
        return f"no pixel moves by more than {levels:.3g} on its scale from 0 to {WHITE}{unseen}"
    return f"no value moves by more than {size}{_in_units(report)}"


def _in_units(report: Report) -> str:
    return "" if report.everyday_changes else ', in the units that "What was measured" lists'


def on_everyday_changes(report: Report) -> str:
    """A summary of all everyday changes together, or nothing if the rows are not images."""
    changes = report.everyday_changes
    if not changes:
        return ""
    low, high = (pick(each.flipped_ratio for each in changes) for pick in (min, max))
    said = "Everyday changes, such as saving an image as JPEG, flip "
    if not (flips := sum(each.flipped_rows for each in changes)):
        return f"{said}none of the {changes[0].rows:,} decisions that were tried."
    caught = sum(each.flipped_rows * (each.caught_ratio or 0) for each in changes)
    softmax = sum(each.flipped_rows * (each.softmax_caught_ratio or 0) for each in changes)
    return (
        f"{said}{low:.1%} to {high:.1%} of decisions. The flag catches {caught / flips:.0%} of "
        f"those flips, and a softmax threshold that flags as many images catches "
        f"{softmax / flips:.0%}."
    )
