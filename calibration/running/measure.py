"""Margins of a problem's rows, by attack or by CLEVER, reusing those that were measured before."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from calibration.data.numpy_files import DAMAGED
from calibration.data.stored import StoredRows
from calibration.data.tables import HEADER, class_column, header
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.bounds.clever import Sampling, Score
from calibration.margins.margin_bounds import MarginBounds
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.provenance import DIGEST_BYTES
from calibration.running.tasks import Attack, Clever, Search, Task
from calibration.running.work import Work
from calibration.stats.evaluation import GradientCheck, check_gradients
from guard.errors import GuardError
from guard.tensors import Array

log = logging.getLogger(__name__)

# The gradient-free search takes one row in this many, within these limits.
_SEARCH_ONE_IN = 64
_SEARCHED_ROWS = (4, 64)
_PILOT_ROWS = 24
# By whether the model is large. A shorter run soon ends, and can then give exact advice.
_ROWS_FOR_A_PILOT = {False: 400, True: 60}
_KEYS = "keys"  # In a margin file's header: those of the tasks that made it.


@dataclass(frozen=True)
class Margins:
    """Margin bounds, and the margin file that holds them."""

    bounds: MarginBounds
    header: str
    columns: dict[str, Array]
    gradient_check: GradientCheck | None = None
    examples: StoredRows | None = None  # They can be read while the work is open.

    @property
    def anonymous(self) -> dict[str, Array]:
        """The columns for a bundle, which is handed around, and so gets no row's id."""
        return {name: column for name, column in self.columns.items() if name != "id"}

    @property
    def table(self) -> dict[str, Array | StoredRows]:
        return {**self.columns} | ({} if self.examples is None else {"example": self.examples})


def measure_by_attack(
    work: Work,
    threat: ThreatModel,
    effort: str,
    seed: int = 0,
    *,
    index: Array | None = None,
    reuse: Sequence[Path] = (),
    keep_examples: bool = False,
    check_pilot: Callable[[Array], None] | None = None,
) -> Margins:
    """Attack the rows at `index`, or all. Then search without gradients where that is called for.

    Margin files in `reuse` spare that work. `check_pilot` gets the attack's margins of a few random
    rows first, so that it can stop a long run that is bound to fail.
    """
    # Where the seed changes nothing, it must not stop margins from being reused.
    attack = Attack(threat, effort, seed if EFFORTS[effort].is_random else 0, keep_examples)
    search = Search(attack, work.problem.anchors())
    _remember(work, attack, reuse, ["gradient_margin"])
    _remember(work, search, reuse, ["search_margin", "flat"], only="searched")

    rows = np.arange(len(work.problem)) if index is None else index
    counts = ~work.problem.exempt[rows]
    counted = rows[counts]
    attacked = np.full(len(rows), np.inf, np.float32)
    searched = np.zeros(len(rows), bool)
    check = None
    if (
        check_pilot is not None
        and len(counted) >= _ROWS_FOR_A_PILOT[work.problem.classifier.is_large]
    ):
        check_pilot(work.run(attack, work.subsample(counted, _PILOT_ROWS))[:, 0])
    if len(counted):
        attacked[counts] = work.run(attack, counted)[:, 0]
        searched[counts], check = _rows_to_search(work, search, counted, attacked[counts])

    found = np.full_like(attacked, np.nan)
    flat = np.zeros(len(rows), bool)
    if searched.any():
        found[searched], flat[searched] = work.run(search, rows[searched]).T
    margin = np.fmin(attacked, found)

    def examples(some: Array) -> Array:
        nearest = np.full((len(some), math.prod(shape)), np.nan, np.float32)
        if (wanted := counts[some]).any():
            nearest[wanted] = work.examples(attack, rows[some][wanted])
        if (won := margin[some] == found[some]).any():
            nearest[won] = work.examples(search, rows[some][won])
        return nearest.reshape(len(some), *shape)

    shape = work.problem.preprocessing.row_shape
    stored = StoredRows((len(margin), *shape), np.dtype(np.float32), examples)
    parts = {
        "gradient_margin": attacked,
        "search_margin": found,
        "searched": searched,
        "flat": flat,
    }
    # A file with examples serves a run that wants none.
    plain = replace(attack, examples=False)
    tasks: list[Task] = [plain, replace(search, attack=plain)]
    return Margins(
        MarginBounds.from_attack(margin, flat),
        _header(work, threat, tasks, method="attack", effort=effort, seed=attack.seed),
        _columns(work, rows, margin, parts),
        check,
        stored if keep_examples else None,
    )


def measure_by_clever(
    work: Work, index: Array, threat: ThreatModel, sampling: Sampling, *, reuse: Sequence[Path] = ()
) -> Margins:
    """Score the rows at `index`."""
    classes = work.problem.model.spec.decisions
    if sampling.target is not None and sampling.target >= classes:
        raise GuardError(f"--target is {sampling.target}; give a class from 0 to {classes - 1}")
    if work.problem.classifier.gradients == "none":
        raise GuardError(
            "CLEVER needs gradients, and this model or its columns have none; give --method attack"
        )
    task = Clever(threat, sampling)
    _remember(work, task, reuse, Score._fields)
    margin, capped, p_value = work.run(task, index).T
    margin[work.problem.exempt[index]] = np.inf
    return Margins(
        MarginBounds.from_lower(margin),
        _header(work, threat, [task], method="clever", **asdict(sampling)),
        _columns(work, index, margin, {"capped": capped.astype(bool), "fit_p_value": p_value}),
    )


def _rows_to_search(
    work: Work, search: Search, rows: Array, attacked: Array
) -> tuple[Array, GradientCheck | None]:
    """Those without an example, and a sample that checks for gradient masking. If it fails, all."""
    classifier = work.problem.classifier
    missed = np.isnan(attacked)
    if classifier.gradients == "none":
        return missed, None
    # The search wins on a row that has no example, which says nothing of the others' gradients.
    eligible = rows[~missed] if missed.mean() <= 0.5 else rows
    least, most = _SEARCHED_ROWS
    least = 1 if classifier.is_large else least
    sample = work.subsample(eligible, min(most, max(least, len(rows) // _SEARCH_ONE_IN)))
    sampled = np.isin(rows, sample)
    found = work.run(search, rows[sampled])[:, 0]
    check = check_gradients(found, attacked[sampled], classifier.gradients == "stand-in")
    if check.warning is not None:
        log.warning(check.warning)
    return missed | sampled | check.misleading, check


def _columns(work: Work, index: Array, margin: Array, others: dict[str, Array]) -> dict[str, Array]:
    digests = np.frombuffer(b"".join(work.digests[number] for number in index), np.uint8)
    ids = work.problem.dataset.ids
    prediction = work.problem.prediction[index]
    return {
        "prediction": prediction,
        **class_column(prediction, work.problem.class_names),
        "margin": margin,
        **others,
        **({} if ids is None else {"id": ids[index]}),
        "row_digest": digests.reshape(-1, DIGEST_BYTES),
    }


def _header(work: Work, threat: ThreatModel, tasks: Iterable[Task], **method: object) -> str:
    return header(
        "margins",
        weights_sha256=work.problem.model.spec.weights_sha256,
        preprocessing=msgspec.to_builtins(work.problem.preprocessing),
        decision=asdict(work.problem.rule),
        norm=threat.norm_name,
        **method,
        **{_KEYS: [work.provenance.key(task).hex() for task in tasks]},
    )


def _remember(
    work: Work, task: Task, paths: Iterable[Path], names: Sequence[str], only: str | None = None
) -> None:
    """Take the task's figures from these columns, for the rows that the column `only` marks."""
    for columns in _made_by(work.provenance.key(task), paths, [*names, *filter(None, [only])]):
        rows = slice(None) if only is None else columns[only]
        figures = np.stack([columns[name][rows] for name in names], axis=1)
        work.remember(task, list(map(bytes, columns["row_digest"][rows])), figures)


def _made_by(key: bytes, paths: Iterable[Path], names: list[str]) -> Iterator[Mapping[str, Array]]:
    """These columns and the row digests, of each margin file that lists the key."""
    for path in paths:
        try:
            with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
                if key.hex() not in json.loads(file[HEADER].item())[_KEYS]:
                    continue
                columns = {name: file[name] for name in ("row_digest", *names)}
        except (OSError, KeyError, TypeError, *DAMAGED):
            continue  # Absent, unreadable or from another release: the rows are measured again.
        if all(columns[name].shape == columns["row_digest"].shape[:1] for name in names):
            yield columns
