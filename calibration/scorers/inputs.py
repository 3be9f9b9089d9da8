"""What scorers can be made of for one model. It is gathered before the attack, to refuse early."""

from dataclasses import dataclass

from calibration.config import CalibrateSettings
from calibration.graph.batching import BatchedModel
from calibration.graph.features import Features, find_features, input_as_features
from calibration.inputs.problem import Problem
from calibration.inputs.verifiers import find_backward, verifier_parts
from calibration.margins.threats.threat_model import ThreatModel
from calibration.scorers.gradient import GradientGraphs
from guard.errors import GuardError
from guard.verification.verifier import VerifierParts

# A gradient graph takes several times the model's memory, so a large model gets one on request.
_MAX_BYTES_TO_COMPARE = 32 << 20
_ROWS_FOR_SPREAD = 256


@dataclass(frozen=True)
class ScorerInputs:
    model: BatchedModel  # With its features exposed, if it has any.
    features: Features | None
    verifier: VerifierParts
    gradients: GradientGraphs | None
    why_no_gradients: str | None = None


def gather_scorer_inputs(problem: Problem, settings: CalibrateSettings) -> ScorerInputs:
    preprocessing, spec = problem.preprocessing, problem.model.spec
    if problem.classifier.gradients == "none" and settings.features == "auto":
        some = problem.dataset.spread(_ROWS_FOR_SPREAD)
        gaps = any(column.gaps for column in preprocessing.table or ())
        features = input_as_features(problem.model, problem.batch(some), gaps)
    else:
        sample = problem.imported.tensor(problem.imported.sample)
        features = find_features(problem.model, settings.features, sample)
    model = problem.model if features is None else features.model

    backward = find_backward(problem)
    verifier = verifier_parts(problem, settings.norm, settings.max_nodes, backward)

    asked = settings.scorer in ("gradient", "cascade")
    if not asked and model.proto.ByteSize() > _MAX_BYTES_TO_COMPARE:
        return ScorerInputs(
            model, features, verifier, None, "the model is large, and neither was asked for"
        )
    if backward.graph is None:
        if asked:
            raise GuardError(
                f"--scorer is {settings.scorer}, but {backward.why_not}; give --scorer auto"
            )
        return ScorerInputs(model, features, verifier, None, backward.why_not)
    single_logit = problem.classifier.single_logit
    threat = ThreatModel.of(settings.norm, preprocessing)
    graph = backward.graph
    gradients = GradientGraphs(graph, spec, single_logit, preprocessing, threat, settings.eps)
    return ScorerInputs(model, features, verifier, gradients)
