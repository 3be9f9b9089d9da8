"""Making every scorer that the rows and the model allow, and choosing the one to serve.

Only the rows that are set aside for fitting get here, unless there are none. Then nothing is chosen
and no ranking is learned: the logit margin gets a scale, and the gradient scorer stays plain.
"""

from dataclasses import dataclass, replace

import numpy as np

from calibration.config import CalibrateSettings
from calibration.progress import progress_bar
from calibration.scorers.cascade import SlidingBand, affordable_share, best_part_below
from calibration.scorers.choose import FOLDS, clearly_better, cross_validate, free_scores
from calibration.scorers.gradient import GradientGraphs, Refinement
from calibration.scorers.head import Head
from calibration.scorers.inputs import ScorerInputs
from calibration.scorers.link import Link
from calibration.scorers.logit import fit_logit
from calibration.scorers.observer import Observer
from calibration.scorers.pseudo import Lessons, fit_pseudo
from calibration.stats.evaluation import kendall_tau
from guard.detection.scorers import ScorerGraphs
from guard.tensors import Array

_RIVALS = 3
_CASCADE_RIVALS = 2  # Cheaper gradients on more rows do better than the reverse.
_CASCADE_STAGES: tuple[Refinement, ...] = (None, "probe")  # On a tie, the first is taken.
_ROWS_FOR_GRADIENT_SCORER = 500  # It has only a link and one choice to learn.


@dataclass(frozen=True)
class Candidate:
    name: str
    graphs: ScorerGraphs
    head: Head | None = None  # Of its free score, if that is learned.
    cross_validated: Array | None = None  # Then that score of each row that it learned from.
    sliding: SlidingBand | None = None  # A cascade's. The band in `graphs` is only a first guess.
    probes: bool = False

    @property
    def reads_features(self) -> bool:
        return self.head is not None and self.head.features > 0

    @property
    def reads_only_logits(self) -> bool:
        return self.graphs.gradient is None and not self.reads_features


@dataclass(frozen=True)
class Candidates:
    by_name: dict[str, Candidate]
    served: Candidate
    logits_only: Candidate


@dataclass(frozen=True)
class _Tried:
    """A free scorer, and its scores on rows that it did not learn from."""

    candidate: Candidate
    scores: Array


@dataclass(frozen=True)
class _Stage:
    """A cascade's costly score, with the band that it can afford."""

    refinement: Refinement
    link: Link
    share: float
    below: float
    false_flags: float


def unlearned_candidates(
    logits: Array, margin: Array, scorer_inputs: ScorerInputs, settings: CalibrateSettings
) -> Candidates:
    logit = Candidate("logit", ScorerGraphs(fit_logit(logits, margin)))
    candidates = {"logit": logit}
    if scorer_inputs.gradients is not None:
        graphs = ScorerGraphs(gradient=scorer_inputs.gradients.write(_RIVALS))
        candidates["gradient"] = Candidate("gradient", graphs)
    return Candidates(candidates, candidates.get(settings.scorer, logit), logit)


class Learner:
    """`lessons` are the rows at `index`."""

    def __init__(
        self,
        lessons: Lessons,
        index: Array,
        observer: Observer,
        settings: CalibrateSettings,
        rng: np.random.Generator,
        progress: bool = False,
    ) -> None:
        self._lessons, self._index, self._observer = lessons, index, observer
        self._settings, self._rng = settings, rng
        self._progress = progress

    def candidates(self, gradients: GradientGraphs | None) -> Candidates:
        lessons = self._lessons
        forced = self._settings.scorer == "pseudo"
        graph = fit_logit(lessons.logits, lessons.margin)
        logit = _Tried(Candidate("logit", ScorerGraphs(graph)), free_scores(graph, lessons))
        pseudo = self._pseudo(lessons.without_features())
        free = logits_only = pseudo if forced or self._beats(pseudo, logit) else logit
        if lessons.features.size and self._features_help(rich := self._pseudo(lessons), pseudo):
            if forced or self._beats(rich, logit):
                free = pseudo = rich
            elif free is logit:
                pseudo = rich

        made = [logit.candidate, pseudo.candidate]
        if gradients is not None:
            made += [self._gradient(gradients), self._cascade(gradients, free)]
        candidates = {candidate.name: candidate for candidate in made}
        served = candidates.get(self._settings.scorer, free.candidate)
        return Candidates(candidates, served, logits_only.candidate)

    def _pseudo(self, lessons: Lessons) -> _Tried:
        with progress_bar("Training", 1 + FOLDS, unit="heads", shown=self._progress) as advance:
            fitted = fit_pseudo(lessons, self._rng)
            advance(1)
            scores = cross_validate(lessons, self._rng, advance)
        return _Tried(Candidate("pseudo", ScorerGraphs(fitted.graph), fitted.head, scores), scores)

    def _beats(self, ours: _Tried, theirs: _Tried) -> bool:
        margin, eps, recall = self._lessons.margin, self._settings.eps, self._settings.recall
        return clearly_better(ours.scores, theirs.scores, margin, eps, recall, self._rng)

    def _features_help(self, rich: _Tried, plain: _Tried) -> bool:
        """Tau is the steadier measure. A tensor that the user named needs no proof."""
        taus = [kendall_tau(tried.scores, self._lessons.margin) or 0 for tried in (rich, plain)]
        named = self._settings.features != "auto"
        return named or (taus[0] > taus[1] and not self._beats(plain, rich))

    def _gradient(self, gradients: GradientGraphs) -> Candidate:
        """The slope from halfway mostly helps, but misleads where the boundary is a cliff."""
        rows = self._rng.permutation(len(self._index))[:_ROWS_FOR_GRADIENT_SCORER]
        margin = self._lessons.margin[rows]
        refinements: list[Refinement] = [None, "halfway"]
        both = (ScorerGraphs(gradient=gradients.write(_RIVALS, each)) for each in refinements)
        scores = [self._observer.scores(graphs, self._index[rows]) for graphs in both]
        best = np.argmax([kendall_tau(score, margin) or 0 for score in scores])
        graph = gradients.write(_RIVALS, refinements[best], Link(scores[best], margin))
        return Candidate("gradient", ScorerGraphs(gradient=graph))

    def _cascade(self, gradients: GradientGraphs, free: _Tried) -> Candidate:
        """With the costly stage that leaves the fewest false flags, on the band it can afford."""
        settings = self._settings
        margin = self._lessons.margin
        brittle = margin <= settings.eps
        tried = []
        for refinement in _CASCADE_STAGES:
            graph = gradients.write(_CASCADE_RIVALS, refinement)
            share = affordable_share(settings.budget, self._observer.passes(graph))
            costly = self._observer.scores(ScorerGraphs(gradient=graph), self._index)
            link = Link(costly, margin)
            below, left = best_part_below(
                free.scores, link(costly), brittle, share, settings.recall
            )
            tried.append(_Stage(refinement, link, share, below, left))
        stage = min(tried, key=lambda each: each.false_flags)

        fitted = self._observer.scores(free.candidate.graphs, self._index)
        sliding = SlidingBand.of(fitted, stage.share, stage.below)
        graphs = replace(
            free.candidate.graphs,
            gradient=gradients.write(_CASCADE_RIVALS, stage.refinement, stage.link),
            band=sliding.at(settings.eps),
        )
        return replace(
            free.candidate,
            name="cascade",
            graphs=graphs,
            sliding=sliding,
            probes=stage.refinement == "probe",
        )
