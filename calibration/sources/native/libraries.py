"""Telling which library an object is from, without importing any."""

_LIBRARIES = ("xgboost", "lightgbm", "sklearn")


def library_of(model: object) -> str | None:
    """The package of the nearest class among the object's own and its bases that is a library's."""
    packages = (each.__module__.partition(".")[0] for each in type(model).__mro__)
    return next((name for name in packages if name in _LIBRARIES), None)
