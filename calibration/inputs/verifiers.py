"""Gathering what the verifier needs of a model, to prove rows robust and to find examples."""

from typing import NamedTuple

from calibration.inputs.problem import Problem
from guard.bundle.manifest import Verification
from guard.errors import GuardError
from guard.verification.verifier import VerifierParts


class Backward(NamedTuple):
    """A model's backward pass as an ONNX graph, or the reason why it has none."""

    graph: bytes | None = None
    why_not: str | None = None


def check_provable(problem: Problem, rows: int) -> None:
    """Refuse --prove, before the long work, for a model that has no proofs."""
    if rows and (why_not := problem.proof_model.why_not) is not None:
        raise GuardError(f"--prove can prove nothing, since {why_not}; leave it out")


def find_backward(problem: Problem) -> Backward:
    """Write the model's backward pass as ONNX, where it has true gradients that allow that."""
    if problem.preprocessing.needs_search:
        return Backward(
            why_not="whole numbers, categories and missing values have no gradients (with "
            "--integer none, whole numbers are taken as continuous)"
        )
    if problem.classifier.gradients != "exact":
        return Backward(why_not="the model has no true gradients")
    from calibration.graph.to_backward.tape import NoRuleError
    from calibration.models.gradients import backward_graph

    try:
        return Backward(backward_graph(problem.imported, problem.classifier))
    except NoRuleError as error:
        return Backward(why_not=f"the model's gradients cannot be written as ONNX ({error})")


def verifier_parts(
    problem: Problem, norm: str, max_nodes: int, backward: Backward | None = None
) -> VerifierParts:
    """What a bundle needs to verify rows. Without `backward`, a network gets proofs alone."""
    model = problem.proof_model
    graph, why_no_examples = backward or Backward(why_not="none were asked for")
    if model.has_trees:
        graph, why_no_examples = None, model.why_not
    elif problem.imported.level is not None:
        graph, why_no_examples = None, "gradient steps do not keep to an integer input's levels"
    is_table = problem.preprocessing.is_table and problem.imported.level is None
    searches = is_table and backward is not None and graph is None and model.kind != "trees"
    why_no_examples = None if searches else why_no_examples
    verification = Verification(
        model.kind, graph is not None, max_nodes, model.why_not, why_no_examples, searches
    )
    return VerifierParts(
        problem.model.spec, problem.preprocessing, norm, verification, model.content, graph
    )
