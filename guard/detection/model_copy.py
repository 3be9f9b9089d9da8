"""The bundle's own copy of a model that runs elsewhere, which a sidecar checks replies against."""

import time
from typing import NamedTuple

import numpy as np

from guard.backends.onnx_runtime import OnnxGraph, computes_before_trees, has_trees, runtime_errors
from guard.bundle.folder import MODEL, PROOF, Bundle
from guard.detection.activations import scores_width
from guard.detection.agreement import Agreement, Outputs
from guard.detection.domain import Domain
from guard.detection.probe_search import ProbeSearch
from guard.detection.probes import DEFAULT_TOLERANCE, StoredProbes
from guard.detection.verdicts import as_logits
from guard.tensors import Array
from guard.verification.perturbations import CONVERSION_ERROR
from guard.verification.trees.forest import Forest

CHEAP_SECONDS = 0.001  # A copy that takes at most this for one row is cheap.
_SEARCH_SECONDS = 1.5
_TIMINGS = 5
_VALUES_A_RUN = 1 << 16  # ONNX Runtime keeps the memory of its largest batch.
_NUDGE = {False: CONVERSION_ERROR, True: 2.0**-10}  # Relative, by whether the model is float16.
_NUDGE_PAIRS = {False: 1, True: 8}  # By whether the copy is cheap.
_LARGEST_WHOLE = 2**20  # The largest count. Not far past it, every float32 is a whole number.
_STEP_ASIDE = 8, 32  # In nudges.
_EXTREME = 1e4  # Times a feature's usual size. Past it, libraries overflow in different ways.


class Reference(NamedTuple):
    """One row on which any library that runs the model must give about these outputs."""

    row: Array  # The model's tensor.
    own: Outputs
    error: Array  # [1, width]: how far the rounding of inputs may move each score.


class ModelCopy:
    """Runs the bundle's model, to predict what an upstream must answer.

    Opening one makes the probes, which takes about two seconds of the model's time, or for a slow
    model that of 50 rows.
    """

    def __init__(self, bundle: Bundle, tolerance: float = DEFAULT_TOLERANCE) -> None:
        manifest = bundle.manifest
        self.tolerance = tolerance
        self.model = model = manifest.model
        # One thread takes the least CPU, and makes a share of the time a share of one core.
        graph = OnnxGraph(bundle.files[MODEL], fixed_batch=model.fixed_batch, threads=1)
        self.graph = graph.without(manifest.activations)
        forest = None
        if manifest.verification is not None and manifest.verification.proofs == "trees":
            forest = Forest.from_arrays(bundle.arrays(PROOF))
        self._domain = Domain(model, manifest.preprocessing, forest)
        self._rows_a_run = model.fixed_batch or max(1, _VALUES_A_RUN // self._domain.size)

        stored = StoredProbes(bundle, tolerance)
        self.fault = stored.mismatch(self.logits)
        self.seconds = self._time(stored.inputs[:1])
        self.is_cheap = self.seconds <= CHEAP_SECONDS
        passes = int(_SEARCH_SECONDS / self.seconds)
        search = ProbeSearch(self._domain, stored, forest, model.decision, self.logits, passes)
        self.probes = search.probes()
        self.probe_outputs = self.outputs(self.probes)
        self.agreement = Agreement(model.activation, self.probe_outputs, stored.is_half)

        self._usual_size = np.abs(search.scales.centre) + search.scales.spread
        self._nudge = _NUDGE[stored.is_half]
        self._has_trees = has_trees(bundle.files[MODEL])
        self._rounds_before_trees = computes_before_trees(bundle.files[MODEL])
        parts = model.input_map.parts(model.input)
        is_integer = [part.dtype.kind in "iu" and model.input_map.levels is None for part in parts]
        self._is_cast = np.repeat(is_integer, [np.prod(part.row_shape) for part in parts])

    def outputs(self, batch: Array) -> Outputs:
        """Run the copy on the model's tensor. A row that the model fails on gets NaN."""
        rows, model = len(batch), self.model
        if rows <= self._rows_a_run:
            try:
                tensors = self.graph.run(batch)
                scores = tensors[model.scores_output]
                scores = scores if scores.ndim == 2 else scores.reshape(rows, -1)
                return Outputs(as_logits(tensors[model.logits_tensor]), scores)
            except runtime_errors():
                if rows == 1:
                    widths = model.classes, scores_width(model)
                    return Outputs(*(np.full((1, n), np.nan, np.float32) for n in widths))
        step = min(self._rows_a_run, -(-rows // 2))
        parts = [self.outputs(batch[start : start + step]) for start in range(0, rows, step)]
        return Outputs(*map(np.concatenate, zip(*parts, strict=True)))

    def logits(self, batch: Array) -> Array:
        return self.outputs(batch).logits

    def reference(self, row: Array) -> Reference:
        """What to expect on one row, given as the model's tensor.

        Libraries round differently, which matters on a split or where large terms cancel. Nudging
        the inputs by about that much shows how far it moves the scores.
        """
        flat = row.reshape(1, -1).astype(np.float64)
        # The signs are not seeded, so that no row can be built for them to cancel on.
        signs = np.random.default_rng().choice([-1, 1], (_NUDGE_PAIRS[self.is_cheap], flat.size))
        # A cast to an integer would drop a small nudge.
        sizes = np.where(self._is_cast, self._rounds_before_trees, self._nudges(flat))
        nudges = sizes * np.vstack([0 * signs[:1], signs, -signs])
        if self._has_trees and not self._rounds_before_trees:
            # XGBoost splits on `x < t` at whole numbers, in float32, which leaves no doubt there.
            is_whole = (flat == np.rint(flat)) & (np.abs(flat) < _LARGEST_WHOLE)
            nudges = np.where(is_whole, nudges.clip(0), nudges)
        with np.errstate(all="ignore"):
            nudged = (flat + nudges).astype(row.dtype)
            outputs = self.outputs(nudged.reshape(-1, *row.shape[1:]))
            moved = np.abs(outputs.scores[1:] - outputs.scores[0].astype(np.float64)).max(axis=0)
        error = np.where(np.isnan(moved), np.inf, 2 * moved)
        return Reference(row, outputs.take(slice(1)), error[None])

    def reference_near(self, row: Array) -> Reference | None:
        """A reference at or near a client's row, which may be invalid or sit on a split.

        It is None for a row with extreme values.
        """
        flat = row.reshape(1, -1).astype(np.float64)
        if (np.abs(flat) > _EXTREME * self._usual_size).any():
            return None
        found = self.reference(self._domain.valid(flat))
        shaken = found.own.scores + found.error
        if self.agreement.difference(shaken, found.own)[0] <= self.tolerance:
            return found
        rng = np.random.default_rng()
        steps = rng.uniform(*_STEP_ASIDE, flat.shape) * rng.choice([-1, 1], flat.shape)
        return self.reference(self._domain.valid(flat + steps * self._nudges(flat)))

    def difference(self, replied: Array, reference: Reference, error: float) -> float:
        """How far the `replied` scores [1, width] are from the reference's, beyond `error`."""
        return float(self.agreement.difference(replied, reference.own, reference.error + error)[0])

    def _nudges(self, flat: Array) -> Array:
        """How far rounding may misplace each value. Categories and counts are exact."""
        nudges = self._nudge * (np.abs(np.nan_to_num(flat)) + self._usual_size)
        if not self._rounds_before_trees:
            nudges[self._domain.whole & (np.abs(flat) < _LARGEST_WHOLE)] = 0
        nudges[:, list(self._domain.categories)] = 0
        return np.asarray(nudges)

    def _time(self, row: Array) -> float:
        """The least time that the model takes for one row, in seconds."""
        times: list[float] = []
        while len(times) < _TIMINGS and sum(times) < _SEARCH_SECONDS / 10:
            start = time.perf_counter()
            self.outputs(row)
            times.append(time.perf_counter() - start)
        return min(times)
