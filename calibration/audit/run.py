"""An audit from start to end: flag the rows as the server does, attack them, and compare."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calibration.audit.tally import Tally, tally
from calibration.data.captures import EmptyCaptureError
from calibration.data.dataset import Dataset, load_dataset
from calibration.data.numpy_files import DAMAGED
from calibration.data.reading import Reading
from calibration.inputs.problem import bundle_problem
from calibration.running.measure import measure_by_attack
from calibration.running.work import Place, working
from calibration.stats.evaluation import is_brittle
from guard.bundle.folder import MARGINS, Bundle, read_bundle, served_name
from guard.detection.verdicts import as_logits
from guard.predictor import Predictor
from guard.tensors import Array

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Audit:
    model: str
    calibration_id: str
    scorer: str
    norm: str
    eps: float
    effort: str
    timestamp: float  # In seconds since 1970.
    tally: Tally
    not_found_rows: int = 0  # They count as brittle.
    repeated_rows: int = 0  # Left out, since they are no further evidence.
    calibration_rows: int = 0  # Counted, though they flatter the flag.


def audit(
    path: Path,
    data: Path,
    place: Place,
    reading: Reading,
    *,
    name: str | None = None,
    sidecar: bool | None = None,
    effort: str | None = None,
    limit: int | None = None,
) -> Audit:
    """A capture tells `name` and `sidecar`, and the bundle `effort`, where they are not given."""
    bundle, dataset = read_bundle(path), None
    try:
        dataset = load_dataset(data, limit, reading.for_bundle(bundle.manifest.preprocessing))
        capture = dataset.capture
    except EmptyCaptureError as error:
        capture = error.header
    if sidecar is None:
        sidecar = capture is not None and capture.sidecar
    served = bundle.logits_only() if sidecar else bundle
    manifest, nothing = served.manifest, np.zeros(0, bool)
    result = Audit(
        model=name or (served_name(path) if capture is None else capture.model),
        calibration_id=bundle.manifest.calibration_id,
        scorer=manifest.scorer,
        norm=manifest.norm,
        eps=manifest.eps,
        effort=effort or manifest.effort,
        timestamp=time.time(),
        tally=tally(nothing, nothing, manifest.guarantee),
    )
    if dataset is None:
        return result

    flagged, answered = _flags(served, dataset)
    if not answered.all():  # Such a row is always flagged, and has no boundary to lie near.
        log.warning("Left out: %d rows on which the model returns NaN.", np.sum(~answered))
        dataset, flagged = dataset.take(np.flatnonzero(answered)), flagged[answered]
        if not len(dataset):
            return result
    with working(bundle_problem(bundle, dataset), place, progress=True) as work:
        index = work.distinct()
        margin = measure_by_attack(
            work, manifest.norm, result.effort, manifest.seed, index=index
        ).margin
    return replace(
        result,
        timestamp=time.time(),
        tally=tally(flagged[index], is_brittle(margin, manifest.eps), manifest.guarantee),
        not_found_rows=int(np.isnan(margin).sum()),
        repeated_rows=len(dataset) - len(index),
        calibration_rows=len(_calibration_digests(path).intersection(work.digests)),
    )


def _flags(bundle: Bundle, dataset: Dataset) -> tuple[Array, Array]:
    """And whether each row's logits are finite."""
    predictor, manifest, flags, answered = Predictor(bundle), bundle.manifest, [], []
    for chunk in dataset.chunks():
        batch = manifest.model.input.coerce(manifest.preprocessing.prepare(chunk))
        flags.append(predictor.predict(batch).brittle)
        answered.append(np.isfinite(as_logits(predictor.logits(batch))).all(axis=1))
    return np.concatenate(flags), np.concatenate(answered)


def _calibration_digests(bundle: Path) -> set[bytes]:
    try:
        with (bundle / MARGINS).open("rb") as stream, np.load(stream, allow_pickle=False) as file:
            return set(map(bytes, file["row_digest"]))
    except (OSError, KeyError, *DAMAGED):
        return set()  # Serving does not need this file, so it may have been left behind.
