"""The ONNX graph of a native model: an input for each column, its categories, and its outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from calibration.graph.analysis import ML, Graph
from calibration.graph.lower import write_label
from calibration.graph.original import Answers
from calibration.graph.writer import NodeWriter
from guard.detection.verdicts import PREFIX
from guard.errors import GuardError, quote
from guard.tensors import Array

if TYPE_CHECKING:  # A run on an ONNX file imports this module too, and needs no pandas.
    import pandas as pd

OPSETS = {"": 17, ML: 4}  # From 4 on, LabelEncoder can look NaN up.
_IR_VERSION = 8
_UNNAMED = "input"
_OUTPUTS = ("label", "probabilities")

# What turns a model's sums into probabilities. With "labels", each sum is a label of its own.
Link: TypeAlias = Literal["sigmoid", "softmax", "one_vs_rest", "labels", "votes"]
Rows: TypeAlias = "pd.DataFrame | Array"  # As the library takes them: an array if it has no names.


@dataclass(frozen=True)
class Column:
    """One column of a tensor [rows, width]."""

    tensor: str
    place: int = 0
    width: int = 1
    imputed: tuple[Any, Any] | None = None  # A value, which may be NaN, and what replaces it.


@dataclass(frozen=True)
class NativeModel:
    """A library's model as ONNX, with the library's own `predict` for the parity check."""

    library: str
    proto: onnx.ModelProto
    predict: Callable[[Sequence[Array]], Answers]  # From an array for each of the graph's inputs.
    columns: tuple[str, ...]  # Empty if the model has no names.
    closed: frozenset[int]  # The columns in which the library fails on an unknown category.
    codes: Mapping[int, frozenset[int]]  # Those that hold codes, with the ones that trees test.
    warnings: tuple[str, ...]


@dataclass
class _Notes:
    """What is learned of the model's inputs while its graph is written."""

    closed: set[Column] = field(default_factory=set)
    codes: dict[Column, frozenset[int]] = field(default_factory=dict)
    categoricals: dict[str, pd.Index] = field(default_factory=dict)  # A booster's, by input.
    warnings: list[str] = field(default_factory=list)


class TableWriter(NodeWriter):
    """Writes a table model's graph. An input holds numbers, unless it is looked up as strings.

    With `names`, each column is an input [rows, 1]. Without, there is one input [rows, count].
    """

    def __init__(self, names: Sequence[str] | None, count: int, dtype: type[np.floating]) -> None:
        empty = ir.Graph([], [], nodes=[], opset_imports=dict(OPSETS), name="model")
        super().__init__(Graph(ir.Model(empty, ir_version=_IR_VERSION)), f"{PREFIX}native/")
        self.dtype, self.notes = dtype, _Notes()
        self.kind = ir.DataType.from_numpy(np.dtype(dtype))
        self._is_named = names is not None
        if names is None:
            self.input(_UNNAMED, self.kind, ["N", count])
            self.columns = columns_of(_UNNAMED, count)
        elif len(set(names) - {""}) == count:
            self.columns = [Column(self.input(name, self.kind, ["N", 1])) for name in names]
        else:
            raise GuardError(
                f"the model takes {count} columns, and they are named {quote(list(names))}; give "
                "each a name of its own"
            )

    def constant(self, values: Any) -> ir.TensorProtocol:
        """A constant tensor in the type that the model computes in."""
        return ir.tensor(np.array(values, self.dtype))

    def numbers(self, columns: Sequence[Column]) -> str:
        """The columns side by side, [rows, columns], with their imputed values filled in."""
        parts = []
        for is_imputed, run in groupby(columns, lambda column: column.imputed is not None):
            some = list(run)
            parts += [self._filled(some)] if is_imputed else self._taken(some)
        return self._joined(parts)

    def look_up(
        self, column: Column, levels: Sequence[Any], missing: float | None, other: float
    ) -> str:
        """Write a value's index among `levels`, or else `missing` or `other`, as float32 [rows, 1].

        Without `missing`, the model has no answer for a missing value.
        """
        import pandas as pd

        places = {level: float(place) for place, level in enumerate(levels)}
        if any(isinstance(level, str) for level in levels):
            source, keys = self._as_text(column), "keys_strings"
            places = {str(level): place for level, place in places.items()}
            places = places if missing is None else {"": missing} | places
            if column.imputed is not None:
                old, new = column.imputed
                places["" if pd.isna(old) else str(old)] = places.get(str(new), other)
        else:
            source, keys = self.as_float(self.numbers([column])), "keys_floats"
            places = {float(np.float32(level)): place for level, place in places.items()}
            if len(places) < len(levels):
                raise GuardError(
                    f"the column {quote(column.tensor)} has categories that float32 cannot tell "
                    "apart; train the model with them as text"
                )
            places |= {} if missing is None else {np.nan: missing}
        table = {keys: list(places), "values_floats": list(map(float, places.values()))}
        attributes = table | {"default_float": float(other)}
        return self.node("LabelEncoder", [source], attributes, domain=ML)[0]

    def coded(self, column: Column, levels: pd.Index) -> Column:
        """Write a category's code, as a pandas column of these `levels` has it.

        A category that training never had is therefore missing.
        """
        codes = self.look_up(column, levels.tolist(), np.nan, np.nan)
        return Column(self.op("Cast", codes, to=self.kind))

    def classify(self, sums: str, link: Link, classes: Sequence[Any]) -> tuple[str, str]:
        """Write the label and the probabilities. For "sigmoid", `sums` is the logit of class 1."""
        if link == "sigmoid":
            sums = self.op("Concat", self.op("Neg", sums), sums, axis=1)
        scores = sums
        if link != "votes":
            scores = (
                self.op("Softmax", sums, axis=1) if link == "softmax" else self.op("Sigmoid", sums)
            )
        if link == "labels":
            is_set = self.op("Greater", sums, np.array(0.0))
            return self.op("Cast", is_set, to=ir.DataType.INT64), scores
        return write_label(self, class_labels(classes), sums), scores

    def finish(
        self,
        library: str,
        outputs: tuple[str, str],
        classes: Sequence[Any],
        predict: Callable[[Rows], Answers],
        keeps_inputs: bool = True,
    ) -> NativeModel:
        """Declare the label and the scores in `outputs`, and return the finished model.

        Without `keeps_inputs`, the inputs that nothing reads are left out.
        """
        inputs = self.graph.model.graph.inputs
        inputs[:] = [each for each in inputs if keeps_inputs or each.uses()]
        names = self.graph.inputs
        is_text = isinstance(class_labels(classes)[0], str)
        label, scores = (name + "_" * (name in self.graph.values) for name in _OUTPUTS)
        kind = ir.DataType.STRING if is_text else ir.DataType.INT64
        self.declare(self.op("Identity", outputs[0]), label, kind)
        self.output(outputs[1], scores)
        columns = [each for each in self.columns if each.tensor in names]
        categoricals, is_named = self.notes.categoricals, self._is_named

        def on_inputs(arrays: Sequence[Array]) -> Answers:
            if not is_named:
                return predict(arrays[0])
            import pandas as pd

            cells = zip(names, arrays, strict=True)
            return predict(pd.DataFrame({n: _series(a, categoricals.get(n)) for n, a in cells}))

        return NativeModel(
            library,
            self.graph.proto(),
            on_inputs,
            tuple(names) if is_named else (),
            frozenset(n for n, each in enumerate(columns) if each in self.notes.closed),
            {n: self.notes.codes[c] for n, c in enumerate(columns) if c in self.notes.codes},
            tuple(self.notes.warnings),
        )

    def _taken(self, columns: Sequence[Column]) -> list[str]:
        """One tensor for each run of columns that come from the same one."""
        parts = []
        for name, run in groupby(columns, lambda column: column.tensor):
            some = list(run)
            places = [each.place for each in some]
            is_whole = places == list(range(some[0].width))
            parts.append(name if is_whole else self.op("Gather", name, np.array(places), axis=1))
        return parts

    def _joined(self, parts: Sequence[str]) -> str:
        return self.op("Concat", *parts, axis=1) if parts[1:] else parts[0]

    def _filled(self, columns: Sequence[Column]) -> str:
        x = self._joined(self._taken(columns))
        old, new = np.array([each.imputed for each in columns], float).T
        is_replaced = self.op("IsNaN", x)
        if not np.isnan(old).all():
            is_replaced = self.op("And", is_replaced, ir.tensor(np.isnan(old)))
            is_replaced = self.op("Or", is_replaced, self.op("Equal", x, self.constant(old)))
        return self.op("Where", is_replaced, self.constant(new), x)

    def _as_text(self, column: Column) -> str:
        value = self.graph.values[column.tensor]
        if not self._is_named or not value.is_graph_input():
            raise GuardError(
                "the model has categories of text in a column without a name; fit it on a "
                "DataFrame, with each encoder on the frame's own columns"
            )
        value.dtype = ir.DataType.STRING
        return column.tensor


def columns_of(tensor: str, width: int) -> list[Column]:
    return [Column(tensor, place, width) for place in range(width)]


def class_labels(classes: Sequence[Any]) -> list[int] | list[str]:
    """A model's classes as its label output gives them: whole numbers, or else texts."""
    if all(not isinstance(each, str) and each == int(each) for each in classes):
        return list(map(int, classes))
    return list(map(str, classes))


def _series(values: Array, levels: pd.Index | None) -> Any:
    """An input [rows, 1] as the column of a frame. An empty text is missing."""
    import pandas as pd

    cells = values[:, 0]
    if levels is not None:
        known = levels.astype(str) if cells.dtype.hasobject else levels.astype(np.float32)
        wanted = pd.Index(cells, dtype=known.dtype)
        return pd.Categorical.from_codes(known.get_indexer(wanted), categories=levels)
    if cells.dtype.hasobject:
        return pd.Series(np.where(cells == "", np.array(np.nan, object), cells), dtype=object)
    return cells
