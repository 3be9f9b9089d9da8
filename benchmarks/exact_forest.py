"""Exact margins of a tree ensemble, by mixed-integer programming.

The program is that of Kantchelian et al., arXiv 1509.07892: one binary for each split's threshold,
and one weight for each leaf.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import dok_array

from guard.tensors import Array

_LEAD = 1e-4


def exact_forest_margin(path: Path, x: Array, own: int, norm: str) -> float:
    """For one row. The model is a TreeEnsembleClassifier that has a score for each class."""
    (node,) = (n for n in onnx.load(path).graph.node if n.op_type == "TreeEnsembleClassifier")
    a = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    keys = list(zip(a["nodes_treeids"], a["nodes_nodeids"], strict=True))
    at, classes = {key: n for n, key in enumerate(keys)}, max(a["class_ids"]) + 1
    inner = [n for n, mode in enumerate(a["nodes_modes"]) if mode != b"LEAF"]
    splits = sorted({(a["nodes_featureids"][n], a["nodes_values"][n]) for n in inner})
    column: dict[Any, int] = {
        split: n for n, split in enumerate(splits)
    }  # Is the feature at most this?
    column |= {n: len(splits) + n for n in range(len(keys))}  # Is this node reached?
    longest = len(splits) + len(keys)

    # Each constraint: its terms by column, and the least and the most that they sum to.
    rows: list[tuple[dict[int, float], float, float]]
    rows = [({column[n]: 1}, 1, 1) for n, key in enumerate(keys) if key[1] == 0]
    for n in inner:
        yes, no = (column[at[keys[n][0], a[f"nodes_{s}nodeids"][n]]] for s in ("true", "false"))
        below = column[a["nodes_featureids"][n], a["nodes_values"][n]]
        rows += [({yes: 1, no: 1, column[n]: -1}, 0, 0), ({yes: 1, below: -1}, -1, 0)]
        rows.append(({no: 1, below: 1}, 0, 1))

    power, costs, offset = 2 if norm == "l2" else 1, np.zeros(longest + 1), 0.0
    for feature in {feature for feature, _ in splits}:
        own_splits = [n for n, split in enumerate(splits) if split[0] == feature]
        rows += [({n: 1, n + 1: -1}, -1, 0) for n in own_splits[:-1]]
        gaps = {n: splits[n][1] - float(x[feature]) for n in own_splits}
        terms: dict[int, float] = {}
        constant = 0.0
        for side, sign in (
            ([n for n in gaps if gaps[n] >= 0], -1),
            ([n for n in gaps if gaps[n] < 0][::-1], 1),
        ):
            extra = np.diff([0, *(abs(gaps[n]) ** power for n in side)])
            terms |= dict(zip(side, sign * extra, strict=True))
            constant += extra.sum() * (sign < 0)
        if norm == "linf":
            rows.append((terms | {longest: -1}, -np.inf, -constant))
        else:
            costs[list(terms)], offset = list(terms.values()), offset + constant
    costs[longest] = norm == "linf"

    found, base = [], a.get("base_values", [0] * classes)
    votes = list(
        zip(*(a[f"class_{k}"] for k in ("treeids", "nodeids", "ids", "weights")), strict=True)
    )
    for rival in set(range(classes)) - {own}:
        lead: dict[int, float] = defaultdict(float)
        for tree, leaf, class_, weight in votes:
            lead[column[at[tree, leaf]]] += weight * (int(class_ == rival) - int(class_ == own))
        sums, low, high = zip(*rows, (lead, _LEAD + base[own] - base[rival], np.inf), strict=True)
        matrix = dok_array((len(sums), longest + 1))
        for number, each in enumerate(sums):
            matrix[number, list(each)] = list(each.values())
        result = milp(
            costs,
            constraints=LinearConstraint(matrix, low, high),
            integrality=np.arange(longest + 1) < len(splits),
            bounds=Bounds(0, [1] * longest + [np.inf]),
        )
        found.append(result.fun + offset if result.success else np.inf)
    return float(max(0, min(found)) ** (1 / power))
