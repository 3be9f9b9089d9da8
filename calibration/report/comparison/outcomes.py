"""What two bundles made of each row."""

from dataclasses import dataclass

import numpy as np

from calibration.data.tables import class_column
from calibration.inputs.base_config import BaseConfig
from calibration.inputs.problem import Problem
from calibration.running.measure import Margins
from guard.tensors import Array


@dataclass(frozen=True)
class Outcome:
    """One bundle's. A row is brittle if its own prediction flips, whatever the other's is."""

    bundle: BaseConfig
    problem: Problem
    margins: Margins
    brittle: Array
    flagged: Array  # As it is served, at the bundle's own eps.


@dataclass(frozen=True)
class Outcomes:
    """On the rows that both bundles cover."""

    old: Outcome
    new: Outcome
    numbers: Array  # Each row's place in the data.
    first_copy: Array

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
        """For -o."""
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
