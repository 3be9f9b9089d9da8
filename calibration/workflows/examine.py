"""The measurements that only the report needs. None of them changes what the bundle serves."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibration.config import CalibrateSettings
from calibration.margins.bounds.sampling import Sampling
from calibration.margins.threats.threat_model import ThreatModel
from calibration.report.everyday import everyday_changes
from calibration.report.examples import most_brittle
from calibration.report.explanations import FeatureFigures, count_features, explain
from calibration.report.findings import Findings
from calibration.running.local import one_torch_thread
from calibration.running.measure import Margins, measure_by_clever
from calibration.running.proofs import exact_task, proof_figures, verify_task
from calibration.running.tasks import Attack, Task
from calibration.running.work import Work
from calibration.scorers.candidate import Candidates
from calibration.scorers.inputs import ScorerInputs
from calibration.scorers.runner import ScorerRunner
from calibration.stats.rules import HeldOut
from calibration.stats.split import Split
from calibration.workflows.assemble import Assembly
from calibration.workflows.verified import verified_cost
from guard.bundle.folder import RULES
from guard.bundle.manifest import VERIFIED
from guard.detection.rules import supported_range
from guard.predictor import Predictor
from guard.tensors import Array

# Only a cross-check, so CLEVER gets few rows and a fifth of its usual samples.
CLEVER_ROWS = 48
_CLEVER_BATCHES = 20
_CLEVER_BATCH_SAMPLES = 32
_EXPLAINED_ROWS = 128  # They are attacked again, since no examples are kept.
EVASION_ROWS = {False: 200, True: 25}  # By whether the model is large.


def examine(
    work: Work,
    scorer_inputs: ScorerInputs,
    margins: Margins,
    split: Split,
    candidates: Candidates,
    assembly: Assembly,
    settings: CalibrateSettings,
    reuse: Sequence[Path],
) -> Findings:
    """Measure the report's findings: CLEVER, each scorer, the adaptive attack, examples, proofs."""
    problem = work.problem
    classifier = problem.classifier
    manifest = assembly.bundle.manifest
    threat = ThreatModel.of(manifest.norm, manifest.preprocessing)
    held_out = split.held_out

    clever = None
    clever_rows = work.subsample(np.flatnonzero(~problem.exempt), CLEVER_ROWS)
    if (
        classifier.gradients == "exact"
        and not classifier.is_large
        and settings.wants(settings.clever)
    ):
        sampling = Sampling(None, _CLEVER_BATCHES, _CLEVER_BATCH_SAMPLES, manifest.seed)
        clever = measure_by_clever(work, clever_rows, threat, sampling, reuse=reuse)

    scores, costs = _compared(work, candidates, assembly, split, margins.bounds.margin, settings)
    is_verified = manifest.scorer == VERIFIED
    if is_verified:
        scores[VERIFIED] = assembly.score
        costs[VERIFIED] = round(verified_cost(assembly.bundle, problem, held_out), 2)

    evasion = None
    distinct = np.unique(work.first_copies())
    with one_torch_thread():
        if (
            classifier.gradients != "none"
            and not is_verified
            and settings.wants(settings.adaptive_attack)
        ):
            from calibration.report.adaptive_attack import Attacker  # It loads torch.

            guard = Predictor(assembly.bundle)
            attacker = Attacker(problem, candidates.served, guard, threat)
            brittle = held_out[margins.bounds.brittle(manifest.eps)[held_out]]
            tried = work.subsample(brittle, EVASION_ROWS[classifier.is_large])
            evasion = attacker.attack(tried, work.progress)
        exhibits = most_brittle(problem, margins.bounds.found, distinct, threat, settings)

    flagged = assembly.score <= manifest.threshold
    has_range = not is_verified and not manifest.only_eps
    return Findings(
        problem=problem,
        manifest=manifest,
        eps_range=supported_range(assembly.bundle.arrays(RULES)["eps"]) if has_range else None,
        triage=margins.triage,
        bounds=margins.bounds,
        repeated_rows=len(problem) - len(distinct),
        gradient_check=margins.gradient_check,
        held_out=held_out,
        unseen=split.unseen,
        scores=scores,
        logits_only_score=assembly.logits_only_score,
        costs=costs,
        gradient_ratio=assembly.gradient_ratio,
        cascade_probes=candidates.served.probes,
        why_no_gradients=scorer_inputs.why_no_gradients,
        clever_rows=clever_rows,
        clever=clever,
        evasion=evasion,
        everyday_changes=everyday_changes(problem, held_out, flagged, settings.seed, work.progress),
        exhibits=exhibits,
        features=_flipping_features(work, margins, threat, settings),
        proofs=proof_figures(work, manifest, margins.bounds, held_out, flagged, settings.prove),
    )


def _compared(
    work: Work,
    candidates: Candidates,
    assembly: Assembly,
    split: Split,
    margin: Array,
    settings: CalibrateSettings,
) -> tuple[dict[str, Array], dict[str, float]]:
    """Each scorer's scores on the held-out rows, as if it were served, and its cost."""
    scorer_runner, index = ScorerRunner(work.problem, work.progress), split.held_out
    manifest, rows = assembly.bundle.manifest, HeldOut(assembly.score, margin[index], split.unseen)
    scores, costs = {}, {}
    for name, candidate in candidates.by_name.items():
        graphs, exposed = candidate.graphs, candidate.exposed
        if name == manifest.scorer:
            graphs, scores[name] = replace(graphs, band=manifest.band), assembly.score
        elif candidate.sliding is None:
            scores[name] = scorer_runner.scores(graphs, exposed, index)
        else:
            pairs = scorer_runner.pair_margins(graphs, exposed, index)
            placed = candidate.sliding.place(pairs, work.problem.exempt[index], rows, settings)
            graphs, scores[name] = replace(graphs, band=placed.band), placed.score
        costs[name] = round(scorer_runner.cost(graphs, exposed, index), 2)
    return scores, costs


def _flipping_features(
    work: Work, margins: Margins, threat: ThreatModel, settings: CalibrateSettings
) -> list[FeatureFigures]:
    """How often each of a table's columns changes in the examples of some brittle rows."""
    if not work.problem.preprocessing.is_table:
        return []
    rows = work.subsample(np.flatnonzero(margins.bounds.upper <= settings.eps), _EXPLAINED_ROWS)
    if not len(rows):
        return []
    exact = exact_task(work.problem, threat, settings.effort, examples=True)
    task: Task = exact or Attack(threat, settings.effort, settings.seed, examples=True)
    if not margins.bounds.has_margins:
        task = replace(verify_task(work.problem, threat.norm_name, settings.eps), examples=True)
    work.run(task, rows)
    examples = work.examples(task, rows)
    found = ~np.isnan(examples).all(axis=1)
    return (
        count_features(explain(work.problem, rows[found], examples[found])) if found.any() else []
    )
