"""A bundle's held_out.npz: the baseline that alerts compare live traffic with.

The file has the `row` number, `prediction`, `margin`, served `score` and `logits_only_score` of
each held-out request. `unseen` marks one request for each input that fitting never saw.
"""

import io
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from guard.bundle.manifest import VERIFIED, Manifest
from guard.tensors import Array

HELD_OUT = "held_out.npz"


@dataclass(frozen=True)
class Baseline:
    """The held-out rows' scores and predictions, or None where a bundle has lost them.

    No verdict depends on them, so such a bundle is still served.
    """

    score: Array | None = None
    prediction: Array | None = None


def read_held_out(folder: Path) -> bytes:
    """The file's content, which is empty if it cannot be read."""
    try:
        return (folder / HELD_OUT).read_bytes()
    except OSError:
        return b""


def parse_baseline(held_out: bytes, manifest: Manifest, sidecar: bool) -> Baseline:
    variant = manifest.logits_only if sidecar and manifest.scorer != VERIFIED else None
    names = ("score" if variant is None else "logits_only_score", "prediction")
    try:
        with np.load(io.BytesIO(held_out), allow_pickle=False) as file:
            score, prediction = (file.get(name) for name in names)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        return Baseline()
    # The file has no hash, so it has to match the manifest's own figures.
    served = variant or manifest
    if score is None or score.shape != (manifest.guarantee.rows,):
        return Baseline()
    if np.mean(score <= served.threshold) != served.expected_brittle_ratio:
        return Baseline()
    return Baseline(score, prediction)
