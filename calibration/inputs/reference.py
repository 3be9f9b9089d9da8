"""--reference-column: checking MODEL against what the original model gave each row of a table.

A converter can change a model, and proofs then hold only for the copy. The column holds the
probability of class 1, or the class by name or number. It checks only the table's own rows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibration.data.dataset import Dataset
from calibration.graph.batching import BatchedModel
from calibration.graph.links import expit, softmax
from calibration.graph.original import ROUNDING
from calibration.inputs.decisions import class_places
from guard.bundle.preprocessing import Preprocessing
from guard.detection.verdicts import logit_margin
from guard.errors import GuardError, quote
from guard.tensors import Array

_MOST_DIGITS = 7  # Any more are lost in `ROUNDING`.
_NO_CLASS = "-1"


def check_reference(
    column: str,
    dataset: Dataset,
    preprocessing: Preprocessing,
    model: BatchedModel,
    logits: Array,
    namings: Sequence[Sequence[str] | None],
) -> None:
    """Stop unless the `logits` of all rows give the column's probabilities or classes.

    A class is named as in one of the `namings`, or by its number.
    """
    theirs, flag = np.asarray(dataset.reference), f"--reference-column {quote(column)}"
    if model.spec.decision.multi_label:
        raise GuardError(
            f"{flag} holds one value a row, and the model has several labels; leave it out"
        )
    if theirs.dtype.kind == "f" and (theirs != np.floor(theirs)).any():
        if not 0 <= theirs.min() <= theirs.max() <= 1:
            raise GuardError(
                f"{flag} spans [{theirs.min():g}, {theirs.max():g}]; give the probability of class "
                "1, from 0 to 1, or the class"
            )
        ours = _probabilities(flag, dataset, preprocessing, model, logits)
        is_wrong = np.abs(ours - theirs) > ROUNDING + _lost_in_saving(theirs)
        kind, ours = "probability of class 1", ours.round(6)
    else:
        theirs = theirs.astype(np.int64) if theirs.dtype.kind == "f" else theirs
        ours, is_wrong = _classes(flag, theirs, model, logits, namings)
        kind = "class"
    for row in np.flatnonzero(is_wrong)[:1]:
        raise GuardError(
            f"MODEL's {kind} differs from the column {quote(column)} on {is_wrong.sum():,} of "
            f"{len(theirs):,} rows, such as {ours[row]:g} for {quote(theirs.tolist()[row])} in row "
            f"{dataset.numbers[row]}; give the model of record itself, or convert it again, and "
            "check the order of the columns and any --cutoff"
        )


def _probabilities(
    flag: str, dataset: Dataset, preprocessing: Preprocessing, model: BatchedModel, logits: Array
) -> Array:
    """MODEL's probability of class 1 for each row."""
    spec, logits = model.spec, logits.astype(np.float64)
    if spec.activation == "other":  # Such as a calibration after the logits.
        outputs = (model.outputs(preprocessing.prepare(chunk)) for chunk in dataset.chunks())
        shown = np.concatenate([each[spec.scores_output] for each in outputs])
        shown = shown.reshape(len(logits), -1).astype(np.float64)
        return shown[:, min(1, shown.shape[1] - 1)]
    if spec.decision.link == "none":
        raise GuardError(
            f"{flag} holds probabilities, and MODEL gives none; give a column of classes"
        )
    links = {"sigmoid": expit(logits), "softmax": softmax(logits), "votes": logits}
    return np.asarray(links[spec.decision.link][:, 1])


def _lost_in_saving(values: Array) -> Array:
    """Half a unit of each value's last digit, if all were rounded to some decimals or digits."""
    decade = 10 ** (np.floor(np.log10(np.maximum(values, 1e-30))) + 1)
    lost = np.zeros(len(values))
    for scale in (np.ones(len(values)), decade):
        for digits in range(1, _MOST_DIGITS):
            unit = scale / 10**digits
            if np.allclose(
                np.rint(values / unit) * unit, values, 2e-7, 0
            ):  # As float32 keeps them.
                lost = np.maximum(lost, unit / 2)
                break
    return lost


def _classes(
    flag: str,
    theirs: Array,
    model: BatchedModel,
    logits: Array,
    namings: Sequence[Sequence[str] | None],
) -> tuple[Array, Array]:
    """MODEL's decisions, and which of them differ from `theirs` by more than rounding.

    Under --top-k, the highest class is compared.
    """
    rule = replace(model.spec.decision, flips=(), top_k=1)
    distinct, codes = np.unique(theirs, return_inverse=True)
    names = list(map(str, distinct.tolist()))
    abstains = rule.min_confidence is not None
    named = [name for name in names if not (abstains and name == _NO_CLASS)]
    places = dict(zip(named, class_places(flag, named, model.spec.decisions, namings), strict=True))
    ours = rule.decide(logits)
    is_clear = logit_margin(rule.decision_scores(logits)) > ROUNDING
    return ours, is_clear & (ours != np.array([places.get(name, -1) for name in names])[codes])
