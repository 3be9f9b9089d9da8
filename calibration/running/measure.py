"""Margins of a problem's rows, by attack or by CLEVER, reusing those that were measured before."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from calibration.data.numpy_files import DAMAGED
from calibration.data.stored import StoredRows
from calibration.data.tables import HEADER, header
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.bounds.clever import Sampling, Score
from calibration.running.tasks import Attack, Clever, Search
from calibration.running.work import DIGEST_BYTES, Work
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


@dataclass(frozen=True)
class Margins:
    """The contents of a margin file. `margin` is in data units, and NaN where none was found."""

    header: str
    columns: dict[str, Array]
    gradient_check: GradientCheck | None = None
    examples: StoredRows | None = None  # They can be read while the work is open.

    @property
    def margin(self) -> Array:
        return self.columns["margin"]

    @property
    def anonymous(self) -> dict[str, Array]:
        """The columns for a bundle, which is handed around, and so gets no row's id."""
        return {name: column for name, column in self.columns.items() if name != "id"}

    @property
    def table(self) -> dict[str, Array | StoredRows]:
        return {**self.columns} | ({} if self.examples is None else {"example": self.examples})


def measure_by_attack(
    work: Work,
    norm: str,
    effort: str,
    seed: int = 0,
    *,
    index: Array | None = None,
    reuse: Iterable[Path] = (),
    keep_examples: bool = False,
    check_pilot: Callable[[Array], None] | None = None,
) -> Margins:
    """Attack the rows at `index`, or all, and check the gradients on some of them.

    Margin files in `reuse` spare that work. `check_pilot` gets the margins of a few random rows
    first, so that it can stop a long run that is bound to fail.
    """
    # Where the seed changes nothing, it must not stop margins from being reused.
    attack = Attack(norm, effort, seed if EFFORTS[effort].is_random else 0, keep_examples)
    search = Search(attack)
    settings = _header(work, norm, method="attack", effort=effort, seed=attack.seed)
    names = ("gradient_margin", "search_margin", "searched")
    for digests, (gradient, free, tried) in _reusable(
        () if keep_examples else reuse, settings, names
    ):
        work.remember(attack, digests, gradient[:, None])
        work.remember(search, [digests[i] for i in np.flatnonzero(tried)], free[tried, None])

    rows = np.arange(len(work.problem)) if index is None else index
    if check_pilot is not None and len(rows) >= _ROWS_FOR_A_PILOT[work.problem.classifier.is_large]:
        check_pilot(work.run(attack, work.subsample(rows, _PILOT_ROWS))[:, 0])
    gradient = work.run(attack, rows)[:, 0]
    free, searched, check = np.full_like(gradient, np.nan), np.zeros(len(rows), bool), None
    if work.problem.classifier.gradients != "none":
        free, searched, check = _search(work, search, rows, gradient)
    if check is not None and check.warning is not None:
        log.warning(check.warning)
    margin = np.fmin(gradient, free)
    columns = _columns(
        work, rows, margin, dict(zip(names, (gradient, free, searched), strict=True))
    )

    def examples(some: Array) -> Array:
        found = work.examples(attack, rows[some])
        if (won := margin[some] == free[some]).any():
            found[won] = work.examples(search, rows[some][won])
        return found.reshape(len(some), *shape)

    shape = work.problem.preprocessing.row_shape
    stored = StoredRows((len(margin), *shape), np.dtype(np.float32), examples)
    return Margins(settings, columns, check, stored if keep_examples else None)


def _search(
    work: Work, search: Search, rows: Array, gradient: Array
) -> tuple[Array, Array, GradientCheck]:
    """The search's margins, the rows that it tried, and what that says of the gradients."""
    # From nothing, it finds only a loose bound, which could pass a brittle row as robust. So a row
    # without a gradient stays "not found", unless most are, or gradients prove misleading.
    found = ~np.isnan(gradient)
    eligible = rows[found] if found.mean() >= 0.5 else rows
    least, most = _SEARCHED_ROWS
    least = 1 if work.problem.classifier.is_large else least
    sample = work.subsample(eligible, min(most, max(least, len(rows) // _SEARCH_ONE_IN)))
    searched = np.isin(rows, sample)
    stand_in = work.problem.classifier.gradients == "stand-in"
    check = check_gradients(work.run(search, rows[searched])[:, 0], gradient[searched], stand_in)
    searched |= check.misleading
    free = np.full_like(gradient, np.nan)
    free[searched] = work.run(search, rows[searched])[:, 0]
    return free, searched, check


def measure_by_clever(
    work: Work, index: Array, norm: str, sampling: Sampling, *, reuse: Iterable[Path] = ()
) -> Margins:
    """Score the rows at `index`."""
    classes = work.problem.classifier.classes
    if sampling.target is not None and sampling.target >= classes:
        raise GuardError(f"--target is {sampling.target}; give a class from 0 to {classes - 1}")
    if work.problem.classifier.gradients == "none":
        raise GuardError("CLEVER needs gradients, and this model has none; give --method attack")
    task = Clever(norm, sampling)
    settings = _header(work, norm, method="clever", **asdict(sampling))
    for digests, figures in _reusable(reuse, settings, Score._fields):
        work.remember(task, digests, np.stack(figures, axis=1))
    margin, capped, p_value = work.run(task, index).T
    others = {"capped": capped.astype(bool), "fit_p_value": p_value}
    return Margins(settings, _columns(work, index, margin, others))


def _columns(work: Work, index: Array, margin: Array, others: dict[str, Array]) -> dict[str, Array]:
    digests = np.frombuffer(b"".join(work.digests[number] for number in index), np.uint8)
    ids = work.problem.dataset.ids
    return {
        "prediction": work.problem.prediction[index],
        "margin": margin,
        **others,
        **({} if ids is None else {"id": ids[index]}),
        "row_digest": digests.reshape(-1, DIGEST_BYTES),
    }


def _header(work: Work, norm: str, **method: object) -> str:
    return header(
        "margins",
        weights_sha256=work.problem.model.spec.weights_sha256,
        preprocessing=asdict(work.problem.preprocessing),
        norm=norm,
        **method,
    )


def _reusable(
    paths: Iterable[Path], settings: str, names: Iterable[str]
) -> Iterator[tuple[list[bytes], list[Array]]]:
    """The row digests and these columns, of each margin file that has the same header."""
    for path in paths:
        try:
            with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
                if file[HEADER].item() != settings:
                    continue
                digests, columns = list(map(bytes, file["row_digest"])), [file[n] for n in names]
        except (OSError, KeyError, *DAMAGED):
            continue  # Absent or unreadable: the rows are measured again.
        if all(column.shape == (len(digests),) for column in columns):
            yield digests, columns
