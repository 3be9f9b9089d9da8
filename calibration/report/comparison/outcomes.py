"""What two bundles made of each row, and what could make their comparison mislead."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibration.data.result_files import class_column
from calibration.inputs.base_config import BaseConfig
from calibration.inputs.problem import Problem
from calibration.report.gates import MASKED
from calibration.report.units import eps_text
from calibration.running.measure import Margins
from guard.bundle.manifest import Manifest
from guard.tensors import Array

_ATTACKS = {
    "exact": "with its gradients",
    "stand-in": "through a smooth surrogate",
    "none": "without gradients",
}


@dataclass(frozen=True)
class Outcome:
    """One bundle's results. A row is brittle if this model's own prediction can be flipped."""

    bundle: BaseConfig
    problem: Problem
    margins: Margins
    brittle: Array
    flagged: Array  # As it is served, at the bundle's own eps.


@dataclass(frozen=True)
class Outcomes:
    """Both bundles' results, on the rows that both cover."""

    old: Outcome
    new: Outcome
    numbers: Array  # Each row's place in the data.
    first_copy: Array  # For each row, the index of the first that equals it.

    @property
    def class_names(self) -> list[str] | None:
        return self.new.problem.dataset.classes

    @property
    def changed(self) -> Array:
        differs = self.old.problem.prediction != self.new.problem.prediction
        changed: Array = differs.reshape(len(differs), -1).any(axis=1)
        return changed

    @property
    def newly_brittle(self) -> Array:
        return np.logical_and(self.new.brittle, ~self.old.brittle)

    @property
    def newly_robust(self) -> Array:
        return np.logical_and(self.old.brittle, ~self.new.brittle)

    def columns(self) -> dict[str, Array]:
        """The columns that `guard compare -o` writes, which `Comparison.table` describes."""
        columns = {
            "row": self.numbers,
            "changed": self.changed,
            "newly_brittle": self.newly_brittle,
            "newly_robust": self.newly_robust,
        }
        for side, outcome in (("old", self.old), ("new", self.new)):
            prediction = outcome.problem.prediction
            own = {
                "prediction": prediction,
                **class_column(prediction, self.class_names),
                "margin": outcome.margins.columns["margin"],
                "brittle": outcome.brittle,
                "flagged": outcome.flagged,
            }
            columns |= {f"{side}_{name}": column for name, column in own.items()}
        dataset = self.new.problem.dataset
        known = {"label": dataset.labels, **dataset.identifiers}
        return columns | {name: column for name, column in known.items() if column is not None}


def find_warnings(found: Outcomes, eps: float) -> list[str]:
    """Sentences on what could make the comparison mislead, or the new bundle break its clients."""
    warnings = [
        *found.new.problem.warnings,
        *_model_warnings("old", found.old, eps),
        *_model_warnings("new", found.new, eps),
        *_interface_warnings(found.old.bundle.manifest, found.new.bundle.manifest),
    ]
    if (unequal := _unequal_attacks(found)) is not None:
        warnings.append(
            f"{unequal.capitalize()}. A weaker attack makes a model look more robust than it is."
        )
    return warnings


def why_unreliable(found: Outcomes) -> str | None:
    """Why the two models' margins cannot be compared, or None if they can."""
    if found.old.margins.masked or found.new.margins.masked:
        return MASKED
    if count := int(np.sum(found.old.margins.bounds.in_doubt & ~found.new.brittle)):
        return f"{count:,} rows count against the old model only because no attack could search"
    return _unequal_attacks(found)


def _unequal_attacks(found: Outcomes) -> str | None:
    """A clause that says how the two attacks differed in kind, or None if they did not."""
    old, new = (
        "exactly"
        if each.margins.bounds.exact.any()
        else _ATTACKS[each.problem.classifier.gradients]
        for each in (found.old, found.new)
    )
    return None if old == new else f"the old model was attacked {old}, and the new one {new}"


def _model_warnings(side: str, outcome: Outcome, eps: float) -> Iterator[str]:
    check = outcome.margins.gradient_check
    if check is not None and check.misleading:
        yield f"For the {side} model: {check.warning}"
    if count := int(outcome.margins.bounds.in_doubt.sum()):
        yield f"The {side} model's {count:,} rows that no attack could search count as brittle."
    if not math.isclose(own := outcome.bundle.manifest.eps, eps, rel_tol=1e-6):
        yield f"The {side} bundle's flags are those that it serves, at eps {eps_text(own)}."


def _interface_warnings(old: Manifest, new: Manifest) -> Iterator[str]:
    ours, theirs = (each.model.decision.cutoffs for each in (old, new))
    if ours != theirs:
        before, after = (", ".join(f"{c:.4g}" for c in each) or "none" for each in (ours, theirs))
        yield f"The cut-off was {before}, and is now {after}. That alone changes predictions."
    levels = [each.model.decision.min_confidence for each in (old, new)]
    if levels[0] != levels[1]:
        before, after = ("none" if level is None else f"{level:.4g}" for level in levels)
        yield f"--min-confidence was {before}, and is now {after}. That alone changes predictions."
    if _normalisation(old) != _normalisation(new):
        yield "The bundles differ in --mean or --std, so clients that normalise must change too."
    if _tensors(old) != _tensors(new):
        yield "The models' tensors differ in name or type, so clients may have to change too."


def _normalisation(manifest: Manifest) -> object:
    return manifest.preprocessing.mean, manifest.preprocessing.std


def _tensors(manifest: Manifest) -> object:
    model = manifest.model
    return model.input_map.parts(model.input), model.outputs
