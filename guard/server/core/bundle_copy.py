"""What a sidecar asks of the bundle's copy of the model: proofs, and logits that a reply hides.

Either counts for a row only where the upstream's reply to it is the copy's.
"""

import numpy as np

from guard.bundle.folder import Bundle
from guard.detection.coverage import Reason
from guard.detection.detector import Detector
from guard.detection.probes import Probes
from guard.detection.proofs import Proofs
from guard.detection.verdicts import Verdicts, as_logits, with_uncovered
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
        self.gives_logits = self._model.activation == "other"
        self.judges_every_row = self.gives_logits or self.proofs.set_the_flag

    def verdicts(self, rows: Array) -> Verdicts:
        """The verdicts on rows from `side_by_side`, where the copy `judges_every_row`."""
        model = self._model
        flat, replied = np.hsplit(rows, [-model.classes])
        batch = flat.reshape(len(rows), *model.input.row_shape).astype(model.input.dtype)
        replied = replied.astype(np.float32)
        verdicts = self._detector.detect_from_logits(batch, replied)
        if not self.gives_logits:
            same_model = self.same_model(batch, replied, verdicts)
        else:
            same_model, logits = self._beside(batch, replied, verdicts)
            verdicts = self._detector.detect_from_logits(batch, logits)
            if not same_model.all():
                verdicts = with_uncovered(verdicts, Reason.STALE_MODEL.on(~same_model))
        if not self.proofs.set_the_flag:
            return verdicts
        rule = self._detector.rules.calibrated
        return self.proofs.settled(batch, verdicts, rule, same_model=same_model)

    def same_model(self, batch: Array, replied: Array | None, verdicts: Verdicts) -> Array:
        """The rows on which the upstream's reply and its decision are the copy's."""
        if replied is None:
            return np.zeros(len(batch), bool)
        same, own = self._beside(batch, replied, verdicts)
        decided = self._model.decision.decide(own) == verdicts.prediction
        return np.asarray(same & decided.reshape(len(own), -1).all(axis=1))

    def _beside(self, batch: Array, replied: Array, verdicts: Verdicts) -> tuple[Array, Array]:
        """The rows that the copy answers alike, and its logits. It runs only on covered rows."""
        model, logits = self._model, replied.copy()
        same = np.ones(len(batch), bool) if verdicts.reasons is None else verdicts.reasons == 0
        if same.any():
            outputs = self.proofs.logits.outputs(batch[same])
            logits[same] = own = as_logits(outputs[model.logits_tensor])
            shown = as_logits(outputs[model.scores_output]) if self.gives_logits else own
            same[same] = self._probes.matches(replied[same], shown, model.activation)
        return same, logits
