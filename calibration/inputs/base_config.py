"""The base config: the settings that a run inherits from --like, or from a bundle as MODEL.

A flag replaces an inherited value, and none removes one. --limit, --sample, --encoding, --accept,
--device and --ray belong to one run, and are never inherited. A bundle as MODEL also fixes the
input, the outputs and the held values, and keeps its own --mean and --std even under --like.

The threat model comes from the manifest, as numbers, and is matched by the columns' names. `--scale
std` is not measured again, so that the two bundles mean the same by eps. A bundle from before
format version 6 keeps its gates and the user's settings in its report.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from calibration.checks import Alarm
from calibration.config import ProblemSettings
from calibration.data.dataset import Dataset
from calibration.data.reading import Reading
from calibration.inputs.decisions import rule_settings
from guard.bundle.folder import MANIFEST, read_folder, read_gates
from guard.bundle.gates import REPORT
from guard.bundle.manifest import Manifest, ModelSpec
from guard.errors import GuardError, quote
from guard.rows.table import find_columns

_Settings = TypeVar("_Settings", bound=ProblemSettings)

# An inherited column counts only where the table has it, so these two go by `BaseConfig.reading`.
OPTIONAL_COLUMNS = ("label_column", "id_column")
_FIXED_IN_A_BUNDLE = ("input", "hold", "output", "drop_output")


@dataclass(frozen=True)
class Identity:
    """A model or data, as a report names it."""

    name: str | None = None  # The name of its file or folder.
    sha256: str | None = None  # Of the file.


@dataclass(frozen=True)
class Record:
    """What a bundle records of its run, under the keys of report.json. Older ones lack some."""

    calibration_id: str = ""
    model: Identity = Identity()
    settings: dict[str, Any] = field(default_factory=dict)
    budget: float = 3.0
    class_names: tuple[str, ...] | None = None
    segment_edges: dict[str, tuple[float, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class BaseConfig:
    """A bundle's manifest and report, as the settings of another run."""

    path: Path
    manifest: Manifest
    record: Record
    gates: dict[str, float]  # Each gate's limit, by its name.
    model_bundle: "BaseConfig | None" = None  # MODEL, if that is a bundle: this one or another.

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a bundle, whose report may have been left behind since serving needs none."""
        return read_folder(path, partial(cls._of, path))

    @classmethod
    def _of(cls, path: Path, folder: Path, manifest: Manifest) -> Self:
        try:
            record = msgspec.json.decode((folder / REPORT).read_text("utf-8-sig"), type=Record)
        except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
            record = Record()
        if record.calibration_id != manifest.calibration_id:
            record = Record()
        if not manifest.needs_report:
            record = replace(record, settings=manifest.settings, class_names=manifest.label_names)
        gates = {gate.name: gate.limit for gate in read_gates(folder, manifest)}
        return cls(path, manifest, record, gates)

    @classmethod
    def find(cls, model: object, like: str | os.PathLike[str] | None) -> Self | None:
        """Read the bundle `like`, or else `model` if that is a bundle. None if neither is given."""
        base = None if like is None else cls.read(Path(like))
        if not isinstance(model, str | os.PathLike) or not Path(model, MANIFEST).is_file():
            return base
        own = cls.read(Path(model))
        base = own if base is None else base._normalising_as(own.manifest)
        return replace(base, model_bundle=own)

    def _normalising_as(self, model: Manifest) -> Self:
        """Take the resize, crop, mean and std of MODEL's bundle, which go with its weights."""
        ours = self.manifest.preprocessing
        theirs = model.preprocessing
        names = {ours.columns, theirs.columns} - {None}
        if ours.row_shape != theirs.row_shape or len(names) > 1:
            raise GuardError(
                f"the bundle {self.path} takes other rows than the bundle that is MODEL; leave "
                "--like out, and give the settings as flags"
            )
        ours = replace(ours, mean=theirs.mean, std=theirs.std, axis=theirs.axis)
        ours = replace(ours, framing=theirs.framing or ours.framing)
        return replace(self, manifest=replace(self.manifest, preprocessing=ours))

    @property
    def lost_report(self) -> Alarm | None:
        """An alarm if an old bundle has lost the report that holds its gates.

        Without the alarm, a calibration would pass without the gates that it should inherit.
        """
        if not self.manifest.needs_report or self.record.calibration_id:
            return None
        return Alarm(
            "lost-report",
            f"the bundle {self.path} keeps its gates and some settings in its {REPORT}, which is "
            "missing, damaged or another's; restore that file",
        )

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The names that the user gave, or else those that calibration found."""
        return self.manifest.class_names or self.record.class_names

    @property
    def settings(self) -> dict[str, Any]:
        """The inherited settings that depend on neither the new data nor the new model.

        The record says what the user gave, so a cut-off that was read off the old model's graph is
        not forced on another. An eps that --flag-share chose is now an eps.
        """
        manifest, spec = self.manifest, self.manifest.model
        held = spec.input_map.held
        is_joined = spec.input_map.columns or spec.input_map.typed
        has_heads = sum(output.dtype.kind == "f" for output in spec.outputs) > 1
        has_heads &= any(output.name == spec.scores_output for output in spec.outputs)
        return {
            "scorer": manifest.scorer,
            "budget": self.record.budget,
            **rule_settings(spec.decision),
            **self.record.settings,
            **dict.fromkeys(OPTIONAL_COLUMNS),
            **{name: getattr(manifest, name) for name in ("eps", "norm", "effort", "seed")},
            "recall": manifest.guarantee.recall,
            "confidence": manifest.guarantee.confidence,
            "class_names": manifest.class_names,
            "input": spec.input.name if held and not is_joined else None,
            "hold": {each.name: each.value for each in held if each.value is not None},
            "output": spec.scores_output if has_heads else None,
        }

    def reading(self, given: Reading) -> Reading:
        """`given`, with the bundle's resize, crop, decimal mark, label and id as defaults."""
        asked = self.record.settings
        return replace(
            given,
            resize_crop=given.resize_crop_over(self.manifest.preprocessing.framing),
            decimal=given.decimal or asked.get("decimal"),
            usual_label_column=asked.get("label_column"),
            usual_id_column=asked.get("id_column"),
        )

    def columns(self, row_shape: tuple[int | None, ...]) -> tuple[str, ...] | None:
        """The names of the bundle's features, if it takes rows of `row_shape`."""
        old = self.manifest.preprocessing
        return old.columns if row_shape == old.row_shape else None

    def flips(self, spec: ModelSpec) -> tuple[tuple[int, int], ...]:
        """The bundle's --flips. A model with another number of classes cannot inherit them."""
        old = self.manifest.model
        if old.decision.flips and old.decisions != spec.decisions:
            raise GuardError(
                f"the bundle {self.path} counts flips among {old.decisions} classes, and this "
                f"model has {spec.decisions}; give --flips"
            )
        return old.decision.flips

    def units(self, dataset: Dataset) -> dict[str, Any]:
        """The normalisation and the bounds, with each feature at its place in this data."""
        old = self.manifest.preprocessing
        units: dict[str, Any] = {"mean": old.mean, "std": old.std, "bounds": old.bounds}
        for name in ("mean", "std") if len(old.row_shape) == 1 else ():
            if len(units[name]) > 1:
                units[name] = [units[name][place] for place in self.order(dataset)]
        return units

    def order(self, dataset: Dataset) -> list[int]:
        """For each of the data's features, its place in the bundle."""
        old = self.manifest.preprocessing
        (count,) = old.row_shape
        if dataset.x[:1].size == count:
            if old.columns is None or dataset.columns is None:
                return list(range(count))
            try:
                return find_columns(dataset.columns, old.columns)
            except GuardError:
                pass
        raise GuardError(
            f"the bundle {self.path} has settings for the features {quote(old.columns or count)}, "
            f"and here they are {quote(dataset.columns or dataset.x[:1].size)}; leave --like "
            "out, and give the settings as flags"
        )


def resolve(
    kind: type[_Settings], model: object, keywords: Mapping[str, Any]
) -> tuple[_Settings, BaseConfig | None]:
    """A command's settings from the user's keywords over the base config, and that base config."""
    given = kind.given(keywords)
    base = BaseConfig.find(model, given.get("like"))
    if base is None:
        return kind.of(given), None
    settings = kind.of(given, base.settings)
    if (own := base.model_bundle) is not None:
        fixed = [name for name in _FIXED_IN_A_BUNDLE if name in given]
        if settings.multi_label and not own.manifest.model.decision.multi_label:
            fixed.append("multi_label")
        if fixed:
            raise GuardError(
                f"{kind.declared()[fixed[0]].flag} cannot change the model in a bundle; give the "
                f"model's own file as MODEL, with --like {own.path}"
            )
    return settings, base
