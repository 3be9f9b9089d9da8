"""A calibration from start to end: measure, split, fit, set the threshold, report."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibration.assemble import assemble
from calibration.data.dataset import DataSource
from calibration.data.tables import header, table_npz, write_table
from calibration.data.units import BoundsChoice, Numbers
from calibration.evaluate import check_clever
from calibration.margins.clever import Sampling
from calibration.measure import Margins, measure_by_attack, measure_by_clever
from calibration.problem import ModelSource, doubts, load_problem
from calibration.report.figures import Report, make_report
from calibration.report.page import page
from calibration.report.text import summary
from calibration.running.local import one_torch_thread
from calibration.running.work import Place, Work, working
from calibration.scorers.choose import pseudo_is_better, run_scorer
from calibration.scorers.logit import fit_logit
from calibration.scorers.pseudo import fit_pseudo
from calibration.settings import Settings
from calibration.split import Split, check_row_count, split_rows
from calibration.threshold import brittle_rows_needed
from guard.bundle.folder import Bundle, check_destination, write_bundle
from guard.errors import GuardError
from guard.tensors import Array

log = logging.getLogger(__name__)

_MARGINS = "margins.npz"
_CLEVER = "clever.npz"
# Only a cross-check, so CLEVER gets few rows and a fifth of its usual samples.
_CLEVER_ROWS = 48
_CLEVER_BATCHES = 20
_CLEVER_BATCH_SAMPLES = 32


class Calibration:
    """A finished calibration. `print` it for the summary in plain words."""

    def __init__(self, bundle: Bundle, report: Report) -> None:
        self._bundle = bundle
        self.report = report
        """The figures, under the names that report.json gives them."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bundle, or replace the one at `path` in one step."""
        write_bundle(self._bundle, Path(path))

    def __str__(self) -> str:
        return summary(self.report)


def calibrate(
    model: ModelSource,
    data: DataSource,
    *,
    eps: float,
    out: str | os.PathLike[str] | None = None,
    norm: str = "linf",
    mean: Numbers = 0.0,
    std: Numbers = 1.0,
    bounds: BoundsChoice = "auto",
    recall: float = 0.95,
    confidence: float = 0.95,
    scorer: str = "auto",
    effort: str = "standard",
    limit: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    ray: str | None = None,
    progress: bool = False,
) -> Calibration:
    """Calibrate a flag for `model`, an ONNX file or a torch module, as `guard calibrate` does.

    `data` is an .npz or .npy file, a folder of images, an array, or a pair `(x, y)`. `eps` and
    `bounds` are in data units, and the model receives `(data - mean) / std`. With `out`, the bundle
    is written there, and margins are kept and reused between runs, even killed ones. Bad input
    raises `guard.GuardError`.
    """
    settings = Settings(
        float(eps), norm, effort, float(recall), float(confidence), scorer, int(seed)
    )
    place = Place(device, ray)
    if out is not None:
        check_destination(Path(out))
    problem = load_problem(model, data, mean=mean, std=std, bounds=bounds, limit=limit)
    settings.check_eps_within(problem.preprocessing)
    check_row_count(len(problem), scorer, brittle_rows_needed(recall, confidence))
    for doubt in doubts(problem):
        log.warning(doubt)

    if out is None:
        with working(problem, place, progress=progress) as work:
            return _finish(work, measure_by_attack(work, norm, effort, settings.seed), settings, [])

    folder = Path(out).resolve()
    kept = folder.with_name(f"{folder.name}.kept-{_MARGINS}")
    with working(problem, place, out=folder, progress=progress) as work:
        reuse = [kept, folder / _MARGINS, folder / _CLEVER]
        margins = measure_by_attack(work, norm, effort, settings.seed, reuse=reuse)
        # The margins are the long work, so they become a file before anything else can fail.
        write_table(kept, margins.columns, margins.header)
        try:
            calibration = _finish(work, margins, settings, reuse)
            calibration.save(out)
        except GuardError as error:
            work.journal.spent = True
            message = f"{error} (the margins are kept in {kept}, and will be reused)"
            raise GuardError(message) from error
    kept.unlink(missing_ok=True)
    return calibration


def _finish(work: Work, margins: Margins, settings: Settings, reuse: list[Path]) -> Calibration:
    problem, margin, rng = work.problem, margins.margin, np.random.default_rng(settings.seed)
    needed = brittle_rows_needed(settings.recall, settings.confidence)
    split = split_rows(margin, settings.eps, settings.scorer, needed, rng)

    sampled = work.subsample(np.arange(len(problem)), _CLEVER_ROWS)
    sampling = Sampling(None, _CLEVER_BATCHES, _CLEVER_BATCH_SAMPLES, settings.seed)
    clever = measure_by_clever(work, sampled, settings.norm, sampling, reuse=reuse)

    scorers, chosen = _fit_scorers(problem.logits, margin, split, settings, rng)
    held_out = split.held_out
    bundle, served = assemble(problem, settings, chosen, scorers[chosen], held_out, margin)
    scores = {
        name: served if name == chosen else run_scorer(graph, problem.logits[held_out])
        for name, graph in scorers.items()
    }
    report = make_report(
        bundle.manifest,
        margin,
        held_out,
        scores,
        accuracy=problem.accuracy,
        clever=check_clever(
            clever.margin, clever.columns["capped"], clever.columns["fit_p_value"], margin[sampled]
        ),
        gradient_check=margins.gradient_check,
        doubts=doubts(problem),
    )
    records = {
        _MARGINS: table_npz(margins.columns, margins.header),
        _CLEVER: table_npz({**clever.columns, "row": sampled}, clever.header),
        "held_out.npz": table_npz(
            {"row": held_out, "margin": margin[held_out], "score": served}, header("held-out")
        ),
        "report.json": f"{report.to_json()}\n".encode(),
        "report.html": page(report).encode(),
    }
    return Calibration(replace(bundle, files={**bundle.files, **records}), report)


def _fit_scorers(
    logits: Array, margin: Array, split: Split, settings: Settings, rng: np.random.Generator
) -> tuple[dict[str, bytes], str]:
    """Each candidate's graph, and the name of the one to serve."""
    if not len(split.fit):
        return {"logit": fit_logit(logits, margin)}, "logit"
    logits, margin = logits[split.fit], margin[split.fit]
    with one_torch_thread():  # The head is too small to gain from more.
        scorers = {"logit": fit_logit(logits, margin), "pseudo": fit_pseudo(logits, margin, rng)}
        learned = settings.scorer == "pseudo" or pseudo_is_better(
            logits, margin, settings.eps, settings.recall, rng
        )
    return scorers, "pseudo" if learned else "logit"
