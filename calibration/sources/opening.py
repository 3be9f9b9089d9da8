"""What MODEL names: an ONNX file, a native model, a torch module or its file, or a Hub model."""

import contextlib
import os
import re
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from calibration.sources.hugging_face import Pretrained, is_pretrained, open_pretrained
from calibration.sources.native.libraries import library_of
from calibration.sources.native.loading import from_object, is_native_file, load_native
from calibration.sources.native.mlflow_folder import is_mlflow, read_mlflow
from calibration.sources.native.table import NativeModel
from guard.errors import GuardError

if TYPE_CHECKING:
    from torch import nn
    from torch.export import ExportedProgram


class Predicts(Protocol):
    """A booster of XGBoost or LightGBM, or a fitted estimator of scikit-learn."""

    def predict(self, rows: Any, /) -> Any: ...


@dataclass(frozen=True)
class OnnxPath:
    """An ONNX file that is still to be read."""

    path: Path
    columns: tuple[str, ...] | None = None  # As an MLflow signature names them.


ModelSource: TypeAlias = "str | os.PathLike[str] | nn.Module | ExportedProgram | Predicts"
OpenModel: TypeAlias = "OnnxPath | NativeModel | nn.Module | ExportedProgram | Pretrained"

_FACTORY = re.compile(r"(?P<module>\w[\w.]*):(?P<name>\w[\w.]*)")
_PYTHON_FILE = re.compile(r"(?P<file>.+\.py)(?::(?P<name>\w[\w.]*))?")


def open_model(model: ModelSource, trusted: bool) -> OpenModel:
    """Find out what kind of model MODEL is, and load it unless it is an ONNX file.

    Only a model of torch imports torch. A file that can run code as it loads, such as a pickle or a
    .pt2 file, needs `trusted`. torch's own pickles, such as .pth files, are never loaded.
    """
    if "torch" in sys.modules:
        from torch import export, nn

        if isinstance(model, nn.Module | export.ExportedProgram):
            return model
    if library_of(model) is not None:
        return from_object(model)
    if not isinstance(model, str | os.PathLike):
        raise GuardError(
            f"the model is a {type(model).__name__}; give the path of an ONNX file, a "
            "torch.nn.Module, or a classifier of scikit-learn, XGBoost or LightGBM"
        )
    path = Path(model)
    if is_mlflow(path):
        file, columns = read_mlflow(path)
        return (
            load_native(file, trusted, columns) if is_native_file(file) else OnnxPath(file, columns)
        )
    if is_pretrained(os.fspath(model)):
        return open_pretrained(os.fspath(model), trusted)
    _refuse_python_file(path)
    if not os.path.lexists(path) and (found := _FACTORY.fullmatch(str(path))):
        from calibration.sources.torch_module import call_factory

        return call_factory(found["module"], found["name"])
    if path.suffix.lower() == ".pt2" or _is_exported_program(path):
        from calibration.sources.torch_module import load_program

        return load_program(path, trusted)
    return load_native(path, trusted) if is_native_file(path) else OnnxPath(path)


def _refuse_python_file(model: Path) -> None:
    """Stop if a factory is named by its file, as in net.py:load, and say how to name it."""
    found = _PYTHON_FILE.fullmatch(str(model))
    if found is not None and (file := Path(found["file"])).is_file():
        where = "" if file.parent == Path() else f", with {file.parent} on PYTHONPATH"
        raise GuardError(
            f"{model} names a file, and a factory is named by its module and its function; "
            f"write {file.stem}:{found['name'] or 'FUNCTION'}{where}"
        )


def _is_exported_program(path: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/archive_format") for name in archive.namelist())
    return False
