"""Proofs on a problem's rows: exact margins for trees, and the shares that a report gives."""

import numpy as np

from calibration.inputs.problem import Problem
from calibration.inputs.verifiers import verifier_parts
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.bounds.proof import OFFLINE_NODES
from calibration.margins.margin_bounds import MarginBounds
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.proof_tasks import Exact, Verify
from calibration.running.tasks import Attack
from calibration.running.work import Work
from calibration.stats.proofs import ProofFigures
from guard.bundle.manifest import Manifest
from guard.detection.verdicts import logit_margin
from guard.errors import GuardError
from guard.tensors import Array
from guard.verification.column_search import ColumnSearch
from guard.verification.slices import finish

_REPORT_NODES = OFFLINE_NODES // 50  # A report may leave a row undecided, sooner than stall.
_ATTACKED_ROWS = 8
_BRITTLE_ROWS = 2
_CLEARLY_WITHIN = 1 - 1e-5
_SEARCHED_ROWS, _RESTARTS = 48, 2
_WIDEST_RADIUS = 1e6  # It stands for the infinite one of a row that nothing can flip.


def exact_task(problem: Problem, threat: ThreatModel, effort: str, examples: bool) -> Exact | None:
    """The task of exact margins, or None unless the model is trees and the norm Linf."""
    if threat.norm_name != "linf" or not has_tree_proofs(problem):
        return None
    return Exact(verifier_parts(problem, "linf", EFFORTS[effort].nodes), examples)


def has_tree_proofs(problem: Problem) -> bool:
    return problem.imported.has_trees and problem.proof_model.kind == "trees"


def proof_figures(
    work: Work,
    manifest: Manifest,
    bounds: MarginBounds,
    index: Array,
    flagged: Array,
    network_rows: int,
) -> ProofFigures | None:
    """The shares of confirmed, proven and undecided rows among those at `index`, if any.

    `flagged` is for the rows at `index`, and `bounds` are of all rows. Trees get the budget that is
    served, so the undecided share is the one that traffic meets. Of a network's rows, only
    `network_rows` random ones are taken.
    """
    if work.problem.proof_model.kind == "network":
        _prove_brittle_rows(work, manifest, bounds)
    is_trees = has_tree_proofs(work.problem)
    if not is_trees:
        some = np.random.default_rng(0).permutation(len(index))[:network_rows]
        index, flagged = index[some], flagged[some]
    if not len(index):
        return None
    eps = manifest.eps
    broken = bounds.upper[index] <= eps
    known = (bounds.lower[index] > eps) | work.problem.exempt[index]
    confirmed, proven = broken.copy(), known.copy()
    is_open = ~work.problem.exempt[index] if is_trees else ~broken & ~known
    if is_open.any():
        nodes = manifest.verification.max_nodes if manifest.verification else _REPORT_NODES
        confirmed[is_open], proven[is_open] = verify_at(
            work, manifest.norm, eps, index[is_open], nodes
        )
        threat = ThreatModel.of(manifest.norm, manifest.preprocessing)
        attack_proven_rows(work, threat, index[proven & ~known & ~broken], eps)
    return ProofFigures.of(confirmed | (proven & broken), proven, flagged)


def attack_proven_rows(
    work: Work, threat: ThreatModel, index: Array, radius: Array | float
) -> None:
    """Stop if an attack, which owes nothing to proofs, breaks a row that is proven up to `radius`.

    It takes the rows at `index` that have the least logit margin. Trees on a table get the search
    by columns at just that radius, which needs no torch. That finds fewer of the examples that lie
    barely within a radius than the attack for a margin does, and is cheap enough for more rows.
    """
    problem, radius = work.problem, np.broadcast_to(radius, len(index))
    counted = np.flatnonzero(~problem.exempt[index] & (radius > 0))
    if not len(counted):
        return
    is_table = problem.preprocessing.is_table and problem.imported.level is None
    by_columns = is_table and has_tree_proofs(problem)
    nearest = logit_margin(problem.decision_scores[index[counted]]).argsort(kind="stable")
    some = counted[nearest[: _SEARCHED_ROWS if by_columns else _ATTACKED_ROWS]]
    index, radius = index[some], radius[some] * _CLEARLY_WITHIN
    if by_columns:
        served, spec, batch = problem.classifier.served, problem.imported.spec, problem.batch(index)
        search = ColumnSearch(served, spec, problem.preprocessing, threat.norm_name, _RESTARTS)
        radius = radius - search.tolerances.resolution(search.tolerances.rows(batch))
        flipped, _ = finish(search.seeking(batch, served(batch), radius.clip(0, _WIDEST_RADIUS)))
    else:
        flipped = work.run(Attack(threat, "fast", 0, examples=False), index)[:, 0] < radius
    _check_none(index[flipped])


def verify_at(
    work: Work, norm: str, eps: float, index: Array, nodes: int = _REPORT_NODES
) -> tuple[Array, Array]:
    """Verify the rows at `index` at eps. Returns which are confirmed, and which are proven."""
    confirmed, proven = work.run(verify_task(work.problem, norm, eps, nodes), index).T.astype(bool)
    return confirmed, proven


def verify_task(problem: Problem, norm: str, eps: float, nodes: int = _REPORT_NODES) -> Verify:
    return Verify(verifier_parts(problem, norm, nodes), eps, examples=False)


def _prove_brittle_rows(work: Work, manifest: Manifest, bounds: MarginBounds) -> None:
    """Stop if the proofs that a network's bundle will serve pass a row that is barely brittle."""
    brittle = np.flatnonzero(bounds.upper < manifest.eps * _CLEARLY_WITHIN)
    if len(some := brittle[bounds.upper[brittle].argsort(kind="stable")[-_BRITTLE_ROWS:]]):
        _check_none(some[verify_at(work, manifest.norm, manifest.eps, some)[1]])


def _check_none(broken: Array) -> None:
    for row in broken[:1]:
        raise GuardError(
            f"an attack changes the decision of row {row}, which was proven robust, so our reading "
            "of the model is wrong; export the model in another form, and please report this"
        )
