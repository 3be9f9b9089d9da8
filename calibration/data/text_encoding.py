"""Finding a text file's encoding, and reading the file in it.

UTF-8, UTF-16 with a byte-order mark and Windows-1252 are tried in that order, unless --encoding
names another.
"""

from pathlib import Path
from typing import NamedTuple, TextIO

from guard.errors import GuardError, one_line, quote

MAX_TEXT_BYTES = 1 << 30  # Of a file that is read into memory whole.
_WINDOWS = "cp1252"  # What Excel saves in western Europe and the Americas.
# Names and numbers are no prose, so the order of the encodings decides, and not how they look.
_ENCODINGS = ("utf_8", "utf_16", _WINDOWS)
_CHARACTERS_AT_ONCE = 1 << 20


class Characters(NamedTuple):
    """A text file, with an encoding in which all of it can be decoded."""

    path: Path
    encoding: str
    is_guess: bool  # The file is not Unicode, and nobody has named an encoding.

    def open(self) -> TextIO:
        """Open the file past any byte-order mark, with universal newlines."""
        file = self.path.open(encoding=self.encoding)
        if file.read(1) != "\ufeff":
            file.seek(0)
        return file


def find_encoding(path: Path, named: str | None = None) -> Characters:
    """The file with the encoding that the user `named`, or the first usual one that fits it."""
    for encoding in _ENCODINGS if named is None else (named,):
        try:
            with path.open(encoding=encoding, newline="") as file:
                pieces = iter(lambda: file.read(_CHARACTERS_AT_ONCE), "")
                if not any(named is None and "\0" in piece for piece in pieces):
                    return Characters(path, encoding, named is None and encoding == _WINDOWS)
        except (LookupError, ValueError) as error:
            if named is not None:
                raise GuardError(
                    f"cannot read {path} with --encoding {quote(named)} ({one_line(error)}); give "
                    "the one that it was saved in, such as cp1250 or shift_jis"
                ) from error
    raise GuardError(
        f"{path} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark; "
        "name its encoding with --encoding, or save it as CSV in UTF-8"
    )


def check_size(path: Path) -> None:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise GuardError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 30} GiB; save a sample, or Parquet"
        )


def read_characters(path: Path, encoding: str | None = None) -> tuple[str, str | None]:
    """A file's whole text with universal newlines, and its encoding if that is only a guess."""
    check_size(path)
    characters = find_encoding(path, encoding)
    with characters.open() as file:
        return file.read(), characters.encoding if characters.is_guess else None
