"""Reading a core with trees in it as a `Forest`, or saying why it has no proofs.

Before the trees may come scalers, imputers, encoders and whatever else works on one feature at a
time, if each number reaches them in order. That rules out PCA and KBinsDiscretizer.

After them may come sums and averages, a sigmoid or a softmax, hard and soft voting, and any
monotone calibration, such as Platt's or an isotonic one. More trees may not, nor another kind of
model beside them, nor a map that is not monotone in each sum of leaves. For more than two classes,
that rules out stacking, and calibrations that are averaged over folds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from calibration.graph.analysis import Tensors, names
from calibration.graph.encoder.columns import Form, Mixed, Source, columns_of, trace_sources
from calibration.graph.ensemble import LEAF, read_ensemble
from calibration.graph.model import ImportedModel
from calibration.graph.to_forest.nodes import Nodes, build_forest
from calibration.graph.to_forest.splits import (
    Partition,
    Tests,
    partition_categories,
    partition_line,
)
from calibration.graph.to_forest.tail import read_tail
from guard.backends.onnx_runtime import OnnxGraph
from guard.errors import quote
from guard.tensors import Array
from guard.verification.outcome import UnsupportedError
from guard.verification.trees.forest import Forest

_ROWS_PER_RUN = 4096


def read_trees(imported: ImportedModel) -> Forest:
    """Read the model's trees for proofs. Raises `UnsupportedError` with the reason if it cannot."""
    core = imported.core
    operators = [node for node in core.computing() if node.op_type.startswith("TreeEnsemble")]
    tensors = [names(node.inputs)[0] for node in operators]
    before = core.computing(tensors)
    if not set(operators).isdisjoint(before):
        raise UnsupportedError("some trees read what others give")
    rows = imported.sample[:1].repeat(imported.spec.fixed_batch or 1, axis=0)
    feed = {imported.spec.input.name: imported.tensor(rows)}
    real = core.tracer(feed, before)(feed)
    ensembles = [read_ensemble(n, real[t].dtype) for n, t in zip(operators, tensors, strict=True)]
    inputs = _TreeInputs.of(imported, trace_sources(imported, before, real), tensors, real)
    tail = read_tail(imported, operators, ensembles)
    nodes = Nodes.joined(tail.ensembles, [real[name].shape[-1] for name in tensors])

    splits = np.flatnonzero(nodes.mode != LEAF)
    feature = np.array([each.column for each in inputs.sources])[nodes.column[splits]]
    partitions = {}
    for place in np.unique(feature).tolist():
        own = splits[feature == place]
        parts = (nodes.column, nodes.mode, nodes.threshold, nodes.missing_is_true)
        distinct, test = np.unique([part[own] for part in parts], axis=1, return_inverse=True)
        column, mode, threshold, missing_is_true = distinct
        tests = Tests(column.astype(int), mode.astype(int), threshold, missing_is_true > 0)
        partitions[place] = (inputs.partition(place, tests), own, test.ravel())
    table = imported.preprocessing.table or ()
    takes_missing = any(column.has_missing or column.missing_cost is not None for column in table)
    return build_forest(nodes, partitions, tail, takes_missing, imported.spec.decision)


@dataclass(frozen=True)
class _TreeInputs:
    """The inputs of all ensembles, side by side."""

    imported: ImportedModel
    run: Callable[[Array], Array]
    sources: list[Source]

    @classmethod
    def of(
        cls, imported: ImportedModel, traced: Tensors, tensors: list[str], real: Tensors
    ) -> "_TreeInputs":
        found = np.hstack([traced.get(name, real[name]) for name in tensors])[0].tolist()
        for mixed in (each for each in found if isinstance(each, Mixed)):
            raise UnsupportedError(f"the operator {mixed.operator} mixes features before the trees")
        own = imported.spec.input.name
        graph = None
        if computed := [name for name in tensors if name != own]:  # With the served arithmetic.
            content, batch = imported.graph.content(computed), imported.spec.fixed_batch
            graph = OnnxGraph(content, fixed_batch=batch, threads=1)

        def run(batch: Array) -> Array:
            values = {own: batch} | ({} if graph is None else graph.run(batch))
            return np.hstack([values[name] for name in tensors])

        constant = Source(0, Form.CONSTANT)  # Any column will do.
        return cls(imported, run, [s if isinstance(s, Source) else constant for s in found])

    def partition(self, place: int, tests: Tests) -> Partition:
        """Cut the feature at `place` into cells, within which none of its `tests` changes."""
        imported = self.imported
        column = columns_of(imported)[place]
        name = quote(imported.preprocessing.feature_name(place))
        read = partial(self._read, place)
        if column.categories is not None:
            rows = np.tile(imported.sample[:1], (len(column.categories), 1))
            rows[:, place] = column.categories
            return partition_categories(tests, read, imported.tensor(rows)[:, place])
        sources = [self.sources[number] for number in set(tests.column.tolist())]
        if any(each.form == Form.ANY for each in sources):
            raise UnsupportedError(
                f"the feature {name} reaches the trees neither in order nor as categories"
            )
        if column.integer and imported.preprocessing.normalises:
            raise UnsupportedError(f"--mean and --std apply to the whole numbers in {name}")
        is_whole = column.integer or imported.level is not None
        limit = min(each.limit for each in sources)
        return partition_line(tests, read, imported.spec.input.dtype, is_whole, limit)

    def _read(self, place: int, values: Array, columns: Array) -> Array:
        """The trees' inputs `columns` [N, K], with the feature at `place` set to `values` [N]."""
        row = self.imported.tensor(self.imported.sample[:1])
        parts = []
        for start in range(0, len(values), _ROWS_PER_RUN):
            some = slice(start, start + _ROWS_PER_RUN)
            batch = row.repeat(len(values[some]), axis=0)
            batch.reshape(len(batch), -1)[:, place] = values[some]
            parts.append(np.take_along_axis(self.run(batch), columns[some], axis=1))
        return np.concatenate(parts).astype(np.float64)
