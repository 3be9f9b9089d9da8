"""Loading a library's file or object as a `NativeModel`. Only that library is imported."""

import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calibration.graph.onnx_file import MAX_BYTES, too_large
from calibration.sources.native.libraries import library_of
from calibration.sources.native.table import NativeModel
from guard.errors import GuardError, needs_extra, one_line, quote
from guard.process import importing

_XGBOOST = (".json", ".ubj", ".xgb", ".bst")
_LIGHTGBM = (".txt", ".lgb")
_PICKLES = (".pkl", ".pickle", ".joblib")
_SKOPS = ".skops"
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
# skops itself trusts scikit-learn's estimators. These hold only numbers and a model's own text.
_PLAIN_TYPES = (
    *("collections.OrderedDict", "lightgbm.basic.Booster", "lightgbm.sklearn.LGBMClassifier"),
    *("xgboost.core.Booster", "xgboost.sklearn.XGBClassifier", "numpy.dtype"),
)


def is_native_file(path: Path) -> bool:
    return path.suffix.lower() in (*_XGBOOST, *_LIGHTGBM, *_PICKLES, _SKOPS)


def load_native(path: Path, trusted: bool, names: Sequence[str] | None = None) -> NativeModel:
    """Load the model in a file. `names` name its columns if the model itself does not."""
    suffix = path.suffix.lower()
    try:
        if not 0 < (size := path.stat().st_size) <= MAX_BYTES:
            raise too_large(path) if size else GuardError(f"{path} is empty; save the model again")
        # Each library imports scikit-learn if it can, for wrappers that its own file never needs.
        if suffix in _XGBOOST:
            with needs_extra("boosters"), importing(without="sklearn"):
                from calibration.sources.native.from_xgboost import load_xgboost
            return load_xgboost(path, names)
        if suffix in _LIGHTGBM:
            with needs_extra("boosters"), importing(without="sklearn"):
                from calibration.sources.native.from_lightgbm import load_lightgbm
            return load_lightgbm(path, names)
    except OSError as error:
        raise GuardError(f"cannot load {path}: {error.strerror or one_line(error)}") from error
    model = _from_skops(path, trusted) if suffix == _SKOPS else _unpickled(path, trusted)
    if library_of(model) is None:
        raise GuardError(
            f"{path} holds a {quote(type(model).__name__)}; save a classifier of scikit-learn, "
            "XGBoost or LightGBM by itself"
        )
    return from_object(model, names)


def from_object(model: Any, names: Sequence[str] | None = None) -> NativeModel:
    """Convert a booster, or an estimator in scikit-learn's manner."""
    if hasattr(model, "get_params"):
        from calibration.sources.native.from_sklearn import from_estimator

        return from_estimator(model, names)
    if hasattr(model, "save_raw"):
        from calibration.sources.native import from_xgboost

        return from_xgboost.from_booster(model, names)
    if hasattr(model, "pandas_categorical") and hasattr(model, "best_score"):
        from calibration.sources.native import from_lightgbm

        return from_lightgbm.from_booster(model, names)
    raise GuardError(f"the model is a {type(model).__name__}; give a Booster, or a classifier")


def _unpickled(path: Path, trusted: bool) -> Any:
    if not trusted:
        raise GuardError(
            f"{path} is a pickle, which can run code when it is loaded; give --trust-model if you "
            "trust its author, or a file that XGBoost's or LightGBM's save_model wrote"
        )
    import joblib

    try:
        with warnings.catch_warnings(action="ignore"):
            return joblib.load(path)
    except Exception as error:  # Whatever the pickle raises.
        raise _cannot_load(path, error) from error


def _from_skops(path: Path, trusted: bool) -> Any:
    """Load a skops file. It needs `trusted` only for types that neither skops nor we trust.

    skops stores no code, and builds only the types that it is told to trust.
    """
    with needs_extra("boosters"):
        from skops import io

    try:
        with warnings.catch_warnings(action="ignore"):
            types = io.get_untrusted_types(file=path)
            if (others := sorted(set(types).difference(_PLAIN_TYPES))) and not trusted:
                raise GuardError(
                    f"{path} holds {quote(others)}, which may run code when it is loaded; give "
                    "--trust-model if you trust its author"
                )
            return io.load(path, trusted=types)
    except (zipfile.BadZipFile, OSError, ImportError, *_MALFORMED) as error:
        raise _cannot_load(path, error) from error


def _cannot_load(path: Path, error: Exception) -> GuardError:
    remedy = "install the versions of the libraries that saved it, or save it again"
    if isinstance(error, ModuleNotFoundError) and error.name in ("xgboost", "lightgbm"):
        remedy = "run: pip install 'margin-guard[boosters]'"
    return GuardError(
        f"cannot load {path} ({type(error).__name__}: {one_line(error)[:200]}); {remedy}"
    )
