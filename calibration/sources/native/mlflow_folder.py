"""Reading the folder in which MLflow saved a model.

Only its MLmodel file is parsed, so MLflow need not be installed, and none of the folder's code
runs. The model's own file must lie inside the folder.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from guard.errors import GuardError, needs_extra, one_line, quote

MLMODEL = "MLmodel"
_MAX_BYTES = 1 << 22
_FILE_KEYS = {"xgboost": "data", "lightgbm": "data", "onnx": "data", "sklearn": "pickled_model"}


@dataclass(frozen=True)
class _Input:
    name: str | int | None = None
    type: str | None = None


@dataclass(frozen=True)
class _Signature:
    inputs: str | None = None  # JSON.


@dataclass(frozen=True)
class _MLmodel:
    flavors: dict[str, dict[str, Any]] = field(default_factory=dict)
    signature: _Signature | None = None


def is_mlflow(path: Path) -> bool:
    return (path / MLMODEL).is_file()


def read_mlflow(folder: Path) -> tuple[Path, tuple[str, ...] | None]:
    """The model's file, and the names of the columns in its signature, if that has any."""
    with needs_extra("boosters"):
        import yaml

    try:
        if (folder / MLMODEL).stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_BYTES >> 20} MiB")
        model = msgspec.convert(yaml.safe_load((folder / MLMODEL).read_bytes()), _MLmodel)
        signature = model.signature and model.signature.inputs
        inputs = msgspec.json.decode(signature or "[]", type=list[_Input])
    except (OSError, ValueError, RecursionError, yaml.YAMLError, msgspec.MsgspecError) as error:
        raise GuardError(
            f"cannot read {folder / MLMODEL} ({one_line(error)[:200]}); save the model again"
        ) from error
    flavour = next((name for name in _FILE_KEYS if name in model.flavors), None)
    if flavour is None:
        raise GuardError(
            f"the MLflow model in {folder} has the flavours {quote(list(model.flavors))}; give one "
            f"of {', '.join(_FILE_KEYS)}"
        )
    name = model.flavors[flavour].get(_FILE_KEYS[flavour])
    path = folder / str(name).replace("\0", "")
    if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
        raise GuardError(
            f"{folder / MLMODEL} names the model's file {quote(name)}, which is no file inside "
            "that folder; copy the whole folder, or save the model again"
        )
    are_columns = all(isinstance(each.name, str) and each.type != "tensor" for each in inputs)
    return path, tuple(str(each.name) for each in inputs) if inputs and are_columns else None
