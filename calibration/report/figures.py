"""The figures of a calibration, which are also the keys of report.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from calibration.evaluate import CleverCheck, GradientCheck, Quality, is_brittle, quality
from guard.bundle.manifest import Guarantee, Manifest
from guard.tensors import Array

FORMAT_VERSION = 1
_WEAK_CONSISTENCY = 0.65
_HIGH_FALSE_POSITIVE_RATE = 0.5


@dataclass(frozen=True)
class Report:
    calibration_id: str
    norm: str
    eps: float
    # Over all rows.
    rows: int
    accuracy: float | None
    brittle_ratio: float
    median_margin: float
    not_found_rows: int
    # Over the held-out rows.
    scorer: str
    threshold: float
    guarantee: Guarantee
    flagged_ratio: float
    recall: float
    false_positive_rate: float
    scorers: dict[str, Quality]
    # Over a subsample.
    clever: CleverCheck | None
    warnings: list[str]
    gradient_check: GradientCheck | None = None

    def to_json(self) -> str:
        fields = {"format": "margin-guard-report", "format_version": FORMAT_VERSION}
        return msgspec.json.format(msgspec.json.encode(fields | msgspec.to_builtins(self))).decode()


def make_report(
    manifest: Manifest,
    margin: Array,
    held_out: Array,
    scores: Mapping[str, Array],
    *,
    accuracy: float | None,
    clever: CleverCheck | None,
    gradient_check: GradientCheck | None,
    doubts: Sequence[str],
) -> Report:
    """`margin` covers all rows; `scores` has each scorer's scores on the `held_out` ones."""
    eps = manifest.eps
    brittle = is_brittle(margin[held_out], eps)
    flagged = scores[manifest.scorer] <= manifest.threshold
    qualities = {name: quality(score, margin[held_out], eps) for name, score in scores.items()}
    false_positive_rate = float(flagged[~brittle].mean())
    misled = [gradient_check.warning] if gradient_check and gradient_check.warning else []
    return Report(
        calibration_id=manifest.calibration_id,
        norm=manifest.norm,
        eps=eps,
        rows=len(margin),
        accuracy=accuracy,
        brittle_ratio=float(is_brittle(margin, eps).mean()),
        median_margin=float(np.nanmedian(margin)),
        not_found_rows=int(np.isnan(margin).sum()),
        scorer=manifest.scorer,
        threshold=manifest.threshold,
        guarantee=manifest.guarantee,
        flagged_ratio=manifest.expected_brittle_ratio,
        recall=float(flagged[brittle].mean()),
        false_positive_rate=false_positive_rate,
        scorers=qualities,
        clever=clever,
        warnings=[*doubts, *misled, *_weaknesses(qualities[manifest.scorer], false_positive_rate)],
        gradient_check=gradient_check,
    )


def _weaknesses(chosen: Quality, false_positive_rate: float) -> list[str]:
    found = []
    if (chosen.kendall_tau or 0) < _WEAK_CONSISTENCY:
        found.append(
            "Margin consistency is weak: the score ranks this model's margins poorly. "
            "The promise holds, at the price of more false flags."
        )
    if false_positive_rate > _HIGH_FALSE_POSITIVE_RATE:
        found.append(
            "Most rows that are not brittle will be flagged too. "
            "More rows, or a lower --recall, may help."
        )
    return found
