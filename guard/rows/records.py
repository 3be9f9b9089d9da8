"""Records by name: which keys a table's model takes, and their cells as the model takes them."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np

from guard.bundle.input_map import InputMap
from guard.bundle.preprocessing import AS_THEY_ARE, Preprocessing
from guard.errors import quote
from guard.tensors import TEXT, Array, TensorSpec

_NUMBER = re.compile(r"[-+]?([0-9]{1,40}(\.[0-9]{0,40})?|\.[0-9]{1,40})([eE][-+]?[0-9]{1,3})?")
_TRUTHS = {"false": False, "true": True}
_MOST_NAMES, _LONGEST_NAME = 1000, 64  # To compare with a missing name, which takes time.


def as_text(cell: object) -> str:
    """A cell as text. A missing one is empty, and 7.0 is "7", since frames widen codes so."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def nearest_name(name: str, sent: Iterable[object], wanted: Collection[object]) -> str | None:
    """The `sent` name that is likeliest to be `name` misspelt, among those not `wanted`."""
    taken = set(wanted)
    spare = (n for n in islice(sent, _MOST_NAMES) if isinstance(n, str) and n not in taken)
    by_plain = {each.casefold(): each for each in spare if len(each) <= _LONGEST_NAME}
    close = difflib.get_close_matches(name.casefold(), by_plain, 1)
    return by_plain[close[0]] if close else None


def on_nearest(name: str, sent: Iterable[object], wanted: Collection[object]) -> str:
    """An aside for an error, which gives the `nearest_name` if there is one."""
    nearest = nearest_name(name, sent, wanted)
    return "" if nearest is None else f" (the nearest is {quote(nearest)})"


def missing_key(row: int, name: str, record: object, wanted: Collection[object]) -> str:
    nearest = on_nearest(name, record if isinstance(record, Mapping) else (), wanted)
    return (
        f"row {row} has no key {quote(name)}, which the model takes; check its spelling{nearest}, "
        "and give null or None for a missing value"
    )


class Spelling:
    """Spells a cell that comes as a number or a boolean as a text column's vocabulary does."""

    def __init__(self, known: Sequence[str]) -> None:
        self._known = known

    def __call__(self, cell: object) -> str:
        """The cell as text: 36 is "36", or else the only category of that value, such as "36.0"."""
        if isinstance(cell, str):
            return cell
        if (text := as_text(cell)) in self._texts or (meant := _meaning(text)) is None:
            return text
        spellings = self._by_meaning.get(meant, ())
        return spellings[0] if len(spellings) == 1 else text

    @cached_property
    def _texts(self) -> frozenset[str]:
        return frozenset(self._known)

    @cached_property
    def _by_meaning(self) -> dict[float | None, list[str]]:
        spellings: dict[float | None, list[str]] = {}
        for text in self._known:
            spellings.setdefault(_meaning(text), []).append(text)
        return spellings


@dataclass(frozen=True)
class Key:
    """A key of a record that holds one cell. `spelling` is for a column of text."""

    spec: TensorSpec
    spelling: Spelling | None

    def cells(self, sent: list[Any]) -> list[Any]:
        """Convert sent cells to Python values of the column's type, with None for a missing one.

        Raises `ValueError` for a cell that the column cannot hold.
        """
        return list(map(self._cell, sent))

    def array(self, sent: Array) -> Array:
        """Convert an array to the column's type. Raises `ValueError` or `OverflowError`."""
        dtype = self.spec.dtype
        with np.errstate(all="ignore"):
            if not (dtype.hasobject or sent.dtype.hasobject):
                converted = sent.astype(dtype)
                if dtype.kind == "f" or (converted == sent).all():
                    return converted
            values, places = np.unique(sent.ravel(), return_inverse=True)
            if values.dtype.kind == "f":  # With the digits that were meant.
                values = values.astype(str).astype(float)
            return np.array(self.cells(values.tolist()), dtype)[places].reshape(sent.shape)

    def _cell(self, cell: Any) -> Any:
        if cell is not None and not isinstance(cell, str | int | float):
            raise ValueError("expected one value in each row, got a list or an object")
        if self.spelling is not None:
            return self.spelling(cell)
        number = _meaning(cell) if isinstance(cell, str) else cell
        if number is None and cell:
            raise ValueError(f"expected a number, got the text {quote(cell)}")
        kind = self.spec.dtype.kind
        if kind == "f":
            return None if number is None else float(number)
        if number is None or number % 1 or (kind == "b" and number not in (0, 1)):
            wanted = "true or false" if kind == "b" else "a whole number"
            raise ValueError(
                f"expected {wanted} in each row, got a missing value or another number"
            )
        return bool(number) if kind == "b" else int(number)


class Records:
    """The two sets of names by which a table's rows may come: the model's inputs, and its columns.

    The model's own inputs are as the model takes them. Its columns are in the user's own units.
    """

    def __init__(self, spec: TensorSpec, input_map: InputMap, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self.parts = input_map.parts(spec)
        self.inputs = [part.name for part in self.parts]
        datatypes = [part.datatype for part in self.parts for _ in range(part.row_shape[0])]
        texts = input_map.texts or (None,) * len(datatypes)
        spellings = [
            Spelling(known or ()) if datatype == TEXT else None
            for datatype, known in zip(datatypes, texts, strict=True)
        ]
        self.own_keys: dict[str, Key] = {}  # The inputs that are one column each.
        start = 0
        for part in self.parts:
            if input_map.is_joined and part.row_shape == (1,):
                self.own_keys[part.name] = Key(part, spellings[start])
            start += part.row_shape[0]
        # Pixels in a table's columns have no one unit that a record could be known to be in.
        are_pixels = (preprocessing.white or 0) > AS_THEY_ARE or preprocessing.channels == "bgr"
        names = () if are_pixels else preprocessing.columns or ()
        self.columns = {
            name: Key(TensorSpec(name, "FP32" if datatype == "FP16" else datatype, (1,)), spelling)
            for name, datatype, spelling in zip(names, datatypes, spellings, strict=False)
        }
        self.has_other_names = bool(names) and set(names) != set(self.inputs)

    @classmethod
    def of(cls, spec: TensorSpec, input_map: InputMap, preprocessing: Preprocessing) -> Self | None:
        """The records of a model, or None if its rows are not a table's."""
        is_table = len(spec.row_shape) == 1 and (preprocessing.is_table or input_map.is_joined)
        return cls(spec, input_map, preprocessing) if is_table else None

    def are_columns(self, sent: Collection[str]) -> bool:
        """Whether these names are meant as the table's columns, and not as the model's inputs."""
        if not self.has_other_names:
            return False
        own = sum(name in sent for name in self.inputs)
        if own == len(self.inputs):  # One input may have the name of one of its columns.
            return own == 1 < len(sent) and self.inputs[0] in self.columns
        return sum(name in sent for name in self.columns) > own

    def as_inputs(self, columns: Sequence[Array]) -> dict[str, Array]:
        """The model's inputs, from an array [rows, 1] for each of the `columns`."""
        if self._preprocessing.normalises:
            columns = _converted(columns, self._preprocessing.prepare)
        waiting = iter(columns)
        return {
            part.name: _joined(part, [*islice(waiting, *part.row_shape)]) for part in self.parts
        }

    def as_columns(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """The inverse of `as_inputs`, by name."""
        columns = [column[:, None] for name in self.inputs for column in inputs[name].T]
        if (preprocessing := self._preprocessing).normalises:
            columns = _converted(
                columns, lambda tensor: preprocessing.as_stored(preprocessing.denormalise(tensor))
            )
        pairs = zip(self.columns.items(), columns, strict=True)
        return {name: array.astype(key.spec.dtype) for (name, key), array in pairs}


def _converted(columns: Sequence[Array], convert: Callable[[Array], Array]) -> list[Array]:
    """Each column of numbers as `convert` gives it, which takes whole rows. Text stays as it is."""
    numbers = [np.zeros(each.shape) if each.dtype.hasobject else each for each in columns]
    rows = convert(np.hstack(numbers, dtype=float))
    return [each if each.dtype.hasobject else rows[:, [n]] for n, each in enumerate(columns)]


def _joined(part: TensorSpec, columns: list[Array]) -> Array:
    joined = np.hstack(columns)
    if part.dtype.kind in "iub" and joined.dtype.kind == "f":  # Normalising has made them floats.
        return Key(part, None).array(joined)
    with np.errstate(over="ignore"):
        return joined.astype(part.dtype, copy=False)


def _meaning(text: str) -> float | None:
    """The number or the boolean that a text spells, if it does."""
    if not _NUMBER.fullmatch(text):
        return _TRUTHS.get(text.lower())
    return int(text) if text.lstrip("+-").isdigit() else float(text)
