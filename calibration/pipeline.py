"""A calibration from start to end: check the input, measure the margins, and keep them safe."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from calibration.conclude import conclude
from calibration.data.dataset import DataSource
from calibration.data.tables import write_table
from calibration.data.units import BoundsChoice, Numbers
from calibration.gates import check_limits
from calibration.measure import CLEVER, MARGINS, measure_by_attack
from calibration.problem import ModelSource, doubts, load_problem
from calibration.report.figures import Report
from calibration.report.text import summary
from calibration.running.work import Place, working
from calibration.scorers.materials import gather_materials
from calibration.settings import Settings
from calibration.split import check_row_count
from calibration.threshold import brittle_rows_needed
from guard.bundle.folder import Bundle, check_destination, write_bundle
from guard.errors import GuardError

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
    mean: Numbers | None = None,
    std: Numbers | None = None,
    bounds: BoundsChoice = "auto",
    recall: float = 0.95,
    confidence: float = 0.95,
    scorer: str = "auto",
    features: str = "auto",
    budget: float = 3.0,
    gates: Mapping[str, float] | None = None,
    report_examples: int = 6,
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
    is written there, and margins are kept and reused between runs, even killed ones. `gates` is
    such as `{"max_false_positive_rate": 0.05}`, and sets `report.passed`. Bad input raises
    `guard.GuardError`.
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
    problem = load_problem(model, data, mean=mean, std=std, bounds=bounds, limit=limit)
    settings.check_eps_within(problem.preprocessing)
    check_row_count(len(problem), scorer, brittle_rows_needed(recall, confidence))
    check_limits(gates := gates or {}, has_labels=problem.dataset.labels is not None)
    materials = gather_materials(problem, settings)
    for doubt in doubts(problem):
        log.warning(doubt)

    if out is None:
        with working(problem, place, progress=progress) as work:
            margins = measure_by_attack(work, norm, effort, settings.seed)
            return Calibration(*conclude(work, materials, margins, settings, gates, []))

    folder = Path(out).resolve()
    kept = folder.with_name(f"{folder.name}.kept-{MARGINS}")
    with working(problem, place, out=folder, progress=progress) as work:
        reuse = [kept, folder / MARGINS, folder / CLEVER]
        margins = measure_by_attack(work, norm, effort, settings.seed, reuse=reuse)
        # The margins are the long work, so they become a file before anything else can fail.
        write_table(kept, margins.columns, margins.header)
        try:
            calibration = Calibration(*conclude(work, materials, margins, settings, gates, reuse))
            calibration.save(out)
        except GuardError as error:
            work.journal.spent = True
            message = f"{error} (the margins are kept in {kept}, and will be reused)"
            raise GuardError(message) from error
    kept.unlink(missing_ok=True)
    return calibration
