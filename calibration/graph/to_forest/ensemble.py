"""One TreeEnsembleClassifier or TreeEnsembleRegressor, as ONNX Runtime computes it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx

from calibration.graph.to_forest.back import Term
from guard.tensors import Array
from guard.verification.outcome import UnsupportedError

MODES = ("LEAF", "BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
_TESTS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
LEAF, LEQ, LT, GTE, GT, EQ, NEQ = range(len(MODES))


@dataclass(frozen=True)
class Ensemble:
    """One value a node in each array, unless it says otherwise."""

    mode: Array
    column: Array  # Of the operator's input.
    threshold: Array
    gap_is_true: Array
    children: Array  # [nodes, 2]: for true, then for false.
    weights: Array  # [nodes, sums]
    roots: Array  # [trees]
    base: Array  # [sums]
    transform: str
    is_binary: bool  # One sum stands for two classes.

    @classmethod
    def of(cls, node: onnx.NodeProto, dtype: np.dtype[Any]) -> Self:
        """`dtype` is that of its input."""
        given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        precision = np.float64 if dtype == np.float64 else np.float32

        def numbers(name: str) -> Array:
            tensor = given.get(f"{name}_as_tensor")
            values = given.get(name, ()) if tensor is None else onnx.numpy_helper.to_array(tensor)
            return np.array(values, precision).astype(np.float64)

        def keys(prefix: str, ids: str) -> Array:
            trees = np.array(given[f"{prefix}_treeids"], np.int64)
            return np.asarray((trees << 32) + np.array(given[f"{prefix}_{ids}"], np.int64))

        own = keys("nodes", "nodeids")
        order = own.argsort()

        def places(prefix: str, ids: str) -> Array:
            return order.take(own.searchsorted(keys(prefix, ids), sorter=order), mode="clip")

        names, mode = np.unique(np.array(given["nodes_modes"], str), return_inverse=True)
        aggregate = given.get("aggregate_function", b"SUM").decode()
        if unknown := {*names.tolist(), aggregate} - {*MODES, "SUM", "AVERAGE"}:
            raise UnsupportedError(f"the trees use {min(unknown)}")
        is_classifier = node.op_type == "TreeEnsembleClassifier"
        prefix = "class" if is_classifier else "target"
        ids = np.array(given[f"{prefix}_ids"])
        labels = given.get("classlabels_int64s") or given.get("classlabels_strings", ())
        is_binary = len(labels) == 2 and len(np.unique(ids)) == 1
        sums = 1 if is_binary else len(labels) or given["n_targets"]
        weights = np.zeros((len(own), sums))
        votes = places(prefix, "nodeids"), 0 * ids if is_binary else ids
        np.add.at(weights, votes, numbers(f"{prefix}_weights"))
        roots = np.sort(np.unique(given["nodes_treeids"], return_index=True)[1])
        base = np.resize(numbers("base_values")[-sums:], sums)
        transform = given.get("post_transform", b"NONE").decode()
        if (transform, sums) == ("LOGISTIC", 2) and not (weights.sum(axis=1).any() or base.sum()):
            is_binary = True  # CatBoost writes each weight for both classes, with opposite signs.
            weights = weights[:, 1:]
            base = base[1:]
        return cls(
            mode=np.array([MODES.index(name) for name in names])[mode],
            column=np.array(given["nodes_featureids"]),
            threshold=numbers("nodes_values"),
            gap_is_true=np.resize(given.get("nodes_missing_value_tracks_true", 0), len(own)) > 0,
            children=np.stack([places("nodes", f"{s}nodeids") for s in ("true", "false")], axis=1),
            weights=weights / len(roots) if aggregate == "AVERAGE" else weights,
            roots=roots,
            base=base,
            transform=transform,
            is_binary=is_binary,
        )

    def scores(self, sums: Array) -> list[Term]:
        """Its output, from the weights [sums, 1 + all sums] that stand for its own."""
        one = np.eye(1, sums.shape[1])[0]
        terms = [Term(each + base * one) for each, base in zip(sums, self.base, strict=True)]
        if self.is_binary:
            is_share = self.transform == "NONE" and (self.weights >= 0).all()
            terms.insert(0, Term(is_share * one - terms[0].weights))
        if self.transform == "NONE":
            return terms
        if self.transform not in ("LOGISTIC", "SOFTMAX"):
            raise UnsupportedError(f"the trees end in {self.transform}")
        return [
            term.linked("softmax" if self.transform == "SOFTMAX" else "sigmoid") for term in terms
        ]


def holds(mode: Array, values: Array, threshold: Array) -> Array:
    """The tests of split nodes, without their way for a missing value."""
    return np.asarray(np.choose(mode - 1, [test(values, threshold) for test in _TESTS]))
