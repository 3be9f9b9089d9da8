"""Measure margins, fit a scorer and set its threshold. Needs the `calibrate` extra."""

from typing import TYPE_CHECKING, Any

from calibration.extra import needs_calibrate_extra

if TYPE_CHECKING:
    from calibration.workflows.calibrate import Calibration, calibrate
    from calibration.workflows.robust_accuracy import RobustAccuracy, robust_accuracy

__all__ = ["Calibration", "RobustAccuracy", "calibrate", "robust_accuracy"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `calibration.data` works where torch is not installed.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_calibrate_extra():
        from calibration.workflows import calibrate, robust_accuracy
    return getattr(calibrate if hasattr(calibrate, name) else robust_accuracy, name)
