"""What one model offers to build scorers from.

This is gathered before the attack, so that a scorer that cannot be built is refused early.
"""

from dataclasses import dataclass

from calibration.config import CalibrateSettings
from calibration.graph.features import (
    Features,
    find_features,
    find_last_layer,
    input_as_features,
    reusable_activations,
)
from calibration.inputs.problem import Problem
from calibration.inputs.verifiers import find_backward, verifier_parts
from calibration.margins.threats.threat_model import ThreatModel
from calibration.scorers.geometry import Geometry
from calibration.scorers.gradient import GradientGraphs
from guard.errors import GuardError
from guard.verification.verifier import VerifierParts

# A gradient graph takes several times the model's memory, so a large model gets one on request.
_MAX_BYTES_TO_COMPARE = 32 << 20
_ROWS_FOR_SPREAD = 256


@dataclass(frozen=True)
class ScorerInputs:
    """A model's features, last layer, gradient graphs and verifier, as far as it has them."""

    features: Features | None  # All that a head could read.
    geometry: Geometry
    verifier: VerifierParts
    gradients: GradientGraphs | None
    why_no_gradients: str | None = None


def gather_scorer_inputs(
    problem: Problem, settings: CalibrateSettings, is_verified: bool = False
) -> ScorerInputs:
    """Find what the model offers, and refuse a --scorer that it cannot support.

    With `is_verified`, only the logit margin is served beside the proofs, so neither features nor
    gradients are sought.
    """
    preprocessing, model, spec = problem.preprocessing, problem.model, problem.model.spec
    backward = find_backward(problem)
    verifier = verifier_parts(problem, settings.norm, settings.max_nodes, backward)
    last = find_last_layer(model)
    if is_verified:
        return ScorerInputs(None, Geometry.of(spec.decision, spec.classes, last, 0), verifier, None)

    sample = problem.imported.tensor(problem.imported.sample)
    if problem.classifier.gradients == "none" and settings.features == "auto":
        some = problem.dataset.spread(_ROWS_FOR_SPREAD)
        gaps = any(column.has_missing for column in preprocessing.table or ())
        features = input_as_features(model, problem.batch(some), gaps)
    else:
        # Reading a quantised model's layers would keep ONNX Runtime from fusing them.
        with_layers = problem.classifier.gradients == "exact"
        features = find_features(model, settings.features, last, sample, with_layers)
    width = features.width if features and last and features.tensor == last.input else 0
    geometry = Geometry.of(spec.decision, spec.classes, last, width)

    asked = settings.scorer in ("gradient", "cascade")
    if not asked and model.proto.ByteSize() > _MAX_BYTES_TO_COMPARE:
        why_not = "the model is large, and neither was asked for"
        return ScorerInputs(features, geometry, verifier, None, why_not)
    if backward.graph is None:
        if asked:
            raise GuardError(
                f"--scorer is {settings.scorer}, but {backward.why_not}; give --scorer auto"
            )
        return ScorerInputs(features, geometry, verifier, None, backward.why_not)
    gradients = GradientGraphs(
        backward.graph,
        () if problem.classifier.is_large else reusable_activations(model, backward.graph, sample),
        spec,
        problem.classifier.single_logit,
        preprocessing,
        ThreatModel.of(settings.norm, preprocessing),
        settings.eps,
    )
    return ScorerInputs(features, geometry, verifier, gradients)
