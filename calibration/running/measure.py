"""Margins of a problem's rows, exact, by attack or by CLEVER, reusing those measured before."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from calibration.data.stored import StoredRows
from calibration.inputs.preflight import loose_search
from calibration.inputs.problem import Problem
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.bounds.sampling import Sampling, Score
from calibration.margins.margin_bounds import MarginBounds
from calibration.margins.radius_search import PRECISION
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.margin_file import margin_columns, margin_header, remember
from calibration.running.proofs import attack_proven_rows, exact_task
from calibration.running.tasks import Attack, Clever, Search, Task
from calibration.running.work import Work
from calibration.stats.evaluation import GradientCheck, check_gradients
from calibration.stats.triage import Triage
from guard.errors import GuardError
from guard.tensors import Array

log = logging.getLogger(__name__)

# The gradient-free search takes one row in this many, within these limits.
_SEARCH_ONE_IN = 64
_SEARCHED_ROWS = (4, 64)
_PILOT_ROWS = 24
# By whether the model is large. A shorter run soon ends, and can then give exact advice.
_ROWS_FOR_A_PILOT = {False: 400, True: 60}
EXACT_COLUMNS = ("lower_bound", "upper_bound")
# The attack's columns, at a row that it did not get.
UNATTACKED = {"gradient_margin": np.nan, "search_margin": np.nan, "searched": 0, "flat": 0}


@dataclass(frozen=True)
class Margins:
    """Margin bounds, and the margin file that holds them."""

    bounds: MarginBounds
    header: str
    columns: dict[str, Array]
    gradient_check: GradientCheck | None = None
    examples: StoredRows | None = None  # They can be read while the work is open.
    triage: Triage | None = None  # Set where rows were only attacked at one eps.

    @property
    def masked(self) -> bool:
        """Whether the model's gradients misled the attack, so that margins may be far too large."""
        return self.gradient_check is not None and self.gradient_check.misleading

    @property
    def anonymous(self) -> dict[str, Array]:
        """The columns without `id`, for a calibration's margin file."""
        return {name: column for name, column in self.columns.items() if name != "id"}

    def table(self, problem: Problem) -> dict[str, Array | StoredRows]:
        """All columns of the margin file, with the examples if they were kept."""
        examples = {} if self.examples is None else {"example": problem.as_stored(self.examples)}
        return {**self.columns, **examples}


def measure_margins(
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
    """Measure margins: exactly for trees in Linf, and otherwise by attack.

    The attack also takes the rows of trees on which the budget of nodes ran out. The keywords are
    those of `measure_by_attack`.
    """
    exact = exact_task(work.problem, threat, effort, keep_examples)
    attack = partial(
        measure_by_attack, work, threat, effort, seed, reuse=reuse, keep_examples=keep_examples
    )
    if exact is None:
        # Trees in Linf were expected to be solved exactly, so they have had no such warning.
        is_unsolved = work.problem.imported.has_trees and threat.norm_name == "linf"
        if is_unsolved and (warning := loose_search(work.problem.preprocessing.row_shape, effort)):
            log.warning(warning)
        return attack(index=index, check_pilot=check_pilot)
    rows = np.arange(len(work.problem)) if index is None else index
    remember(work, exact, reuse, EXACT_COLUMNS)
    lower, upper = work.run(exact, rows).T
    attack_proven_rows(work, threat, rows, lower)
    unsolved = lower < upper * (1 - 2 * PRECISION * exact.is_bisected)
    attacked = attack(index=rows[unsolved])

    def spread(values: Array, fill: float) -> Array:
        spread = np.full(len(rows), fill, values.dtype)
        spread[unsolved] = values
        return spread

    found = spread(attacked.bounds.upper, np.inf)
    nearest = np.minimum(upper, found)
    searched = spread(attacked.bounds.searched, True) | np.isfinite(nearest)
    bounds = MarginBounds(np.minimum(lower, nearest), nearest, searched, np.zeros_like(searched))

    def examples(some: Array) -> Array:
        solved = work.examples(exact, rows[some]).reshape(len(some), *shape)
        if attacked.examples is not None and (won := found[some] < upper[some]).any():
            solved[won] = attacked.examples[(unsolved.cumsum() - 1)[some[won]]]
        return solved

    shape = work.problem.preprocessing.row_shape
    parts = {
        **{name: spread(attacked.columns[name], fill) for name, fill in UNATTACKED.items()},
        **dict(zip(EXACT_COLUMNS, (lower, upper), strict=True)),
        "attacked": unsolved,
    }
    tasks: list[Task] = [*attack_tasks(work, threat, effort, seed), replace(exact, examples=False)]
    method = {"method": "attack", "effort": effort, "seed": seed, "exact": True}
    return Margins(
        bounds,
        margin_header(work, threat, tasks, **method),
        margin_columns(work, rows, np.where(searched, nearest, np.float32("nan")), parts),
        examples=StoredRows((len(rows), *shape), np.dtype(np.float32), examples)
        if keep_examples
        else None,
    )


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
    attack, search = attack_tasks(work, threat, effort, seed, reuse, keep_examples)
    rows = np.arange(len(work.problem)) if index is None else index
    counts = ~work.problem.exempt[rows]
    counted = rows[counts]
    attacked = np.full(len(rows), np.inf, np.float32)
    searched = np.zeros(len(rows), bool)
    check = None
    if check_pilot is not None and len(pilot := pilot_rows(work, counted)):
        check_pilot(work.run(attack, pilot)[:, 0])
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
        margin_header(work, threat, tasks, method="attack", effort=effort, seed=attack.seed),
        margin_columns(work, rows, margin, parts),
        check,
        stored if keep_examples else None,
    )


def pilot_rows(work: Work, index: Array) -> Array:
    """A few random rows of those at `index` to run first, or no rows if the whole run is short."""
    is_long = len(index) >= _ROWS_FOR_A_PILOT[work.problem.classifier.is_large]
    return work.subsample(index, _PILOT_ROWS if is_long else 0)


def attack_tasks(
    work: Work,
    threat: ThreatModel,
    effort: str,
    seed: int,
    reuse: Sequence[Path] = (),
    keep_examples: bool = False,
) -> tuple[Attack, Search]:
    """Make the attack's and the search's tasks, and give `work` their results from `reuse`."""
    # Where the seed changes nothing, it must not stop margins from being reused.
    attack = Attack(threat, effort, seed if EFFORTS[effort].is_random else 0, keep_examples)
    search = Search(attack, work.problem.anchors())
    remember(work, attack, reuse, ["gradient_margin"], only="attacked")
    remember(work, search, reuse, ["search_margin", "flat"], only="searched")
    return attack, search


def measure_by_clever(
    work: Work, index: Array, threat: ThreatModel, sampling: Sampling, *, reuse: Sequence[Path] = ()
) -> Margins:
    """Measure the CLEVER scores of the rows at `index`."""
    classes = work.problem.model.spec.decisions
    if sampling.target is not None and sampling.target >= classes:
        raise GuardError(f"--target is {sampling.target}; give a class from 0 to {classes - 1}")
    if work.problem.classifier.gradients == "none":
        raise GuardError(
            "CLEVER needs gradients, and this model or its columns have none; give --method "
            "attack, or --integer none if whole numbers are the cause"
        )
    task = Clever(threat, sampling)
    remember(work, task, reuse, Score._fields)
    margin, capped, p_value = work.run(task, index).T
    margin[work.problem.exempt[index]] = np.inf
    return Margins(
        MarginBounds.from_lower(margin),
        margin_header(work, threat, [task], method="clever", **asdict(sampling)),
        margin_columns(
            work, index, margin, {"capped": capped.astype(bool), "fit_p_value": p_value}
        ),
    )


def _rows_to_search(
    work: Work, search: Search, rows: Array, attacked: Array
) -> tuple[Array, GradientCheck | None]:
    """Mark the rows for the gradient-free search, and check a sample for gradient masking.

    The search takes the rows without an example and that sample, or all rows if the check fails.
    """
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
