"""Signs of the usual mistakes, from a sample of rows. They are no proof, so they only warn."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calibration.data.dataset import Dataset
from calibration.data.labels import by_their_numbers
from calibration.data.scales import spreads
from calibration.data.units import choose_preprocessing
from guard.bundle.columns import Column
from guard.bundle.decision_kinds import Labels
from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError, quote
from guard.tensors import Array

ROWS_TO_JUDGE = 50
_NEAR_CHANCE = 0.08
_NEARLY_ALL = 0.95
_TIE = 1e-7  # Logits this close give equal probabilities in float32.
_UNEVEN_SPREAD = 100
_ROUNDING = 1e-6  # Of a value. A feature that varies less is constant.
_ON_A_SPLIT = 0.05  # The share of rows, from which whole numbers on splits are worth a warning.
_MANY_FEATURES = 100
_LISTED_FOLDERS = 30
_SWAPS = 120  # Every pair, for up to 16 columns.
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
    index: Array
    logits: Array
    logits_of: Callable[[Array], Array]  # For normalised rows.
    cheap: bool  # It may be run again on a hunch.
    ordered: bool  # The model or the user has said in which order it takes a table's columns.
    scaled: bool  # The user has chosen the features' scales.
    spec: ModelSpec
    jumps: bool  # Its logits do, as those of trees.
    search_effort: str | None  # Where it is attacked without gradients.


def find_warnings(trial: Trial) -> list[str]:
    has_classes = not isinstance(trial.spec.decision.kind, Labels)
    if has_classes and (spread := np.ptp(trial.logits, axis=1).max()) < _TIE:
        # The other signs would mislead.
        return [
            f"On every row the classes tie, with scores at most {spread:.1g} apart, so there may "
            "be no boundary to find: check that the model's trained weights were loaded."
        ]
    checks = [_units, _uneven_features, _whole_numbers, _loose_search]
    if has_classes:
        checks = [_accuracy, _column_order, _lopsided_limit, *checks]
    return [warning for check in checks if (warning := check(trial)) is not None]


def _whole_numbers(trial: Trial) -> str | None:
    """Where a tree splits at a whole number, a row on it flips by a change that cannot happen."""
    preprocessing = trial.preprocessing
    if not trial.jumps or len(preprocessing.row_shape) != 1:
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


def _accuracy(trial: Trial) -> str | None:
    """Labels in the wrong order would look like the wrong normalisation."""
    return _folder_order(trial) or _normalisation(trial)


def _folder_order(trial: Trial) -> str | None:
    """torchvision and Keras sort folders as text, so that 10 comes before 2."""
    dataset = trial.dataset
    orders = {"as text": list(dataset.folders), "by number": by_their_numbers(dataset.folders)}
    if dataset.labels is None or orders["as text"] == orders["by number"]:
        return None
    labels = {how: dataset.labels_by_folder(order) for how, order in orders.items()}
    is_text = np.array_equal(labels["as text"], dataset.labels)
    used, other = orders if is_text else reversed(orders)
    prediction = trial.logits.argmax(axis=1)
    ours, theirs = (prediction == labels[how][trial.index] for how in (used, other))
    if _clearly_more_accurate(ours, theirs):
        return None
    listed = ",".join(orders[other][:_LISTED_FOLDERS]) + ",..." * (
        len(dataset.folders) > _LISTED_FOLDERS
    )
    return (
        f"The class folders are sorted {used}, for an accuracy of {ours.mean():.1%}. Sorted "
        f"{other} it is {theirs.mean():.1%}: give the order that the model was trained with, such "
        f"as --class-names {listed}"
    )


def _normalisation(trial: Trial) -> str | None:
    prediction, rows, symptom = trial.logits.argmax(axis=1), len(trial.index), None
    labels = None if trial.dataset.labels is None else trial.dataset.labels[trial.index]
    if rows < ROWS_TO_JUDGE:
        return None
    advice = "check --mean and --std" + (
        ", and the order of --columns." if trial.dataset.columns else "."
    )
    commonest = _commonest_share(trial.spec.decision.decide(trial.logits))
    if commonest >= _NEARLY_ALL and (labels is None or _commonest_share(labels) < commonest - 0.1):
        symptom = f"{'Every' if commonest == 1 else 'Nearly every'} row gets the same class"
    if labels is None:
        return symptom and f"{symptom}: {advice}"

    right = prediction == labels
    if right.mean() < 1 / trial.logits.shape[1] + _NEAR_CHANCE:
        symptom = f"Accuracy is {right.mean():.1%} on {rows} rows, near chance"
    better = _better_normalisation(trial, labels, right) if symptom or trial.cheap else None
    if better is not None:
        return f"{symptom or f'Accuracy is {right.mean():.1%} on {rows} rows'}. {better}"
    return symptom and f"{symptom}: {advice}"


def _better_normalisation(trial: Trial, labels: Array, right: Array) -> str | None:
    dataset, best, found = trial.dataset, right, None
    if dataset.low < 0 or dataset.high > 1 or len(dataset.x.shape) < 3:
        return None
    chunks = list(dataset.x.take(trial.index).chunks())
    for mean, std in _USUAL_NORMALISATIONS:
        try:
            other = choose_preprocessing(dataset, trial.preprocessing.row_shape, mean, std, "auto")
        except GuardError:  # It is for another number of channels.
            continue
        logits = np.concatenate([trial.logits_of(other.prepare(x)) for x in chunks])
        if (theirs := logits.argmax(axis=1) == labels).sum() > best.sum():
            best, found = theirs, (mean, std)
    if found is None or not _clearly_more_accurate(best, right):
        return None
    mean_text, std_text = (
        ",".join("1/255" if value == 1 / 255 else f"{value:g}" for value in values)
        for values in found
    )
    return (
        f"With --mean {mean_text} --std {std_text} it is {best.mean():.1%}: give the values that "
        "the model was trained with."
    )


def _column_order(trial: Trial) -> str | None:
    dataset, preprocessing = trial.dataset, trial.preprocessing
    if dataset.columns is None or trial.ordered or len(preprocessing.row_shape) != 1:
        return None
    remedy = "--columns takes them in the order that the model was trained on."
    if dataset.labels is None or len(trial.index) < ROWS_TO_JUDGE:
        return (
            "The model does not name its features, and too few rows have labels to check them by. "
            f"They are taken in the file's order, {quote(list(dataset.columns))}; {remedy}"
        )
    rows, labels = dataset.x[trial.index], dataset.labels[trial.index]
    right, rng = trial.logits.argmax(axis=1) == labels, np.random.default_rng(0)
    pairs = np.transpose(np.triu_indices(len(dataset.columns), 1))
    for pair in rng.permutation(pairs)[: _SWAPS if trial.cheap else 0]:
        swapped = rows.copy()
        swapped[:, pair] = rows[:, pair[::-1]]
        logits = trial.logits_of(preprocessing.normalise(preprocessing.arrange(swapped)))
        theirs = logits.argmax(axis=1) == labels
        # A swap that only favours the commonest class raises accuracy too.
        if _clearly_more_accurate(theirs, right) and _clearly_fairer(theirs, right, labels):
            first, second = (quote(dataset.columns[number]) for number in pair)
            return (
                f"Accuracy rises from {right.mean():.1%} to {theirs.mean():.1%} if the columns "
                f"{first} and {second} change places, so they look out of order: {remedy}"
            )
    return None


def _clearly_more_accurate(ours: Array, theirs: Array) -> bool:
    """By McNemar's test, on which rows each gets right."""
    gained, lost = (ours & ~theirs).sum(), (theirs & ~ours).sum()
    return bool(gained - lost > 3 * math.sqrt(gained + lost))


def _clearly_fairer(ours: Array, theirs: Array, labels: Array) -> bool:
    """Whether `ours` clearly leads in balanced accuracy, allowing each class an unsampled loss."""
    _, which, counts = np.unique(labels, return_inverse=True, return_counts=True)
    gains = (ours.astype(float) - theirs) / counts[which]
    return bool(gains.sum() > 3 * math.sqrt(np.square(gains).sum() + np.square(1 / counts).sum()))


def _lopsided_limit(trial: Trial) -> str | None:
    dataset, prediction = trial.dataset, trial.logits.argmax(axis=1)
    lopsided = dataset.lopsided
    if dataset.cut and not lopsided and len(prediction) >= ROWS_TO_JUDGE:
        # Without the labels that were cut off, sorted data shows by classes that come in runs.
        order = prediction if dataset.labels is None else dataset.labels[trial.index]
        by_chance = 1 - np.square(np.unique(order, return_counts=True)[1] / len(order)).sum()
        changes = np.mean(order[1:] != order[:-1])
        lopsided = changes < by_chance / 2 - 0.05 or (dataset.labels is None and by_chance < 0.1)
    return (
        "--limit cuts the data lopsidedly: it looks sorted by class, so the promise would not "
        "cover the classes that come later. Shuffle it, or leave --limit out."
        if lopsided
        else None
    )


def _units(trial: Trial) -> str | None:
    dataset, preprocessing = trial.dataset, trial.preprocessing
    if preprocessing.bounds is not None or preprocessing.feature_bounds is not None:
        return None
    is_image = len(preprocessing.row_shape) == 3
    if dataset.low == 0 and dataset.high == 1:
        return (
            "The data spans [0, 1] but has no bounds, so attacks may leave that range: "
            "if it cannot be left, give --bounds 0,1."
        )
    if is_image and dataset.low >= 0 and 128 <= dataset.high <= 255:
        return (
            f"The data spans [{dataset.low:g}, {dataset.high:g}] and is not uint8, so --eps is in "
            "pixel levels, such as 2 for 2/255: give --bounds 0,255, or save it as uint8."
        )
    if is_image and dataset.low < 0 and (preprocessing.mean, preprocessing.std) == ((0,), (1,)):
        return (
            "The images look normalised already, so --eps is in those units, and there are no "
            "bounds: for pixel units, give the plain images with --mean and --std."
        )
    return None


def _uneven_features(trial: Trial) -> str | None:
    preprocessing = trial.preprocessing
    is_table = len(trial.dataset.x.shape) == 2 and len(preprocessing.row_shape) == 1
    if not is_table or trial.scaled or preprocessing.bounds or len(trial.index) < 10:
        return None
    spread = spreads(preprocessing, trial.dataset.take(trial.index))["std"]
    size = np.fmax.reduce(np.abs(preprocessing.arrange(trial.dataset.x[trial.index])))
    spread *= (spread > _ROUNDING * size) & (np.array(preprocessing.scale or 1) > 0)
    widest, narrowest = int(spread.argmax()), int(np.where(spread > 0, spread, np.inf).argmin())
    if spread[widest] <= _UNEVEN_SPREAD * spread[narrowest]:
        return None
    first, second = (quote(preprocessing.feature_name(n)) for n in (widest, narrowest))
    return (
        f"The feature {first} varies {spread[widest] / spread[narrowest]:,.0f} times as much as "
        f"{second}, and one eps covers both: give --scale std to measure each by its own spread."
    )


def _loose_search(trial: Trial) -> str | None:
    count = math.prod(trial.preprocessing.row_shape)
    if trial.search_effort is None or count <= _MANY_FEATURES:
        return None
    advice = "." if trial.search_effort == "thorough" else ": --effort thorough searches longer."
    return (
        f"The model is searched without gradients, and a search among {count:,} features may find "
        f"margins well above the true ones{advice}"
    )


def _commonest_share(classes: Array) -> float:
    return float(np.unique(classes, axis=0, return_counts=True)[1].max() / len(classes))
