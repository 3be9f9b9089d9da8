"""Fitting the two scorers that take gradients: `gradient` and `cascade`.

`gradient` takes a gradient for each row's nearest rival, and for every other whose free margin is
within a ratio of that one's. The ratio is the largest that the cost allows. Its probe lies on the
linearised boundary, so it suits any eps. `cascade` takes only those of these pairs that lie in its
band, and its probe is a step of eps. Either keeps its probe only if validation shows a gain.
"""

from dataclasses import dataclass, replace

import numpy as np

from calibration.config import CalibrateSettings
from calibration.scorers.candidate import Candidate, FreeScore
from calibration.scorers.cascade import SlidingBand, best_part_below
from calibration.scorers.costs import Cost
from calibration.scorers.gradient import GradientGraphs, Probe
from calibration.scorers.quantile_map import QuantileMap
from calibration.scorers.runner import Exposed, PairMargins, ScorerRunner
from calibration.scorers.validation import Validation
from guard.detection.scorers import EVERY_SCORE, ScorerGraphs, chosen_pairs
from guard.tensors import Array

_UNLEARNED_RIVAL_RATIO = 1.25


@dataclass(frozen=True)
class _Stage:
    """A costly margin, tried on the pairs of the fitting rows."""

    probe: Probe
    quantile_map: QuantileMap
    pairs: PairMargins  # With the free margins that the rows would have had if held out.
    served_free: Array  # The free margins from the final head, which was trained on these rows.

    @property
    def scores(self) -> Array:
        scores: Array = self.pairs.costly.min(axis=1)
        return scores


def unlearned_gradient(free: FreeScore, gradients: GradientGraphs) -> Candidate:
    """The gradient scorer where there are no rows to choose anything by."""
    return _candidate("gradient", free, gradients, _UNLEARNED_RIVAL_RATIO, "on the boundary")


def learn_costly_scores(
    free: FreeScore,
    gradients: GradientGraphs,
    index: Array,
    scorer_runner: ScorerRunner,
    validation: Validation,
    settings: CalibrateSettings,
) -> tuple[Candidate, Candidate]:
    """Fit the gradient scorer and the cascade, in that order, on the rows at `index`."""
    exposed = _exposed(free, gradients)
    every_row = Cost.of(scorer_runner, free.by_rival, exposed).with_rule(gradients.spec)

    def cost(probe: Probe) -> Cost:
        return replace(
            every_row, pairs=scorer_runner.scorer_work(gradients.write(probe, reuses=True), exposed)
        )

    def tried(probe: Probe) -> _Stage:
        graphs = ScorerGraphs(free.by_rival, gradients.write(probe, reuses=True), None, ratio)
        found = scorer_runner.pair_margins(graphs, exposed, index)
        is_costly = chosen_pairs(found.free, EVERY_SCORE, ratio)
        quantile_map = QuantileMap(
            np.where(is_costly, found.costly, np.inf).min(axis=1), validation.margin
        )
        costly = np.where(is_costly, quantile_map(found.costly), free.margins)
        return _Stage(probe, quantile_map, PairMargins(free.margins, costly), found.free)

    plain_cost, probing_cost = cost(None), cost("at eps")
    ratio = probing_cost.rival_ratio(free.margins)
    plain, at_eps, on_boundary = tried(None), tried("at eps"), tried("on the boundary")

    # A probe mostly helps, but misleads where the boundary is a cliff. It has to show a gain.
    stage = on_boundary if validation.is_better(on_boundary.scores, plain.scores) else plain
    gradient = _candidate("gradient", free, gradients, ratio, stage.probe, stage.quantile_map)
    gradient = replace(gradient, validated=stage.scores)

    plans = []
    for stage, its_cost in ((plain, plain_cost), (at_eps, probing_cost)):
        pairs_a_row = its_cost.affordable_pairs(settings.budget, free.margins.shape[1])
        brittle = validation.margin <= settings.eps
        below, left = best_part_below(stage.pairs, brittle, ratio, pairs_a_row, settings.recall)
        plans.append((left, stage, pairs_a_row, below))
    _, stage, pairs_a_row, below = min(plans, key=lambda plan: plan[0])
    (as_validated,), (sliding,) = (
        SlidingBand.each(margins, ratio, pairs_a_row, np.array([below]))
        for margins in (free.margins, stage.served_free)
    )
    cascade = _candidate("cascade", free, gradients, ratio, stage.probe, stage.quantile_map)
    return gradient, replace(
        cascade,
        graphs=replace(cascade.graphs, band=sliding.at(settings.eps)),
        validated=as_validated.least_threshold(stage.pairs),
        sliding=sliding,
    )


def _exposed(free: FreeScore, gradients: GradientGraphs) -> Exposed:
    return Exposed(free.candidate.exposed.features, gradients.activations)


def _candidate(
    name: str,
    free: FreeScore,
    gradients: GradientGraphs,
    rival_ratio: float,
    probe: Probe,
    quantile_map: QuantileMap | None = None,
) -> Candidate:
    shorter = gradients.write(probe, quantile_map, reuses=True) if gradients.activations else None
    graphs = ScorerGraphs(
        free.by_rival, gradients.write(probe, quantile_map), None, rival_ratio, shorter
    )
    return Candidate(
        name, graphs, _exposed(free, gradients), free.candidate.head, probes=bool(probe)
    )
