"""A table model's imputers and encoders as one dense layer on the network's input.

A column's levels are its categories, and the missing value if it may have one. ONNX Runtime is
asked what each imputer and encoder gives at each level.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calibration.graph.encoder.columns import Form, Source
from calibration.graph.model import ImportedModel
from guard.bundle.columns import Column
from guard.tensors import Array
from guard.verification.networks.discrete import as_taken
from guard.verification.networks.network import Encoding


@dataclass(frozen=True)
class ColumnTensor:
    """A tensor of the preprocessing, in which each value depends on one column alone."""

    columns: Array  # The one on which each value of a tensor depends.
    is_number: Array  # Between its levels, the value is that column's own number, and not 0.


class Levels:
    """The levels of all of a table's columns, and the network's input `encoding` for them."""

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

    def probes(self, row: Array) -> Array:
        """Copies of the model's flat `row`, where number n has each column at its level n."""
        rows = np.tile(row, (self._rank.max(initial=0) + 1, 1))
        rows[self._rank, self.encoding.column] = self.encoding.value
        return rows

    def column_tensor(self, sources: Array) -> ColumnTensor | None:
        """Describe a traced tensor, or return None unless a dense layer can compute it.

        Each value must come from a category, mark a missing value, or be its column's number.
        """
        listed = self.encoding.listed
        if not all(
            isinstance(each, Source)
            and (listed[each.column] or each.marks_missing or each.form == Form.SAME)
            for each in sources.flat
        ):
            return None
        columns = np.reshape([each.column for each in sources.flat], sources.shape)
        return ColumnTensor(
            columns, np.array([not each.marks_missing for each in sources.flat], bool)
        )

    def weight(
        self, tensor: ColumnTensor, name: str, probed: Sequence[Mapping[str, Array]]
    ) -> Array:
        """The dense layer's weight [values, inputs] for the tensor `name`.

        A level at which the tensor is not finite is marked as unanswered in the encoding.
        """
        encoding, columns = self.encoding, tensor.columns.ravel()
        values = np.stack([run[name].ravel()[: len(columns)] for run in probed], dtype=np.float64)
        at_levels = np.where(columns[:, None] == encoding.column, values[self._rank].T, 0)
        finite = np.isfinite(at_levels)
        encoding.answered[~finite.all(axis=0)] = False
        numbers = (columns[:, None] == np.arange(len(encoding.listed))) & ~encoding.listed
        numbers &= tensor.is_number[:, None]
        return np.hstack([numbers, np.where(finite, at_levels, 0)])


def _levels(column: Column) -> list[float]:
    """A column's levels. A column of strings has one more, for any string that is not known."""
    named = (
        column.categories or () if column.vocabulary is None else range(len(column.vocabulary) + 1)
    )
    return [*named, *[np.nan] * (column.has_missing or column.missing_cost is not None)]
