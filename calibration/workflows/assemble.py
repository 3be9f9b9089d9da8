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
from calibration.stats.evaluation import is_brittle
from calibration.stats.risk import fit_risk
from calibration.stats.rules import rule_table
from calibration.stats.threshold import guaranteed_threshold, spotless_thresholds
from guard.bundle.folder import (
    GRADIENT,
    LOGITS_ONLY,
    MODEL,
    PROBES,
    RULES,
    SCORER,
    Bundle,
    read_bundle,
    write_bundle,
)
from guard.bundle.manifest import Guarantee, Manifest, RiskCurve, Variant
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
    held_out: Array,
    margin: Array,
) -> Assembly:
    """`margin` is that of the `held_out` rows."""
    # The guarantee is about what is served, so the scores come from a saved bundle, through the
    # runtime's own code. They do not depend on the rules, which the draft leaves blank.
    with tempfile.TemporaryDirectory() as folder:
        write_bundle(
            _draft(problem, settings, materials, candidates, margin), Path(folder, "draft")
        )
        draft = read_bundle(Path(folder, "draft"))

    score = other_score = _served_scores(draft, problem, held_out)
    variant, table = _set_rules(candidates.served.name, score, margin, settings)
    manifest, files = replace(draft.manifest, **vars(variant)), {**draft.files, RULES: table}
    if manifest.logits_only is not None:
        other_score = _served_scores(draft.logits_only(), problem, held_out)
        variant, table = _set_rules(candidates.logits_only.name, other_score, margin, settings)
        manifest, files[LOGITS_ONLY[RULES]] = replace(manifest, logits_only=variant), table
    return Assembly(Bundle(replace(manifest, sha256=_hashes(files)), files), score, other_score)


def _draft(
    problem: Problem,
    settings: Settings,
    materials: Materials,
    candidates: Candidates,
    margin: Array,
) -> Bundle:
    served, features = (
        candidates.served,
        materials.features if candidates.served.reads_features else None,
    )
    blank = Variant(served.name, 0.0, RiskCurve(0.0, 0.0), 0.0)
    no_rules = to_npz(dict.fromkeys(RULE_COLUMNS, np.empty(0)))
    parts = {
        MODEL: (features or problem).model.proto.SerializeToString(deterministic=True),
        PROBES: _probes(problem, np.random.default_rng(settings.seed)),
        SCORER: served.graphs.free,
        GRADIENT: served.graphs.gradient,
        RULES: no_rules,
    }
    if not served.reads_only_logits:
        parts |= {
            LOGITS_ONLY[SCORER]: candidates.logits_only.graphs.free,
            LOGITS_ONLY[RULES]: no_rules,
        }
    files = {name: content for name, content in parts.items() if content is not None}
    brittle_rows = int(is_brittle(margin, settings.eps).sum())
    manifest = Manifest(
        model=problem.model.spec,
        preprocessing=problem.preprocessing,
        norm=settings.norm,
        eps=settings.eps,
        effort=settings.effort,
        seed=settings.seed,
        **vars(blank),
        guarantee=Guarantee(settings.recall, settings.confidence, len(margin), brittle_rows),
        sha256=_hashes(files),
        written_by=__version__,
        features_tensor=None if features is None else features.tensor,
        band=served.graphs.band,
        logits_only=(
            None if served.reads_only_logits else replace(blank, scorer=candidates.logits_only.name)
        ),
    )
    return Bundle(manifest, files)


def _set_rules(name: str, score: Array, margin: Array, settings: Settings) -> tuple[Variant, bytes]:
    """At the calibrated eps, and as a table for the others."""
    eps, promise = settings.eps, (settings.recall, settings.confidence)
    brittle = is_brittle(margin, eps)
    spotless = spotless_thresholds(np.append(score[brittle], score[~brittle]))[brittle.sum() - 1]
    threshold = max(guaranteed_threshold(score[brittle], *promise), float(spotless))
    flagged_ratio = float(np.mean(score <= threshold))
    variant = Variant(name, threshold, fit_risk(score, brittle, eps), flagged_ratio)
    return variant, to_npz(rule_table(score, margin, eps, *promise))


def _served_scores(bundle: Bundle, problem: Problem, index: Array) -> Array:
    predictor = Predictor(bundle)
    parts = np.split(index, range(_BATCH_ROWS, len(index), _BATCH_ROWS))
    return np.concatenate([predictor.predict(problem.batch(p)).margin for p in parts])


def _hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in sorted(files.items())}


def _probes(problem: Problem, rng: np.random.Generator) -> bytes:
    """Noise and its logits, by which to recognise the model. They hold no row of the data."""
    preprocessing = problem.preprocessing
    low, high = preprocessing.bounds or (problem.dataset.low, problem.dataset.high)
    noise = rng.uniform(low, high, (_PROBE_ROWS, *preprocessing.row_shape)).astype(np.float32)
    inputs = problem.recipe.tensor(noise)
    return to_npz({"input": inputs, "logits": problem.model.logits(inputs)})
