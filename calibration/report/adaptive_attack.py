"""An adaptive attack, which knows the guard and seeks a wrong class with a high score within eps.

The score is low near the decision boundary, so an input that is pushed far past it can go
unflagged. The attack takes 20 steps of projected gradient ascent on the free score, through the
model and the learned head, toward each of a row's two nearest rivals. The served guard judges three
points of each ascent. A stronger attacker can only get more rows through.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from calibration.graph.features import features_beside_logits
from calibration.inputs.problem import Problem
from calibration.margins.attacks.minimum_norm import STEP_SCHEDULES
from calibration.margins.criterion import Criterion
from calibration.margins.threats.norms import dot, quotient
from calibration.margins.threats.space import Space
from calibration.margins.threats.threat_model import ThreatModel
from calibration.models.gradients import torch_engine
from calibration.progress import in_batches
from calibration.report.evasion import Evasion
from calibration.scorers.candidate import Candidate
from calibration.scorers.head import HeadInputs
from guard.predictor import Predictor
from guard.tensors import Array

_TARGETS = 2
_STEPS = 20
_JUDGED_STEPS = (9, 14, 19)


class Attacker:
    """Attacks the flag of `guard`, which serves that `scorer`."""

    def __init__(
        self, problem: Problem, scorer: Candidate, guard: Predictor, threat: ThreatModel
    ) -> None:
        self._problem = problem
        self._head = scorer.head
        self._guard = guard
        self._threat = threat
        self._features = scorer.head.features if scorer.head else 0
        model, features = problem.model, scorer.exposed.features
        model = model if features is None else features_beside_logits(model, features)
        imported = replace(problem.imported, proto=model.proto, spec=model.spec)
        self._engine, _ = torch_engine(imported, problem.classifier.has_black_boxes)

    def attack(self, index: Array, progress: bool = False) -> Evasion:
        """Attack the rows at `index`."""
        flipped, evaded = np.zeros((2, len(index)), bool)
        size = self._problem.classifier.rows_per_pass
        for part in in_batches("Attacking the flag", np.arange(len(index)), size, shown=progress):
            x = torch.tensor(self._problem.rows(index[part]))
            rule = self._problem.rule
            logits = self._problem.logits[index[part]]
            scores = torch.tensor(rule.scores(logits))
            criterion = Criterion.of(rule, scores)
            for target in criterion.rivals(scores, _TARGETS).T:
                for point in self._ascend(x, criterion, target):
                    verdicts = self._guard.predict(self._problem.imported.tensor(point.numpy()))
                    wrong = rule.flipped(rule.decide(logits), verdicts.prediction)
                    flipped[part] |= wrong
                    evaded[part] |= wrong & ~verdicts.brittle
        return Evasion(len(index), int(flipped.sum()), int(evaded.sum()))

    def _ascend(self, x: Tensor, criterion: Criterion, target: Tensor) -> list[Tensor]:
        """Ascend the score within eps, and return a few points along the way."""
        norm = self._threat.norm
        space = Space.of(self._threat)
        schedule = STEP_SCHEDULES[norm.name]
        box = space.box(x)
        radius = torch.full((len(x),), self._guard.manifest.eps)
        step, heading, points = torch.zeros_like(x), torch.zeros_like(x), []
        for count, stride in enumerate(np.geomspace(*schedule.strides, _STEPS).tolist()):
            with torch.enable_grad():
                tracked = step.clone().requires_grad_()
                objective = self._objective(space.move(x, tracked), criterion, target)
                (gradient,) = torch.autograd.grad(objective.sum(), tracked)
            gradient = gradient.nan_to_num_(0, 0, 0)
            gradient *= quotient(radius, norm.length(gradient))[:, None]
            heading.lerp_(gradient, 1 - schedule.momentum)
            # The first step has none before it to take its size from.
            direction, unit = schedule.heading(heading, step if count else gradient, radius)
            step = norm.project(step + direction * (stride * unit)[:, None], radius, box)
            step *= (radius / norm.length(step)).clamp_(max=1)[:, None]
            if count in _JUDGED_STEPS:
                points.append(space.clip(space.move(x, step)))
        return points

    def _objective(self, x: Tensor, criterion: Criterion, target: Tensor) -> Tensor:
        """What the attack maximises: the target's lead until it wins, and then the free score."""
        both = self._engine.logits(x)
        features, logits = both[:, : self._features], both[:, self._features :]
        classifier = self._problem.classifier
        ahead = _lead(classifier.scores(logits), criterion, target)
        if self._head is None:
            return ahead
        rows = HeadInputs.of(self._head.geometry, classifier.as_logits(logits), features)
        return torch.where(ahead > 0, self._head.distances(rows).amin(1), ahead)


def _lead(scores: Tensor, criterion: Criterion, target: Tensor) -> Tensor:
    """How far the target leads all other classes, or under another rule, is past its gap's end."""
    chosen = target[:, None]
    if criterion.rule.kind.takes_highest:
        return scores.gather(1, chosen)[:, 0] - scores.scatter(1, chosen, -torch.inf).amax(1)
    change = scores - scores.detach()  # It is zero, and carries the gradient.
    return -criterion.gaps(scores).gather(1, chosen)[:, 0] - dot(
        change, criterion.weights(target, scores)
    )
