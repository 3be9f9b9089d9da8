"""The most brittle rows, beside their adversarial examples."""

import math
from dataclasses import dataclass

import numpy as np

from calibration.config import CalibrateSettings
from calibration.inputs.problem import Problem
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.threats.threat_model import ThreatModel
from calibration.report.explanations import explain
from calibration.report.templates import image_url
from calibration.running.proofs import exact_task
from guard.tensors import Array
from guard.verification.explaining import Change

_LEAST_SIDE = 4


@dataclass(frozen=True)
class Example:
    """One of the most brittle rows as report.json gives it: by its number, without its data."""

    row: int  # Its number in DATA, from 0.
    margin: float
    prediction: int | list[int]  # A list holds the top classes, or 0 or 1 for each label.
    adversarial_prediction: int | list[int]
    name: None = None  # report.json has this key, but no id or file name for it.


@dataclass(frozen=True)
class Exhibit:
    """An example with the data itself, which only the page beside the bundle holds."""

    example: Example
    name: str | None  # Its file's name, or its id in a table.
    pictures: list[str]  # For images, data URLs: the row, the example, and the change.
    changes: list[Change]  # For the rest.


def most_brittle(
    problem: Problem,
    margin: Array,
    distinct: Array,
    threat: ThreatModel,
    settings: CalibrateSettings,
) -> list[Exhibit]:
    """Exhibits of the rows with the least `margin`, among those at the indices `distinct`.

    The rows are attacked again, since a calibration keeps no adversarial examples.
    """
    index = distinct[np.argsort(margin[distinct], kind="stable")[: settings.report_examples]]
    index = index[~problem.exempt[index]]
    if not len(index):
        return []
    x = problem.rows(index)
    if (exact := exact_task(problem, threat, settings.effort, examples=True)) is None:
        from calibration.margins.attacks.confirm import confirmed_margins  # It loads torch.

        effort = EFFORTS["fast" if settings.only_eps else settings.effort]
        distances, examples = confirmed_margins(
            problem.classifier, x, threat, effort, settings.seed
        )
    else:
        _, distances, examples = exact.solve(problem.classifier, x)
    ids = problem.dataset.ids
    pixels = pixel_order(problem)
    exhibits = []
    for row, clean, moved, distance in zip(index.tolist(), x, examples, distances, strict=True):
        if not np.isfinite(distance) or np.isnan(moved).all():
            continue
        logits = np.vstack([problem.logits[row], problem.classifier.model_logits(moved[None])])
        before, after = problem.rule.decide(logits).tolist()
        name = None if ids is None else str(ids[row])
        example = Example(int(problem.dataset.numbers[row]), float(distance), before, after)
        if pixels is None:
            pictures, changes = [], explain(problem, np.array([row]), moved[None])[0]
        else:
            pictures, changes = _pictures(problem, clean[pixels], moved[pixels]), []
        exhibits.append(Exhibit(example, name, pictures, changes))
    return exhibits


def picture(problem: Problem, row: int) -> str | None:
    """A row's image as a data URL, or None if the rows are not images."""
    pixels = pixel_order(problem)
    if pixels is None:
        return None
    return image_url(_shades(problem, problem.rows(np.array([row]))[0][pixels]))


def pixel_order(problem: Problem) -> Array | None:
    """Indices [height, width, channels] that turn a flat row into an image, if it is one."""
    stored = problem.dataset.x.shape[1:]
    places = np.arange(math.prod(stored), dtype=np.float32)
    as_stored = problem.preprocessing.arrange(places.reshape(1, *stored)).ravel().argsort()
    for order in (
        as_stored.reshape(stored),
        places.astype(int).reshape(problem.preprocessing.row_shape),
    ):
        if order.ndim in (2, 3):
            for image in (np.atleast_3d(order), np.moveaxis(np.atleast_3d(order), 0, 2)):
                if image.shape[2] in (1, 3) and min(image.shape[:2]) >= _LEAST_SIDE:
                    return image
    return None


def _shades(problem: Problem, image: Array) -> Array:
    """An image scaled from its bounds, or else from the data's range, to [0, 1]."""
    low, high = problem.preprocessing.bounds or (problem.dataset.low, problem.dataset.high)
    return (image - low) / (high - low)


def _pictures(problem: Problem, clean: Array, moved: Array) -> list[str]:
    change = moved.astype(float) - clean
    shades = [_shades(problem, image) for image in (clean, moved)]
    return list(map(image_url, [*shades, 0.5 + 0.5 * change / np.abs(change).max()]))
