"""An earlier bundle's settings, for --like and for a bundle as MODEL. Flags overrule them.

The threat model comes from the manifest, as numbers: `--scale std` is not measured again, so that
the two bundles mean the same by eps. What the manifest does not hold comes from the report.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import msgspec

from calibration.data.dataset import Dataset
from calibration.data.reading import Reading, names_in
from calibration.data.scales import feature_place
from guard.bundle.folder import MANIFEST, read_manifest
from guard.bundle.gates import REPORT
from guard.bundle.manifest import Manifest, ModelSpec
from guard.bundle.preprocessing import Preprocessing, find_columns
from guard.errors import GuardError, quote

_Inputs = TypeVar("_Inputs", bound=Mapping[str, Any])

# Those of `Inputs` that a report keeps as they were given, since the manifest cannot tell.
RECORDED_INPUTS = ("label_column", "id_column", "decimal", "cutoff")


@dataclass(frozen=True)
class Identity:
    """A model or data, as a report names it."""

    name: str | None = None  # Its file's or folder's.
    sha256: str | None = None  # Of the file.


@dataclass(frozen=True)
class _Limit:
    name: str
    limit: float


@dataclass(frozen=True)
class Record:
    """What is read of report.json. Older ones lack some of it."""

    calibration_id: str = ""
    model: Identity = Identity()
    settings: dict[str, Any] = field(default_factory=dict)
    budget: float = 3.0
    gates: tuple[_Limit, ...] = ()
    class_names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Precedent:
    path: Path
    manifest: Manifest
    record: Record

    @classmethod
    def read(cls, path: Path) -> Self:
        """Serving needs no report, so it may have been left behind."""
        manifest = read_manifest(path)
        try:
            record = msgspec.json.decode((path / REPORT).read_text("utf-8-sig"), type=Record)
        except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
            record = Record()
        is_its_own = record.calibration_id == manifest.calibration_id
        return cls(path, manifest, record if is_its_own else Record())

    @classmethod
    def find(cls, model: object, like: str | os.PathLike[str] | None) -> Self | None:
        folder = bundle_folder(model)
        if like is None:
            return None if folder is None else cls.read(folder)
        precedent = cls.read(Path(like))
        return precedent if folder is None else precedent._normalising_as(read_manifest(folder))

    def _normalising_as(self, model: Manifest) -> Self:
        """A bundle's mean and std go with its weights, whatever other bundle it is to be like."""
        ours = self.manifest.preprocessing
        theirs = model.preprocessing
        names = {ours.columns, theirs.columns} - {None}
        if ours.row_shape != theirs.row_shape or len(names) > 1:
            raise GuardError(
                f"the bundle {self.path} takes other rows than the bundle that is MODEL; leave "
                "--like out, and give the settings as flags"
            )
        ours = replace(ours, mean=theirs.mean, std=theirs.std, axis=theirs.axis)
        return replace(self, manifest=replace(self.manifest, preprocessing=ours))

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The user's, or else those that calibration found in the model or the labels."""
        return self.manifest.class_names or self.record.class_names

    @property
    def attack(self) -> dict[str, Any]:
        """The keywords that say what is brittle, and how that is found."""
        return {name: getattr(self.manifest, name) for name in ("eps", "norm", "effort", "seed")}

    @property
    def calibration(self) -> dict[str, Any]:
        """The keywords of `calibrate`. An eps that --flag-share chose is now an eps."""
        asked = self.record.settings
        guarantee = self.manifest.guarantee
        return {
            "scorer": self.manifest.scorer,
            "budget": self.record.budget,
            **{name: asked[name] for name in asked.keys() - {"flag_share", *RECORDED_INPUTS}},
            **self.attack,
            "recall": guarantee.recall,
            "confidence": guarantee.confidence,
        }

    @property
    def gates(self) -> dict[str, float]:
        return {gate.name: gate.limit for gate in self.record.gates}

    @property
    def tensors(self) -> dict[str, Any]:
        """The keywords that choose among a model's inputs and outputs, where it had a choice."""
        spec = self.manifest.model
        held = spec.input_map.held
        is_joined = spec.input_map.columns or spec.input_map.typed
        has_heads = sum(output.dtype.kind == "f" for output in spec.outputs) > 1
        return {
            "input": spec.input.name if held and not is_joined else None,
            "hold": {each.name: each.value for each in held if each.value is not None},
            "output": spec.scores_output if has_heads else None,
        }

    @property
    def decision(self) -> dict[str, Any]:
        """A cut-off that was read off the old model's graph is not forced on another."""
        rule = self.manifest.model.decision
        return {
            "cutoff": self.record.settings.get("cutoff", rule.cutoffs or None),
            "multi_label": rule.multi_label,
            "class_names": self.manifest.class_names,
        }

    def reading(self, given: Reading) -> Reading:
        asked = self.record.settings
        return replace(
            given,
            framing=given.framing or self.manifest.preprocessing.framing,
            decimal=given.decimal or asked.get("decimal"),
            usual_label_column=asked.get("label_column"),
            usual_id_column=asked.get("id_column"),
        )

    def columns(self, row_shape: tuple[int | None, ...]) -> tuple[str, ...] | None:
        """A table's features, for a model that takes as many."""
        old = self.manifest.preprocessing
        return old.columns if row_shape == old.row_shape else None

    def flips(self, spec: ModelSpec) -> tuple[tuple[int, int], ...]:
        old = self.manifest.model
        if old.decision.flips and old.decisions != spec.decisions:
            raise GuardError(
                f"the bundle {self.path} counts flips among {old.decisions} classes, and this "
                f"model has {spec.decisions}; give --flips"
            )
        return old.decision.flips

    def units(self, dataset: Dataset, given: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of the preprocessing, with each feature at its place in this data."""
        old = self.manifest.preprocessing
        units = {"mean": old.mean, "std": old.std, "bounds": old.bounds}
        lists = {"scale": old.scale, "feature_bounds": old.feature_bounds}
        if len(old.row_shape) == 1:
            lists |= {name: each for name in ("mean", "std") if len(each := units[name] or ()) > 1}
        kinds = _kinds(old, given)
        if not any(lists.values()) and not any(kinds.values()):
            return units
        order = self._order(dataset)
        places = {old_place: place for place, old_place in enumerate(order)}
        return {
            **units,
            **{name: [each[n] for n in order] for name, each in lists.items() if each},
            **{name: {places[n]: v for n, v in each.items()} for name, each in kinds.items()},
        }

    def _order(self, dataset: Dataset) -> list[int]:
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


def bundle_folder(model: object) -> Path | None:
    """MODEL, if it is a bundle."""
    is_bundle = isinstance(model, str | os.PathLike) and Path(model, MANIFEST).is_file()
    return Path(model) if is_bundle else None  # type: ignore[arg-type]


def unless_given(given: _Inputs, inherited: Mapping[str, Any]) -> _Inputs:
    """For `Inputs`. None is a choice only of bounds, whose default is "auto"."""

    def is_given(name: str, value: Any) -> bool:
        if name == "bounds":
            return not isinstance(value, str) or value != "auto"
        is_empty = isinstance(value, list | tuple | dict) and not value
        return value is not None and value is not False and not is_empty

    chosen = {name: value for name, value in given.items() if is_given(name, value)}
    return cast(_Inputs, {**given, **inherited, **chosen})


def _kinds(old: Preprocessing, given: Mapping[str, Any]) -> dict[str, dict[int, float]]:
    """The features that each flag named, with their costs."""
    table = dict(enumerate(old.table or ()))
    categories = {n: c.category_cost for n, c in table.items() if c.category_cost is not None}
    gaps = {n: c.missing_cost for n, c in table.items() if c.missing_cost is not None}
    freed = {
        feature_place(flag, old, name)
        for flag, key in (("--categorical", "categorical"), ("--may-be-missing", "may_be_missing"))
        for name in names_in(given.get(key))
    }
    still = {n for n, scale in enumerate(old.scale or ()) if not scale}
    frozen = sorted(still.difference(categories, gaps, freed))
    listed = [n for n in frozen if n in table and table[n].seen is not None]
    return {
        "freeze": dict.fromkeys(frozen, 1.0),
        "integer": {n: 1.0 for n, column in table.items() if column.integer},
        "categorical": categories | {n: 1.0 for n in listed if table[n].texts is None},
        "may_be_missing": gaps,
    }
