"""Which outputs a bundle can give, so that a caller can lay out its results before any row."""

from dataclasses import dataclass
from typing import Self

from guard.bundle.manifest import VERIFIED, Manifest
from guard.detection.proofs import has_reasons
from guard.tensors import TensorSpec


@dataclass(frozen=True)
class Capabilities:
    """The outputs that a bundle can give. A server sends this to its clients as JSON."""

    prediction_shape: tuple[int, ...]  # Of one row.
    scores: TensorSpec | None  # The model's own output that ranks the classes, if it has one.
    is_verified: bool  # The flag is proven, so `guard_proven` takes no further work.
    has_examples: bool  # It answers `guard_confirmed`.
    has_reasons: bool

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        model, verification = manifest.model, manifest.verification
        scores = next((each for each in model.outputs if each.name == model.scores_output), None)
        return cls(
            prediction_shape=model.decision.shape(model.classes),
            scores=scores,
            is_verified=manifest.scorer == VERIFIED,
            has_examples=verification is not None and verification.why_no_examples is None,
            has_reasons=has_reasons(manifest),
        )
