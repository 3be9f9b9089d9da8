"""The preflight: signs of the usual mistakes, from a sample of rows. Each one stops the run."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Trial:
    """The model, on rows from all over the data and in its order."""

    dataset: Dataset
    preprocessing: Preprocessing
    spec: ModelSpec
    index: Array
    logits: Array
    logits_of: Callable[[Array], Array]  # For normalised rows.
    cheap: bool  # It may be run again on a hunch.
    ordered: bool  # The model or the user has said in which order it takes a table's columns.
    normalised: bool  # The user, a bundle or a capture has said how the model's input is made.
    makes_promise: bool  # The rows are taken as a sample of traffic.
    eps: float | None  # Where the user has given one.
    is_pretrained: bool = False  # The model's own files say how its input is made, and no flag can.

    @property
    def labels(self) -> Array | None:
        """One class a row, where the data has that."""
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
        """Whether nearly every row has one highest class, though any labels have several."""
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
    """The most specific cause first. Each is looked for only if the run gets past those before."""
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
    """An eps such as 8/255 is meant for pixels from 0 to 1."""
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
        f"{_advice(trial)}, or list the labels in the model's order with --class-names",
    )


def _is_near_chance(trial: Trial) -> bool:
    """Both by the highest class and by the decision rule. With few rows, it must be clearly so."""
    rule, rows = trial.spec.decision, len(trial.index)
    by_rule = rule.right(rule.decide(trial.logits), np.asarray(trial.labels))

    def is_near(right: Array, guesses: int) -> bool:
        limit = min(1, guesses / trial.logits.shape[1] + _NEAR_CHANCE)
        doubt = 3 * math.sqrt(limit * (1 - limit) / rows) if rows < ROWS_TO_JUDGE else 0
        return bool(right.mean() < limit - doubt)

    return is_near(trial.right, 1) and is_near(by_rule, rule.top_k)


def _one_class(trial: Trial) -> Alarm | None:
    """A model of a rare event does so rightly, and then its scores still rank the labels."""
    if not trial.is_one_class:
        return None
    classes = trial.logits.shape[1]
    if (labels := trial.labels) is None:
        is_doubtful = trial.makes_promise and trial.is_image and classes > 2
        is_doubtful &= not trial.normalised
    else:
        present = np.unique(labels.clip(0, classes - 1))
        logits = trial.logits[:, present]
        right = present[(logits - np.median(logits, axis=0)).argmax(axis=1)] == labels
        is_doubtful = balanced_accuracy(right, labels) < 1 / len(present) + _NEAR_CHANCE
    if not is_doubtful:
        return None
    return Alarm("one-class", f"nearly every row gets the same class; {_advice(trial)}")


def _advice(trial: Trial) -> str:
    if trial.is_pretrained:
        return "check that the photos are of the model's classes"
    is_flat = len(trial.dataset.x.shape) == 2 and not trial.ordered
    return "check --mean and --std" + ", and the order of the --columns" * is_flat


def _commonest_share(classes: Array) -> float:
    return float(np.unique(classes, axis=0, return_counts=True)[1].max() / len(classes))
