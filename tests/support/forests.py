"""Small random tree ensembles, and their margins by running every cell through ONNX Runtime.

Values lie in [1, 2), where float32 is evenly spaced, so that each distance is exact.
"""

from itertools import product

import numpy as np
from onnx import helper

from support.graphs import make_model, run_onnx

LEVELS = np.float32([1.25, 1.5, 1.75])
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
_ML = {"domain": "ai.onnx.ml"}


def random_forest(rng, features, outputs, modes=MODES[:4], trees=5, depth=3, scaled=False):
    """Its output is the sum of its leaves. If `scaled`, its trees read -2 * (x - 1)."""
    nodes, leaves = [], []

    def grow(tree, number, left):
        node = {"treeids": tree, "nodeids": number, "featureids": int(rng.integers(features))}
        if not left or (number and rng.random() < 0.15):
            ends = {"truenodeids": 0, "falsenodeids": 0, "missing_value_tracks_true": 0}
            nodes.append(node | ends | {"modes": "LEAF", "values": 0.0})
            leaves.extend((tree, number, n, rng.normal()) for n in range(outputs))
            return
        level = float(rng.choice(LEVELS))
        nodes.append(
            node
            | {"truenodeids": 2 * number + 1, "falsenodeids": 2 * number + 2}
            | {"modes": str(rng.choice(modes)), "values": 2 - 2 * level if scaled else level}
            | {"missing_value_tracks_true": int(rng.integers(2))}
        )
        grow(tree, 2 * number + 1, left - 1)
        grow(tree, 2 * number + 2, left - 1)

    for tree in range(trees):
        grow(tree, 0, depth)
    scaler = {"offset": [float(scaled)] * features, "scale": [-2.0 if scaled else 1.0] * features}
    operators = [
        helper.make_node("Scaler", ["x"], ["z"], **scaler, **_ML),
        ensemble_node("z", nodes, leaves, outputs),
    ]
    return ml_model(operators, features, outputs)


def stumps(features, mode, splits):
    """One tree for each split: its feature, its threshold, and its leaves if true and if false."""
    nodes, leaves = [], []
    for tree, (feature, value, if_true, if_false) in enumerate(splits):
        node = {"treeids": tree, "featureids": feature, "values": float(value)}
        leaf = node | {"modes": "LEAF", "truenodeids": 0, "falsenodeids": 0}
        nodes.append(node | {"nodeids": 0, "modes": mode, "truenodeids": 1, "falsenodeids": 2})
        nodes += [leaf | {"nodeids": 1}, leaf | {"nodeids": 2}]
        leaves += [(tree, 1, 0, float(if_true)), (tree, 2, 0, float(if_false))]
    return ml_model([ensemble_node("x", nodes, leaves, 1)], features, 1)


def ensemble_node(source, nodes, leaves, outputs, **attributes):
    """Trees from `source` to "y". A leaf is a tree, a node, an output and a weight."""
    attributes |= {f"nodes_{key}": [node[key] for node in nodes] for key in nodes[0]}
    keys = ("treeids", "nodeids", "ids", "weights")
    attributes |= {f"target_{k}": v for k, v in zip(keys, zip(*leaves, strict=True), strict=True)}
    return helper.make_node(
        "TreeEnsembleRegressor", [source], ["y"], n_targets=outputs, **attributes, **_ML
    )


def ml_model(operators, features, outputs, **constants):
    model = make_model(operators, ["N", features], ["N", outputs], **constants)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return model


def rows_on_thresholds(rng, count, features):
    return np.float32(1 + rng.integers(1, 8, (count, features)) / 8)


def changes(x, moved, scale, gap_cost):
    """The size of each feature's change, where the last axis is the features."""
    with np.errstate(divide="ignore", invalid="ignore"):
        sizes = np.abs(np.float64(moved) - x) / scale
    is_gap, becomes_gap = np.isnan(x), np.isnan(moved)
    sizes = np.where(is_gap != becomes_gap, gap_cost, sizes)
    return np.where((x == moved) | (is_gap & becomes_gap), 0, sizes)


def enumerated_margins(model, x, flips, order, scale, gap_cost):
    """`flips` tells from a row's outputs and others' which of those count. Only feature 0 has gaps.

    A value that appears lies within the range of the rows.
    """
    edges = [*LEVELS, *np.nextafter(LEVELS, 0), *np.nextafter(LEVELS, 2)]
    margins = []
    for row, own in zip(x, run_onnx(model, x), strict=True):
        choices = [[value, *edges] for value in row]
        if np.isnan(row[0]):
            span = np.nanmin(x[:, 0]), np.nanmax(x[:, 0])
            choices[0] = [np.nan, *np.clip(edges, *span)]
        else:
            choices[0].append(np.nan)
        cells = np.float32(list(product(*choices)))
        sizes = np.linalg.norm(changes(row, cells, scale, gap_cost), order, axis=1)
        margins.append(sizes[flips(own, run_onnx(model, cells))].min(initial=np.inf))
    return np.array(margins)
