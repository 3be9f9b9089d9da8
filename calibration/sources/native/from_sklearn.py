"""A fitted classifier of scikit-learn, or a pipeline that ends in one.

Trees are written from their own nodes, since skl2onnx reads the categories of histogram boosting
wrongly, and rounds a forest's votes so that ties fall otherwise. It converts all other classifiers.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.ensemble import (
    ExtraTreesClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.pipeline import Pipeline
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier
from sklearn.utils.validation import check_is_fitted

from calibration.graph.original import Answers
from calibration.sources.native.libraries import library_of
from calibration.sources.native.pipeline import Features, converted, transformed
from calibration.sources.native.table import NativeModel, Rows, TableWriter
from calibration.sources.native.trees import Tree, Trees, write_trees
from guard.errors import GuardError

_LIBRARIES = {"xgboost": "XGBoost", "lightgbm": "LightGBM"}
_FORESTS = (
    RandomForestClassifier,
    ExtraTreesClassifier,
    DecisionTreeClassifier,
    ExtraTreeClassifier,
)


def from_estimator(model: Any, names: Sequence[str] | None) -> NativeModel:
    """Convert a fitted classifier or pipeline. `names` name its columns if it does not."""
    steps = _steps(model)
    last = steps.pop()
    _check(model, last)
    own = next((step.feature_names_in_ for step in (*steps, last)[:1] if _is_named(step)), None)
    is_xgboost = library_of(last) == "xgboost" and not steps
    count = (steps[0] if steps else last).n_features_in_
    given = names if own is None else list(map(str, own))
    writer = TableWriter(given, count, np.float32 if is_xgboost else np.float64)
    features = Features(writer.columns)
    for step in steps:
        features = transformed(writer, step, features)
    classes = np.asarray(last.classes_)

    def predict(rows: Rows) -> Answers:
        with warnings.catch_warnings(action="ignore"):
            scores = model.predict_proba(rows) if hasattr(model, "predict_proba") else None
            labels = np.asarray(model.predict(rows))
        return Answers(scores, pd.Index(classes).get_indexer(labels) if labels.ndim == 1 else None)

    outputs = _classify(writer, last, features, classes.tolist())
    library = _LIBRARIES.get(library_of(last) or "", "scikit-learn")
    # Only a ColumnTransformer can drop an input, and it then does without that column.
    keeps_inputs = not steps or not hasattr(steps[0], "transformers_") or own is None
    return writer.finish(library, outputs, classes.tolist(), predict, keeps_inputs)


def _steps(model: Any) -> list[Any]:
    """The estimators that a row passes through, out of any pipelines and searches."""
    if hasattr(model, "best_estimator_"):
        return _steps(model.best_estimator_)
    if not isinstance(model, Pipeline):
        return [model]
    # A sampler of imbalanced-learn acts only in training.
    acting = (step for _, step in model.steps if not hasattr(step, "fit_resample"))
    return [each for step in acting if step not in (None, "passthrough") for each in _steps(step)]


def _is_named(step: Any) -> bool:
    """Whether a step was fitted on named columns. LightGBM makes up names for an array's."""
    names = list(getattr(step, "feature_names_in_", ()))
    return names != [f"Column_{place}" for place in range(len(names))]


def _check(model: Any, last: Any) -> None:
    """Stop unless the model is fitted, and its `last` step is a classifier that we can read."""
    name = type(last).__name__
    if not is_classifier(last):
        raise GuardError(
            f"the model is a {name}, which is no classifier; give one, or a pipeline that ends "
            "in one"
        )
    try:
        check_is_fitted(model)
    except NotFittedError as error:
        raise GuardError(f"the {name} is not fitted; call its fit first") from error
    if isinstance(last.classes_, list):
        raise GuardError(
            f"the {name} has several outputs; give the classifier of one, or convert it with "
            "skl2onnx and give --multi-label"
        )
    if hasattr(last, "response_method"):
        raise GuardError(
            f"the {name} wraps a classifier with a threshold; give that classifier, which is its "
            "estimator_, and the threshold as --cutoff"
        )


def _classify(
    writer: TableWriter, model: Any, features: Features, classes: list[Any]
) -> tuple[str, str]:
    """Write the classifier's nodes, and return the names of its label and its scores."""
    if (trees := _trees(model, features.is_sparse)) is not None:
        outputs = write_trees(writer, trees, features.columns, classes)
        if library_of(model) == "sklearn":  # Its own encoder takes the column as it is.
            writer.notes.categoricals.clear()
        return outputs
    x = writer.numbers(features.columns)
    if type(model) in (LogisticRegression, LogisticRegressionCV):
        # In float64, skl2onnx divides the probabilities by their sum, which hides the logits.
        weighted = writer.op("MatMul", x, writer.constant(model.coef_.T))
        sums = writer.as_float(writer.op("Add", weighted, writer.constant(model.intercept_)))
        return writer.classify(sums, "sigmoid" if len(classes) == 2 else "softmax", classes)
    label, scores = converted(writer, model, x, len(features.columns))
    return label, scores


def _trees(model: Any, is_sparse: bool) -> Trees | None:
    if library_of(model) == "xgboost":
        from calibration.sources.native.from_xgboost import read_estimator

        return read_estimator(model, is_sparse)
    if library_of(model) == "lightgbm":
        from calibration.sources.native.from_lightgbm import read_booster

        return read_booster(model.booster_)
    if type(model) is HistGradientBoostingClassifier:
        return _histogram_boosting(model)
    return _forest(model) if type(model) in _FORESTS else None


def _forest(model: Any) -> Trees:
    """Read a decision tree, a random forest or extra trees.

    scikit-learn rounds features to float32 and compares them with thresholds in float64, so each
    threshold is rounded down.
    """
    trees = []
    for nodes in (each.tree_ for each in getattr(model, "estimators_", [model])):
        threshold = nodes.threshold.astype(np.float32)
        below = np.nextafter(threshold, np.float32(-np.inf))
        trees.append(
            Tree(
                nodes.feature,
                np.where(threshold > nodes.threshold, below, threshold),
                nodes.children_left,
                nodes.children_right,
                nodes.missing_go_to_left > 0,
                nodes.value[:, 0],
            )
        )
    base, features = np.zeros(len(model.classes_)), model.n_features_in_
    return Trees(trees, base, "votes", None, features, dtype=np.float32, divisor=len(trees))


def _histogram_boosting(model: Any) -> Trees:
    """Read a HistGradientBoostingClassifier from its private fields, since it has no public ones.

    Its trees number the categorical features first.
    """
    order, levels = np.arange(model.n_features_in_), {}
    if model.is_categorical_ is not None:
        order = np.argsort(~model.is_categorical_, kind="stable")
        encoded = model._preprocessor.named_transformers_["encoder"].categories_
        levels = {int(n): pd.Index(each).dropna() for n, each in zip(order, encoded, strict=False)}
    trees = []
    for predictors in model._predictors:
        for first_sum, predictor in enumerate(predictors):
            nodes = predictor.nodes
            words = predictor.raw_left_cat_bitsets.astype("<u4").view(np.uint8)
            bits = np.unpackbits(words, axis=1, bitorder="little")
            categories = {
                node: np.flatnonzero(bits[nodes["bitset_idx"][node]]).tolist()
                for node in np.flatnonzero(nodes["is_categorical"]).tolist()
            }
            trees.append(
                Tree(
                    order[nodes["feature_idx"]],
                    nodes["num_threshold"],
                    np.where(nodes["is_leaf"], -1, nodes["left"].astype(int)),
                    nodes["right"],
                    nodes["missing_go_to_left"] > 0,
                    nodes["value"][:, None],
                    first_sum,
                    categories,
                )
            )
    base = model._baseline_prediction.ravel()
    return Trees(trees, base, "softmax" if base[1:].size else "sigmoid", None, len(order), levels)
