"""What MODEL names: an ONNX file, a native model, a torch module or its file, or a Hub model."""

import contextlib
import importlib
import logging
import os
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import torch
from torch import nn
from torch.export import ExportedProgram

from calibration.sources.hugging_face import Pretrained, is_pretrained, open_pretrained
from calibration.sources.native.libraries import library_of
from calibration.sources.native.loading import from_object, is_native_file, load_native
from calibration.sources.native.mlflow_folder import is_mlflow, read_mlflow
from calibration.sources.native.table import NativeModel
from guard.errors import GuardError, one_line, quote


class Predicts(Protocol):
    """A booster of XGBoost or LightGBM, or a fitted estimator of scikit-learn."""

    def predict(self, rows: Any, /) -> Any: ...


@dataclass(frozen=True)
class OnnxPath:
    path: Path
    columns: tuple[str, ...] | None = None  # As an MLflow signature names them.


ModelSource: TypeAlias = str | os.PathLike[str] | nn.Module | ExportedProgram | Predicts
OpenModel: TypeAlias = OnnxPath | NativeModel | nn.Module | ExportedProgram | Pretrained

_FACTORY = re.compile(r"(?P<module>\w[\w.]*):(?P<name>\w[\w.]*)")


def open_model(model: ModelSource, trusted: bool) -> OpenModel:
    if isinstance(model, nn.Module | ExportedProgram):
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
    if not os.path.lexists(path) and (found := _FACTORY.fullmatch(str(path))):
        return _call_factory(found["module"], found["name"])
    if path.suffix.lower() == ".pt2" or _is_exported_program(path):
        return _load_program(path, trusted)
    return load_native(path, trusted) if is_native_file(path) else OnnxPath(path)


def _is_exported_program(path: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/archive_format") for name in archive.namelist())
    return False


def _load_program(path: Path, trusted: bool) -> ExportedProgram:
    if not path.is_file():
        raise GuardError(f"cannot read {path}: it is no file; check the path")
    if not trusted:
        raise GuardError(
            f"{path} can run code when it is loaded; give --trust-model if you trust its author"
        )
    with quietly():
        try:
            with path.open("rb") as file:
                return torch.export.load(file)
        except Exception as error:  # Whatever the file's pickles raise.
            raise GuardError(
                f"torch {torch.__version__} cannot load {path} ({one_line(error)[:300]}); "
                "save it again with torch.export.save"
            ) from error


def _call_factory(module: str, name: str) -> nn.Module | ExportedProgram:
    """As `python -m` does, it looks in the working folder too, but last: nothing is shadowed."""
    sys.path.append(here := str(Path.cwd()))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for our result.
            found = reduce(getattr, name.split("."), importlib.import_module(module))
            model = found() if callable(found) and not isinstance(found, nn.Module) else found
    except Exception as error:  # The user's own code runs here.
        raise GuardError(
            f"cannot get a model from {module}:{name} ({type(error).__name__}: {one_line(error)}); "
            "give package.module:factory, importable from here and callable without arguments, or "
            "hf:ORG/NAME"
        ) from error
    finally:
        sys.path.remove(here)
    if not isinstance(model, nn.Module | ExportedProgram):
        raise GuardError(
            f"{module}:{name} gives a {quote(type(model).__name__)}; return a torch.nn.Module"
        )
    return model


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """torch's exporters warn and log at length, on matters that the user cannot act on."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(before)
