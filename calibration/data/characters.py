"""From a text file's bytes to its characters."""

import io
import math
from pathlib import Path

import charset_normalizer

from guard.errors import GuardError, one_line, quote

MAX_TEXT_BYTES = 1 << 30
_WINDOWS = "cp1252"  # What Excel saves in western Europe and the Americas.
_ENCODINGS = ["utf_8", "utf_16", _WINDOWS]


def read_characters(path: Path, encoding: str | None = None) -> tuple[str, str | None]:
    """The text with \\n for line ends, and its encoding if that is a guess."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise GuardError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 30} GiB; save a sample, or Parquet"
        )
    if encoding is not None:
        try:
            return path.read_text(encoding).removeprefix("\ufeff"), None
        except (LookupError, ValueError) as error:
            raise GuardError(
                f"cannot read {path} with --encoding {quote(encoding)} ({one_line(error)}); give "
                "the one that it was saved in, such as cp1250 or shift_jis"
            ) from error
    # Names and numbers are no prose, so the order of the encodings decides, and not how they look.
    readings = charset_normalizer.from_bytes(
        path.read_bytes(), threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    first = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if first is None or "\0" in str(first):
        raise GuardError(
            f"{path} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark; "
            "name its encoding with --encoding, or save it as CSV in UTF-8"
        )
    text = io.StringIO(str(first), newline=None).read()
    return text, _WINDOWS if first.encoding == _WINDOWS else None
