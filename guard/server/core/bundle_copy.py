"""A sidecar's proofs, which are made on the bundle's copy of the model.

They count for a row only where the upstream's reply to it is the copy's.
"""

import numpy as np

from guard.bundle.folder import Bundle
from guard.detection.detector import Detector
from guard.detection.probes import Probes
from guard.detection.proofs import Proofs
from guard.detection.verdicts import Verdicts
from guard.tensors import Array


def side_by_side(batch: Array, replied: Array) -> Array:
    """Rows and the upstream's logits on them as one array, which can join a batch."""
    return np.hstack([batch.reshape(len(batch), -1), replied])


class BundleCopy:
    def __init__(self, bundle: Bundle, detector: Detector, probes: Probes) -> None:
        self.proofs = Proofs(bundle)
        self._model = bundle.manifest.model
        self._detector = detector
        self._probes = probes

    def verdicts(self, rows: Array) -> Verdicts:
        """The verified scorer's, on rows from `side_by_side`."""
        model = self._model
        flat, replied = np.hsplit(rows, [-model.classes])
        batch = flat.reshape(len(rows), *model.input.row_shape).astype(model.input.dtype)
        replied = replied.astype(np.float32)
        verdicts = self._detector.detect_from_logits(batch, replied)
        same_model = self.same_model(batch, replied, verdicts)
        rule = self._detector.rules.calibrated
        return self.proofs.settled(batch, verdicts, rule, same_model=same_model)

    def same_model(self, batch: Array, replied: Array | None, verdicts: Verdicts) -> Array:
        """Only covered rows are run: the copy may have no answer for the others."""
        same = np.ones(len(batch), bool) if verdicts.reasons is None else verdicts.reasons == 0
        if replied is None or not same.any():
            return np.zeros_like(same)
        model = self._model
        own = self.proofs.logits(batch[same])
        decided = model.decision.decide(own) == verdicts.prediction[same]
        close = self._probes.bear_out(replied[same], own, model.activation)
        same[same] = close & decided.reshape(len(own), -1).all(axis=1)
        return same
