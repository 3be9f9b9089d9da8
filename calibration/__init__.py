"""Measure margins, fit a scorer and set its threshold. Needs the `calibrate` extra."""

from typing import TYPE_CHECKING, Any

from calibration.extra import needs_calibrate_extra

if TYPE_CHECKING:
    from calibration.pipeline import Calibration, calibrate
    from calibration.robustness import RobustAccuracy, robust_accuracy

__all__ = ["Calibration", "RobustAccuracy", "calibrate", "robust_accuracy"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `calibration.data` works where torch is not installed.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_calibrate_extra():
        from calibration import pipeline, robustness
    return getattr(pipeline if hasattr(pipeline, name) else robustness, name)
