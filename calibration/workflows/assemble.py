"""Putting a model and its scorers into a bundle, and setting their thresholds."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibration.config import CalibrateSettings
from calibration.data.result_files import to_npz
from calibration.graph.features import exposing
from calibration.inputs.problem import Problem
from calibration.margins.margin_bounds import MarginBounds
from calibration.progress import in_batches
from calibration.running.work import Work
from calibration.scorers.candidate import Candidates
from calibration.scorers.inputs import ScorerInputs
from calibration.scorers.runner import ScorerRunner
from calibration.stats.risk import fit_risk
from calibration.stats.rules import HeldOut, rule_table, threshold_at
from calibration.stats.split import Split
from calibration.workflows.probes import stored_probes
from guard.backends.heap import trim_heap
from guard.bundle.folder import (
    BACKWARD,
    GRADIENT,
    GRADIENT_FROM_ACTIVATIONS,
    LOGITS_ONLY,
    MODEL,
    PROBES,
    PROOF,
    RULES,
    SCORER,
    Bundle,
    sharing_weights,
)
from guard.bundle.manifest import Guarantee, Manifest, RiskCurve, Variant
from guard.detection.rules import RULE_COLUMNS
from guard.detection.scorers import ScorerGraphs
from guard.predictor import Predictor
from guard.tensors import Array
from guard.version import __version__

_BATCH_ROWS = {False: 64, True: 4}  # By whether the model is large.
_NO_RULES = to_npz(dict.fromkeys(RULE_COLUMNS, np.empty(0)))


@dataclass(frozen=True)
class Assembly:
    """A bundle, and the scores that it serves on the held-out rows."""

    bundle: Bundle
    score: Array
    logits_only_score: Array
    gradient_ratio: float | None = None  # The share of them for which a cascade takes a gradient.


def assemble(
    work: Work,
    settings: CalibrateSettings,
    scorer_inputs: ScorerInputs,
    candidates: Candidates,
    split: Split,
    bounds: MarginBounds,
) -> Assembly:
    """Build the bundle, and set its thresholds on the held-out rows. `bounds` cover all rows."""
    margin = bounds.margin[split.held_out]
    draft = draft_bundle(work.problem, settings, scorer_inputs, candidates, margin)
    draft = _with(draft, only_eps=bounds.estimate is not None)
    # The guarantee is about what is served, so the scores come from the bundle as it is stored,
    # through the runtime's own code. They do not depend on the rules, which the draft leaves blank.
    trim_heap()
    draft = draft.as_stored()

    def held_out(bundle: Bundle) -> HeldOut:
        return HeldOut(served_scores(bundle, work, split.held_out), margin, split.unseen)

    served, gradient_ratio = candidates.served, None
    if served.sliding is None:
        rows = own_eps = other_eps = held_out(draft)
    else:
        scorer_runner, exempt = (
            ScorerRunner(work.problem, work.progress),
            work.problem.exempt[split.held_out],
        )
        pairs = scorer_runner.pair_margins(ScorerGraphs.of(draft), served.exposed, split.held_out)
        del scorer_runner  # It holds a copy of the model.
        placed = served.sliding.place(
            pairs, exempt, HeldOut(margin, margin, split.unseen), settings
        )
        draft = _with(draft, band=placed.band)
        rows = held_out(draft)
        # These rows placed the band, so another eps gets a threshold that holds for any band.
        own_eps, other_eps = (
            replace(rows, score=score) for score in (placed.least_threshold, placed.highest_score)
        )
        gradient_ratio = float(placed.has_gradient.mean())
    draft = _with(draft, **vars(_variant(candidates.served.name, rows, own_eps, settings)))
    files = {**draft.files, RULES: _rules(draft.manifest, rows, other_eps, settings)}

    plain = rows
    if draft.manifest.logits_only is not None:
        plain = held_out(draft.logits_only())
        draft = _with(
            draft, logits_only=_variant(candidates.logits_only.name, plain, plain, settings)
        )
        files[LOGITS_ONLY[RULES]] = _rules(draft.manifest, plain, plain, settings)
    manifest = replace(draft.manifest, sha256=hashes(files))
    return Assembly(Bundle(manifest, files), rows.score, plain.score, gradient_ratio)


def draft_bundle(
    problem: Problem,
    settings: CalibrateSettings,
    scorer_inputs: ScorerInputs,
    candidates: Candidates,
    margin: Array,
) -> Bundle:
    """A bundle that can score rows, with blank thresholds. `margin` is of the held-out rows."""
    served = candidates.served
    features, activations = served.exposed
    blank = Variant(served.name, 0.0, RiskCurve(0.0, 0.0), 0.0)
    parts = {
        MODEL: exposing(problem.model, features, activations).SerializeToString(deterministic=True),
        PROBES: stored_probes(problem, settings.seed),
        SCORER: served.graphs.free,
        GRADIENT: served.graphs.gradient,
        GRADIENT_FROM_ACTIVATIONS: served.graphs.from_activations,
        RULES: _NO_RULES,
        PROOF: scorer_inputs.verifier.proof,
        BACKWARD: scorer_inputs.verifier.backward,
    }
    if not served.reads_only_logits:
        parts |= {
            LOGITS_ONLY[SCORER]: candidates.logits_only.graphs.free,
            LOGITS_ONLY[RULES]: _NO_RULES,
        }
    files = sharing_weights({name: each for name, each in parts.items() if each is not None})
    brittle_rows = int(np.sum(margin <= settings.eps))
    manifest = Manifest(
        model=problem.model.spec,
        preprocessing=problem.preprocessing,
        norm=settings.norm,
        eps=settings.eps,
        effort=settings.effort,
        seed=settings.seed,
        **vars(blank),
        guarantee=Guarantee(settings.recall, settings.confidence, len(margin), brittle_rows),
        sha256=hashes(files),
        written_by=__version__,
        class_names=problem.class_names,
        verification=scorer_inputs.verifier.verification,
        features_tensor=None if features is None else features.tensor,
        band=served.graphs.band,
        rival_ratio=served.graphs.rival_ratio,
        activations=activations,
        logits_only=(
            None if served.reads_only_logits else replace(blank, scorer=candidates.logits_only.name)
        ),
    )
    return Bundle(manifest, files)


def _with(bundle: Bundle, **fields: Any) -> Bundle:
    return replace(bundle, manifest=replace(bundle.manifest, **fields))


def _variant(name: str, served: HeldOut, ranked: HeldOut, settings: CalibrateSettings) -> Variant:
    """The rule at the calibrated eps. The scores of `ranked` set its threshold."""
    threshold = threshold_at(ranked, settings.eps, settings.recall, settings.confidence)
    risk = fit_risk(served.score, served.margin <= settings.eps, settings.eps)
    return Variant(name, threshold, risk, float(np.mean(served.score <= threshold)))


def _rules(
    manifest: Manifest, served: HeldOut, ranked: HeldOut, settings: CalibrateSettings
) -> bytes:
    """The table of thresholds for every other eps, as an .npz file."""
    if manifest.only_eps:
        return _NO_RULES
    promise = (settings.eps, settings.recall, settings.confidence)
    return to_npz(rule_table(ranked, *promise, served.score))


def served_scores(bundle: Bundle, work: Work, index: Array) -> Array:
    """The scores that `bundle` serves for the rows at `index`, through the runtime's own code."""
    trim_heap()
    predictor = Predictor(bundle)
    size = _BATCH_ROWS[work.problem.classifier.is_large]
    parts = in_batches("Scoring held-out rows", index, size, shown=work.progress)
    return np.concatenate([predictor.predict(work.problem.batch(p)).margin for p in parts])


def hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in sorted(files.items())}
