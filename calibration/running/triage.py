"""Finding each row's side of one eps: a short PGD for all, and the full attack where that fails.

PGD either breaks a row, or skips it because its estimated margin is past a cut above eps, or leaves
it to the full attack. The full attack also checks some skipped rows: a random sample, and those
nearest the cut. Until they pass, the cut is widened and a new sample is drawn. If the cut gets too
wide, or the gradients mislead, no row is skipped.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibration.inputs.problem import Problem
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.margin_bounds import MarginBounds
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.margin_file import margin_columns, margin_header, remember
from calibration.running.measure import (
    UNATTACKED,
    Margins,
    attack_tasks,
    measure_by_attack,
    measure_margins,
    pilot_rows,
)
from calibration.running.proofs import has_tree_proofs
from calibration.running.tasks import AttackAtEps, Slopes
from calibration.running.trees_at_eps import measure_trees_at_eps
from calibration.running.work import Work
from calibration.stats.triage import CutCheck, Triage, slope_ratios
from guard.detection.verdicts import logit_margin
from guard.tensors import Array

# Of the cut over eps, as a share of it. First order errs more in L1, where few features move far.
_FIRST_WIDTHS = {"linf": 0.5, "l2": 0.5, "l1": 1.0}
_WIDEST_CUT = 6  # In multiples of eps. Past it little is saved, so no row is skipped.
_MOST_SAMPLED = 300
# By whether the model is large.
_SAMPLE_ONE_IN = {False: 100, True: 200}
_PILOT_ROWS = {False: 32, True: 3}
_SLOPE_ROWS = {False: 32, True: 12}
_LEAST_SAMPLED = {False: 20, True: 2}
_NEAREST_ROWS = {False: 8, True: 1}
_PGD_COLUMNS = ("pgd_distance", "pgd_estimate", "pgd_given_up_at")


def can_attack_at_eps(problem: Problem) -> bool:
    """Whether the short PGD suits the model.

    Only true gradients say how far a row is from the boundary. PGD also keeps no examples, and
    those of a native model must all be checked against its library.
    """
    return problem.classifier.gradients == "exact" and problem.original.library is None


def first_pgd_task(
    work: Work, threat: ThreatModel, eps: float, effort: str, among: Array | None = None
) -> AttackAtEps:
    """The PGD task with the first cut. Random rows, of all or of `among`, give its slope ratios."""
    problem = work.problem
    rivals = EFFORTS[effort].ranked
    among = np.flatnonzero(~problem.exempt) if among is None else among
    pilot = work.subsample(among, _PILOT_ROWS[problem.classifier.is_large])
    ranking = np.argsort(-problem.decision_scores[pilot], axis=1, kind="stable")[:, 1 : rivals + 1]
    slopes = np.take_along_axis(work.run(Slopes(threat, rivals), pilot), ranking, axis=1)
    width = _FIRST_WIDTHS[threat.norm_name] * (2 if effort == "thorough" else 1)
    factors = slope_ratios(slopes)
    if problem.rule.top_k > 1:  # The pilot saw only the pairs that have a decision score.
        factors = (max(factors),) * (EFFORTS[effort].ranked_under(problem.rule) - 1)
    return AttackAtEps(threat, eps, 1 + width, factors)


def first_order_margins(work: Work, threat: ThreatModel, index: Array) -> Array:
    """A rough guess for the rows at `index`: each least gap over the typical slope of a few."""
    scores = work.problem.decision_scores
    pilot = work.subsample(index, _SLOPE_ROWS[work.problem.classifier.is_large])
    if not len(pilot):
        return np.zeros(0)
    runners_up = np.argsort(-scores[pilot], axis=1, kind="stable")[:, 1:2]
    slopes = np.take_along_axis(work.run(Slopes(threat, 1), pilot), runners_up, axis=1)
    slopes = slopes[slopes > 0]
    return logit_margin(scores[index]) / np.median(slopes) if len(slopes) else np.zeros(0)


def estimate_margins(
    work: Work, threat: ThreatModel, eps: float, effort: str, index: Array
) -> Array:
    """Estimate the margins of the rows at `index` by the short PGD, which is best near `eps`."""
    distance, estimate, _ = work.run(first_pgd_task(work, threat, eps, effort, index), index).T
    return np.asarray(np.minimum(distance, estimate))


def rows_checked(rows: int, is_large: bool) -> tuple[int, int]:
    """How many skipped rows are checked in data of `rows` rows: at random, and nearest the cut."""
    sampled = max(_LEAST_SAMPLED[is_large], rows // _SAMPLE_ONE_IN[is_large])
    return min(_MOST_SAMPLED, sampled), _NEAREST_ROWS[is_large]


def measure_at_eps(
    work: Work,
    threat: ThreatModel,
    eps: float,
    effort: str,
    seed: int = 0,
    *,
    reuse: Sequence[Path] = (),
    check_pilot: Callable[[Array], None] | None = None,
) -> Margins:
    """Bounds that tell each row's side of eps, or whole margins where there is no quicker way.

    The keywords are those of `measure_by_attack`.
    """
    if has_tree_proofs(work.problem):
        return measure_trees_at_eps(work, threat, eps, effort, seed)
    if not can_attack_at_eps(work.problem) or work.problem.exempt.all():
        return measure_margins(work, threat, effort, seed, reuse=reuse, check_pilot=check_pilot)
    tasks = attack_tasks(work, threat, effort, seed, reuse)
    task = first = first_pgd_task(work, threat, eps, effort)
    remember(work, first, reuse, _PGD_COLUMNS, only="settled")
    pilot = pilot_rows(work, np.flatnonzero(~work.problem.exempt))
    if check_pilot is not None and len(pilot):
        check_pilot(work.run(task, pilot)[:, :2].min(axis=1))
    rows = _Rows(work)
    rows.run_pgd(task)
    first_figures = rows.figures.copy()

    checks: list[CutCheck] = []
    while True:
        sample, nearest = rows.to_check()
        population = len(rows.skipped) - len(nearest)
        rows.in_full[sample] = rows.in_full[nearest] = True
        full = rows.attack(threat, effort, seed)
        if not len(sample):
            break
        margin = rows.spread(full.bounds.margin, np.inf) / np.float32(eps)
        estimate = rows.estimate[sample] / eps
        checks.append(CutCheck.of(task.cut, population, estimate, margin[sample], margin[nearest]))
        if checks[-1].passed and not full.masked:
            break
        task = replace(task, cut=checks[-1].wider_cut)
        if full.masked or task.cut > _WIDEST_CUT:
            rows.in_full[rows.skipped] = True
        else:
            rows.run_pgd(task)

    bounds = rows.bounds(full)
    margin = np.where(bounds.searched, bounds.upper, np.float32("nan"))
    parts = rows.columns(full) | dict(zip(_PGD_COLUMNS, rows.copied(first_figures).T, strict=True))
    method = {"method": "attack", "effort": effort, "seed": tasks[0].seed, "only_eps": eps}
    return Margins(
        bounds,
        margin_header(work, threat, [*tasks, first], **method),
        margin_columns(work, np.arange(len(margin)), margin, parts),
        full.gradient_check,
        triage=rows.triage(effort, checks),
    )


class _Rows:
    """What is known of each row. Only the first of equal rows is worked on."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._first_copy = work.first_copies()
        count = len(self._first_copy)
        self._counted = (self._first_copy == np.arange(count)) & ~work.problem.exempt
        self.figures = np.full((count, len(_PGD_COLUMNS)), np.inf, np.float32)
        self._distance, self.estimate, self._given_up_at = self.figures.T
        self._given_up_at[self._counted] = 1
        self.in_full = np.zeros(count, bool)

    @property
    def skipped(self) -> Array:
        return np.flatnonzero(self._counted & ~self.in_full & np.isinf(self._distance))

    def run_pgd(self, task: AttackAtEps) -> None:
        """Run PGD on the skipped rows that the task's cut no longer skips."""
        index = self.skipped[self._given_up_at[self.skipped] <= task.cut]
        if len(index):
            self.figures[index] = self._work.run(task, index)
        self.in_full[self.skipped] = self._given_up_at[self.skipped] == 0

    def to_check(self) -> tuple[Array, Array]:
        """The skipped rows to check: a random sample, and those likeliest to be brittle."""
        sampled, nearest = rows_checked(self._counted.sum(), self._work.problem.classifier.is_large)
        ordered = self.skipped[np.argsort(self._given_up_at[self.skipped], kind="stable")]
        return self._work.subsample(ordered[nearest:], sampled), ordered[:nearest]

    def attack(self, threat: ThreatModel, effort: str, seed: int) -> Margins:
        """Run the full attack on the rows that are marked `in_full`."""
        if not self.in_full.any():  # Gradient masking is checked on the rows that get here.
            self.in_full[self._work.subsample(np.flatnonzero(self._counted), 1)] = True
        index = np.flatnonzero(self.in_full)
        return measure_by_attack(self._work, threat, effort, seed, index=index)

    def copied(self, values: Array) -> Array:
        """Give every row the value of the first row that equals it."""
        copies: Array = values[self._first_copy]
        return copies

    def spread(self, values: Array, fill: float) -> Array:
        """Expand one value for each row marked `in_full` to all rows, with `fill` elsewhere."""
        spread = np.full(len(self.in_full), fill, values.dtype)
        spread[self.in_full] = values
        return self.copied(spread)

    def bounds(self, full: Margins) -> MarginBounds:
        distance = self.copied(self._distance)
        upper = np.minimum(self.spread(full.bounds.upper, np.inf), distance)
        searched = self.spread(full.bounds.searched, True) | np.isfinite(distance)
        pgd_only = self.copied(self._counted & ~self.in_full)
        estimate = np.minimum(self.copied(self.estimate), distance)
        flat = self.spread(full.bounds.flat, False)
        return MarginBounds(
            np.zeros_like(upper), upper, searched, flat, np.where(pgd_only, estimate, np.nan)
        )

    def columns(self, full: Margins) -> dict[str, Array]:
        bounds = self.bounds(full)
        return {
            "lower_bound": bounds.lower,
            "upper_bound": bounds.upper,
            "estimate": bounds.margin,
            "settled": self.copied(self._counted),
            "attacked": self.copied(self.in_full),
            **{name: self.spread(full.columns[name], fill) for name, fill in UNATTACKED.items()},
        }

    def triage(self, effort: str, checks: list[CutCheck]) -> Triage:
        confirmed = np.isfinite(self._distance)
        attacked = self.in_full & ~confirmed
        return Triage(effort, int(confirmed.sum()), int(attacked.sum()), len(self.skipped), checks)
