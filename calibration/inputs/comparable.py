"""Checking that two bundles can be compared, and reading the same rows for both.

The bundles must agree on their inputs, their classes and their threat models. Each keeps its own
normalisation, cut-offs, scorer, promise and the categories that its calibration saw.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from calibration.data.dataset import Dataset, DataSource
from calibration.data.reading import Reading
from calibration.data.stored import StoredRows
from calibration.graph.head.outputs import declared_labels
from calibration.inputs.base_config import BaseConfig
from calibration.inputs.decisions import rule_differences, with_matched_labels
from calibration.inputs.problem import Problem
from calibration.inputs.relations import renamed
from calibration.inputs.segments import load_with_segments
from guard.bundle.columns import Column, Tolerance, encode_texts
from guard.bundle.manifest import Manifest
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import Relations
from guard.errors import GuardError, quote
from guard.rows.schema import Schema, Vocabularies, white_of

_ROUNDING = 1e-6
_SIZES = ("amount down", "amount up", "percent down", "percent up")

_Difference = tuple[str, object, object]  # What differs, then the old value and the new one.


def check_comparable(old: BaseConfig, new: BaseConfig, has_eps: bool) -> None:
    """Refuse bundles that mean different things by brittle. With `has_eps`, eps may differ."""
    again = f"calibrate the new model with --like {old.path}"
    kinds = (
        ("inputs", _inputs(old.manifest, new.manifest), "give bundles that read the same data"),
        (
            "classes",
            _classes(old, new),
            f"give bundles with the same classes in the same order, or if these are, {again}",
        ),
        ("threat models", _threats(old.manifest, new.manifest), again),
    )
    for kind, differences, remedy in kinds:
        for what, ours, theirs in differences:
            if not _is_same(ours, theirs):
                raise GuardError(
                    f"the bundles' {kind} differ: {what} is {_shown(ours)} in {old.path}, and "
                    f"{_shown(theirs)} in {new.path}; {remedy}"
                )
    if not has_eps and not _is_same(old.manifest.eps, new.manifest.eps):
        raise GuardError(
            f"the bundles' threat models differ: eps is {old.manifest.eps:.7g} in {old.path}, and "
            f"{new.manifest.eps:.7g} in {new.path}; give --eps to judge both at one, or {again}"
        )


def load_for_both(
    data: DataSource, limit: int | None, reading: Reading, old: BaseConfig, new: BaseConfig
) -> tuple[Dataset, Dataset]:
    """The data in each bundle's vocabulary. It is read once, since a capture goes on changing."""
    ours, theirs = (
        Schema.of_bundle(each.preprocessing, each.model.input_map)
        for each in (old.manifest, new.manifest)
    )
    vocabularies = tuple(
        own if own is None else tuple(dict.fromkeys(own + (other or ())))
        for own, other in zip(
            ours.vocabularies, theirs.vocabularies or ours.vocabularies, strict=False
        )
    )
    both = replace(
        ours,
        columns=ours.columns or theirs.columns,
        vocabularies=vocabularies,
        takes_missing=ours.takes_missing and theirs.takes_missing,
        split=tuple({*ours.split, *theirs.split}),
        white=theirs.white if ours.white is None else ours.white,
    )
    dataset = load_with_segments(data, limit, new.reading(reading).for_bundle(both))
    return _recoded(dataset, ours.vocabularies), _recoded(dataset, theirs.vocabularies)


def with_labels(problem: Problem, names: tuple[str, ...] | None) -> Problem:
    """A bundle's problem, with the data's labels matched to the classes, which have `names`."""
    own = declared_labels(problem.imported.graph) or names
    spec = problem.model.spec
    dataset, warnings = with_matched_labels(problem.dataset, spec, own, problem.class_names)
    dataset = replace(dataset, classes=list(names) if names else dataset.classes)
    return replace(problem, dataset=dataset, warnings=tuple(warnings))


def _inputs(old: Manifest, new: Manifest) -> Iterator[_Difference]:
    ours = old.preprocessing
    theirs = new.preprocessing
    yield "a row's shape", list(ours.row_shape), list(theirs.row_shape)
    if ours.columns and theirs.columns:
        for place, names in enumerate(zip(ours.columns, theirs.columns, strict=True)):
            yield f"the feature at place {place}", *names
    for name, *columns in _features(ours, theirs):
        kind, other = ("a number" if each.vocabulary is None else "text" for each in columns)
        yield f"the feature {name}", kind, other
    if (white := white_of(ours)) and (other_white := white_of(theirs)):
        yield "what integers are divided by", white, other_white
    if ours.framing and theirs.framing:
        yield "--resize", ours.framing.resize, theirs.framing.resize
        yield "--crop", ours.framing.crop, theirs.framing.crop
        yield "--interpolation", ours.framing.interpolation, theirs.framing.interpolation
        yield "whose preprocessing is followed", ours.framing.convention, theirs.framing.convention


def _classes(old: BaseConfig, new: BaseConfig) -> Iterator[_Difference]:
    ours = old.manifest.model
    theirs = new.manifest.model
    yield from rule_differences(ours.decision, theirs.decision)
    yield "their number", ours.classes, theirs.classes
    yield "the number of bands between cut-offs", ours.decisions, theirs.decisions
    if old.class_names and new.class_names:
        for number, names in enumerate(zip(old.class_names, new.class_names, strict=True)):
            yield f"class {number}", *names


def _threats(old: Manifest, new: Manifest) -> Iterator[_Difference]:
    """The parts of two threat models that must agree: all but eps and what the data decided."""
    ours = old.preprocessing
    theirs = new.preprocessing
    yield "--norm", old.norm, new.norm
    yield "--bounds", ours.bounds, theirs.bounds
    yield "--flips", old.model.decision.flips or None, new.model.decision.flips or None
    yield "--hold", _held(old), _held(new)
    for place, (name, one, other) in enumerate(_features(ours, theirs)):
        yield f"the cost of another category in {name}", one.category_cost, other.category_cost
        yield f"the cost of a missing value in {name}", one.missing_cost, other.missing_cost
        if one.category_cost is not None:
            yield f"the list of moves in {name}", _moves(one), _moves(other)
        scale, other_scale = (p.scale[place] if p.scale else 1.0 for p in (ours, theirs))
        if scale and other_scale and (one.tolerance or other.tolerance):
            # The scale of such a column is only its typical size in each sample.
            sizes = _sizes(one, scale), _sizes(other, other_scale)
            for what, size, other_size in zip(_SIZES, *sizes, strict=True):
                yield f"the {what} of {name}", size, other_size
        else:
            yield f"the scale of {name}, where 0 is frozen,", scale, other_scale
        if scale:
            yield f"--integer for {name}", one.integer, other.integer
            yield f"the step of {name}", one.step, other.step
            yield f"the range of {name}", _range(ours, place), _range(theirs, place)
    if ours.relations or theirs.relations:
        yield from _relations(ours, theirs)


def _relations(old: Preprocessing, new: Preprocessing) -> Iterator[_Difference]:
    """The relations that must agree. A fixed one-hot group changes no margin, so it is left out."""
    ours, theirs = old.relations or Relations(), new.relations or Relations()
    yield "max_changed", ours.max_changed, theirs.max_changed
    rules = _rules(old, ours), _rules(new, theirs)
    for key in sorted(rules[0].keys() ^ rules[1].keys()):
        yield rules[0].get(key) or rules[1][key], key in rules[0], key in rules[1]


def _rules(preprocessing: Preprocessing, relations: Relations) -> dict[str, str]:
    """Each relation's description for messages, under a key that ignores names and spacing."""
    names = map(preprocessing.feature_name, range(preprocessing.row_shape[0]))
    plain = renamed(relations, {name: f"_{place}_" for place, name in enumerate(names)})
    rules = {}
    for text, own in zip(relations.constraints, plain.constraints, strict=True):
        rules[own] = f"the constraint {quote(text)}"
    for pair, own_pair in zip(relations.derived, plain.derived, strict=True):
        rules["=".join(own_pair)] = f"the formula {quote(' = '.join(pair))}"
    for group in (group for group in plain.one_hot if group.cost is not None):
        ends = [*group.columns, "none"]
        moves = sorted((ends[start], ends[end]) for start, end in group.moves or ())
        key = f"{sorted(group.columns)} {group.may_be_empty} {group.cost:.6g} {moves}"
        rules[key] = f"the group {quote(group.name)}, with its categories, moves and cost,"
    return {"".join(key.split()): words for key, words in rules.items()}


def _sizes(column: Column, scale: float) -> tuple[float, ...]:
    each = column.tolerance or Tolerance(scale, scale)
    return tuple(map(float, (each.down, each.up, 100 * each.down_share, 100 * each.up_share)))


def _moves(column: Column) -> list[tuple[object, object]] | str:
    spelt = float if column.vocabulary is None else column.text
    return sorted((spelt(start), spelt(end)) for start, end in column.moves or ()) or "any"


def _features(old: Preprocessing, new: Preprocessing) -> Iterator[tuple[str, Column, Column]]:
    """Each feature's name and two columns, unless neither bundle describes single features."""
    if any(each.table or each.scale or each.feature_bounds for each in (old, new)):
        plain = (Column(),) * math.prod(old.row_shape)
        for place, columns in enumerate(zip(old.table or plain, new.table or plain, strict=True)):
            yield quote(old.feature_name(place)), *columns


def _range(preprocessing: Preprocessing, place: int) -> tuple[float | None, float | None]:
    return preprocessing.feature_bounds[place] if preprocessing.feature_bounds else (None, None)


def _held(manifest: Manifest) -> dict[str, float] | None:
    held = manifest.model.input_map.held
    return {each.name: each.value for each in held if each.value is not None} or None


def _is_same(ours: object, theirs: object) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=_ROUNDING)
    return ours == theirs


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:.7g}"
    return "none" if value is None else quote(value)


def _recoded(dataset: Dataset, vocabularies: Vocabularies) -> Dataset:
    """The dataset with each text column encoded again, by its place in `vocabularies`."""
    if all(each is None for each in vocabularies) or not dataset.vocabularies:
        return dataset
    x = np.array(dataset.x[:])
    for place, known in enumerate(vocabularies):
        if known is not None:
            cells = map(Column(vocabulary=dataset.vocabularies[place]).text, x[:, place].tolist())
            x[:, place] = encode_texts(cells, known)
    return replace(dataset, x=StoredRows.of(x), vocabularies=vocabularies)
