"""Reading a tree ensemble operator into arrays, with the meaning that ONNX Runtime gives it.

The operators are TreeEnsembleClassifier, TreeEnsembleRegressor and opset 5's TreeEnsemble, with any
depth, any number of classes, every node mode and the branch for missing values.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import attributes_of
from calibration.graph.lower import write_label
from calibration.graph.writer import NodeWriter
from guard.tensors import Array
from guard.verification.outcome import UnsupportedError

MODES = ("LEAF", "BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
_TESTS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
LEAF, LEQ, LT, GTE, GT, EQ, NEQ, _MEMBER = range(len(MODES) + 1)
# By the numbers that TreeEnsemble has for them.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


@dataclass(frozen=True)
class Ensemble:
    """The trees of one operator. An array has one value for each node, unless it says otherwise."""

    mode: Array
    column: Array  # Of the operator's input.
    threshold: Array
    missing_is_true: Array
    children: Array  # [nodes, 2]: for true, then for false.
    weights: Array  # [nodes, sums]
    roots: Array  # [trees]
    base: Array  # [sums]
    transform: str
    is_binary: bool = False  # One sum stands for two classes.
    labels: tuple[Any, ...] = ()


def read_ensemble(node: ir.Node, dtype: np.dtype[Any]) -> Ensemble:
    """Read the trees of a node whose input has the type `dtype`.

    Raises `UnsupportedError` for an aggregate or a transform that proofs do not cover.
    """
    given = attributes_of(node)
    aggregate = given.get("aggregate_function", "SUM")
    aggregate = aggregate if isinstance(aggregate, str) else _AGGREGATES[aggregate]
    if aggregate not in ("SUM", "AVERAGE"):
        raise UnsupportedError(f"the trees use {aggregate}")
    if node.op_type == "TreeEnsemble":
        found = _from_opset_5(given)
    else:
        found = _from_lists(given, np.float64 if dtype == np.float64 else np.float32)
    if found.transform not in _TRANSFORMS[:3]:
        raise UnsupportedError(f"the trees end in {found.transform}")
    if aggregate == "AVERAGE":
        found.weights[:] /= len(found.roots)
    return found


def write_outputs(writer: NodeWriter, trees: Ensemble, sums: str) -> list[str]:
    """Write the nodes from leaf sums [rows, sums] to the operator's label, if any, and scores."""
    op, scores = writer.op, sums
    are_votes = bool((trees.weights >= 0).all())
    if trees.is_binary:
        is_probability = are_votes and trees.transform == "NONE"
        scores = op("Concat", op("Sub", np.array(float(is_probability)), sums), sums, axis=1)
    ranked = scores
    if trees.is_binary and are_votes:
        ranked = op("Concat", op("Sub", np.array(1.0), sums), sums, axis=1)
    if trees.transform != "NONE":
        scores = op("Sigmoid", scores) if trees.transform == "LOGISTIC" else op("Softmax", scores)
    return [write_label(writer, trees.labels, ranked), scores] if trees.labels else [scores]


def holds(mode: Array, values: Array, threshold: Array) -> Array:
    """Evaluate the tests of split nodes on `values`, ignoring their branch for a missing value."""
    return np.asarray(np.choose(mode - 1, [test(values, threshold) for test in _TESTS]))


def splits_of(node: ir.Node) -> Iterator[tuple[int, float, bool]]:
    """Each split's column and value, and whether it tests for equality, as on a category."""
    given = attributes_of(node)
    if node.op_type == "TreeEnsemble":
        trees = _from_opset_5(given)
        modes, places, values = trees.mode.tolist(), trees.column.tolist(), trees.threshold.tolist()
    else:
        modes = [MODES.index(mode) for mode in given.get("nodes_modes", ())]
        places, values = given.get("nodes_featureids", ()), given.get("nodes_values", ())
    splits = zip(modes, places, values, strict=False)
    return ((place, value, mode >= EQ) for mode, place, value in splits if mode != LEAF)


def _from_lists(given: dict[str, Any], precision: type[np.floating]) -> Ensemble:
    """Read the attributes of a TreeEnsembleClassifier or a TreeEnsembleRegressor."""

    def numbers(name: str) -> Array:
        values = given.get(f"{name}_as_tensor", given.get(name, ()))
        return np.array(values, precision).astype(np.float64)

    def keys(prefix: str, ids: str) -> Array:
        trees = np.array(given[f"{prefix}_treeids"], np.int64)
        return np.asarray((trees << 32) + np.array(given[f"{prefix}_{ids}"], np.int64))

    own = keys("nodes", "nodeids")
    order = own.argsort()

    def places(prefix: str, ids: str) -> Array:
        return order.take(own.searchsorted(keys(prefix, ids), sorter=order), mode="clip")

    names, mode = np.unique(np.array(given["nodes_modes"], str), return_inverse=True)
    if unknown := set(names.tolist()).difference(MODES):
        raise UnsupportedError(f"the trees use {min(unknown)}")
    prefix = "class" if "class_ids" in given else "target"
    ids = np.array(given[f"{prefix}_ids"])
    labels = given.get("classlabels_int64s") or given.get("classlabels_strings", ())
    is_binary = len(labels) == 2 and len(np.unique(ids)) == 1
    sums = 1 if is_binary else len(labels) or given["n_targets"]
    weights = np.zeros((len(own), sums))
    votes = places(prefix, "nodeids"), 0 * ids if is_binary else ids
    np.add.at(weights, votes, numbers(f"{prefix}_weights"))
    base = np.resize(numbers("base_values")[-sums:], sums)
    transform = given.get("post_transform", "NONE")
    if (transform, sums) == ("LOGISTIC", 2) and not (weights.sum(axis=1).any() or base.sum()):
        is_binary = True  # CatBoost writes each weight for both classes, with opposite signs.
        weights, base = weights[:, 1:], base[1:]
    return Ensemble(
        mode=np.array([MODES.index(name) for name in names])[mode],
        column=np.array(given["nodes_featureids"]),
        threshold=numbers("nodes_values"),
        missing_is_true=np.resize(given.get("nodes_missing_value_tracks_true", 0), len(own)) > 0,
        children=np.stack([places("nodes", f"{s}nodeids") for s in ("true", "false")], axis=1),
        weights=weights,
        roots=np.sort(np.unique(given["nodes_treeids"], return_index=True)[1]),
        base=base,
        transform=transform,
        is_binary=is_binary,
        labels=tuple(labels),
    )


def _from_opset_5(given: dict[str, Any]) -> Ensemble:
    """Read the attributes of a TreeEnsemble.

    The leaves are numbered after the splits, and a test for a set becomes a chain of equalities.
    """
    splits, leaves = len(given["nodes_splits"]), len(given["leaf_weights"])
    sides = [
        np.add(given[f"nodes_{side}nodeids"], np.multiply(given[f"nodes_{side}leafs"], splits))
        for side in ("true", "false")
    ]
    missing = np.resize(given.get("nodes_missing_value_tracks_true", 0), splits)
    parts = given["nodes_modes"] + 1, given["nodes_featureids"], given["nodes_splits"], missing
    nodes = np.column_stack([*parts, *sides]).astype(np.float64).tolist() + [[LEAF] * 6] * leaves
    members = iter(np.ravel(given.get("membership_values", ())).tolist())
    for node in [each for each in nodes if each[0] == _MEMBER]:
        node[0], node[2] = EQ, next(members)
        while not np.isnan(value := next(members, np.nan)):
            nodes.append([EQ, node[1], value, 0, *node[4:]])
            node[5], node = len(nodes) - 1, nodes[-1]
    table = np.array(nodes)
    weights = np.zeros((len(table), given["n_targets"]))
    weights[splits + np.arange(leaves), given["leaf_targetids"]] = given["leaf_weights"]
    return Ensemble(
        mode=table[:, 0].astype(int),
        column=table[:, 1].astype(int),
        threshold=table[:, 2],
        missing_is_true=table[:, 3] > 0,
        children=table[:, 4:].astype(int),
        weights=weights,
        roots=np.array(given["tree_roots"]),
        base=np.zeros(given["n_targets"]),
        transform=_TRANSFORMS[given.get("post_transform", 0)],
    )
