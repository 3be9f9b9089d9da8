"""From one run of the model to verdicts: a bundle's scorer, and then its threshold."""

import math
from collections.abc import Mapping

import numpy as np

from guard.bundle.decision import EXEMPT
from guard.bundle.folder import RULES, Bundle
from guard.detection.coverage import Coverage, Reason
from guard.detection.rules import Rules
from guard.detection.scorers import (
    LOGITS,
    MODEL_LOGITS,
    Evidence,
    ScorerGraphs,
    brittle_in_doubt,
    gather_evidence,
    logit_evidence,
)
from guard.detection.verdicts import NO_PREDICTION, Verdicts, logit_margin, with_uncovered
from guard.tensors import FEW_VALUES, FLOAT32, Array, all_finite

_EXEMPT = np.float32(EXEMPT)
# For a lone row. Copying an array is quicker than making one.
_FLAGS, _ONE = (np.array([False]), np.array([True])), np.ones(1, FLOAT32)
_NO_OVERFLOW = 1e38  # Two float32 of at most this size have a finite difference.


class Detector:
    """Gives verdicts from a model's outputs, wherever the model ran."""

    def __init__(self, bundle: Bundle, device: str = "cpu", threads: int | None = None) -> None:
        manifest = bundle.manifest
        self._model = manifest.model
        self._outputs = [spec.name for spec in manifest.model.outputs]
        self._is_narrow = manifest.model.classes <= FEW_VALUES
        self.coverage = Coverage(manifest.model.input, manifest.preprocessing)
        self._scorer = ScorerGraphs.of(bundle).open(manifest.model.fixed_batch, threads, device)
        self._score = self._scorer.__call__  # A method is quicker to call than an object.
        self.rules = Rules(manifest, bundle.arrays(RULES) if RULES in bundle.files else None)

    def warm_up(self, batch: Array, tensors: Mapping[str, Array]) -> None:
        """Prepare the scorer for serving, given the model's outputs on `batch` as `tensors`."""
        self._scorer.warm_up(gather_evidence(batch, tensors, self._model))

    def detect(self, batch: Array, tensors: Mapping[str, Array], reasons: Array | None) -> Verdicts:
        """The verdicts on `batch` at the bundle's own eps, given the model's outputs as `tensors`.

        `reasons` are those of `coverage`.
        """
        outputs = {}
        for name in self._outputs:  # A comprehension would be one more call.
            outputs[name] = tensors[name]
        evidence = gather_evidence(batch, tensors, self._model)
        return self._verdicts(evidence, reasons, outputs)

    def detect_from_logits(self, logits: Array, reasons: Array | Reason | None) -> Verdicts:
        """The verdicts of a bundle that reads only logits, at its own eps.

        `reasons` say which rows are uncovered.
        """
        if logits.shape[1] != self._model.classes:
            blank = with_uncovered(self._blank(logits), reasons)
            return with_uncovered(blank, Reason.REPLY_MISMATCH)
        evidence = logit_evidence(logits, self._model.decision)
        return self._verdicts(evidence, reasons, {})

    def _verdicts(
        self, evidence: Evidence, reasons: Array | Reason | None, outputs: Mapping[str, Array]
    ) -> Verdicts:
        rule = self.rules.calibrated
        logits, scores, decision = evidence[MODEL_LOGITS], evidence[LOGITS], self._model.decision
        prediction, margin = decision.decide(logits), self._score(evidence)
        # On cold caches, one call of numpy costs a lone row as much as all of these plain floats.
        # Whatever is unusual about a row sends it on to the arrays.
        if len(logits) == 1 and reasons is None and self._is_narrow and not decision.flips:
            (row,), value = scores.tolist(), margin.item()
            if math.hypot(value, *row) < _NO_OVERFLOW and (scores is logits or all_finite(logits)):
                row.sort()
                brittle, risk, gap = _FLAGS[rule.brittle(value)].copy(), _ONE.copy(), _ONE.copy()
                risk[0], gap[0] = rule.risk(value), row[-1] - row[-2]
                lone = Verdicts(prediction, brittle, margin, risk, gap, outputs, _FLAGS[0].copy())
                lone.logits = logits
                return lone
        margin = brittle_in_doubt(margin, logits)
        if decision.flips:
            margin = np.where(decision.exempt(prediction), _EXEMPT, margin)
        verdicts = Verdicts(
            prediction=prediction,
            brittle=rule.brittle(margin),
            margin=margin,
            risk=rule.risk(margin),
            logit_margin=brittle_in_doubt(logit_margin(scores), logits),
            outputs=outputs,
            uncovered=np.zeros(len(logits), bool),
            logits=logits,
        )
        verdicts = with_uncovered(verdicts, reasons)
        if not all_finite(logits):
            broken = ~np.isfinite(logits).all(axis=1)
            verdicts = with_uncovered(verdicts, Reason.NON_FINITE_LOGITS.on(broken))
        return verdicts

    def _blank(self, logits: Array) -> Verdicts:
        """Verdicts on another model's logits, which fit neither the rule nor the scorer."""
        rows = len(logits)
        rule = self._model.decision
        prediction = logits.argmax(axis=1)
        if (shape := rule.shape(self._model.classes)) or rule.min_confidence is not None:
            prediction = np.full((rows, *shape), NO_PREDICTION)
        zeros = np.zeros(rows, np.float32)
        gap = brittle_in_doubt(logit_margin(logits), logits)
        return Verdicts(prediction, np.ones(rows, bool), zeros, zeros, gap, {}, np.ones(rows, bool))
