"""Estimating the upper end of a distribution from the maxima of samples, for CLEVER."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import kstest

from guard.tensors import Array

# Candidate endpoints, above the largest maximum, in units of the maxima's range. Where the maxima
# look Gumbel the likelihood rises forever with the endpoint, so the search has to end somewhere.
_OFFSETS = np.geomspace(1e-3, 1, 48)
_SHAPE_LIMITS = (1.0, 100.0)  # Below 1 the likelihood has no maximum.
_BISECTIONS = 24


@dataclass(frozen=True)
class Fit:
    """A reverse Weibull fit. Its test uses the same maxima, so the p-value is on the high side."""

    endpoint: float  # Never below an observed maximum.
    # Kolmogorov-Smirnov. A small one says that the maxima are not reverse Weibull. It is 0 where
    # the likelihood still rose as the search ended, since the endpoint then comes from that limit.
    p_value: float


def fit_reverse_weibull(maxima: Array) -> Fit:
    """Fit a reverse Weibull distribution to the maxima, by maximum likelihood.

    The distances down from a candidate endpoint are Weibull, whose scale has a closed form and
    whose shape is the root of an increasing function. So there is no optimiser to go astray.
    """
    values = maxima.astype(np.float64)
    top, spread = values.max(), np.ptp(values)
    if spread <= 1e-6 * abs(top):  # A linear function, but for rounding.
        return Fit(float(top), 1.0)
    logs = np.log(_OFFSETS[:, None] + (top - values) / spread)
    low, high = (np.full(len(_OFFSETS), limit) for limit in _SHAPE_LIMITS)
    for _ in range(_BISECTIONS):
        shape = np.sqrt(low * high)
        powers = np.exp(shape[:, None] * logs)
        too_high = (powers * logs).sum(1) / powers.sum(1) - logs.mean(1) > 1 / shape
        low, high = np.where(too_high, low, shape), np.where(too_high, shape, high)
    likelihood = np.log(shape) - np.log(powers.mean(1)) + (shape - 1) * logs.mean(1)
    chosen = likelihood.argmax()
    endpoint = float(top + spread * _OFFSETS[chosen])
    if chosen == len(_OFFSETS) - 1 or high[chosen] == _SHAPE_LIMITS[1]:
        return Fit(endpoint, 0.0)
    # Under the fit, the powers over their mean are exponential.
    p_value = kstest(powers[chosen] / powers[chosen].mean(), "expon").pvalue
    return Fit(endpoint, float(p_value))
