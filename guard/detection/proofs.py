"""From estimated verdicts to ones that are confirmed by an example, or proven."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.folder import BACKWARD, PROOF, Bundle
from guard.bundle.manifest import VERIFIED, Verification
from guard.detection.rules import Rule
from guard.detection.verdicts import (
    EXAMPLE,
    PROVEN,
    VERIFICATION_OUTPUTS,
    Verdicts,
    as_logits,
)
from guard.errors import GuardError
from guard.tensors import Array
from guard.verification.outcome import Outcome
from guard.verification.slices import OutOfTimeError, Work, finish
from guard.verification.verifier import Verifier, VerifierParts

_UNDECIDED_RISK = (0.01, 0.99)  # The ends are kept for rows that are settled.
_OLD_BUNDLE = Verification(None, has_backward_graph=False, max_nodes=1)


class Proofs:
    """A bundle's verifier, which is opened when it is first needed.

    `model` runs the bundle's model.onnx.
    """

    def __init__(self, bundle: Bundle, model: OnnxGraph, device: str = "cpu") -> None:
        self._manifest = bundle.manifest
        self._verification = bundle.manifest.verification or _OLD_BUNDLE
        self._device = device
        self._files = {n: bundle.deferred(n) for n in (PROOF, BACKWARD) if n in bundle.files}
        self._logits = partial(_logits, model, bundle.manifest.model.logits_tensor)
        self.set_the_flag = bundle.manifest.scorer == VERIFIED

    def check(self, outputs: Collection[str]) -> None:
        """Refuse those of the `outputs` that this bundle cannot give."""
        verification = self._verification
        for name in (name for name in VERIFICATION_OUTPUTS if name in outputs):
            if verification is _OLD_BUNDLE:
                raise GuardError(f"this bundle is older than {name}; calibrate again")
            if name != PROVEN and verification.why_no_examples is not None:
                raise GuardError(
                    f"this bundle has no {name}, since {verification.why_no_examples}; leave it "
                    "out, and find examples offline with `guard margins --save-examples`"
                )

    def adds_to(self, outputs: Collection[str], is_calibrated_eps: bool) -> bool:
        """Whether these take more work than the served verdicts did."""
        if self.set_the_flag:
            return EXAMPLE in outputs or not is_calibrated_eps
        return any(name in outputs for name in VERIFICATION_OUTPUTS)

    def settled(
        self,
        batch: Array,
        verdicts: Verdicts,
        rule: Rule,
        outputs: Collection[str] = (),
    ) -> Verdicts:
        """The `verdicts` on `batch`, which are at the rule's eps, with what verification finds."""
        return finish(self.settling(batch, verdicts, rule, outputs))

    def settling(
        self, batch: Array, verdicts: Verdicts, rule: Rule, outputs: Collection[str] = ()
    ) -> Work[Verdicts]:
        """The work of `settled`. If it is cut short, each row is final or else undecided."""
        judged = ~verdicts.uncovered
        proven, confirmed = np.zeros((2, len(batch)), bool)
        example = batch.copy() if EXAMPLE in outputs else None
        proves = self.set_the_flag or PROVEN in outputs
        if len(rows := judged.nonzero()[0]):
            covered, decision = batch[rows], verdicts.prediction[rows]
            attacked = verdicts.brittle[rows] | self.set_the_flag
            outcome = Outcome.undecided(covered)
            with suppress(OutOfTimeError):
                yield from self._verifier.settling(
                    outcome, covered, decision, rule.eps, attacked, proves
                )
            proven[rows] = outcome.proven
            confirmed[rows] = outcome.confirmed
            if example is not None:
                example[rows] = outcome.example
        found: dict[str, Any] = {"confirmed": confirmed, "example": example}
        found["proven"] = proven if proves else None
        if self.set_the_flag:
            found |= _flag_unless_proven(verdicts, rule, judged, proven, confirmed)
        return replace(verdicts, **found)

    @cached_property
    def _verifier(self) -> Verifier:
        manifest = self._manifest
        files = {name: read() for name, read in self._files.items()}
        model = (manifest.model, manifest.preprocessing, manifest.norm)
        parts = VerifierParts(*model, self._verification, files.get(PROOF), files.get(BACKWARD))
        return parts.open(self._logits, self._device)


def _logits(model: OnnxGraph, tensor: str, batch: Array) -> Array:
    """No method of `Proofs`: a cycle would keep a replaced model's weights in memory."""
    return as_logits(model.run(batch)[tensor])


def _flag_unless_proven(
    verdicts: Verdicts, rule: Rule, judged: Array, proven: Array, confirmed: Array
) -> dict[str, Array]:
    """The estimated margin is moved, where need be, to its row's side of the threshold."""
    threshold = np.float32(rule.threshold)
    above = np.nextafter(threshold, np.float32(np.inf))
    margin = verdicts.margin
    margin = np.where(proven, np.maximum(margin, above), np.minimum(margin, threshold))
    risk = np.where(confirmed | ~judged, np.float32(1), verdicts.risk.clip(*_UNDECIDED_RISK))
    risk[proven] = 0
    return {"brittle": ~proven, "margin": margin, "risk": risk}
