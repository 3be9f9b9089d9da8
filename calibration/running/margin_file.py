"""The margin file: its columns and header, and reusing its rows in a later run.

The format is `margin-guard-margins`, at version 1. A file is .npz or CSV, as
`calibration.data.result_files` describes, with one entry for each row of the data, in order. The
header of an .npz also holds the settings, and the `keys` of the tasks that may reuse its rows.

Both forms have these columns, where they apply:

- `prediction` is the decision, and `class` its name if the classes have names.
- `margin` is in data units. It is `inf` for a row that no attack flipped or that --flips exempts,
  and NaN for a row in doubt (see `MarginBounds`). For a row of trees that was only verified at
  eps, as with --only-eps, it is eps if the row was confirmed and `inf` if it was proven.
- `capped` says that the radius limited CLEVER's score, and a small `fit_p_value` that its Weibull
  fit is poor.
- `id` is the row's file name or id. Without ids, if rows were passed over or sampled, `line` is the
  row's line in a text file, or else `row` is its number from 0.
- `explanation`, for a table with --save-examples, says what the example changes.

Only an .npz has these:

- `gradient_margin` is the attack's margin before the gradient-free search. `searched` says whether
  the search tried the row, and `search_margin` is its margin, or NaN where it did not win.
- `flat` marks a row that has no gradient.
- `attacked` marks the rows that got the full attack, if only some did.
- `lower_bound` and `upper_bound` exist for trees in Linf and with --only-eps. They are equal where
  the margin is exact.
- With --only-eps, `settled` says whether the row was examined at eps, and `estimate` is its margin
  or a guess on the same side of eps. After PGD, `pgd_distance`, `pgd_estimate` and
  `pgd_given_up_at` are the fields of its `PgdResult` under the first cut.
- With --save-examples, `example` is in data units and the model's layout, and NaN where none was
  found. Its colours are RGB, and a text is its index in the header's `preprocessing.table`. If the
  model has a text input, `example_text` has the same cells as text.
- `row_digest` is 16 bytes that identify the row, so that its margin can be reused.

A stored file may lack some of these columns, and may have NaN in place of `inf` for a row that no
attack flipped.
"""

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
    """A margin file's columns for the rows at `index`, with the method's own in `others`."""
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
    """A margin file's header. Its rows may be reused as results of the `tasks`."""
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
    """Give `work` the task's results from those margin files in `paths` that list its key.

    The figures are the columns `names`, at the rows that the column `only` marks. A file without
    that column has them for every row.
    """
    for columns in _made_by(work.provenance.key(task), paths, names, only):
        rows = columns.get(only or "", slice(None))
        figures = np.stack([columns[name][rows] for name in names], axis=1)
        work.remember(task, list(map(bytes, columns["row_digest"][rows])), figures)


def _made_by(
    key: bytes, paths: Iterable[Path], names: Sequence[str], mask: str | None
) -> Iterator[Mapping[str, Array]]:
    """Yield the named columns and the row digests of each margin file that lists the key."""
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
