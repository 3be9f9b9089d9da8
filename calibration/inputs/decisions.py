"""The decision rule and the classes' names, from the settings that state them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calibration.config import ClassNames, Flips, ProblemSettings
from calibration.data.dataset import Dataset
from calibration.data.labels import match_labels
from calibration.data.reading import as_name, split_names
from calibration.data.text_encoding import read_characters
from calibration.data.units import Numbers
from calibration.graph.head.options import DecisionOptions
from calibration.graph.head.outputs import ClassLabels
from guard.bundle.decision import DecisionRule
from guard.bundle.manifest import ModelSpec
from guard.errors import GuardError, quote


def rule_settings(rule: DecisionRule) -> dict[str, Any]:
    """The settings that would state `rule`, apart from its flips."""
    return {
        "cutoff": rule.cutoffs or None,
        "multi_label": rule.multi_label,
        "top_k": rule.top_k if rule.top_k > 1 else None,
        "min_confidence": rule.min_confidence,
    }


def rule_differences(old: DecisionRule, new: DecisionRule) -> Iterator[tuple[str, object, object]]:
    """The flags that two rules must share for their decisions to be compared, with both values."""
    yield "--multi-label", old.multi_label, new.multi_label
    yield "--top-k", old.top_k, new.top_k


def stated_rule(settings: ProblemSettings, bundled: ModelSpec | None) -> DecisionOptions:
    """The decision options that the settings state. A bundle as MODEL fixes the scores' output."""
    stated = DecisionOptions(
        settings.output,
        read_cutoffs(settings.cutoff),
        settings.multi_label,
        settings.top_k,
        settings.min_confidence,
        settings.score_type,
        tuple(settings.drop_output),
    )
    if bundled is None:
        return stated
    is_probability = bundled.activation in ("probability", "sigmoid")
    return replace(
        stated,
        output=bundled.scores_output,
        multi_label=bundled.decision.multi_label,
        score_type=stated.score_type or ("probability" if is_probability else "logit"),
        drop_output=(),
    )


def read_cutoffs(given: Numbers | None) -> tuple[float, ...]:
    cutoffs = () if given is None else tuple(np.asarray(given, float).ravel().tolist())
    for cutoff in cutoffs:
        if not 0 < cutoff < 1:
            raise GuardError(
                f"--cutoff is {cutoff:g}; give a probability between 0 and 1, such as 0.2"
            )
    return cutoffs


def read_class_names(given: ClassNames | None) -> tuple[str, ...] | None:
    """The classes' names. A file has one a line, or all on one line between commas."""
    if given is None:
        return None
    if isinstance(given, os.PathLike) or (isinstance(given, str) and "," not in given):
        try:
            lines = [
                line.strip() for line in read_characters(Path(given))[0].split("\n") if line.strip()
            ]
        except OSError as error:
            raise GuardError(
                f"cannot read --class-names {quote(str(given))}: {error.strerror}; give a file "
                "with a name on each line, or names such as good,bad"
            ) from error
        given = lines[0] if len(lines) == 1 else lines
    names = tuple(map(as_name, split_names(given) if isinstance(given, str) else given))
    if "" in names or len(set(names)) < len(names):
        raise GuardError(
            f"--class-names holds {quote(list(names))}; give each class a name of its own"
        )
    return names


def with_flips(
    rule: DecisionRule, given: Flips | None, decisions: int, namings: Sequence[Sequence[str] | None]
) -> DecisionRule:
    """Add --flips to `rule`. A class is named as in one of the `namings`, or by its number."""
    if not given:
        return rule
    if rule.multi_label or rule.top_k > 1 or rule.min_confidence is not None:
        raise GuardError(
            "--flips is for one class a row, so it cannot go with --multi-label, --top-k or "
            "--min-confidence; leave it out"
        )
    listed = (
        given.split(",")
        if isinstance(given, str)
        else given.items()
        if isinstance(given, Mapping)
        else given
    )
    flips = [tuple(map(str, flip.split(":") if isinstance(flip, str) else flip)) for flip in listed]
    if any(len(flip) != 2 for flip in flips):
        raise GuardError(f"--flips is {quote(given)}; give FROM:TO, such as 1:0")
    places = class_places("--flips", [name for flip in flips for name in flip], decisions, namings)
    pairs = sorted(set(zip(places[::2], places[1::2], strict=True)))
    if any(source == target for source, target in pairs):
        raise GuardError("--flips leads from a class to itself; give FROM:TO with two classes")
    return replace(rule, flips=tuple(pairs))


def class_places(
    flag: str, names: Sequence[str], decisions: int, namings: Sequence[Sequence[str] | None]
) -> list[int]:
    """The class number of each of `names`, by the first of the `namings` that has them all.

    The numbers themselves are the last naming. So in 1:2, both are labels or both are numbers.
    """
    names = [name.strip() for name in names]
    known = [list(each) for each in (*namings, list(map(str, range(decisions)))) if each]
    known = [each for each in known if len(each) == decisions]
    for naming in known:
        if set(names) <= set(naming):
            return [naming.index(name) for name in names]
    unknown = next((n for n in names if not any(n in each for each in known)), names)
    remedy = f"one of {quote(known[0])}" if known[1:] else "a name from --class-names"
    raise GuardError(
        f"{flag} names the class {quote(unknown)}; give a class from 0 to {decisions - 1}, "
        f"or {remedy}"
    )


def with_matched_labels(
    dataset: Dataset, spec: ModelSpec, own: ClassLabels | None, given: tuple[str, ...] | None
) -> tuple[Dataset, list[str]]:
    """The dataset with its labels as decisions and a name for each decision, and any warnings.

    `own` are the model's class labels, and `given` the user's. Where either names the classes,
    labels and folders are matched by name. Otherwise numbers are the classes, and text goes by its
    sorted order if there is a label for each class. Labels that cannot be matched are dropped.
    """
    rule, count = spec.decision, spec.decisions
    if given is not None and len(given) != count:
        kind = "labels" if rule.multi_label else "classes"
        kind = "bands between its cut-offs" if count != spec.classes else kind
        raise GuardError(
            f"--class-names has {len(given):,} names, but the model has {count:,} {kind}; give one "
            "for each, in their order"
        )
    labels = dataset.labels
    names = None if given is None else list(given)
    if rule.multi_label:
        if labels is not None and labels.ndim == 1 and 0 <= labels.min() <= labels.max() < count:
            labels = np.eye(count, dtype=np.int64)[labels]
        usable = labels if labels is not None and labels.shape[1:] == (count,) else None
        return replace(dataset, labels=usable, classes=names), []
    if labels is not None and labels.ndim > 1:
        raise GuardError(
            f"the labels y have shape {list(labels.shape)}, with several a row; give "
            "--multi-label, or one class a row"
        )
    if count != spec.classes:  # No label says which band a row belongs in.
        return replace(dataset, labels=None, classes=names), []

    if own is not None and len(own) != count:
        own = None
    if names is None and own is not None and own != tuple(range(count)):
        names = list(map(as_name, own))
    if names is None and dataset.classes and len(dataset.classes) == count:
        names = dataset.classes
    if labels is None:
        return replace(dataset, classes=names), []
    if given and dataset.folders and set(dataset.folders) <= set(given):
        labels = dataset.labels_by_folder(given)
        return replace(dataset, labels=labels, classes=names, folders=()), []
    if given or (own and own != tuple(range(count))) or len(dataset.folders) != count:
        dataset = replace(dataset, folders=())
    seen = dataset.classes or np.unique(labels).tolist()
    is_given = given is not None and set(map(str, seen)) <= set(given)
    matched = match_labels(labels, dataset.classes, count, given if is_given else own)
    if given and dataset.classes and not is_given and not set(seen) <= set(own or ()):
        matched = None  # Their sorted order would go against the names.
    warnings = []
    if matched is None:
        warnings.append(
            f"The {len(seen):,} labels cannot be matched to the model's {count:,} classes, so "
            "accuracy is not measured: to have it, list them in --class-names, or name them by "
            "their class numbers."
        )
    return replace(dataset, labels=matched, classes=names), warnings
