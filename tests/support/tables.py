"""A linear model on a table with a column of each kind, and its margins by enumeration."""

from itertools import product

import numpy as np
import pandas as pd
from onnx import TensorProto, helper, numpy_helper

from support.graphs import DUAL_ORDERS, ORDERS

SLOPES = {"income": 0.9, "debt": -0.5, "kids": 0.45, "age": -0.04}
HOMES = {"owner": -0.6, "rent": 0.3, "étage": 0.9}
IMPUTED_DEBT = 1.0
SCALES = {"income": 1.0, "debt": 2.0, "kids": 2.5, "age": 10.0}
TYPES = {"income": 1, "debt": 1, "kids": TensorProto.INT64, "age": 1, "home": TensorProto.STRING}
HOME_COST, GAP_COST = 0.5, 0.4
THREAT = {
    "scale": SCALES,
    "integer": ["age"],
    "categorical": {"home": HOME_COST},
    "may_be_missing": {"debt": GAP_COST},
    "feature_bounds": {"kids": (0, 6)},
}


def applicants(count, seed=0):
    rng = np.random.default_rng(seed)
    debt = np.where(rng.random(count) < 0.2, np.nan, rng.normal(size=count))
    return pd.DataFrame(
        {
            "income": np.float32(rng.normal(size=count)),
            "debt": np.float32(debt),
            "kids": rng.integers(0, 5, count),
            "age": np.float32(rng.integers(18, 70, count)),
            "home": rng.choice(["owner", "rent", "étage", None], count, p=[0.5, 0.3, 0.15, 0.05]),
        }
    )


def logit(frame):
    numbers = frame[list(SLOPES)].astype(float).fillna({"debt": IMPUTED_DEBT})
    homes = np.array([HOMES.get(home, 0) for home in frame["home"]])
    return numbers.to_numpy() @ list(SLOPES.values()) + homes


def scorecard(ignores_unknown=True):
    """Its output `p` is the sigmoid of `logit`."""
    ml = {"domain": "ai.onnx.ml"}
    gaps = {"imputed_value_floats": [IMPUTED_DEBT], "replaced_value_float": np.nan}
    homes = {"cats_strings": list(HOMES), "zeros": int(ignores_unknown)}
    nodes = [
        helper.make_node("Imputer", ["debt"], ["filled"], **gaps, **ml),
        helper.make_node("Cast", ["kids"], ["count"], to=TensorProto.FLOAT),
        helper.make_node("OneHotEncoder", ["home"], ["hot"], **homes, **ml),
        helper.make_node("Flatten", ["hot"], ["flat"]),
        helper.make_node("Concat", ["income", "filled", "count", "age", "flat"], ["x"], axis=1),
        helper.make_node("MatMul", ["x", "w"], ["z"]),
        helper.make_node("Sigmoid", ["z"], ["p"]),
    ]
    weight = np.float32([*SLOPES.values(), *HOMES.values()])[:, None]
    graph = helper.make_graph(
        nodes,
        "scorecard",
        [helper.make_tensor_value_info(name, kind, ["N", 1]) for name, kind in TYPES.items()],
        [helper.make_tensor_value_info("p", TensorProto.FLOAT, ["N", 1])],
        [numpy_helper.from_array(weight, "w")],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def enumerated_margins(frame, level, norm, calibrated=None):
    """Under `THREAT`: every choice of the discrete columns, then a closed form for the others.

    A debt may appear within the range of the `calibrated` rows, which are by default these.
    """
    span = (frame if calibrated is None else calibrated)["debt"].agg(["min", "max"])
    margins = []
    for row, gap in zip(frame.itertuples(), logit(frame) - level, strict=True):
        # Each choice is its cost, and what it adds to the logit.
        kids = [
            (abs(n - row.kids) / SCALES["kids"], SLOPES["kids"] * (n - row.kids)) for n in range(7)
        ]
        ages = [(abs(n) / SCALES["age"], SLOPES["age"] * n) for n in range(-45, 46)]
        homes = [(0, 0)]
        if row.home in HOMES:
            homes += [(HOME_COST, weight - HOMES[row.home]) for weight in HOMES.values()]
        if np.isnan(row.debt):
            debts = [(0, 0), *((GAP_COST, SLOPES["debt"] * (end - IMPUTED_DEBT)) for end in span)]
        else:
            debts = [(0, 0), (GAP_COST, SLOPES["debt"] * (IMPUTED_DEBT - row.debt))]
        choices = np.array(list(product(kids, ages, homes, debts)))
        left = np.maximum(0, np.sign(gap) * (gap + choices[..., 1].sum(1)))
        debt_moves = (choices[:, 3, 0] == 0) & ~np.isnan(row.debt)
        slopes = np.c_[
            np.full(len(left), SLOPES["income"]), debt_moves * SLOPES["debt"] * SCALES["debt"]
        ]
        rest = left / np.linalg.norm(slopes, DUAL_ORDERS[norm], axis=1)
        margins.append(np.linalg.norm(np.c_[choices[..., 0], rest], ORDERS[norm], axis=1).min())
    return np.array(margins)
