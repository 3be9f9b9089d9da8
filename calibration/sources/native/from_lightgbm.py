"""LightGBM's models, read from the text that the library itself writes of them.

Boosting, dart and random forests are read, with `multiclassova`, `sigmoid` and `zero_as_missing`.
The graph compares features in float64, as the library does.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd

from calibration.graph.original import Answers
from calibration.sources.native.table import Link, NativeModel, Rows, TableWriter
from calibration.sources.native.trees import Tree, Trees, write_trees
from guard.errors import GuardError, one_line, quote
from guard.tensors import Array

_LINKS: dict[str, Link] = {
    "binary": "sigmoid",
    "cross_entropy": "sigmoid",
    "multiclass": "softmax",
    "multiclassova": "one_vs_rest",
}
_RANKERS = ("lambdarank", "rank_xendcg")
_ZERO = float(np.float32(1e-35))  # LightGBM reads a number of this size or less as 0.
_IS_CATEGORICAL, _DEFAULT_IS_LEFT = 1, 2  # Bits of a split's decision type.
_NONE_MISSING, _ZERO_MISSING = 0, 1  # Its next two bits. The third value means NaN.
_END = "\nend of trees"


def load_lightgbm(path: Path, names: Sequence[str] | None) -> NativeModel:
    """Load a file of LightGBM. `names` name its columns if the model itself does not."""
    text = path.read_text("utf-8", errors="replace")
    try:
        if not text.startswith("tree") or _END not in text:
            raise ValueError("it is cut short, or is no model")
        # With the trees' sizes, LightGBM parses them in threads, where an error ends the process.
        booster = lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))
    except (lightgbm.basic.LightGBMError, ValueError) as error:
        raise GuardError(
            f"LightGBM {lightgbm.__version__} cannot load {path} ({one_line(error)[:200]}); give a "
            "file that its save_model wrote"
        ) from error
    return from_booster(booster, names)


def from_booster(booster: lightgbm.Booster, names: Sequence[str] | None) -> NativeModel:
    model = read_booster(booster)
    writer = TableWriter(model.names or names, model.features, np.float64)

    def predict(rows: Rows) -> Answers:
        return Answers.of(np.asarray(booster.predict(rows)))

    outputs = write_trees(writer, model, writer.columns, model.classes)
    return writer.finish("LightGBM", outputs, model.classes, predict)


def read_booster(booster: lightgbm.Booster) -> Trees:
    """Its trees up to the best iteration, which are those that it predicts with."""
    text, _, settings = booster.model_to_string().partition(_END)
    header, *dumps = map(_fields, text.split("\nTree="))
    objective, *options = header.get("objective", "custom").split()
    if objective not in _LINKS:
        kind = "is a ranker" if objective in _RANKERS else "is a regressor, or has no probabilities"
        raise GuardError(
            f"the LightGBM model {kind}, with the objective {quote(objective)}; give a classifier, "
            "trained with binary or multiclass"
        )
    if any(dump.get("is_linear") == "1" for dump in dumps):
        raise GuardError(
            "the LightGBM model has linear trees, and only constant leaves are read; train it "
            "without linear_tree"
        )
    sums = int(header["num_tree_per_iteration"])
    slope = float(dict(each.split(":") for each in options).get("sigmoid", 1))
    slope /= max(1, len(dumps) // sums) if "average_output" in header else 1
    trees = [_tree(dump, number % sums, slope) for number, dump in enumerate(dumps)]
    names = booster.feature_name()
    is_named = names != [f"Column_{place}" for place in range(len(names))]
    return Trees(
        trees,
        np.zeros(sums),
        _LINKS[objective],
        names if is_named else None,
        len(names),
        _levels(header["feature_infos"].split(), settings, booster.pandas_categorical or []),
        marker=0,
        marker_radius=_ZERO,
    )


def _fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _tree(dump: dict[str, str], first_sum: int, slope: float) -> Tree:
    """Read one tree, with its leaves numbered after its splits and multiplied by `slope`."""
    leaves = np.array(dump["leaf_value"].split(), float)
    splits = len(leaves) - 1

    def field(name: str, dtype: type = int) -> Array:
        return np.array(dump.get(name, "").split(), dtype)

    def padded(values: Array, fill: float = 0) -> Array:
        return np.append(values[:splits], np.full(len(leaves), fill, values.dtype))

    def children(name: str) -> Array:
        return padded(np.where(field(name) < 0, splits + ~field(name), field(name)), -1)

    kind, threshold = field("decision_type"), field("threshold", float)
    is_categorical, missing = (kind & _IS_CATEGORICAL) > 0, kind >> 2 & 3
    words, ends = field("cat_threshold").astype("<u4"), field("cat_boundaries")
    categories = {}
    for node in np.flatnonzero(is_categorical).tolist():
        own = words[ends[int(threshold[node])] : ends[int(threshold[node]) + 1]]
        bits = np.unpackbits(own.view(np.uint8), bitorder="little")
        categories[node] = np.flatnonzero(bits).tolist()
    around_zero = np.where(threshold < 0, np.nextafter(-_ZERO, -1), _ZERO)
    threshold = np.where(np.abs(threshold) <= _ZERO, around_zero, threshold)
    # Where training met no missing value, one is read as 0. A missing category goes right.
    missing_is_left = np.where(
        missing == _NONE_MISSING, threshold >= 0, kind & _DEFAULT_IS_LEFT > 0
    )
    return Tree(
        padded(field("split_feature")),
        padded(threshold),
        children("left_child"),
        children("right_child"),
        padded(missing_is_left & ~is_categorical),
        np.append(np.zeros(splits), leaves * slope)[:, None],
        first_sum,
        categories,
        padded((missing == _ZERO_MISSING) & ~is_categorical),
    )


def _levels(
    infos: Sequence[str], settings: str, stored: Sequence[Sequence[Any]]
) -> dict[int, pd.Index | None]:
    """Each categorical feature's levels, or None where it was given as codes.

    LightGBM stores the levels of a frame's categorical columns in their order, and not which
    columns those were. `infos` has each feature's codes, or its range, or "none" if it is unused.
    An ordered column is not declared as categorical, and is split by the range of its codes.
    """
    listed = re.search(r"\[categorical_feature: ([0-9,]+)\]", settings)
    declared = set(map(int, listed[1].split(","))) if listed else set()
    coded = {place for place, info in enumerate(infos) if info != "none" and info[0] != "["}
    declared |= coded
    values = [
        np.array(re.findall(r"[-+.e0-9]+", info.replace("none", "")), float) for info in infos
    ]

    def fits(place: int, levels: Sequence[Any]) -> bool:
        least = -1 if place in coded else 0
        return bool(np.isin(values[place], np.arange(least, len(levels))).all())

    def is_declared(place: int, levels: Sequence[Any]) -> bool:
        return place in declared and fits(place, levels)

    def is_filled(place: int, levels: Sequence[Any]) -> bool:
        """Whether the levels fit, and if they are strings, the feature's codes use them all.

        A wrong place for strings would show once the data is read, and one for numbers would not.
        """
        is_text = any(isinstance(each, str) for each in levels)
        is_tight = place in declared or values[place].max(initial=0) == len(levels) - 1
        return fits(place, levels) and (is_tight or not is_text)

    for test in (is_declared, is_filled, fits):
        first = _earliest(range(len(infos)), stored, test)
        if first is None:
            continue
        if first[::-1] == _earliest(range(len(infos))[::-1], stored[::-1], test):
            return dict.fromkeys(coded) | dict(zip(first, map(pd.Index, stored), strict=True))
        break
    raise GuardError(
        "the LightGBM model does not say to which columns its lists of categories belong, such as "
        f"{quote(stored[0])}; train it with every categorical column unordered and of the type "
        "category, and with categorical_feature left at auto"
    )


def _earliest(
    places: range, stored: Sequence[Sequence[Any]], fits: Callable[[int, Sequence[Any]], bool]
) -> list[int] | None:
    """Match each list of categories, in order, to the next of `places` that it fits.

    Returns None if one of the lists finds no place.
    """
    left = iter(places)
    found = [next((place for place in left if fits(place, levels)), -1) for levels in stored]
    return None if -1 in found else found
