"""Whether a model's decision can change within a set of real rows, exactly.

For trees it is the integer program of Kantchelian et al., arXiv 1509.07892, with one binary for
each value that a column may take. The model is run as it is, with none of the guard's code.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pandas as pd
from scipy.optimize import LinearConstraint, milp
from scipy.sparse import coo_array

from guard.backends.onnx_runtime import import_onnxruntime
from guard.tensors import Array

_FEATURES = "exact/features"
_TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(string)": object}
_TESTS = {
    b"BRANCH_LT": np.less,
    b"BRANCH_LEQ": np.less_equal,
    b"BRANCH_GT": np.greater,
    b"BRANCH_EQ": np.equal,
}


def feed(session: Any, frame: pd.DataFrame) -> dict[str, Array]:
    """A table as a client sends it. A missing text is the empty one."""
    inputs = session.get_inputs()
    if len(inputs) == 1:
        return {inputs[0].name: frame.to_numpy(np.float32)}
    columns = {each.name: frame[[each.name]] for each in inputs}
    return {
        each.name: (
            columns[each.name].fillna("") if "string" in each.type else columns[each.name]
        ).to_numpy(_TYPES[each.type])
        for each in inputs
    }


def open_model(model: Path | onnx.ModelProto) -> Any:
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return runtime.InferenceSession(source, options)


def probability(session: Any, frame: pd.DataFrame) -> Array:
    """Of class 1, from the second output."""
    return np.array([row[1] for row in session.run(None, feed(session, frame))[1]], np.float32)


class ExactLinear:
    """Where the logit is a sum over the columns, each column's best value is found alone."""

    def __init__(self, path: Path) -> None:
        self._model = open_model(path)

    def can_flip(
        self, row: pd.DataFrame, values: Mapping[str, Sequence[Any]], cutoff: float
    ) -> bool:
        is_on = probability(self._model, row)[0] > np.float32(cutoff)
        best = {}
        for name, own in values.items():
            shares = probability(self._model, row.iloc[[0] * len(own)].assign(**{name: own}))
            best[name] = own[int(shares.argmin() if is_on else shares.argmax())]
        return bool((probability(self._model, row.assign(**best))[0] > np.float32(cutoff)) != is_on)


class ExactTrees:
    """For two classes, where each of the trees' features comes from one column."""

    def __init__(self, path: Path) -> None:
        model = onnx.load(path)
        (node,) = (n for n in model.graph.node if n.op_type == "TreeEnsembleClassifier")
        self._model = open_model(model)
        if not any(opset.domain == "" for opset in model.opset_import):
            model.opset_import.add(domain="", version=13)
        model.graph.node.append(onnx.helper.make_node("Identity", node.input, [_FEATURES]))
        model.graph.output.insert(0, onnx.helper.make_tensor_value_info(_FEATURES, 1, None))
        self._features = open_model(model)

        a = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        keys = list(zip(a["nodes_treeids"], a["nodes_nodeids"], strict=True))
        at = {key: number for number, key in enumerate(keys)}
        self._roots = [at[tree, 0] for tree in sorted(set(a["nodes_treeids"]))]
        self._modes = np.array(a["nodes_modes"])
        self._feature = np.array(a["nodes_featureids"])
        self._value = np.array(a["nodes_values"], np.float32)
        self._gap_is_true = np.array(
            a.get("nodes_missing_value_tracks_true", [0] * len(keys)), bool
        )
        self._children = [
            [at.get((tree, a[f"nodes_{side}nodeids"][number]), 0) for side in ("true", "false")]
            for number, (tree, _) in enumerate(keys)
        ]
        self._weight = np.zeros(len(keys))
        votes = (a[f"class_{key}"] for key in ("treeids", "nodeids", "ids", "weights"))
        has_both = max(a["class_ids"]) > 0
        for tree, leaf, class_, weight in zip(*votes, strict=True):
            self._weight[at[tree, leaf]] += -weight if has_both and class_ == 0 else weight

    def can_flip(
        self, row: pd.DataFrame, values: Mapping[str, Sequence[Any]], cutoff: float
    ) -> bool:
        """`values` has all that each column of the one `row` may be, its own among them."""
        table = {
            name: np.full(sum(map(len, values.values())), row[name].iloc[0], object) for name in row
        }
        owner = np.repeat(list(values), list(map(len, values.values())))
        for name, own in values.items():
            table[name][owner == name] = own
        tried = pd.DataFrame(table)
        x = self._tree_inputs(tried)
        # Values that no split tells apart are one choice.
        cells = [
            np.unique(self._value[self._feature == number]).searchsorted(column, side)
            for number, column in enumerate(x.T)
            for side in ("left", "right")
        ]
        keys = zip(
            owner.tolist(), map(bytes, np.stack(cells, axis=1).astype(np.int16)), strict=True
        )
        kept = np.array(list({key: number for number, key in enumerate(keys)}.values()))
        tried, owner = tried.iloc[kept], owner[kept]
        goes_true = self._goes_true(x[kept])
        at_row = self._goes_true(self._tree_inputs(row))[0]
        is_on = probability(self._model, row)[0] > np.float32(cutoff)
        chosen = self._best(owner, goes_true, at_row, 1 if is_on else -1)
        best = row.assign(**{owner[number]: tried[owner[number]].iloc[number] for number in chosen})
        return bool((probability(self._model, best)[0] > np.float32(cutoff)) != is_on)

    def _tree_inputs(self, frame: pd.DataFrame) -> Array:
        return np.asarray(self._features.run([_FEATURES], feed(self._features, frame))[0])

    def _goes_true(self, features: Array) -> Array:
        x = features[:, self._feature]
        sides = np.isnan(x) & self._gap_is_true
        for mode in set(self._modes.tolist()) - {b"LEAF"}:
            sides |= (self._modes == mode) & _TESTS[mode](x, self._value)
        return np.asarray(sides)

    def _best(self, owner: Array, goes_true: Array, at_row: Array, sign: int) -> list[int]:
        """The choices under which the trees' sum, times `sign`, is least."""
        differs = goes_true != at_row
        is_open = differs.any(axis=0).tolist()
        costs = [0.0] * len(owner)
        rows = [(dict.fromkeys(np.flatnonzero(owner == n).tolist(), 1), 1, 1) for n in set(owner)]

        def leaves(node: int) -> list[int]:
            if self._modes[node] == b"LEAF":
                costs.append(sign * self._weight[node])
                return [len(costs) - 1]
            own, other = self._children[node][:: 1 if at_row[node] else -1]
            if not is_open[node]:
                return leaves(own)
            near, far = leaves(own), leaves(other)
            crossing = np.flatnonzero(differs[:, node]).tolist()
            rows.append((dict.fromkeys(far, 1) | dict.fromkeys(crossing, -1), -1, 0))
            rows.append((dict.fromkeys(near + crossing, 1), 0, 1))
            return near + far

        for root in self._roots:
            rows.append((dict.fromkeys(leaves(root), 1), 1, 1))
        terms, low, high = zip(*rows, strict=True)
        cells = np.array([(n, *term) for n, row in enumerate(terms) for term in row.items()])
        matrix = coo_array((cells[:, 2], (cells[:, 0], cells[:, 1])), dtype=float)
        result = milp(
            costs,
            constraints=LinearConstraint(matrix, low, high),
            integrality=np.arange(len(costs)) < len(owner),
            bounds=(0, 1),
        )
        return list(np.flatnonzero(result.x[: len(owner)] > 0.5).tolist())
