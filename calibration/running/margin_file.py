"""A margin file's columns and header, and taking finished rows back from such a file."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import msgspec
import numpy as np

from calibration.data.numpy_files import DAMAGED
from calibration.data.result_files import HEADER, class_column, header
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.provenance import DIGEST_BYTES
from calibration.running.tasks import Task
from calibration.running.work import Work
from guard.tensors import Array

_KEYS = "keys"  # In the header: those of the tasks that made the file.


def margin_columns(
    work: Work, index: Array, margin: Array, others: dict[str, Array]
) -> dict[str, Array]:
    digests = np.frombuffer(b"".join(work.digests[number] for number in index), np.uint8)
    prediction = work.problem.prediction[index]
    return {
        "prediction": prediction,
        **class_column(prediction, work.problem.class_names),
        "margin": margin,
        **others,
        **{name: each[index] for name, each in work.problem.dataset.identifiers.items()},
        "row_digest": digests.reshape(-1, DIGEST_BYTES),
    }


def margin_header(work: Work, threat: ThreatModel, tasks: Iterable[Task], **method: object) -> str:
    return header(
        "margins",
        weights_sha256=work.problem.model.spec.weights_sha256,
        preprocessing=msgspec.to_builtins(work.problem.preprocessing),
        decision=asdict(work.problem.rule),
        norm=threat.norm_name,
        **method,
        **{_KEYS: [work.provenance.key(task).hex() for task in tasks]},
    )


def remember(
    work: Work, task: Task, paths: Iterable[Path], names: Sequence[str], only: str | None = None
) -> None:
    """Take the task's figures from these columns, for the rows that the column `only` marks.

    A file without that column has them for every row.
    """
    for columns in _made_by(work.provenance.key(task), paths, names, only):
        rows = columns.get(only or "", slice(None))
        figures = np.stack([columns[name][rows] for name in names], axis=1)
        work.remember(task, list(map(bytes, columns["row_digest"][rows])), figures)


def _made_by(
    key: bytes, paths: Iterable[Path], names: Sequence[str], mask: str | None
) -> Iterator[Mapping[str, Array]]:
    """These columns and the row digests, of each margin file that lists the key."""
    for path in paths:
        try:
            with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
                if key.hex() not in json.loads(file[HEADER].item())[_KEYS]:
                    continue
                wanted = [*names, *(name for name in file if name == mask)]
                columns = {name: file[name] for name in ("row_digest", *wanted)}
        except (OSError, KeyError, TypeError, *DAMAGED):
            continue  # Absent, unreadable or from another release: the rows are measured again.
        if all(columns[name].shape == columns["row_digest"].shape[:1] for name in wanted):
            yield columns
