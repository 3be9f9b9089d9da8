"""Telling which library an object is from, without importing any."""

_LIBRARIES = ("xgboost", "lightgbm", "sklearn")


def library_of(model: object) -> str | None:
    """The package that a model's class derives from: xgboost, lightgbm, sklearn or None."""
    packages = (each.__module__.partition(".")[0] for each in type(model).__mro__)
    return next((name for name in packages if name in _LIBRARIES), None)
