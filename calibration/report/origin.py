"""What a report is about: the model, the data, the date and the settings."""

import hashlib
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np

from calibration.config import CalibrateSettings
from calibration.data.reading import as_name
from calibration.inputs.base_config import OPTIONAL_COLUMNS, BaseConfig, Identity
from guard.bundle.folder import served_name


@dataclass(frozen=True)
class Origin:
    """The model and the data that a report names.

    The manifest names no file and no date, so that one seed gives one calibration id.
    """

    model: Identity
    data: Identity
    inherited_columns: dict[str, Any]  # The column settings of the bundle behind --like.

    @classmethod
    def of(cls, model: object, data: object, base: BaseConfig | None, name: str | None) -> Self:
        """Hash the files before the long work, while they are still those that were read.

        `name` is the model's own, where it has one.
        """
        earlier = {} if base is None else base.record.settings
        columns = {name: earlier.get(name) for name in OPTIONAL_COLUMNS}
        return cls(Identity(name) if name else _model(model, base), describe(data), columns)

    def settings(self, settings: CalibrateSettings) -> dict[str, Any]:
        """The settings as they were asked for, which the manifest keeps for --like."""
        recorded = {
            name: np.asarray(getattr(settings, name)).tolist()
            for name, each in settings.declared().items()
            if each.inherit == "report" or name == "flag_share"
        }
        if not settings.segments:  # So a calibration without them keeps its id.
            del recorded["segments"]
        return recorded | {n: c for n, c in self.inherited_columns.items() if recorded[n] is None}


def describe(source: object) -> Identity:
    """A path's name, and a file's SHA-256. Both are None for data that was given in Python."""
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


def _model(model: object, base: BaseConfig | None) -> Identity:
    if base is not None and (own := base.model_bundle) is not None:
        return own.record.model if own.record.model.name else describe(own.path)
    return (
        describe(model) if isinstance(model, str | os.PathLike) else Identity(type(model).__name__)
    )
