"""The preflight: signs of the usual mistakes, from the model's answers on a sample of rows.

An alarm stops the run. It can be a false one, so --accept lets it pass by its name. A warning
leaves the results true as they are stated, and says that the user may have meant something else.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np

from calibration.checks import Alarm
from calibration.data.dataset import Dataset
from calibration.data.units import choose_preprocessing
from calibration.inputs.channels import channel_stride
from calibration.stats.paired import (
    balanced_accuracy,
    clearly_more_accurate,
    leads_in_balanced_accuracy,
)
from guard.bundle.columns import Column
from guard.bundle.decision_kinds import Labels
from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import WHITE, Preprocessing
from guard.errors import GuardError, quote
from guard.tensors import Array

ROWS_TO_JUDGE = 50
_NEAR_CHANCE = 0.08
_NEARLY_ALL = 0.95
_TIE = 1e-7  # Logits this close give equal probabilities in float32.
_FEWEST_TIES = 5
_SWAPS = 120  # Every pair, for up to 16 columns.
_USUAL_LEVELS = np.array([0.25, 0.5, *range(1, 33)])  # Of eps, over 255.
_USUAL_NORMALISATIONS = [
    ((0.0,), (1.0,)),
    ((0.0,), (1 / 255,)),
    ((0.5,), (0.5,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet's.
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),  # CIFAR-10's.
    ((0.1307,), (0.3081,)),  # MNIST's.
]
_UNEVEN_SPREAD = 100
_ROUNDING = 1e-6  # Of a value. A feature that varies less is constant.
_ON_A_SPLIT = 0.05  # The share of rows, from which whole numbers on splits are worth a warning.
_MANY_FEATURES = 100


@dataclass(frozen=True)
class Trial:
    """The model's logits on a random sample, the rows at `index`, and what the checks need."""

    dataset: Dataset
    preprocessing: Preprocessing
    spec: ModelSpec
    index: Array
    logits: Array
    logits_of: Callable[[Array], Array]  # For normalised rows.
    cheap: bool  # The model is fast enough to run again for each suspected mistake.
    ordered: bool  # The model or the user has said in which order it takes a table's columns.
    normalised: bool  # The user, a bundle or a capture has said how the model's input is made.
    makes_promise: bool  # The rows are taken as a sample of traffic.
    eps: float | None  # Where the user has given one.
    is_pretrained: bool = False  # The model's own files say how its input is made, and no flag can.

    @property
    def labels(self) -> Array | None:
        """The sample's labels, or None unless the data has one class a row."""
        labels = self.dataset.labels
        return None if labels is None or labels.ndim > 1 else labels[self.index]

    @property
    def right(self) -> Array:
        return np.asarray(self.logits.argmax(axis=1) == self.labels)

    @property
    def has_classes(self) -> bool:
        return not isinstance(self.spec.decision.kind, Labels)

    @property
    def is_image(self) -> bool:
        return len(self.preprocessing.row_shape) == 3

    @property
    def is_in_levels(self) -> bool:
        """Whether the rows look like images whose data units are 8-bit levels."""
        return self.is_image and self.dataset.low >= 0 and 128 <= self.dataset.high <= WHITE

    @property
    def looks_normalised(self) -> bool:
        is_plain = self.preprocessing.bounds is None and not self.preprocessing.normalises
        return self.is_image and is_plain and self.dataset.low < 0

    @property
    def is_one_class(self) -> bool:
        """Whether nearly every row gets one class, although the labels, if any, are more varied."""
        if len(self.index) < ROWS_TO_JUDGE or not self.has_classes:
            return False
        decisions = self.logits.argmax(axis=1), self.spec.decision.decide(self.logits)
        commonest = min(map(_commonest_share, decisions))
        return commonest >= _NEARLY_ALL and (
            self.labels is None or _commonest_share(self.labels) < commonest - 0.1
        )

    def right_with(self, other: Preprocessing) -> Array:
        """The rows that the model gets right under another preprocessing."""
        chunks = self.dataset.x.take(self.index).chunks()
        logits = np.concatenate([self.logits_of(other.prepare(chunk)) for chunk in chunks])
        return np.asarray(logits.argmax(axis=1) == self.labels)

    def is_beaten_by(self, theirs: Array, labels: Array) -> bool:
        """Whether `theirs` is clearly more accurate, and not just by favouring one class."""
        is_fairer = balanced_accuracy(theirs, labels) > balanced_accuracy(self.right, labels)
        return is_fairer and clearly_more_accurate(theirs, self.right)


def find_alarms(trial: Trial, class_order: Alarm | None) -> Iterator[Alarm | None]:
    """Each check's alarm or None, with the most specific cause first.

    The checks are lazy, so one runs only if the run gets past those before it.
    """
    yield _eps_units(trial)
    if not trial.has_classes:
        return
    spread = np.ptp(trial.logits, axis=1).max()
    if spread < _TIE and len(trial.index) >= _FEWEST_TIES:  # The other signs would mislead.
        yield Alarm(
            "ties",
            f"on every row the classes tie, with scores at most {spread:.1g} apart, so there is no "
            "boundary to find; check that the model's trained weights were loaded",
        )
        return
    if (labels := trial.labels) is not None:
        if not trial.is_pretrained:
            yield _channels(trial, labels)
            yield _normalisation(trial, labels)
        yield class_order
        yield _column_order(trial, labels)
        yield _accuracy(trial, labels)
    yield _one_class(trial)


def _eps_units(trial: Trial) -> Alarm | None:
    """An alarm for an eps such as 8/255 on images that do not run from 0 to 1."""
    if trial.eps is None or not np.isclose(trial.eps * WHITE, _USUAL_LEVELS, 1e-6, 0).any():
        return None
    levels = trial.eps * WHITE
    span = f"[{trial.dataset.low:.4g}, {trial.dataset.high:.4g}]"
    if trial.is_in_levels:
        remedy = f"give --eps {levels:g} and --bounds 0,255, or save them as uint8"
    elif trial.looks_normalised:
        remedy = "give the plain images, with the model's --mean and --std"
    else:
        return None
    return Alarm(
        "eps-units",
        f"--eps {levels:g}/255 suits pixels from 0 to 1, but it is in the data's units, and these "
        f"images span {span}; {remedy}",
    )


def _channels(trial: Trial, labels: Array) -> Alarm | None:
    """An alarm if the model is clearly more accurate with red and blue swapped."""
    preprocessing = trial.preprocessing
    stride = channel_stride(trial.dataset, preprocessing.row_shape)
    if stride is None:
        return None
    other = replace(
        preprocessing,
        channels="rgb" if preprocessing.channels == "bgr" else "bgr",
        channel_stride=stride,
    )
    if not trial.is_beaten_by(theirs := trial.right_with(other), labels):
        return None
    return Alarm(
        "channels",
        f"accuracy rises from {trial.right.mean():.1%} to {theirs.mean():.1%} if red and blue "
        f"change places; give --channels {other.channels}",
    )


def _normalisation(trial: Trial, labels: Array) -> Alarm | None:
    """An alarm if a usual normalisation, such as ImageNet's, is clearly more accurate."""
    dataset, best, found = trial.dataset, trial.right, None
    unit = WHITE if trial.is_in_levels else 1
    if dataset.low < 0 or dataset.high > unit or len(dataset.x.shape) < 3:
        return None
    if trial.normalised and not trial.cheap and not (_is_near_chance(trial) or trial.is_one_class):
        return None
    row_shape, white = trial.preprocessing.row_shape, trial.preprocessing.white
    for usual in _USUAL_NORMALISATIONS:
        mean, std = (tuple(unit * value for value in values) for values in usual)
        try:
            other = choose_preprocessing(dataset, row_shape, mean, std, None, white)
        except GuardError:  # It is for another number of channels.
            continue
        other = replace(trial.preprocessing, mean=other.mean, std=other.std, axis=other.axis)
        if (theirs := trial.right_with(other)).sum() > best.sum():
            best, found = theirs, (mean, std)
    if found is None or not trial.is_beaten_by(best, labels):
        return None
    mean_text, std_text = (
        ",".join("1/255" if value == 1 / 255 else f"{value:g}" for value in values)
        for values in found
    )
    return Alarm(
        "normalisation",
        f"accuracy is {trial.right.mean():.1%} on {len(labels)} rows, and with --mean {mean_text} "
        f"--std {std_text} it is {best.mean():.1%}; give the values that the model was trained "
        "with",
    )


def _column_order(trial: Trial, labels: Array) -> Alarm | None:
    """An alarm if two columns are clearly more accurate in each other's place."""
    dataset, preprocessing = trial.dataset, trial.preprocessing
    if dataset.columns is None or trial.ordered or len(preprocessing.row_shape) != 1:
        return None
    rows, right = dataset.x[trial.index], trial.right
    pairs = np.transpose(np.triu_indices(len(dataset.columns), 1))
    for pair in np.random.default_rng(0).permutation(pairs)[: _SWAPS if trial.cheap else 0]:
        swapped = rows.copy()
        swapped[:, pair] = rows[:, pair[::-1]]
        theirs = trial.logits_of(preprocessing.prepare(swapped)).argmax(axis=1) == labels
        if clearly_more_accurate(theirs, right) and leads_in_balanced_accuracy(
            theirs, right, labels
        ):
            first, second = (quote(dataset.columns[number]) for number in pair)
            return Alarm(
                "column-order",
                f"accuracy rises from {right.mean():.1%} to {theirs.mean():.1%} if the columns "
                f"{first} and {second} change places; list the columns with --columns, in the "
                "order that the model was trained on",
            )
    return None


def _accuracy(trial: Trial, labels: Array) -> Alarm | None:
    if not _is_near_chance(trial):
        return None
    return Alarm(
        "accuracy",
        f"accuracy is {trial.right.mean():.1%} on {len(labels)} rows, near chance or below; "
        f"{_remedy(trial)}, or list the labels in the model's order with --class-names",
    )


def _is_near_chance(trial: Trial) -> bool:
    """Whether accuracy is near chance, both by the highest class and by the decision rule.

    With few rows, it must be so by three standard errors.
    """
    rule, rows = trial.spec.decision, len(trial.index)
    by_rule = rule.right(rule.decide(trial.logits), np.asarray(trial.labels))

    def is_near(right: Array, guesses: int) -> bool:
        limit = min(1, guesses / trial.logits.shape[1] + _NEAR_CHANCE)
        sampling_error = 3 * math.sqrt(limit * (1 - limit) / rows) if rows < ROWS_TO_JUDGE else 0
        return bool(right.mean() < limit - sampling_error)

    return is_near(trial.right, 1) and is_near(by_rule, rule.top_k)


def _one_class(trial: Trial) -> Alarm | None:
    """An alarm if nearly every row gets one class, and the scores say nothing of the labels.

    A model of a rare event rightly gives one class, but its scores still rank the labels. Without
    labels, only images of three classes or more with no stated normalisation are suspect.
    """
    if not trial.is_one_class:
        return None
    classes = trial.logits.shape[1]
    if (labels := trial.labels) is None:
        is_suspect = trial.makes_promise and trial.is_image and classes > 2
        is_suspect &= not trial.normalised
    else:
        present = np.unique(labels.clip(0, classes - 1))
        logits = trial.logits[:, present]
        right = present[(logits - np.median(logits, axis=0)).argmax(axis=1)] == labels
        is_suspect = balanced_accuracy(right, labels) < 1 / len(present) + _NEAR_CHANCE
    if not is_suspect:
        return None
    return Alarm("one-class", f"nearly every row gets the same class; {_remedy(trial)}")


def _remedy(trial: Trial) -> str:
    if trial.is_pretrained:
        return "check that the photos are of the model's classes"
    is_flat = len(trial.dataset.x.shape) == 2 and not trial.ordered
    return "check --mean and --std" + ", and the order of the --columns" * is_flat


def _commonest_share(classes: Array) -> float:
    return float(np.unique(classes, axis=0, return_counts=True)[1].max() / len(classes))


def find_warnings(
    trial: Trial, is_stepwise: bool, scaled: bool, search_effort: str | None
) -> list[str]:
    """The warnings about a run whose results may not be the ones that the user wants.

    `is_stepwise` says that the logits change in steps, as those of trees do, and `scaled` that the
    features have scales. `search_effort` is given where the model is attacked without gradients.
    """
    found = (
        _mostly_one_class(trial),
        _unchecked_order(trial),
        _unstated_units(trial),
        None if scaled else _uneven_features(trial),
        _whole_numbers(trial) if is_stepwise else None,
        search_effort and loose_search(trial.preprocessing.row_shape, search_effort),
    )
    return [warning for warning in found if warning]


def _mostly_one_class(trial: Trial) -> str | None:
    if not trial.is_one_class:
        return None
    return (
        "Nearly every row gets the same class, so the results say little of the others: unless "
        "your traffic is so, check --mean and --std."
    )


def _unchecked_order(trial: Trial) -> str | None:
    columns = trial.dataset.columns
    if columns is None or trial.ordered or len(trial.preprocessing.row_shape) != 1:
        return None
    if trial.labels is not None and len(trial.index) >= ROWS_TO_JUDGE:
        return None
    return (
        "The model does not name its features, and too few rows have labels to check them by. "
        f"They are taken in the file's order, {quote(list(columns))}; --columns takes them in the "
        "order that the model was trained on."
    )


def _unstated_units(trial: Trial) -> str | None:
    dataset, preprocessing = trial.dataset, trial.preprocessing
    table = preprocessing.table or repeat(Column())
    ranges = zip(preprocessing.feature_bounds or (), table, strict=False)
    if preprocessing.bounds is not None or any(
        high is not None or (low is not None and not column.inferred_minimum)
        for (low, high), column in ranges
    ):
        return None
    if dataset.low == 0 and dataset.high == 1:
        return (
            "The data spans [0, 1] but has no bounds, so attacks may leave that range: "
            "if it cannot be left, give --bounds 0,1."
        )
    if trial.is_in_levels:
        return (
            "The images are levels up to 255 and are not uint8, so --eps is in pixel levels, such "
            "as 2 for 2/255: give --bounds 0,255, or save them as uint8."
        )
    if trial.looks_normalised:
        return (
            "The images look normalised already, so --eps is in those units, and there are no "
            "bounds: for pixel units, give the plain images with --mean and --std."
        )
    return None


def _uneven_features(trial: Trial) -> str | None:
    """A warning if one eps covers features whose spreads differ a hundredfold."""
    preprocessing = trial.preprocessing
    is_table = len(trial.dataset.x.shape) == 2 and len(preprocessing.row_shape) == 1
    if not is_table or preprocessing.bounds or len(trial.index) < 10:
        return None
    if preprocessing.has_rules or not set(preprocessing.scale or ()) <= {0, 1}:
        return None  # Tolerances have given the columns their own units.
    rows = np.ma.masked_invalid(preprocessing.arrange(trial.dataset.x[trial.index]).astype(float))
    lengths = np.linalg.norm(rows.filled(0), axis=1)
    if np.allclose(lengths, 1, atol=1e-2):  # Embeddings, whose features share one unit.
        return None
    spread, size = rows.std(axis=0).filled(0), np.abs(rows).max(axis=0).filled(0)
    spread *= (spread > _ROUNDING * size) & (np.array(preprocessing.scale or 1) > 0)
    widest, narrowest = int(spread.argmax()), int(np.where(spread > 0, spread, np.inf).argmin())
    if spread[widest] <= _UNEVEN_SPREAD * spread[narrowest]:
        return None
    first, second = (quote(preprocessing.feature_name(n)) for n in (widest, narrowest))
    return (
        f"The feature {first} varies {spread[widest] / spread[narrowest]:,.0f} times as much as "
        f"{second}, and one eps covers both: give --scale std to measure each by its own spread."
    )


def _whole_numbers(trial: Trial) -> str | None:
    """A warning if trees split right at whole numbers that the threat model takes as continuous.

    A row on such a split flips by a tiny change that cannot happen. Only an array needs this
    warning, since a table's whole numbers are found by default.
    """
    preprocessing = trial.preprocessing
    if len(preprocessing.row_shape) != 1 or preprocessing.columns is not None:
        return None
    rows = preprocessing.arrange(trial.dataset.x[trial.index])
    table = preprocessing.table or (Column(),) * rows.shape[1]
    moves = np.array([not each.integer and each.categories is None for each in table])
    moves &= np.array(preprocessing.scale or 1) > 0
    whole = moves & ~(rows > np.floor(rows)).any(axis=0)
    if not whole.any():
        return None
    nudge = whole * _ROUNDING * np.maximum(np.abs(rows), 1)
    jumped = np.zeros(len(rows), bool)
    for nudged in (rows - nudge, rows + nudge):
        logits = trial.logits_of(preprocessing.normalise(nudged.astype(np.float32)))
        jumped |= np.abs(logits - trial.logits).max(axis=1) > 1e-3
    if jumped.mean() < _ON_A_SPLIT:
        return None
    names = [preprocessing.feature_name(number) for number in np.flatnonzero(whole).tolist()]
    return (
        f"The features {quote(names)} are whole numbers, and the model splits right at some, so a "
        "tiny change that cannot happen may flip a row: give --integer auto, or name them with "
        "--integer or --categorical."
    )


def loose_search(row_shape: tuple[int, ...], effort: str) -> str | None:
    """A warning if a search without gradients has too many features to find tight margins."""
    count = math.prod(row_shape)
    if count <= _MANY_FEATURES:
        return None
    advice = "." if effort == "thorough" else ": --effort thorough searches longer."
    return (
        f"The model is searched without gradients, and a search among {count:,} features may find "
        f"margins well above the true ones{advice}"
    )
