"""The front of a table's model, in which each value depends on one column alone.

Imputers and encoders are not interpreted. ONNX Runtime is asked what they give at each level of the
column, and that becomes a dense layer on the network's input.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from calibration.graph.model import ImportedModel
from calibration.graph.ops.registry import Node
from calibration.graph.to_layers.rules import UnboundedError
from guard.bundle.columns import Column
from guard.tensors import Array
from guard.verification.networks.encoding import Encoding
from guard.verification.networks.jumps import as_taken

_ML = "ai.onnx.ml."
LOOKUPS = (
    *("Cast", "Where", "Equal", "Less", "Greater", "Min", "Not", "And", "Or", "IsNaN"),
    *(_ML + name for name in ("Imputer", "OneHotEncoder", "LabelEncoder", "CategoryMapper")),
)
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)


@dataclass(frozen=True)
class Cells:
    columns: Array  # The one on which each value of a tensor depends.


class Levels:
    def __init__(self, imported: ImportedModel) -> None:
        preprocessing = imported.preprocessing
        features = imported.sample.shape[1]
        table = preprocessing.table or ()
        each = [_levels(column) for column in table]
        column = np.repeat(np.arange(len(table)), [len(values) for values in each])
        data = np.array([value for values in each for value in values])
        value = as_taken(preprocessing, column, data, imported.spec.input.dtype) if table else data
        listed = np.zeros(features, bool)
        listed[: len(table)] = [column.categories is not None for column in table]
        self.encoding = Encoding(listed, column, value, np.ones(len(column), bool))
        self._rank = np.arange(len(column)) - column.searchsorted(column)
        self._whole = np.array(
            [column.integer and not preprocessing.normalises for column in table]
        )

    def probes(self, row: Array) -> Array:
        """Copies of the model's flat `row`, where number n has each column at its level n."""
        rows = np.tile(row, (self._rank.max(initial=0) + 1, 1))
        rows[self._rank, self.encoding.column] = self.encoding.value
        return rows

    def look_up(
        self, operator: str, node: Node, inputs: Sequence[Cells], shape: tuple[int, ...]
    ) -> Cells:
        """A column that is not listed must keep its number."""
        columns = inputs[0].columns
        if operator in (_ML + "OneHotEncoder", "Gather"):
            columns = columns.reshape(*columns.shape, *[1] * (len(shape) - columns.ndim))
        columns = np.broadcast_to(columns, shape)
        if any((each.columns != columns).any() for each in inputs[1:]):
            raise UnboundedError("on several columns at once")
        keeps = self.encoding.listed[columns]
        if operator == "Cast":
            keeps |= node.get("to") in _FLOATS
            keeps |= self._whole[columns] & (node.get("to") in _INTEGERS)
        elif operator == _ML + "Imputer":
            keeps |= np.isnan(node.get("replaced_value_float", 0.0))
        if not keeps.all():
            raise UnboundedError("on a column that has no categories")
        return Cells(columns)

    def weight(self, cells: Cells, name: str, probed: Sequence[Mapping[str, Array]]) -> Array:
        """[values, inputs] for the tensor `name`. A level at which it has a gap is unanswered."""
        encoding, columns = self.encoding, cells.columns.ravel()
        values = np.stack([run[name].ravel()[: len(columns)] for run in probed], dtype=np.float64)
        at_levels = np.where(columns[:, None] == encoding.column, values[self._rank].T, 0)
        finite = np.isfinite(at_levels)
        encoding.answered[~finite.all(axis=0)] = False
        numbers = (columns[:, None] == np.arange(len(encoding.listed))) & ~encoding.listed
        return np.hstack([numbers, np.where(finite, at_levels, 0)])


def _levels(column: Column) -> list[float]:
    """A text's last code is for any that the guard does not know."""
    named = column.categories or () if column.texts is None else range(len(column.texts) + 1)
    return [*named, *[np.nan] * (column.gaps or column.missing_cost is not None)]
