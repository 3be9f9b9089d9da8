"""A calibration from start to end: check the input, measure the margins, and keep them safe."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Unpack

from calibration.data.dataset import DataSource
from calibration.data.tables import write_table
from calibration.inputs.problem import Inputs, load_problem
from calibration.inputs.settings import Settings
from calibration.models.sources import ModelSource
from calibration.report.figures import Report
from calibration.report.gates import check_limits
from calibration.report.text import summary
from calibration.running.measure import Margins, measure_by_attack
from calibration.running.work import Place, Work, working
from calibration.scorers.materials import gather_materials
from calibration.stats.split import check_pilot, check_row_count
from calibration.stats.threshold import brittle_rows_needed
from calibration.workflows.fit import fit_bundle
from guard.bundle.folder import CLEVER, MARGINS, Bundle, check_destination, write_bundle
from guard.errors import GuardError
from guard.tensors import Array

log = logging.getLogger(__name__)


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
    recall: float = 0.95,
    confidence: float = 0.95,
    scorer: str = "auto",
    features: str = "auto",
    budget: float = 3.0,
    gates: Mapping[str, float] | None = None,
    report_examples: int = 6,
    effort: str = "standard",
    seed: int = 0,
    device: str = "cpu",
    ray: str | None = None,
    progress: bool = False,
    **inputs: Unpack[Inputs],
) -> Calibration:
    """Calibrate a flag for `model`, an ONNX file or a torch module, as `guard calibrate` does.

    `data` is a path, an array, a tensor, a DataFrame, a pair `(x, y)` or a DataLoader. `inputs` say
    how to take the two: `eps` and `bounds` are in data units, and the model receives
    `(data - mean) / std`. With `out`, the bundle is written there, and margins are kept and reused
    between runs, even killed ones. `gates` is such as `{"max_false_positive_rate": 0.05}`, and sets
    `report.passed`. Bad input raises `guard.GuardError`.
    """
    settings = Settings(
        float(eps),
        norm,
        effort,
        float(recall),
        float(confidence),
        scorer,
        int(seed),
        features,
        float(budget),
        int(report_examples),
    )
    place = Place(device, ray)
    if out is not None:
        check_destination(Path(out))
    problem = load_problem(model, data, **inputs)
    settings.check_eps_within(problem.preprocessing)
    check_row_count(len(problem), scorer, brittle_rows_needed(recall, confidence))
    check_limits(gates := gates or {}, has_labels=problem.dataset.labels is not None)
    materials = gather_materials(problem, settings)

    if out is None:
        with working(problem, place, progress=progress) as work:
            margins = _measure(work, settings, [])
            return Calibration(*fit_bundle(work, materials, margins, settings, gates, []))

    folder = Path(out).resolve()
    kept = folder.with_name(f"{folder.name}.kept-{MARGINS}")
    with working(problem, place, out=folder, progress=progress) as work:
        reuse = [kept, folder / MARGINS, folder / CLEVER]
        margins = _measure(work, settings, reuse)
        # The margins are the long work, so they become a file before anything else can fail.
        write_table(kept, margins.anonymous, margins.header)
        try:
            calibration = Calibration(*fit_bundle(work, materials, margins, settings, gates, reuse))
            calibration.save(out)
        except GuardError as error:
            work.journal.spent = True
            message = f"{error} (the margins are kept in {kept}, and will be reused)"
            raise GuardError(message) from error
    kept.unlink(missing_ok=True)
    return calibration


def _measure(work: Work, settings: Settings, reuse: list[Path]) -> Margins:
    rows, needed = len(work.distinct()), brittle_rows_needed(settings.recall, settings.confidence)
    if repeated := len(work.problem) - rows:
        log.warning("%s rows repeat others. The promise counts each row once.", f"{repeated:,}")
        check_row_count(rows, settings.scorer, needed, "distinct rows")

    def check(margin: Array) -> None:
        try:
            check_pilot(margin, settings.eps, rows, needed)
        except GuardError:
            work.journal.spent = not work.journal.resumed  # A few rows are not worth a file.
            raise

    norm, effort, seed = settings.norm, settings.effort, settings.seed
    return measure_by_attack(work, norm, effort, seed, reuse=reuse, check_pilot=check)
