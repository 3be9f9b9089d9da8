"""What a report is about: the model, the data, the date and the settings."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np

from calibration.data.reading import as_name
from calibration.inputs.precedent import RECORDED_INPUTS, Identity, Precedent, bundle_folder
from calibration.inputs.settings import Settings
from guard.bundle.folder import served_name


@dataclass(frozen=True)
class Origin:
    """None of it enters the manifest, so one seed gives one calibration id on any day."""

    model: Identity
    data: Identity
    inputs: dict[str, Any]

    @classmethod
    def of(cls, model: object, data: object, inputs: Mapping[str, Any]) -> Self:
        """Made before the long work, while the files are those that were read."""
        precedent = Precedent.find(model, inputs.get("like"))
        earlier = {} if precedent is None else precedent.record.settings | precedent.decision
        asked = {
            name: earlier.get(name) if inputs.get(name) is None else inputs[name]
            for name in RECORDED_INPUTS
        }
        plain = {name: np.asarray(value).tolist() for name, value in asked.items()}
        return cls(_model(model), describe(data), plain)

    def settings(self, settings: Settings) -> dict[str, Any]:
        return asdict(settings) | self.inputs


def describe(source: object) -> Identity:
    if not isinstance(source, str | os.PathLike):
        return Identity()
    path = Path(source)
    name = as_name(served_name(path))
    if not path.is_file():
        return Identity(name)
    with path.open("rb") as file:
        return Identity(name, hashlib.file_digest(file, "sha256").hexdigest())


def now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def _model(model: object) -> Identity:
    if (folder := bundle_folder(model)) is not None:
        first = Precedent.read(folder).record.model
        return first if first.name else describe(folder)
    return (
        describe(model) if isinstance(model, str | os.PathLike) else Identity(type(model).__name__)
    )
