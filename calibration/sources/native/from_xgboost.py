"""XGBoost's models, read from the JSON that the library itself writes of them.

Boosting, dart and random forests are read, with several labels and vector leaves. XGBoost's own
files do not store `missing=`, so that counts only for an XGBClassifier from Python or a pickle.
"""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xgboost

from calibration.graph.links import logit, softmax
from calibration.graph.original import Answers
from calibration.sources.native.table import Link, NativeModel, Rows, TableWriter
from calibration.sources.native.trees import Tree, Trees, write_trees
from guard.errors import GuardError, one_line, quote
from guard.tensors import Array

_LOGISTIC = ("binary:logistic", "reg:logistic")
_SOFTMAX = ("multi:softprob", "multi:softmax")


def load_xgboost(path: Path, names: Sequence[str] | None) -> NativeModel:
    """Load a file of XGBoost. `names` name its columns if the model itself does not.

    The model decides as the class that saved it does: after early stopping, an XGBClassifier stops
    at the best round, and a Booster does not.
    """
    booster = xgboost.Booster()
    try:
        with warnings.catch_warnings(action="ignore"):
            booster.load_model(bytearray(path.read_bytes()))
    except (xgboost.core.XGBoostError, UnicodeDecodeError) as error:
        cause = one_line(str(error).partition("Stack trace")[0].rpartition(": ")[2])[:200]
        raise GuardError(
            f"XGBoost {xgboost.__version__} cannot load {path} ({cause}); give a file that its "
            "save_model wrote, as .json or .ubj"
        ) from error
    return from_booster(booster, names, stops_early=booster.attr("scikit_learn") is not None)


def from_booster(
    booster: xgboost.Booster, names: Sequence[str] | None, stops_early: bool = False
) -> NativeModel:
    """Convert a Booster. With `stops_early`, the rounds after the best one are left out."""
    rounds, best = booster.num_boosted_rounds(), _best_rounds(booster)
    used = best if stops_early else rounds
    model = _read(booster, used)
    writer = TableWriter(model.names or names, model.features, np.float32)
    if best < used:
        writer.notes.warnings.append(
            f"All {rounds:,} rounds of the XGBoost model are guarded, as Booster.predict uses "
            f"them, though training found {best:,} best. If you serve those, save booster[:{best}]."
        )

    def predict(rows: Rows) -> Answers:
        matrix = xgboost.DMatrix(rows, enable_categorical=True)
        is_softmax = model.link == "softmax"  # One of its two objectives gives only the class.
        scores = booster.predict(
            matrix, output_margin=is_softmax, iteration_range=(0, used), validate_features=False
        )
        return Answers.of(softmax(scores) if is_softmax else scores)

    outputs = write_trees(writer, model, writer.columns, model.classes)
    return writer.finish("XGBoost", outputs, model.classes, predict)


def read_estimator(estimator: xgboost.XGBModel, is_sparse: bool) -> Trees:
    """The trees of an XGBClassifier. To XGBoost, the zeros of a sparse matrix are missing."""
    booster = estimator.get_booster()
    model = _read(booster, _best_rounds(booster))
    marker = float(np.float32(np.nan if estimator.missing is None else estimator.missing))
    if is_sparse and marker != 0 and not np.isnan(marker):
        raise GuardError(
            f"XGBoost takes both {marker:g} and the zeros of its sparse input as missing; fit the "
            "pipeline with sparse_output=False, or without missing="
        )
    if np.isnan(marker := 0 if is_sparse else marker):
        return model
    trees = [replace(each, has_marker=np.ones(len(each.left), bool)) for each in model.trees]
    return replace(model, trees=trees, marker=marker, is_sparse=is_sparse)


def _best_rounds(booster: xgboost.Booster) -> int:
    rounds, best = booster.num_boosted_rounds(), booster.attr("best_iteration")
    return rounds if best is None else min(rounds, int(best) + 1)


def _read(booster: xgboost.Booster, rounds: int) -> Trees:
    learner = json.loads(booster.save_raw("json"))["learner"]  # It may hold NaN.
    objective, boosting = learner["objective"]["name"], learner["gradient_booster"]
    if objective not in (*_LOGISTIC, *_SOFTMAX):
        kind = {"rank": "is a ranker", "binary": "gives no probabilities"}
        raise GuardError(
            f"the XGBoost model {kind.get(objective.partition(':')[0], 'is a regressor')}, with "
            f"the objective {quote(objective)}; give a classifier, trained with binary:logistic or "
            "multi:softprob"
        )
    if boosting["name"] == "gblinear":
        raise GuardError(
            "the XGBoost model is gblinear, and only its trees are read; train it with gbtree, or "
            "give scikit-learn's LogisticRegression"
        )
    dump, sizes = boosting.get("gbtree", boosting)["model"], learner["learner_model_param"]
    count = dump["iteration_indptr"][rounds]
    weights = boosting.get("weight_drop", [1.0] * count)  # Of dart.
    trees = list(map(_tree, dump["trees"][:count], dump["tree_info"], weights))
    sums = max(int(sizes["num_class"]), int(sizes["num_target"]))
    base = np.resize(np.array(json.loads(sizes["base_score"]), np.float32), sums)
    link: Link = "softmax" if objective in _SOFTMAX else "labels" if sums > 1 else "sigmoid"
    return Trees(
        trees,
        base if link == "softmax" else logit(base),
        link,
        booster.feature_names,
        booster.num_features(),
        _levels(booster, dump.get("cats", {}).get("enc", []), trees),
        np.float32,
        is_strict=True,
    )


def _tree(dump: dict[str, Any], first_sum: int, weight: float) -> Tree:
    left, right = np.array(dump["left_children"]), np.array(dump["right_children"])
    conditions = np.array(dump["split_conditions"], np.float32)
    values: Array = conditions[:, None]
    if (width := int(dump["tree_param"]["size_leaf_vector"])) > 1:
        # Where leaves are vectors, a leaf's right child is its place among them.
        leaves = np.array(dump["leaf_weights"], np.float32).reshape(-1, width)
        values = leaves[np.where(left < 0, right, 0)]
    sets = zip(
        *(dump[f"categories_{part}"] for part in ("nodes", "segments", "sizes")), strict=True
    )
    categories = {node: dump["categories"][start : start + size] for node, start, size in sets}
    # XGBoost sends the categories that it lists to the right.
    is_swapped = np.isin(np.arange(len(left)), list(categories)) & (left >= 0)
    return Tree(
        np.array(dump["split_indices"]),
        conditions,
        np.where(is_swapped, right, left),
        np.where(is_swapped, left, right),
        np.array(dump["default_left"], bool) != is_swapped,
        values * np.float32(weight),
        first_sum,
        categories,
    )


def _levels(
    booster: xgboost.Booster, stored: list[dict[str, Any]], trees: Sequence[Tree]
) -> dict[int, pd.Index | None]:
    """Each categorical feature's levels. XGBoost stores those of a frame, from its version 3.1."""
    declared = [place for place, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    tested = (int(tree.feature[node]) for tree in trees for node in tree.categories)
    levels: dict[int, pd.Index | None] = dict.fromkeys([*declared, *tested])
    if not any(each["values"] for each in stored):
        return levels
    arrays = booster.get_categories(export_to_arrow=True).to_arrow()
    for place, ((name, array), own) in enumerate(zip(arrays, stored, strict=True)):
        if "offsets" in own and not all(0 <= byte < 128 for byte in own["values"]):
            raise GuardError(
                f"the categories of {quote(name)} have letters outside ASCII, and XGBoost cuts "
                "such names short when it stores them; train the model with ASCII names, or on "
                "the column's codes"
            )
        if array is not None and len(array):
            levels[place] = pd.Index(array.to_numpy(zero_copy_only=False))
    return levels
