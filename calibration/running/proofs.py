"""Proofs on a problem's rows: exact margins for trees, and the shares that a report gives."""

import numpy as np

from calibration.graph.to_forest.reading import has_trees
from calibration.inputs.problem import Problem
from calibration.inputs.verifiers import verifier_parts
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.bounds.proof import OFFLINE_NODES
from calibration.margins.margin_bounds import MarginBounds
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.proof_tasks import Exact, Verify
from calibration.running.work import Work
from calibration.stats.proofs import ProofFigures
from guard.bundle.manifest import Manifest
from guard.tensors import Array

_REPORT_NODES = OFFLINE_NODES // 50  # A report may leave a row undecided, sooner than stall.


def exact_task(problem: Problem, threat: ThreatModel, effort: str, examples: bool) -> Exact | None:
    """None unless the model is trees, and the norm Linf."""
    if threat.norm_name != "linf" or not has_tree_proofs(problem):
        return None
    return Exact(verifier_parts(problem, "linf", EFFORTS[effort].nodes), examples)


def has_tree_proofs(problem: Problem) -> bool:
    return has_trees(problem.imported) and problem.proof_model.kind == "trees"


def proof_figures(
    work: Work,
    manifest: Manifest,
    bounds: MarginBounds,
    index: Array,
    flagged: Array,
    network_rows: int,
) -> ProofFigures | None:
    """On the rows at `index`, which are `flagged` or not. `bounds` are of all rows.

    Of a network's, only `network_rows` random ones are taken.
    """
    if not has_tree_proofs(work.problem):
        some = np.random.default_rng(0).permutation(len(index))[:network_rows]
        index, flagged = index[some], flagged[some]
    if not len(index):
        return None
    eps = manifest.eps
    confirmed = bounds.upper[index] <= eps
    proven = (bounds.lower[index] > eps) | work.problem.exempt[index]
    if (is_open := ~confirmed & ~proven).any():
        confirmed[is_open], proven[is_open] = verify_at(work, manifest.norm, eps, index[is_open])
    return ProofFigures.of(confirmed, proven, flagged)


def verify_at(work: Work, norm: str, eps: float, index: Array) -> tuple[Array, Array]:
    """Of the rows at `index`, those that are confirmed, and those that are proven."""
    task = Verify(verifier_parts(work.problem, norm, _REPORT_NODES), eps, examples=False)
    confirmed, proven = work.run(task, index).T.astype(bool)
    return confirmed, proven
