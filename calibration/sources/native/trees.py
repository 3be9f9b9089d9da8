"""Decision trees in a form that no library owns, and the ONNX operator that sums them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import pandas as pd

from calibration.graph.analysis import ML
from calibration.sources.native.table import Column, Link, TableWriter
from guard.errors import GuardError
from guard.tensors import Array

MAX_NODES = 10_000_000
_NO_CODE = -1  # It is in no set of categories.
_NEVER = -2  # No category has this code, so it stands for an empty set.
_MOST_CODES = 100_000
_NODE_FIELDS = (
    *("treeids", "nodeids", "modes", "featureids", "values"),
    *("truenodeids", "falsenodeids", "missing_value_tracks_true"),
)


@dataclass(frozen=True)
class Tree:
    """One tree, as arrays over its nodes. Node 0 is the root, and a leaf's `left` is negative."""

    feature: Array
    threshold: Array
    left: Array
    right: Array
    missing_is_left: Array
    values: Array  # [nodes, sums]: what a leaf adds, to the sum `first_sum` and those after it.
    first_sum: int = 0
    categories: Mapping[int, Sequence[int]] = field(default_factory=dict)  # The codes that go left.
    has_marker: Array | None = None  # The splits that take the model's marker as missing.


@dataclass(frozen=True)
class Trees:
    """A model that sums trees. A number goes left up to a threshold, or if `is_strict`, below."""

    trees: Sequence[Tree]
    base: Array  # [sums]
    link: Link
    names: Sequence[str] | None
    features: int
    # The features that are categories, with their levels where the model stores them.
    levels: Mapping[int, pd.Index | None] = field(default_factory=dict)
    dtype: type[np.floating] = np.float64  # In which features are compared.
    is_strict: bool = False
    divisor: float = 1  # Of the sums.
    marker: float = np.nan  # A number that stands for a missing value.
    marker_radius: float = 0  # So does any that lies this near it.
    is_sparse: bool = False  # The marker is 0, and a number that only rounds to 0 is not missing.

    @property
    def classes(self) -> list[int]:
        return list(range(max(2, len(self.base))))


def write_trees(
    writer: TableWriter, model: Trees, columns: Sequence[Column], classes: Sequence[Any]
) -> tuple[str, str]:
    """Write the trees on a column for each feature. Returns the label and the probabilities."""
    if not 0 < sum(len(tree.left) for tree in model.trees) <= MAX_NODES:
        raise GuardError(
            f"the model has no trees, or over {MAX_NODES:,} nodes; give a trained one within that "
            "limit"
        )
    x = exact = writer.numbers([_feature(writer, model, *each) for each in enumerate(columns)])
    if model.dtype != writer.dtype:
        x = writer.as_float(exact)
    nodes = _Nodes(model)
    for number, tree in enumerate(model.trees):
        nodes.add(number, tree)
    if nodes.tests_marker:
        x = writer.op("Concat", x, _offset_from_marker(writer, model, x, exact), axis=1)
    (sums,) = writer.node("TreeEnsembleRegressor", [x], nodes.attributes(), domain=ML)
    if model.divisor != 1:
        sums = writer.op("Div", sums, np.array(float(model.divisor)))
    return writer.classify(sums, model.link, classes)


def _feature(writer: TableWriter, model: Trees, place: int, column: Column) -> Column:
    """The column as the trees read it, which for a category is its code."""
    if place not in model.levels:
        return column
    if (levels := model.levels[place]) is not None:
        writer.notes.categoricals[column.tensor] = levels
        return writer.coded(column, levels)
    tested = frozenset(
        code
        for tree in model.trees
        for node, codes in tree.categories.items()
        if tree.feature[node] == place
        for code in codes
    )
    if (last := max(tested, default=0)) >= _MOST_CODES:
        raise GuardError(
            f"the model has the code {last:,} for a category, past the limit of {_MOST_CODES:,}; "
            "train it on a DataFrame with columns of the type category"
        )
    writer.notes.codes[column] = tested
    codes = writer.look_up(column, range(last + 1), np.nan, _NO_CODE)
    return Column(writer.op("Cast", codes, to=writer.kind))


def _offset_from_marker(writer: TableWriter, model: Trees, x: str, exact: str) -> str:
    """Write a tensor that is 0 just where a feature is the marker of a missing value.

    It never falls as the feature rises, which proofs need. `exact` is `x` before it was rounded for
    the trees.
    """
    if model.is_sparse:
        return writer.as_float(writer.op("Sign", exact))
    off = writer.op("Sub", x, ir.tensor(np.array(model.marker, model.dtype)))
    if not model.marker_radius:
        return off
    width = ir.tensor(np.array(2 * model.marker_radius, model.dtype))
    return writer.op("Round", writer.op("Div", off, width))


class _Nodes:
    """The attributes of a TreeEnsembleRegressor.

    A split on several values becomes a chain of tests that share their true child, which is the one
    form of sharing that ONNX Runtime takes. The features' distances from the marker follow the
    features among the operator's inputs.
    """

    def __init__(self, model: Trees) -> None:
        self._model = model
        self._nodes: list[tuple[int, int, str, int, float, int, int, int]] = []
        self._leaves: list[tuple[int, int, int, float]] = []
        self._modes = (
            ("BRANCH_LT", "BRANCH_GTE") if model.is_strict else ("BRANCH_LEQ", "BRANCH_GT")
        )
        self.tests_marker = False

    def add(self, number: int, tree: Tree) -> None:
        parts = (tree.feature, tree.threshold, tree.left, tree.right, tree.missing_is_left)
        splits = list(zip(*(each.tolist() for each in parts), strict=True))
        values, free, waiting = tree.values.tolist(), len(splits), [0]
        for _ in splits:  # A library may keep nodes that it has pruned, and those are not reached.
            if not waiting:
                break
            feature, threshold, left, right, missing_is_left = splits[node := waiting.pop()]
            if left < 0:
                self._nodes.append((number, node, "LEAF", 0, 0.0, 0, 0, 0))
                sums = enumerate(values[node], tree.first_sum)
                self._leaves += [(number, node, place, value) for place, value in sums]
                continue
            waiting += (left, right)
            tests, is_left = self._tests(tree, node, feature, threshold, missing_is_left)
            true, false = (left, right) if is_left else (right, left)
            missing, chain = int(missing_is_left == is_left), range(free, free + len(tests) - 1)
            for test, own, following in zip(tests, (node, *chain), (*chain, false), strict=True):
                self._nodes.append((number, own, *test, true, following, missing))
            free += len(chain)

    def _tests(
        self, tree: Tree, node: int, feature: int, threshold: float, missing_is_left: bool
    ) -> tuple[list[tuple[str, int, float]], bool]:
        """A split's tests, and whether a row that passes any of them goes left."""
        model = self._model
        has_marker = tree.has_marker is not None and tree.has_marker[node]
        if node in tree.categories:
            codes: set[float] = set(tree.categories[node])
            if has_marker:
                codes = codes | {model.marker} if missing_is_left else codes - {model.marker}
            return [("BRANCH_EQ", feature, code) for code in sorted(codes) or [_NEVER]], True
        lies_left = model.marker < threshold if model.is_strict else model.marker <= threshold
        if not has_marker or lies_left == missing_is_left:
            return [(self._modes[0], feature, threshold)], True
        self.tests_marker = True
        own = self._modes[not missing_is_left], feature, threshold
        return [("BRANCH_EQ", model.features + feature, 0.0), own], bool(missing_is_left)

    def attributes(self) -> dict[str, Any]:
        nodes = zip(_NODE_FIELDS, zip(*self._nodes, strict=True), strict=True)
        fields = ("treeids", "nodeids", "ids", "weights")
        leaves = zip(fields, zip(*self._leaves, strict=True), strict=True)
        found: dict[str, Any] = {f"nodes_{name}": list(each) for name, each in nodes}
        found |= {f"target_{name}": list(each) for name, each in leaves}
        found |= {"base_values": self._model.base, "n_targets": len(self._model.base)}
        for name in ("nodes_values", "target_weights", "base_values"):
            numbers = np.array(found.pop(name), self._model.dtype)
            if self._model.dtype == np.float64:
                found[f"{name}_as_tensor"] = ir.tensor(numbers)
            else:
                found[name] = numbers.tolist()
        return found
