"""Numbers as people type them, on the command line or in a request."""

import math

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
