"""Numbers as people type them, on the command line, in a request or in Python."""

import math
from contextlib import suppress

from guard.errors import GuardError, quote

_MAX_LENGTH = 100


def parse_number(text: str) -> float | None:
    """Parse a finite decimal, or a fraction such as 0.25/255. None for anything else."""
    if len(text) > _MAX_LENGTH:
        return None
    top, slash, bottom = text.partition("/")
    try:
        value = float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        return None
    return value if math.isfinite(value) else None


def as_eps(value: float | str) -> float:
    """The eps that a Python caller gave: a finite number, or a string as a request may hold."""
    eps = None
    if isinstance(value, str):
        eps = parse_number(value)
    elif not isinstance(value, bool):
        with suppress(TypeError, ValueError, OverflowError):
            eps = float(value)
    if eps is None or not math.isfinite(eps):
        raise GuardError(f"eps is {quote(value)}; give a number, or a string such as '4/255'")
    return eps
