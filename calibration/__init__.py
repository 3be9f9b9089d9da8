"""Calibrate, compare and verify models. This package needs the `calibrate` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from guard.errors import needs_extra
from guard.process import importing

if TYPE_CHECKING:
    from calibration.report.comparison.figures import Comparison
    from calibration.workflows.calibrate import Calibration, calibrate
    from calibration.workflows.compare import compare
    from calibration.workflows.robust_accuracy import RobustAccuracy, robust_accuracy
    from calibration.workflows.verify import Verification, verify

__all__ = [
    "Calibration",
    "Comparison",
    "RobustAccuracy",
    "Verification",
    "calibrate",
    "compare",
    "robust_accuracy",
    "verify",
]

_WORKFLOW_OF = {
    "Calibration": "calibrate",
    "Comparison": "compare",
    "RobustAccuracy": "robust_accuracy",
    "Verification": "verify",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `calibration.data` works where torch is not installed.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("calibrate"), importing():
        workflow = import_module(f"calibration.workflows.{_WORKFLOW_OF.get(name, name)}")
    return getattr(workflow, name)
