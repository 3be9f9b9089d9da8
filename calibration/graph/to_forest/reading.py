"""From an ONNX graph with trees in it to a `Forest`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx

from calibration.graph.analysis import ancestors
from calibration.graph.model import ImportedModel
from calibration.graph.to_forest import back, front
from calibration.graph.to_forest.ensemble import LEAF, Ensemble
from calibration.graph.to_forest.nodes import Nodes, build_forest
from calibration.graph.to_forest.splits import (
    Partition,
    Tests,
    partition_categories,
    partition_line,
)
from calibration.graph.to_forest.tracing import exposing, real_values, trace
from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.columns import Column
from guard.detection.verdicts import as_logits
from guard.errors import quote
from guard.tensors import Array
from guard.verification.outcome import UnsupportedError
from guard.verification.trees.cells import Cells
from guard.verification.trees.forest import Forest, Leaves

_ENSEMBLES = ("TreeEnsembleClassifier", "TreeEnsembleRegressor")
_ROWS_PER_RUN = 4096
_CHECKED_ROWS = 128
_LOST_DIGITS = 1e-6  # In the log of a probability that was rounded near 1, over that of 1 - p.


def has_trees(imported: ImportedModel) -> bool:
    nodes = ancestors(imported.proto.graph, [imported.spec.logits_tensor])
    return any(node.op_type.startswith("TreeEnsemble") for node in nodes)


def read_trees(imported: ImportedModel) -> Forest:
    """Raises `UnsupportedError`."""
    graph = imported.proto.graph
    path = ancestors(graph, [imported.spec.logits_tensor])
    operators = [node for node in path if node.op_type in _ENSEMBLES]
    if not operators:
        raise UnsupportedError(
            "the trees are in the operator TreeEnsemble; export with ai.onnx.ml 3"
        )
    before = ancestors(graph, [node.input[0] for node in operators])
    if any(node.op_type in _ENSEMBLES for node in before):
        raise UnsupportedError("some trees read what others give")
    real = real_values(imported, path)
    ensembles = [Ensemble.of(node, real[node.input[0]].dtype) for node in operators]

    inputs = _TreeInputs.of(imported, before, [node.input[0] for node in operators], real)
    widths = [real[node.input[0]].shape[-1] for node in operators]
    nodes = Nodes.joined(ensembles, widths)
    matrix = _logits(imported, path, operators, ensembles, real, inputs.varying)

    splits = np.flatnonzero(nodes.mode != LEAF)
    feature = inputs.feature[nodes.column[splits]]
    partitions = {}
    for place in np.unique(feature).tolist():
        own = splits[feature == place]
        parts = (nodes.column, nodes.mode, nodes.threshold, nodes.gap_is_true)
        distinct, test = np.unique([part[own] for part in parts], axis=1, return_inverse=True)
        column, mode, threshold, gap_is_true = distinct
        tests = Tests(column.astype(int), mode.astype(int), threshold, gap_is_true > 0)
        partitions[place] = (inputs.partition(place, tests), own, test.ravel())
    table = imported.preprocessing.table or ()
    has_gaps = any(column.gaps or column.missing_cost is not None for column in table)
    forest = build_forest(nodes, partitions, matrix, has_gaps, imported.spec.decision)
    _check(forest, imported, exposing(imported, path, [imported.spec.logits_tensor]))
    return forest


def _check(forest: Forest, imported: ImportedModel, model: OnnxGraph) -> None:
    """Hold it to ONNX Runtime's logits, on rows that lie at the edges of random cells."""
    rng = np.random.default_rng(0)
    cells = Cells(forest, imported.preprocessing)
    first, past = forest.first_cell[:-1, None], forest.first_cell[1:, None]
    cell = rng.integers(first, past, (len(first), _CHECKED_ROWS))
    batch = imported.tensor(np.resize(imported.sample, (_CHECKED_ROWS, imported.sample.shape[1])))
    # The outermost edges are the largest floats, and the sample brings its gaps.
    x = np.where(rng.random(cell.shape) < 0.5, forest.start[cell], forest.end[cell])
    x = np.where((rng.random(cell.shape) < 0.5) & (np.abs(x) < 1e9), x, cells.of(batch))
    batch = cells.into(batch, x)[cells.known(x)]
    _, leaf = Leaves(forest).reachable(cells.reach(cells.of(batch), np.zeros(len(batch))))
    ours = np.add.reduceat(forest.logits[leaf], np.flatnonzero(leaf == 0))
    theirs = as_logits(model.run(batch)[imported.spec.logits_tensor])
    if not imported.spec.decision.multi_label:
        ours, theirs = (each - each.max(axis=1, keepdims=True) for each in (ours, theirs))
    tolerance = 2 * forest.rounding.max() + _LOST_DIGITS * np.exp(np.abs(ours).clip(max=50))
    if not (np.abs(ours - theirs) <= tolerance).all():
        raise UnsupportedError("our reading of the trees disagrees with ONNX Runtime")


def _logits(
    imported: ImportedModel,
    path: list[onnx.NodeProto],
    operators: list[onnx.NodeProto],
    ensembles: list[Ensemble],
    real: Mapping[str, Array],
    varying: set[str],
) -> Array:
    """[1 + sums, classes]."""
    sizes = [len(each.base) for each in ensembles]
    sums = np.split(np.eye(1 + sum(sizes))[1:], np.cumsum(sizes)[:-1])
    scores = {
        node.output[-1]: np.broadcast_to(np.array(each.scores(own)), real[node.output[-1]].shape)
        for node, each, own in zip(operators, ensembles, sums, strict=True)
    }
    before = {name for node in ancestors(imported.proto.graph, varying) for name in node.output}
    after = [node for node in path if node not in operators and before.isdisjoint(node.output)]
    labels = {name for node in operators for name in node.output[:-1]}
    for node in after:
        if node.op_type != "Shape" and not (varying | labels).isdisjoint(node.input):
            raise UnsupportedError(f"the operator {node.op_type} works beside the trees")
    terms = trace(imported.proto, after, real, scores, back.through)[imported.spec.logits_tensor]
    return back.affine_logits(terms.reshape(len(terms), -1)[0].tolist())


@dataclass(frozen=True)
class _TreeInputs:
    """Those of all ensembles, side by side."""

    imported: ImportedModel
    run: Callable[[Array], Array]
    feature: Array  # Any will do for an input that is constant.
    form: Array
    varying: set[str]  # The tensors up to the trees that depend on the row.

    @classmethod
    def of(
        cls,
        imported: ImportedModel,
        before: list[onnx.NodeProto],
        names: list[str],
        real: Mapping[str, Array],
    ) -> "_TreeInputs":
        own = imported.spec.input.name
        row = [
            front.Source(place, front.Form.MONOTONE, column.integer)
            for place, column in enumerate(_table(imported))
        ]
        symbols = np.broadcast_to(
            np.array(row).reshape(imported.spec.input.row_shape), real[own].shape
        )
        traced = trace(imported.proto, before, real, {own: symbols}, front.through)
        sources = np.hstack([traced.get(name, real[name]) for name in names])[0]
        graph = exposing(imported, before, names) if before else None

        def run(batch: Array) -> Array:
            tensors = {own: batch} if graph is None else graph.run(batch)
            return np.hstack([tensors[name] for name in names])

        feature = np.array([getattr(each, "feature", 0) for each in sources])
        form = np.array([getattr(each, "form", front.Form.CONSTANT) for each in sources])
        return cls(imported, run, feature, form, set(traced))

    def partition(self, place: int, tests: Tests) -> Partition:
        imported = self.imported
        column = _table(imported)[place]
        name = quote(imported.preprocessing.feature_name(place))
        read = partial(self._read, place)
        if column.categories is not None:
            rows = np.tile(imported.sample[:1], (len(column.categories), 1))
            rows[:, place] = column.categories
            return partition_categories(tests, read, imported.tensor(rows)[:, place])
        if (self.form[tests.column] == front.Form.ANY).any():
            raise UnsupportedError(
                f"the feature {name} reaches the trees neither in order nor as categories"
            )
        if column.integer and imported.preprocessing.normalises:
            raise UnsupportedError(f"--mean and --std apply to the whole numbers in {name}")
        return partition_line(tests, read, imported.spec.input.dtype, column.integer)

    def _read(self, place: int, values: Array, columns: Array) -> Array:
        row = self.imported.tensor(self.imported.sample[:1])
        parts = []
        for start in range(0, len(values), _ROWS_PER_RUN):
            some = slice(start, start + _ROWS_PER_RUN)
            batch = row.repeat(len(values[some]), axis=0)
            batch.reshape(len(batch), -1)[:, place] = values[some]
            parts.append(np.take_along_axis(self.run(batch), columns[some], axis=1))
        return np.concatenate(parts).astype(np.float64)


def _table(imported: ImportedModel) -> tuple[Column, ...]:
    preprocessing = imported.preprocessing
    return preprocessing.table or (Column(),) * math.prod(preprocessing.row_shape)
