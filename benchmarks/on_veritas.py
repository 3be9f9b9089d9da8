"""Verifying a forest of two classes with Veritas (Devos et al., arXiv 2010.13880).

It stops at its first example. `SEARCHES` has its default search and its own one for robustness.
"""

import math
import time
from typing import Any

import numpy as np
import veritas

from guard.tensors import Array
from guard.verification.trees.forest import Forest

SEARCHES: list[dict[str, float]] = [{}, {"focal_eps": 0.2, "max_focal_size": 1000}]


def for_veritas(forest: Forest) -> Any:
    """The same trees, whose sum is the log-odds of class 1. A split there is `x < value`."""
    trees = veritas.AddTree(1, veritas.AddTreeType.REGR)
    odds = dict(zip(forest.leaves.tolist(), np.diff(forest.logits).ravel().tolist(), strict=True))

    def grow(tree: Any, place: int, node: int) -> None:
        if node in odds:
            tree.set_leaf_value(place, 0, odds[node])
            return
        feature = int(forest.columns[forest.feature[node]])
        tree.split(place, feature, float(forest.start[forest.cut[node] + 1]))
        grow(tree, tree.left(place), int(forest.left[node]))
        grow(tree, tree.right(place), int(forest.left[node]) + 1)

    trees.set_base_score(0, odds[0])
    for root in range(1, forest.tree.max() + 1):
        tree = trees.add_tree()
        grow(tree, tree.root(), root)
    return trees


def by_veritas(
    trees: Any,
    x: Array,
    decision: Array,
    eps: float,
    search: dict[str, float],
    seconds: float = math.inf,
) -> tuple[Array, Array]:
    """The rows with an example, and those that were settled within so many CPU `seconds` each."""
    against = (trees, trees.negate_leaf_values())
    found = []
    for row, own in zip(x.tolist(), decision.tolist(), strict=True):
        end = time.process_time() + seconds
        config = veritas.Config(veritas.HeuristicType.MAX_OUTPUT)
        config.ignore_state_when_worse_than = 0.0
        config.stop_when_num_solutions_exceeds = 1
        for name, value in search.items():
            setattr(config, name, value)
        box = [veritas.Interval(value - eps, value + eps) for value in row]
        state = config.get_search(against[own], box)
        steps = 100 if seconds == math.inf else 5
        while (
            is_open := state.steps(steps) == veritas.StopReason.NONE
        ) and time.process_time() < end:
            pass
        found.append((state.num_solutions() > 0, not is_open))
    brittle, is_decided = np.array(found).T
    return brittle, is_decided
