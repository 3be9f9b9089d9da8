"""From --since to the first day of a capture that is read."""

import contextlib
import re
from datetime import UTC, date, datetime, timedelta
from typing import TypeAlias

from guard.errors import GuardError, quote

Since: TypeAlias = str | date | timedelta

_SPAN = re.compile(r"([0-9]{1,4}) ?(h|hours?|d|days?|w|weeks?)", re.IGNORECASE)
_UNITS = {"h": timedelta(hours=1), "d": timedelta(days=1), "w": timedelta(weeks=1)}
_YEAR_FIRST = re.compile(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})")


def first_day(since: Since, now: datetime) -> date:
    """A capture keeps whole UTC days, so it is the one in which that moment lies."""
    moment = _parsed(since.strip()) if isinstance(since, str) else since
    if isinstance(moment, timedelta):
        moment = now - moment
    if isinstance(moment, datetime):
        return (moment if moment.tzinfo is None else moment.astimezone(UTC)).date()
    if isinstance(moment, date):
        return moment
    raise GuardError(
        f"--since is {quote(since)}; give a span such as 7d, 36h or 2w, or a date with the year "
        f"first, such as {now:%Y-%m-%d}"
    )


def _parsed(text: str) -> date | timedelta | None:
    if span := _SPAN.fullmatch(text):
        return int(span[1]) * _UNITS[span[2][0].lower()]
    with contextlib.suppress(ValueError):
        if day := _YEAR_FIRST.fullmatch(text):
            return date(*map(int, day.groups()))
        return datetime.fromisoformat(text)
    return None
