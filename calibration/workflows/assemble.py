"""Putting a model and its scorers into a bundle, and setting their thresholds."""

import hashlib
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calibration.data.tables import to_npz
from calibration.inputs.problem import Problem
from calibration.inputs.settings import Settings
from calibration.scorers.candidates import Candidates
from calibration.scorers.materials import Materials
from calibration.stats.risk import fit_risk
from calibration.stats.rules import HeldOut, rule_table, threshold_at
from calibration.stats.split import Split
from guard.bundle.folder import (
    BACKWARD,
    GRADIENT,
    LOGITS_ONLY,
    MODEL,
    PROBES,
    PROOF,
    RULES,
    SCORER,
    Bundle,
    read_bundle,
    write_bundle,
)
from guard.bundle.manifest import Guarantee, Manifest, RiskCurve, Variant
from guard.detection.probes import HALF_INSIDE
from guard.detection.rules import RULE_COLUMNS
from guard.predictor import Predictor
from guard.tensors import Array
from guard.version import __version__

_PROBE_ROWS = 4
_BATCH_ROWS = 64


@dataclass(frozen=True)
class Assembly:
    """A bundle, and the scores that it serves on the held-out rows."""

    bundle: Bundle
    score: Array
    logits_only_score: Array


def assemble(
    problem: Problem,
    settings: Settings,
    materials: Materials,
    candidates: Candidates,
    split: Split,
    margin: Array,
) -> Assembly:
    """`margin` covers all rows."""
    margin = margin[split.held_out]
    # The guarantee is about what is served, so the scores come from a saved bundle, through the
    # runtime's own code. They do not depend on the rules, which the draft leaves blank.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "draft")
        write_bundle(draft_bundle(problem, settings, materials, candidates, margin), path)
        draft = read_bundle(path)
    score = other_score = served_scores(draft, problem, split.held_out)
    rows = HeldOut(score, margin, split.unseen)
    variant, table = _set_rules(candidates.served.name, rows, settings)
    manifest = replace(draft.manifest, **vars(variant))
    files = {**draft.files, RULES: table}
    if manifest.logits_only is not None:
        other_score = served_scores(draft.logits_only(), problem, split.held_out)
        rows = replace(rows, score=other_score)
        variant, table = _set_rules(candidates.logits_only.name, rows, settings)
        manifest = replace(manifest, logits_only=variant)
        files[LOGITS_ONLY[RULES]] = table
    return Assembly(Bundle(replace(manifest, sha256=hashes(files)), files), score, other_score)


def draft_bundle(
    problem: Problem,
    settings: Settings,
    materials: Materials,
    candidates: Candidates,
    margin: Array,
) -> Bundle:
    served = candidates.served
    features = materials.features if served.reads_features else None
    blank = Variant(served.name, 0.0, RiskCurve(0.0, 0.0), 0.0)
    no_rules = to_npz(dict.fromkeys(RULE_COLUMNS, np.empty(0)))
    parts = {
        MODEL: (features or problem).model.proto.SerializeToString(deterministic=True),
        PROBES: _probes(problem, np.random.default_rng(settings.seed)),
        SCORER: served.graphs.free,
        GRADIENT: served.graphs.gradient,
        RULES: no_rules,
        PROOF: materials.verifier.proof,
        BACKWARD: materials.verifier.backward,
    }
    if not served.reads_only_logits:
        parts |= {
            LOGITS_ONLY[SCORER]: candidates.logits_only.graphs.free,
            LOGITS_ONLY[RULES]: no_rules,
        }
    files = {name: content for name, content in parts.items() if content is not None}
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
        verification=materials.verifier.verification,
        features_tensor=None if features is None else features.tensor,
        band=served.graphs.band,
        logits_only=(
            None if served.reads_only_logits else replace(blank, scorer=candidates.logits_only.name)
        ),
    )
    return Bundle(manifest, files)


def _set_rules(name: str, rows: HeldOut, settings: Settings) -> tuple[Variant, bytes]:
    """At the calibrated eps, and as a table for the others."""
    promise = (settings.eps, settings.recall, settings.confidence)
    threshold = threshold_at(rows, *promise)
    risk = fit_risk(rows.score, rows.margin <= settings.eps, settings.eps)
    flagged_ratio = float(np.mean(rows.score <= threshold))
    return Variant(name, threshold, risk, flagged_ratio), to_npz(rule_table(rows, *promise))


def served_scores(bundle: Bundle, problem: Problem, index: Array) -> Array:
    predictor = Predictor(bundle)
    parts = np.split(index, range(_BATCH_ROWS, len(index), _BATCH_ROWS))
    return np.concatenate([predictor.predict(problem.batch(p)).margin for p in parts])


def hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in sorted(files.items())}


def _probes(problem: Problem, rng: np.random.Generator) -> bytes:
    """Noise and its logits, by which to recognise the model. They hold no row of the data."""
    preprocessing = problem.preprocessing
    low, high = preprocessing.bounds or (problem.dataset.low, problem.dataset.high)
    noise = rng.uniform(low, high, (_PROBE_ROWS, *preprocessing.row_shape)).astype(np.float32)
    for place, column in enumerate(preprocessing.table or ()):
        if column.categories:
            noise[:, place] = rng.choice(column.categories, _PROBE_ROWS)
        elif column.categories is not None:  # Calibration saw only gaps.
            noise[:, place] = np.nan
        elif column.integer:
            noise[:, place] = noise[:, place].round()
    inputs = problem.recipe.tensor(noise)
    arrays = {"input": inputs, "logits": problem.model.logits(inputs)}
    if problem.classifier.is_half and inputs.dtype != np.float16:
        arrays[HALF_INSIDE] = np.array(True)
    return to_npz(arrays)
