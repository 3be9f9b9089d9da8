"""From one run of the model to verdicts: a bundle's scorer, then its rules.

It does not know where the model ran, so it serves any backend.
"""

from collections.abc import Mapping

import numpy as np

from guard.bundle.folder import GRADIENT, RULES, SCORER, Bundle
from guard.detection.rules import Rule, Rules
from guard.detection.scorers import (
    LOGITS,
    Evidence,
    ScorerGraphs,
    brittle_in_doubt,
    gather_evidence,
)
from guard.detection.verdicts import Verdicts, logit_margin
from guard.tensors import Array


class Detector:
    def __init__(self, bundle: Bundle, device: str = "cpu") -> None:
        manifest, files = bundle.manifest, bundle.files
        self._model = manifest.model
        graphs = ScorerGraphs(files.get(SCORER), files.get(GRADIENT), manifest.band)
        self._scorer = graphs.open(manifest.model.fixed_batch, device=device)
        self.rules = Rules(manifest, bundle.arrays(RULES) if RULES in files else None)

    def detect(self, batch: Array, tensors: Mapping[str, Array], rule: Rule) -> Verdicts:
        """`tensors` are the model's outputs on `batch`."""
        evidence = gather_evidence(batch, tensors, self._model.logits_tensor)
        outputs = {spec.name: tensors[spec.name] for spec in self._model.outputs}
        return self._verdicts(evidence, rule, outputs)

    def detect_from_logits(self, logits: Array) -> Verdicts:
        """For a bundle that reads nothing else, at its own eps."""
        return self._verdicts({LOGITS: logits}, self.rules.calibrated, {})

    def _verdicts(self, evidence: Evidence, rule: Rule, outputs: Mapping[str, Array]) -> Verdicts:
        """A row whose logits are not finite, or not one for each class, is brittle."""
        logits = evidence[LOGITS]
        with np.errstate(all="ignore"):
            if logits.shape[1] == self._model.classes:
                margin = brittle_in_doubt(self._scorer(evidence), logits)
            else:
                margin = np.zeros(len(logits), np.float32)
            return Verdicts(
                prediction=logits.argmax(axis=1),
                brittle=rule.brittle(margin),
                margin=margin,
                risk=rule.risk(margin),
                logit_margin=brittle_in_doubt(logit_margin(logits), logits),
                outputs=outputs,
            )
