"""Writing a bundle's probes.npz, by which a server recognises the model. It holds no row's values.

`input` has four rows of noise, and `logits` the model's answers to them. `centre` and `spread` say
where the data lies, as the model takes it: each feature's winsorised mean and standard deviation,
to two digits, or one pair for a whole image. They are NaN for a feature with under 20 values, and
older bundles lack them. `half_inside` marks a model that casts to float16 itself.
"""

import math

import numpy as np

from calibration.data.result_files import to_npz
from calibration.graph.precision import precision_of
from calibration.inputs.problem import Problem
from guard.detection.domain import Domain, centre_and_spread
from guard.detection.probes import CENTRE, HALF_INSIDE, SPREAD
from guard.tensors import Array

_PROBE_ROWS = 4
_MOST_VALUES = 1 << 20  # Of the data, which the aggregates are taken from.
_LEAST_VALUES = 20  # An aggregate of fewer would say too much about each.


def stored_probes(problem: Problem, seed: int) -> bytes:
    """The content of probes.npz. A sidecar uses its aggregates to aim more probes at the data."""
    domain = Domain(problem.model.spec, problem.preprocessing)
    count = min(len(problem), max(_LEAST_VALUES, _MOST_VALUES // domain.size))
    rng = np.random.default_rng(seed)
    batch = problem.batch(np.sort(rng.choice(len(problem), count, replace=False)))
    # An image gets one pair for all pixels: their means, one by one, would be a picture.
    columns = batch.T if batch.ndim == 2 else batch.reshape(1, -1)
    centre, spread = np.array([_aggregates(values) for values in columns]).T
    known = np.where(np.isnan(centre), domain.origin, centre), np.nan_to_num(spread, nan=1)
    inputs = domain.draw(*known, np.full(_PROBE_ROWS, 0.5), rng)
    arrays = {"input": inputs, "logits": problem.model.logits(inputs)}
    arrays |= {CENTRE: centre, SPREAD: spread}
    if precision_of(problem.imported.graph) == "FP16" and inputs.dtype != np.float16:
        arrays[HALF_INSIDE] = np.array(True)
    return to_npz(arrays)


def _aggregates(values: Array) -> tuple[float, float]:
    """The centre and the spread, both to two digits of the spread. NaN for what is unknown."""
    values = values[np.isfinite(values)].astype(np.float64)
    if len(values) < _LEAST_VALUES:
        return math.nan, math.nan
    centre, spread = centre_and_spread(values)
    places = 1 - math.floor(math.log10(spread or abs(centre) or 1))
    return round(centre, places), round(spread, places) or math.nan
