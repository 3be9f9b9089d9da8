"""Deciding whether to serve the verified scorer, and building its bundle.

That scorer flags each row that it cannot prove robust, so it needs no threshold from data. Its
estimates of the margin come from the logit margin.
"""

import time
from dataclasses import replace

import numpy as np

from calibration.config import CalibrateSettings
from calibration.inputs.problem import Problem
from calibration.inputs.verifiers import check_provable
from calibration.margins.margin_bounds import MarginBounds
from calibration.running.work import Work
from calibration.scorers.candidate import Candidates
from calibration.scorers.inputs import ScorerInputs
from calibration.stats.risk import fit_risk
from calibration.stats.split import MIN_OTHER_ROWS, Split
from calibration.stats.threshold import brittle_rows_needed
from calibration.workflows.assemble import Assembly, assemble, draft_bundle, hashes, served_scores
from guard.bundle.folder import LOGITS_ONLY, RULES, Bundle
from guard.bundle.manifest import VERIFIED, Variant
from guard.errors import GuardError
from guard.predictor import Predictor
from guard.tensors import Array, as_float32

_TIMED_BATCHES = (16, 32)
_TIMED_SECONDS = 2.0


def takes_verified(problem: Problem, settings: CalibrateSettings) -> bool:
    """Whether the verified scorer is served. Flags that ask for proofs in vain are refused."""
    model = problem.proof_model
    if model.kind is None and settings.scorer == VERIFIED:
        raise GuardError(f"--scorer is {VERIFIED}, but {model.why_not}; give --scorer auto")
    check_provable(problem, settings.prove)
    by_default = settings.scorer == "auto" and (model.kind, settings.norm) == ("trees", "linf")
    return by_default or settings.scorer == VERIFIED


def assemble_verified(
    work: Work,
    settings: CalibrateSettings,
    scorer_inputs: ScorerInputs,
    candidates: Candidates,
    split: Split,
    bounds: MarginBounds,
) -> Assembly:
    """Build the bundle of the verified scorer. `bounds` cover all rows."""
    margin = bounds.margin[split.held_out]
    candidates = replace(candidates, served=candidates.logits_only)
    brittle = margin <= settings.eps
    needed = brittle_rows_needed(settings.recall, settings.confidence)
    variant = None
    if brittle[split.unseen].sum() >= needed and (~brittle).sum() >= MIN_OTHER_ROWS:
        plain = assemble(work, settings, scorer_inputs, candidates, split, bounds)
        bundle, estimate = plain.bundle, plain.score
        old = bundle.manifest
        variant = Variant(old.scorer, old.threshold, old.risk, old.expected_brittle_ratio)
    else:
        bundle = draft_bundle(work.problem, settings, scorer_inputs, candidates, margin)
        estimate = served_scores(bundle, work, split.held_out)

    files = {name: content for name, content in bundle.files.items() if name != RULES}
    if variant is not None:
        files |= {name: bundle.files[source] for source, name in LOGITS_ONLY.items()}
    manifest = replace(
        bundle.manifest,
        scorer=VERIFIED,
        threshold=as_float32(settings.eps),
        risk=fit_risk(estimate, brittle, settings.eps),
        guarantee=replace(bundle.manifest.guarantee, proven=True),
        logits_only=variant,
        sha256=hashes(files),
    )
    score = served_scores(Bundle(manifest, files), work, split.held_out)
    manifest = replace(manifest, expected_brittle_ratio=float(np.mean(score <= manifest.threshold)))
    return Assembly(Bundle(manifest, files), score, estimate)


def verified_cost(bundle: Bundle, problem: Problem, index: Array) -> float:
    """The CPU time of a verdict over that of the plain model, on the same batches of 32 rows."""
    predictor = Predictor(bundle)
    plain = verified = 0.0
    for part in np.resize(np.random.default_rng(0).permutation(index), _TIMED_BATCHES):
        batch = problem.batch(part)
        start = time.process_time()
        predictor.logits(batch)
        middle = time.process_time()
        predictor.predict(batch)
        plain += middle - start
        verified += time.process_time() - middle
        if verified > _TIMED_SECONDS:
            break
    return verified / max(plain, 1e-9)
