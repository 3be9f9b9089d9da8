"""A bundle's probes.npz."""

import numpy as np

from calibration.data.tables import to_npz
from calibration.graph.precision import precision_of
from calibration.inputs.problem import Problem
from guard.detection.probes import HALF_INSIDE, SCORES
from guard.detection.verdicts import as_logits

_PROBE_ROWS = 4


def stored_probes(problem: Problem, seed: int) -> bytes:
    """Noise and its logits, by which to recognise the model. They hold no row of the data."""
    rng = np.random.default_rng(seed)
    preprocessing = problem.preprocessing
    low, high = preprocessing.bounds or (problem.dataset.low, problem.dataset.high)
    noise = rng.uniform(low, high, (_PROBE_ROWS, *preprocessing.row_shape)).astype(np.float32)
    for place, column in enumerate(preprocessing.table or ()):
        if column.categories:
            noise[:, place] = rng.choice(column.categories, _PROBE_ROWS)
        elif column.categories is not None:  # Calibration saw only gaps.
            noise[:, place] = np.nan
        elif column.integer:
            noise[:, place] = noise[:, place].round()
    inputs = problem.imported.tensor(noise)
    arrays = {"input": inputs, "logits": problem.model.logits(inputs)}
    if (spec := problem.model.spec).activation == "other":
        arrays[SCORES] = as_logits(problem.model.outputs(inputs)[spec.scores_output])
    if precision_of(problem.imported.graph) == "FP16" and inputs.dtype != np.float16:
        arrays[HALF_INSIDE] = np.array(True)
    return to_npz(arrays)
