"""From margins to a bundle with its report: split, fit, set the threshold, judge the result."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibration.data.tables import header, table_npz
from calibration.inputs.settings import Settings
from calibration.margins.bounds.clever import Sampling
from calibration.margins.threats.norms import NORMS
from calibration.report.evasion import Attacker
from calibration.report.examples import most_brittle
from calibration.report.figures import Report, make_report
from calibration.report.findings import Findings
from calibration.report.page import page
from calibration.running.local import one_torch_thread
from calibration.running.measure import Margins, measure_by_clever
from calibration.running.tasks import Slopes
from calibration.running.work import Work
from calibration.scorers.candidates import Candidates, Learner, unlearned_candidates
from calibration.scorers.materials import Materials
from calibration.scorers.observer import Observer
from calibration.scorers.pseudo import Lessons
from calibration.stats.evaluation import is_brittle
from calibration.stats.split import split_rows
from calibration.stats.threshold import brittle_rows_needed
from calibration.workflows.assemble import Assembly, assemble
from guard.bundle.folder import CLEVER, MARGINS, RULES, Bundle
from guard.bundle.held_out import HELD_OUT
from guard.detection.rules import supported_range
from guard.detection.scorers import ScorerGraphs
from guard.predictor import Predictor
from guard.tensors import Array

# Only a cross-check, so CLEVER gets few rows and a fifth of its usual samples.
_CLEVER_ROWS = 48
_CLEVER_BATCHES = 20
_CLEVER_BATCH_SAMPLES = 32
_EVASION_ROWS = {False: 200, True: 25}  # By whether the model is large.


def fit_bundle(
    work: Work,
    materials: Materials,
    margins: Margins,
    settings: Settings,
    gates: Mapping[str, float],
    reuse: list[Path],
) -> tuple[Bundle, Report]:
    problem, margin, rng = work.problem, margins.margin, np.random.default_rng(settings.seed)
    needed = brittle_rows_needed(settings.recall, settings.confidence)
    # A copy of a row is no further evidence, and on the other side of the split it would leak.
    distinct = work.distinct()
    split = split_rows(margin[distinct], settings.eps, settings.scorer, needed, rng)
    fit, held_out = distinct[split.fit], distinct[split.held_out]

    observer = Observer(problem, materials.model)
    candidates = _make_candidates(work, materials, observer, margin, fit, settings, rng)
    assembly = assemble(problem, settings, materials, candidates, held_out, margin[held_out])
    found = _examine(work, materials, observer, margins, held_out, candidates, assembly, reuse)
    with one_torch_thread():
        exhibits = most_brittle(problem, margin, settings)
    report = make_report(found, [exhibit.example for exhibit in exhibits], gates, settings.budget)

    served = {
        "row": held_out,
        "prediction": problem.prediction[held_out],
        "margin": margin[held_out],
        "score": assembly.score,
        "logits_only_score": assembly.logits_only_score,
    }
    records = {
        MARGINS: table_npz(margins.anonymous, margins.header),
        HELD_OUT: table_npz(served, header("held-out")),
        "report.json": f"{report.to_json()}\n".encode(),
        "report.html": page(report, exhibits, problem).encode(),
    }
    if (clever := found.clever) is not None:
        records[CLEVER] = table_npz({**clever.anonymous, "row": found.clever_rows}, clever.header)
    return replace(assembly.bundle, files={**assembly.bundle.files, **records}), report


def _make_candidates(
    work: Work,
    materials: Materials,
    observer: Observer,
    margin: Array,
    fit: Array,
    settings: Settings,
    rng: np.random.Generator,
) -> Candidates:
    """From the rows at `fit`. `margin` covers all rows."""
    logits = work.problem.logits
    if not len(fit):
        return unlearned_candidates(logits, margin, materials, settings)
    features = logits[fit, :0] if materials.features is None else observer.features(fit)
    lessons = Lessons(logits[fit], features, work.run(Slopes(settings.norm), fit), margin[fit])
    with one_torch_thread():  # The head is too small to gain from more.
        return Learner(lessons, fit, observer, settings, rng).candidates(materials.gradients)


def _examine(
    work: Work,
    materials: Materials,
    observer: Observer,
    margins: Margins,
    held_out: Array,
    candidates: Candidates,
    assembly: Assembly,
    reuse: list[Path],
) -> Findings:
    """All that is measured only for the report."""
    problem, bundle, manifest = work.problem, assembly.bundle, assembly.bundle.manifest
    large = problem.classifier.is_large
    sampled = work.subsample(np.arange(len(problem)), _CLEVER_ROWS)
    sampling = Sampling(None, _CLEVER_BATCHES, _CLEVER_BATCH_SAMPLES, manifest.seed)
    clever = evasion = None
    if problem.classifier.gradients == "exact" and not large:
        clever = measure_by_clever(work, sampled, manifest.norm, sampling, reuse=reuse)

    scores, costs = {}, {}
    for name, candidate in candidates.by_name.items():
        in_use = name == manifest.scorer
        scores[name] = assembly.score if in_use else observer.scores(candidate.graphs, held_out)
        costs[name] = round(1 + observer.cost(candidate.graphs, held_out), 2)
    gradient_ratio = None
    if manifest.band is not None:
        free = observer.scores(ScorerGraphs(candidates.served.graphs.free), held_out)
        gradient_ratio = float(manifest.band.holds(free).mean())

    if problem.classifier.gradients != "none":
        brittle = held_out[is_brittle(margins.margin[held_out], manifest.eps)]
        guard, head = Predictor(bundle), candidates.served.head
        with one_torch_thread():
            attacker = Attacker(problem, materials.model, head, guard, NORMS[manifest.norm])
            evasion = attacker.attack(work.subsample(brittle, _EVASION_ROWS[large]))
    return Findings(
        problem=problem,
        manifest=manifest,
        eps_range=supported_range(bundle.arrays(RULES)["eps"]),
        margin=margins.margin,
        gradient_check=margins.gradient_check,
        held_out=held_out,
        scores=scores,
        logits_only_score=assembly.logits_only_score,
        costs=costs,
        gradient_ratio=gradient_ratio,
        why_no_gradients=materials.why_no_gradients,
        clever_rows=sampled,
        clever=clever,
        evasion=evasion,
    )
