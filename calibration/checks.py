"""Checks on the data that can be a false alarm. Each stops the run, unless --accept names it."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from guard.errors import GuardError

# What each check has found when it stops a run. Reports quote these, so they hold no data.
CHECKS = {
    "accuracy": "the accuracy is near chance",
    "channels": "the other order of the colour channels is clearly more accurate",
    "class-order": "the class folders may be in another order than the model's classes",
    "column-order": "the labels, or the trees' thresholds, fit the columns in another order",
    "derived": "a column is the sum, difference, product or ratio of two others, and moves apart",
    "eps-units": "eps looks like pixel levels, and the images are in other units",
    "lost-report": "an older bundle gives the settings, and its gates are lost with its report",
    "normalisation": "another normalisation is clearly more accurate",
    "one-class": "nearly every row gets the same class",
    "only-flagged": "the data holds only inputs that a server flagged",
    "other-images": "the folder has images in a format that is not read",
    "pixel-range": "the model declares another range of pixels than it is given",
    "sorted": "--limit takes the first rows of data that looks sorted by class",
    "ties": "the classes tie on every row",
    "totals": "a row looks like a summary, and is not the total of the others",
    "unknown-texts": "the model does not know a column's texts",
}


class Alarm(NamedTuple):
    """A check that has failed."""

    check: str  # One of `CHECKS`.
    message: str  # The cause and the remedy, as in an error.


def enforce(alarms: Iterable[Alarm | None], accept: Collection[str]) -> tuple[str, ...]:
    """Stop at the first alarm that `accept` does not name. Return the checks that were accepted."""
    accepted = []
    for check, message in filter(None, alarms):
        if check not in accept:
            raise GuardError(f"{message} (if the data is right as it is, give --accept {check})")
        accepted.append(check)
    return tuple(dict.fromkeys(accepted))
