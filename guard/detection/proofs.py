"""Adds proofs, adversarial examples and explanations to a batch's estimated verdicts.

Under the verified scorer the proofs set the flag: a row is flagged unless it is proven. Its margin
is the estimate, moved where need be to the row's side of eps, so that the flag is still `margin <=
threshold`. Its risk is 1 if it is confirmed, 0 if it is proven, and else an estimate. An uncovered
row is never proven.

Under any other scorer they are made only on request. Trees then verify every row, and a network
seeks examples only for the flagged rows.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.folder import BACKWARD, PROOF, Bundle
from guard.bundle.manifest import VERIFIED, Manifest, Verification
from guard.detection.rules import Rule
from guard.detection.verdicts import (
    EXAMPLE,
    EXPLANATION,
    IN_WORDS,
    OF_EXAMPLES,
    PROVEN,
    REASONS,
    VERIFICATION_OUTPUTS,
    Verdicts,
    as_logits,
)
from guard.errors import GuardError
from guard.tensors import Array
from guard.verification.explaining import Change, Explainer, as_explanation, as_reasons
from guard.verification.outcome import Outcome
from guard.verification.perturbations import ORDERS
from guard.verification.slices import OutOfTimeError, Work, finish
from guard.verification.verifier import Verifier, VerifierParts

# The range of an undecided row's risk. 0 and 1 are kept for proven and confirmed rows.
_LEAST_RISK, _MOST_RISK = np.array(0.01, np.float32), np.array(0.99, np.float32)
_ALL = slice(None)
_OLD_BUNDLE = Verification(None, has_backward_graph=False, max_nodes=1)
_IN_WORDS = {REASONS: ("reasons", as_reasons), EXPLANATION: ("explanation", as_explanation)}
_ROWS_IN_A_STEP = 128  # Rows whose changes are put into words between two pauses.


def has_reasons(manifest: Manifest) -> bool:
    """Whether a bundle can give `guard_reasons` and `guard_explanation`."""
    return _refusal(manifest, REASONS) is None


class Proofs:
    """A bundle's verifier, which is opened when it is first needed.

    `model` runs the bundle's model.onnx.
    """

    def __init__(self, bundle: Bundle, model: OnnxGraph, device: str = "cpu") -> None:
        self._manifest = bundle.manifest
        self._verification = bundle.manifest.verification or _OLD_BUNDLE
        self._device, self._threads = device, model.threads
        self._files = {n: bundle.deferred(n) for n in (PROOF, BACKWARD) if n in bundle.files}
        self._logits = partial(_logits, model, bundle.manifest.model.logits_tensor)
        self.set_the_flag = bundle.manifest.scorer == VERIFIED
        self._keeps_examples = self.set_the_flag and has_reasons(bundle.manifest)
        if self.set_the_flag:  # Every request needs it, and a probe may be an uncovered row.
            _ = self._verifier

    def check(self, outputs: Collection[str]) -> None:
        """Refuse those of the `outputs` that this bundle cannot give."""
        for name in VERIFICATION_OUTPUTS:
            if name in outputs and (refusal := _refusal(self._manifest, name)) is not None:
                raise GuardError(refusal)

    def adds_to(self, outputs: Collection[str], is_calibrated_eps: bool) -> bool:
        """Whether these `outputs` take more work than the served verdicts did."""
        if self.set_the_flag:
            return any(name in outputs for name in OF_EXAMPLES) or not is_calibrated_eps
        return any(name in outputs for name in VERIFICATION_OUTPUTS)

    def verified(
        self,
        batch: Array,
        verdicts: Verdicts,
        rule: Rule,
        outputs: Collection[str] = (),
    ) -> Verdicts:
        """The `verdicts` on `batch`, which are at the rule's eps, with what verification finds."""
        return finish(self.verifying(batch, verdicts, rule, outputs))

    def verifying(
        self, batch: Array, verdicts: Verdicts, rule: Rule, outputs: Collection[str] = ()
    ) -> Work[Verdicts]:
        """`verified` as pausable work.

        Without `outputs` it may be cut short, and then each row is final or else undecided.
        """
        if not outputs:
            return self._searching(batch, verdicts, rule, outputs)
        return self._answering(batch, verdicts, rule, outputs)

    def explaining(self, batch: Array, verdicts: Verdicts, rule: Rule) -> Work[list[list[Change]]]:
        """The changes that flip each row of a table. A row that is not confirmed has none."""
        verdicts = yield from self._with_examples(batch, verdicts, rule, ())
        return (yield from self._explaining(batch, verdicts, rule, with_values=True))[1]

    def _answering(
        self, batch: Array, verdicts: Verdicts, rule: Rule, outputs: Collection[str]
    ) -> Work[Verdicts]:
        if not any(name in outputs for name in OF_EXAMPLES):
            return (yield from self._searching(batch, verdicts, rule, outputs))
        verdicts = yield from self._with_examples(batch, verdicts, rule, outputs)
        example, told = verdicts.example, dict[str, Any]()
        if wanted := [_IN_WORDS[name] for name in IN_WORDS if name in outputs]:
            example, changes = yield from self._explaining(
                batch, verdicts, rule, EXPLANATION in outputs
            )
            for field, join in wanted:
                told[field] = np.array([join(each) if each else "" for each in changes], object)
        return replace(verdicts, example=example if EXAMPLE in outputs else None, **told)

    def _with_examples(
        self, batch: Array, verdicts: Verdicts, rule: Rule, outputs: Collection[str]
    ) -> Work[Verdicts]:
        """`verdicts` with their examples. Those found for the flag at this eps are reused."""
        if verdicts.found is None or verdicts.confirmed is None or rule.eps != self._manifest.eps:
            return (yield from self._searching(batch, verdicts, rule, (*outputs, EXAMPLE)))
        example = np.where(verdicts.confirmed[:, None], verdicts.found, batch)
        return replace(verdicts, example=example)

    def _explaining(
        self, batch: Array, verdicts: Verdicts, rule: Rule, with_values: bool
    ) -> Work[tuple[Array, list[list[Change]]]]:
        """The examples of `verdicts` with only the changes that they need, and those changes."""
        example, explainer = np.array(verdicts.example), self._explainer
        changes: list[list[Change]] = [[] for _ in range(len(batch))]
        if len(rows := np.flatnonzero(np.array(verdicts.confirmed))):
            decision = verdicts.prediction[rows]
            example[rows] = yield from explainer.pruning(batch[rows], example[rows], decision)
        told = explainer.changes if with_values else explainer.changed_columns
        for start in range(0, len(rows), _ROWS_IN_A_STEP):
            yield
            some = rows[start : start + _ROWS_IN_A_STEP]
            shown = example[some]
            if with_values:  # The example itself stays the same, whatever else is asked for.
                order = ORDERS[self._manifest.norm]
                shown = yield from explainer.shortening(
                    batch[some], shown, verdicts.prediction[some], rule.eps, order
                )
            for row, own in zip(some, told(batch[some], shown), strict=True):
                changes[row] = own
        return example, changes

    def _searching(
        self, batch: Array, verdicts: Verdicts, rule: Rule, outputs: Collection[str]
    ) -> Work[Verdicts]:
        proves = self.set_the_flag or PROVEN in outputs
        rows = (~verdicts.uncovered).nonzero()[0] if np.count_nonzero(verdicts.uncovered) else _ALL
        outcome = Outcome.undecided(covered := batch[rows])
        if len(covered):
            attacked = verdicts.brittle[rows] | self.set_the_flag
            with suppress(OutOfTimeError):
                yield from self._verifier.verifying(
                    outcome, covered, verdicts.prediction[rows], rule.eps, attacked, proves
                )
        if len(covered) < len(batch):
            own, outcome = outcome, Outcome.undecided(batch)
            for name, values in vars(own).items():
                getattr(outcome, name)[rows] = values
        keeps = self._keeps_examples and rule.eps == self._manifest.eps
        found: dict[str, Any] = {
            "confirmed": outcome.confirmed,
            "proven": outcome.proven if proves else None,
            "example": outcome.example if EXAMPLE in outputs else None,
            "found": outcome.example if keeps else None,
        }
        if self.set_the_flag:
            found |= _flag_unless_proven(verdicts, rule, outcome)
        return Verdicts(**vars(verdicts) | found)

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._manifest.model, self._manifest.preprocessing, self._logits)

    @cached_property
    def _verifier(self) -> Verifier:
        manifest = self._manifest
        files = {name: read() for name, read in self._files.items()}
        model = (manifest.model, manifest.preprocessing, manifest.norm)
        parts = VerifierParts(*model, self._verification, files.get(PROOF), files.get(BACKWARD))
        return parts.open(self._logits, self._device, self._threads)


def _refusal(manifest: Manifest, output: str) -> str | None:
    """Why a bundle cannot give one of the outputs of verification, if it cannot."""
    if (verification := manifest.verification) is None:
        return f"this bundle is older than {output}; calibrate again"
    if output in IN_WORDS and not manifest.preprocessing.is_table:
        return (
            f"this bundle has no {output}, since its rows have no named columns; leave it out, "
            "or calibrate on a table with a header"
        )
    if output != PROVEN and verification.why_no_examples is not None:
        return (
            f"this bundle has no {output}, since {verification.why_no_examples}; leave it "
            "out, and find examples offline with `guard margins --save-examples`"
        )
    return None


def _logits(model: OnnxGraph, tensor: str, batch: Array) -> Array:
    """Run the model for its logits.

    This is no method of `Proofs`, since that cycle would keep a replaced model's weights in memory.
    """
    return as_logits(model.run(batch)[tensor])


def _flag_unless_proven(verdicts: Verdicts, rule: Rule, outcome: Outcome) -> dict[str, Array]:
    """The verified scorer's `brittle`, `margin` and `risk`."""
    threshold, above = _around(rule.threshold)
    margin, proven = verdicts.margin, outcome.proven
    margin = np.where(proven, np.maximum(margin, above), np.minimum(margin, threshold))
    risk = np.minimum(np.maximum(verdicts.risk, _LEAST_RISK), _MOST_RISK)
    risk[outcome.confirmed | verdicts.uncovered] = 1
    risk[proven] = 0
    return {"brittle": ~proven, "margin": margin, "risk": risk}


@lru_cache(maxsize=16)
def _around(threshold: float) -> tuple[Array, Array]:
    """A threshold as float32, and the next one up."""
    own = np.array(threshold, np.float32)
    return own, np.array(np.nextafter(own, np.float32(np.inf)))
