"""From one run of the model to verdicts: a bundle's scorer, then its rules.

It does not know where the model ran, so it serves any backend.
"""

from collections.abc import Mapping

import numpy as np

from guard.bundle.decision import EXEMPT
from guard.bundle.folder import GRADIENT, RULES, SCORER, Bundle
from guard.detection.coverage import Coverage, Reason
from guard.detection.rules import Rule, Rules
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
from guard.tensors import Array, all_finite


class Detector:
    def __init__(self, bundle: Bundle, device: str = "cpu") -> None:
        manifest = bundle.manifest
        self._model = manifest.model
        self.coverage = Coverage(manifest.model.input, manifest.preprocessing)
        graphs = ScorerGraphs(bundle.files.get(SCORER), bundle.files.get(GRADIENT), manifest.band)
        self._scorer = graphs.open(manifest.model.fixed_batch, device=device)
        self.rules = Rules(manifest, bundle.arrays(RULES) if RULES in bundle.files else None)

    def detect(self, batch: Array, tensors: Mapping[str, Array], rule: Rule) -> Verdicts:
        """The verdicts on `batch`, given the model's outputs on it as `tensors`."""
        outputs = {spec.name: tensors[spec.name] for spec in self._model.outputs}
        with np.errstate(all="ignore"):
            evidence = gather_evidence(batch, tensors, self._model)
            return self._verdicts(evidence, self.coverage.reasons(batch), rule, outputs)

    def detect_from_logits(self, logits: Array, reasons: Array | Reason | None) -> Verdicts:
        """The verdicts of a bundle that reads only logits, at its own eps.

        `reasons` say which rows are uncovered.
        """
        with np.errstate(all="ignore"):
            if logits.shape[1] != self._model.classes:
                return with_uncovered(
                    with_uncovered(self._blank(logits), reasons), Reason.REPLY_MISMATCH
                )
            evidence = logit_evidence(logits, self._model.decision)
            return self._verdicts(evidence, reasons, self.rules.calibrated, {})

    def _verdicts(
        self,
        evidence: Evidence,
        reasons: Array | Reason | None,
        rule: Rule,
        outputs: Mapping[str, Array],
    ) -> Verdicts:
        logits = evidence[MODEL_LOGITS]
        decision = self._model.decision
        prediction = decision.decide(logits)
        margin = brittle_in_doubt(self._scorer(evidence), logits)
        if decision.flips:
            margin = np.where(decision.exempt(prediction), np.float32(EXEMPT), margin)
        verdicts = Verdicts(
            prediction=prediction,
            brittle=rule.brittle(margin),
            margin=margin,
            risk=rule.risk(margin),
            logit_margin=brittle_in_doubt(logit_margin(evidence[LOGITS]), logits),
            outputs=outputs,
            uncovered=np.zeros(len(logits), bool),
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
