"""A bundle's probes.npz: a few rows by which to recognise its model.

The file has four rows of noise as `input`, and the `logits` that calibration got for them. Older
bundles lack its other arrays:

- `centre` and `spread` say where the data lies, as the model takes it, so that a sidecar can aim
  more probes. They are each feature's winsorised mean and standard deviation to two digits, or one
  pair for a whole image. They are NaN for a feature with under 20 values.
- `half_inside` marks a model that casts to float16 itself.
"""

from collections.abc import Callable

import numpy as np

from guard.backends.onnx_runtime import runtime_errors
from guard.bundle.folder import PROBES, Bundle
from guard.detection.verdicts import as_logits
from guard.errors import GuardError, one_line
from guard.tensors import Array

DEFAULT_TOLERANCE = 0.002
HALF_PRECISION_FACTOR = 10  # On the tolerance, for float16.
# The arrays that not every bundle has.
HALF_INSIDE = "half_inside"  # The model casts to float16 itself.
CENTRE, SPREAD = "centre", "spread"  # Of the data, as the model takes it. NaN where unknown.
_LOWER_PRECISION = 0.05  # Up to here, a difference may be the rounding of bfloat16 or int8.


class StoredProbes:
    """Checks that the bundle's own model computes here as it did in calibration."""

    def __init__(self, bundle: Bundle, tolerance: float = DEFAULT_TOLERANCE) -> None:
        arrays = bundle.arrays(PROBES)
        self.inputs = arrays["input"]
        self.centre, self.spread = (arrays.get(name, np.array(np.nan)) for name in (CENTRE, SPREAD))
        self.is_half = bundle.manifest.model.input.datatype == "FP16" or HALF_INSIDE in arrays
        self._logits = arrays["logits"]
        self._tolerance = tolerance

    def mismatch(self, logits_of: Callable[[Array], Array]) -> str | None:
        """Why the model that `logits_of` runs is not the calibrated one, if it is not."""
        try:
            actual = as_logits(logits_of(self.inputs))
        except runtime_errors() as error:
            return f"it fails on them ({one_line(error)[:300]})"
        except (KeyError, ValueError) as error:
            raise GuardError(
                f"the bundle's manifest does not fit its model ({one_line(error)}); restore its "
                "manifest.json or calibrate again"
            ) from error
        if actual.shape != self._logits.shape:
            return describe_mismatch(np.inf, self._tolerance)
        known = np.isfinite(self._logits).all(axis=1)  # Noise can overflow a sound model.
        actual, expected = actual[known], self._logits[known]
        scale = np.abs(expected).max(initial=1e-6) * (HALF_PRECISION_FACTOR if self.is_half else 1)
        difference = np.nan_to_num(np.abs(actual - expected).max(initial=0) / scale, nan=np.inf)
        if difference <= self._tolerance:
            return None
        return describe_mismatch(float(difference), self._tolerance)


def describe_mismatch(difference: float, tolerance: float) -> str:
    """The cause and the remedy, for the log. Both numbers are shares of the logits' size."""
    cause = f"its logits differ by {difference:.2g}, over --probe-tolerance {tolerance:g}"
    if difference > _LOWER_PRECISION:
        return f"{cause}; calibrate this model"
    return (
        f"{cause}. So small a difference may be lower precision, such as BF16: "
        f"--probe-tolerance {2 * difference:.2g} would pass. The promise is then no longer "
        "guaranteed, since rounding moves rows across the threshold, and a change of the "
        "model that small goes unseen. Otherwise calibrate this model"
    )
