"""`guard verify`: finding each row to be confirmed brittle, proven robust, or undecided.

A verification file has the format `margin-guard-verification`, at version 1. It is .npz or CSV,
with one entry for each row of the data, in order, and has these columns:

    prediction  The model's decision.
    class       The decision's name, where the classes have names.
    confirmed   An example within eps changes the decision, in ONNX Runtime.
    proven      No change within eps alters the decision. A row with neither is undecided.
    id          The row's file name or id, where it has one.
    line, row   Without ids, where rows were passed over or sampled: the row's line in a text
                file, or else its number from 0.
    example     Only in an .npz: the adversarial example, in data units and the model's layout,
                and NaN unless the row is confirmed. Its colours are RGB, and a text is its index
                in the column's vocabulary in the header's `preprocessing.table`.

An .npz also has a JSON `header`, with `format`, `format_version`, `written_by`, `weights_sha256`,
`preprocessing`, `decision`, `norm`, `eps` and `max_nodes`.
"""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from calibration.config import VerifySettings
from calibration.data.dataset import DataSource
from calibration.data.result_files import check_table_path, class_column, header, write_table
from calibration.data.stored import StoredRows
from calibration.inputs.base_config import resolve
from calibration.inputs.problem import Problem, open_problem
from calibration.inputs.verifiers import find_backward, verifier_parts
from calibration.margins.threats.threat_model import ThreatModel
from calibration.memory import naming_lack_of_memory
from calibration.running.measure import measure_by_attack
from calibration.running.proof_tasks import Verify
from calibration.running.proofs import attack_proven_rows
from calibration.running.work import ComputeTarget, Work, working
from calibration.sources.opening import ModelSource
from guard.errors import needs_extra
from guard.tensors import Array

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Verification:
    """The verdicts, one a row. A row that is neither confirmed nor proven is undecided."""

    prediction: NDArray[np.int64]
    """The model's decision for each row."""
    confirmed: NDArray[np.bool_]
    """An example within eps changes the decision, in ONNX Runtime."""
    proven: NDArray[np.bool_]
    """No change within eps alters the decision."""
    example: NDArray[np.floating] | None = field(repr=False)
    """In data units and the model's layout, and NaN unless confirmed. None if `out` holds them."""
    norm: str
    """The norm in which changes were measured."""
    eps: float
    """The size of change, in data units, within which a flip makes a row brittle."""
    why_no_proofs: str | None
    """The reason why no row of this model can be proven, or None if rows can."""

    @property
    def counts(self) -> dict[str, int]:
        """The numbers `rows`, `confirmed_rows`, `proven_rows` and `undecided_rows`."""
        confirmed, proven = int(self.confirmed.sum()), int(self.proven.sum())
        return {
            "rows": len(self.proven),
            "confirmed_rows": confirmed,
            "proven_rows": proven,
            "undecided_rows": len(self.proven) - confirmed - proven,
        }

    def __str__(self) -> str:
        return (
            "Of {rows:,} rows, {confirmed_rows:,} are confirmed brittle, {proven_rows:,} are "
            "proven robust and {undecided_rows:,} are undecided, ".format(**self.counts)
            + f"at {self.norm.capitalize()} eps {self.eps:.4g}."
        )


@VerifySettings.as_keywords
@needs_extra("calibrate")
@naming_lack_of_memory()
def verify(
    model: ModelSource,
    data: DataSource,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **keywords: Any,
) -> Verification:
    """Prove each row robust or find an adversarial example, as `guard verify` does.

    `model`, `data` and the keywords take the same forms as in `calibrate`. With `out`, an .npz
    or .csv file is written, and a run that was killed resumes.
    """
    settings, base = resolve(VerifySettings, model, keywords)
    path = None if out is None else Path(out)
    if path is not None:
        check_table_path(path, Path(data) if isinstance(data, str | os.PathLike) else Path())
    compute = ComputeTarget(settings.device, settings.ray)
    problem = open_problem(model, data, settings, base, progress)
    settings.check_eps_within(problem.preprocessing)
    parts = verifier_parts(problem, settings.norm, settings.max_nodes, find_backward(problem))
    if (why_not := parts.verification.why_no_proofs) is not None:
        log.warning("No row can be proven, since %s.", why_not)

    with working(problem, compute, out=path, progress=progress) as work:
        confirmed, proven, examples = _verify_rows(
            work, Verify(parts, settings.eps, True), settings
        )
        if path is not None:
            columns = _columns(problem, confirmed, proven) | {"example": examples}
            write_table(path, columns, _header(problem, settings))
        kept = examples[:] if path is None else None
    return Verification(
        problem.prediction, confirmed, proven, kept, settings.norm, settings.eps, why_not
    )


def _verify_rows(
    work: Work, task: Verify, settings: VerifySettings
) -> tuple[Array, Array, StoredRows]:
    """Run the verifier, then the full attack on what it leaves. Examples need `work` open."""
    problem = work.problem
    rows = np.arange(len(problem))
    confirmed, proven = work.run(task, rows).T.astype(bool)
    left = rows[~confirmed & ~proven]
    attacked = np.zeros(len(rows), bool)
    found = None
    threat = ThreatModel.of(settings.norm, problem.preprocessing)
    attack_proven_rows(work, threat, rows[proven], settings.eps)
    if len(left):
        found = measure_by_attack(
            work, threat, settings.effort, settings.seed, index=left, keep_examples=True
        )
        attacked[left] = found.bounds.upper <= settings.eps

    def examples(some: Array) -> Array:
        nearest = work.examples(task, some).reshape(len(some), *shape)
        if found is not None and found.examples is not None and attacked[some].any():
            nearest[attacked[some]] = found.examples[left.searchsorted(some[attacked[some]])]
        return nearest

    shape = problem.preprocessing.row_shape
    stored = StoredRows((len(rows), *shape), np.dtype(np.float32), examples)
    return confirmed | attacked, proven, problem.as_stored(stored)


def _columns(problem: Problem, confirmed: Array, proven: Array) -> dict[str, Array | StoredRows]:
    return {
        "prediction": problem.prediction,
        **class_column(problem.prediction, problem.class_names),
        "confirmed": confirmed,
        "proven": proven,
        **problem.dataset.identifiers,
    }


def _header(problem: Problem, settings: VerifySettings) -> str:
    return header(
        "verification",
        weights_sha256=problem.model.spec.weights_sha256,
        preprocessing=msgspec.to_builtins(problem.preprocessing),
        decision=msgspec.to_builtins(problem.rule),
        norm=settings.norm,
        eps=settings.eps,
        max_nodes=settings.max_nodes,
    )
