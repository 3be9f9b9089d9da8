"""What every reader is told, and what it gives back."""

import csv
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from typing import Any, Self, TypeAlias

import numpy as np

from calibration.data.since import first_day
from calibration.data.stored import StoredRows
from guard.bundle.columns import encode_texts
from guard.bundle.framing import Framing
from guard.bundle.preprocessing import Preprocessing
from guard.capture.layout import Header
from guard.errors import GuardError
from guard.tensors import Array

Size: TypeAlias = int | Sequence[int] | None

Texts: TypeAlias = tuple[tuple[str, ...] | None, ...]  # For each feature: None if it is numbers.

_MAX_SIDE = 8192
# Control characters, line breaks, overrides of the writing direction, and bytes that were no text.
_NO_TEXT = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Reading:
    label_column: str | None = None
    id_column: str | None = None
    drop_columns: tuple[str, ...] = ()
    framing: Framing | None = None
    # What the model takes, as far as that is known.
    row_shape: tuple[int | None, ...] | None = None
    columns: tuple[str, ...] | None = None
    texts: Texts = ()  # Those that have their codes already.
    gaps: bool = False  # A number may be missing.
    in_float64: bool = False  # A table's numbers keep all their digits.
    decimal: str | None = None
    since: date | None = None  # A capture's first day.
    # An earlier calibration's, which count only where the table has them.
    usual_label_column: str | None = None
    usual_id_column: str | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """A reading from the settings of `calibration.config.DataSettings`, by name."""
        label, identity = options.get("label_column"), options.get("id_column")
        since = options.get("since")
        return cls(
            None if label is None else str(label),
            None if identity is None else str(identity),
            names_in(options.get("drop_columns")),
            _framing(options.get("resize"), options.get("crop")),
            columns=names_in(options.get("columns")) or None,
            decimal=options.get("decimal"),
            since=None if since is None else first_day(since, datetime.now(UTC)),
        )

    def for_bundle(self, calibrated: Preprocessing) -> Self:
        """The reading of a bundle's calibration, wherever the user asked for nothing else."""
        return replace(
            self,
            framing=self.framing or calibrated.framing,
            row_shape=calibrated.row_shape,
            columns=self.columns or calibrated.columns,
            texts=tuple(column.texts for column in calibrated.table or ()),
            gaps=calibrated.table is not None,
            in_float64=calibrated.origin is not None,
        )

    @property
    def features(self) -> int | None:
        if self.row_shape is None or None in self.row_shape:
            return None
        return math.prod(size or 1 for size in self.row_shape)


@dataclass(frozen=True)
class LeftOut:
    """Rows of a capture that were sampled along with the others, and cannot be used."""

    uncovered: int = 0
    unreadable: int = 0  # Damaged, or from before a change of the input's shape.


@dataclass(frozen=True)
class Source:
    x: StoredRows
    labels: Array | None = None  # Numbers or text, not yet checked.
    ids: Array | None = None  # Text: each row's file name, or its id in a table.
    columns: tuple[str, ...] | None = None
    framing: Framing | None = None
    capture: Header | None = None
    is_table: bool = False
    left_out: LeftOut = LeftOut()
    texts: Texts = ()  # Those of the reading, and then any others that the rows have.
    warnings: tuple[str, ...] = ()


def as_name(text: object) -> str:
    """A user's name for something, unchanged but for what could drive a terminal."""
    return _NO_TEXT.sub("?", str(text))


def split_names(text: str) -> list[str]:
    """The names between commas. One that holds a comma goes in double quotes."""
    cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    return [name.strip() for name in cells]


def coded(cells: Sequence[str], known: tuple[str, ...]) -> tuple[Array, tuple[str, ...]]:
    """Each cell's place among the texts, which are the `known` ones and then the others."""
    texts = (*known, *sorted(set(cells) - {"", *known}))
    return encode_texts(cells, texts), texts


def names_in(given: Iterable[object] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else () if given is None else tuple(map(str, given))


def _framing(resize: Size, crop: Size) -> Framing | None:
    sizes = [None if size is None else tuple(np.ravel(size).tolist()) for size in (resize, crop)]
    for flag, size in zip(("--resize", "--crop"), sizes, strict=True):
        if size is not None and not (
            len(size) in (1, 2) and all(isinstance(n, int) and 0 < n <= _MAX_SIDE for n in size)
        ):
            raise GuardError(f"{flag} is {list(size)}; give N or HEIGHTxWIDTH, up to {_MAX_SIDE}")
    resized, cropped = sizes
    return Framing(resized, cropped and (cropped[0], cropped[-1])) if any(sizes) else None
