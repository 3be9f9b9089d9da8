"""The attack on models that have no gradients, such as trees. It moves one feature at a time.

Within a ball just shorter than the best example, it takes the moves that lower the predicted
class's lead the most, as the Cube attack does (Andriushchenko and Hein, arXiv 1906.03526). Once the
class changes, it shrinks each change as far as it can. Then it starts again from elsewhere.

All rows share the random numbers, so a row's margin depends on others only if no noise flips it.

The margins are tight on small trees, and loose on networks.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from calibration.margins.attacks.best import Best, Rows
from calibration.margins.threats.norms import Norm, quotient
from calibration.models.classifier import Classifier

_NOISE_SIZES = np.geomspace(1e-4, 1e4, 17)  # Times a row's own size.
_NOISE_TRIALS = 24
_NOISE_ROUNDS = 8  # Rows that no noise has flipped get this many times the trials.
_MOVES = 32  # In one round.
_ROUNDS = 10
_PATIENCE = 3  # Rounds that lower nothing, before a start is given up.
_SHRUNK_TOGETHER = 16  # Features that are shrunk together.
_BISECTIONS, _LAST_BISECTIONS = 6, 14
_PRICE_OF_LENGTH = 0.3  # Outside Linf, using all of the ball must cut this share of the lead.
_VALUES_PER_CALL = 1 << 22


def cube_attack(
    classifier: Classifier, rows: Rows, norm: Norm, starts: int, anchors: Tensor | None
) -> Tensor:
    """The shortest step found that changes each row's class: [N, features], NaN for none."""
    search = _Search(classifier, rows, norm)
    search.find_any(anchors)
    index = search.best.length.isfinite().nonzero()[:, 0]
    if len(index):
        search.shrink(index, search.best.step[index], _BISECTIONS)
        for number in range(starts):
            search.restart(index, number)
        search.shrink(index, search.best.step[index], _LAST_BISECTIONS)
    return search.best.steps()


class _Search:
    """The state of the attack on one batch.

    Methods take the rows at `index`. Steps are [rows, features] or [rows, trials, features].
    """

    def __init__(self, classifier: Classifier, rows: Rows, norm: Norm) -> None:
        self._classifier, self._rows, self._norm = classifier, rows, norm
        self._features = rows.x.shape[1]
        scale = rows.space.scale
        self._free = np.arange(self._features) if scale is None else np.flatnonzero(scale.numpy())
        self.best = Best(rows, norm)

    def find_any(self, anchors: Tensor | None) -> None:
        """Find a first example by noise of every size, or failing that, among the `anchors`."""
        rows, rng = self._rows, np.random.default_rng(0)
        own_size = rows.space.step_of(rows.x).abs().mean(1)
        own_size = torch.where(own_size > 0, own_size, 1)[:, None, None]
        for _ in range(_NOISE_ROUNDS):
            found = self.best.length.isfinite()
            for size in _NOISE_SIZES.tolist():
                shape = (_NOISE_TRIALS, self._features)
                noise = rng.choice([-1.0, 1.0], shape) * self._some(rng, _NOISE_TRIALS)
                noise[::2] *= rng.uniform(0, 1, shape)[::2] ** 2
                # Larger noise is no use to a row that smaller noise has flipped.
                worth_trying = ~found & (self.best.length > own_size[:, 0, 0] * size / 10)
                index = worth_trying.nonzero()[:, 0]
                if len(index):
                    self._try(index, torch.tensor(noise).float() * size * own_size[index])
        index = self.best.length.isinf().nonzero()[:, 0]
        if len(index) and anchors is not None:
            self._try(index, rows.space.step_of(anchors - rows.x[index, None]))

    def restart(self, index: Tensor, number: int) -> None:
        rng, step = np.random.default_rng([1, number]), self.best.step[index]
        # In Linf, any example in the ball is a gain. Elsewhere a longer one may shrink further.
        factor = 0.998 if self._norm.order == math.inf else rng.uniform(1, 1.6)
        radius = self.best.length[index] * factor
        if number % 3 == 1:
            step = step * 0
        elif number % 3 == 2:
            signs = torch.tensor(rng.choice([-1.0, 1.0], (1, self._features))).float()
            step = signs * (radius / self._norm.length(signs))[:, None]
        elif self._norm.order != math.inf:
            step = step * torch.tensor(rng.random(self._features) < 0.5)
        flipped, step = self._descend(index, step, radius, rng)
        if len(flipped):
            self.shrink(flipped, step, _BISECTIONS)

    def shrink(self, index: Tensor, step: Tensor, bisections: int) -> None:
        """Shorten steps that change the class."""
        if self._norm.order == math.inf:
            whole, size = step[:, None], self._norm.length(step)[:, None, None]
            self._bisect(index, lambda s: whole.clamp(-s * size, s * size), 1, bisections + 4)
            return
        for _ in range(3):
            step = self._shrink_features(index, step, bisections)

    def _shrink_features(self, index: Tensor, step: Tensor, bisections: int) -> Tensor:
        """Find how far each part can go back alone, then take back as many together as can."""
        order = step.abs().argsort(dim=1, descending=True, stable=True)
        count = min(_SHRUNK_TOGETHER, len(self._free))
        part = order.argsort(1) % count  # With more features than that, several share a part.
        parts = step[:, None] * (part[:, None] == torch.arange(count)[:, None])
        kept = self._bisect(index, lambda s: step[:, None] - (1 - s) * parts, count, bisections)
        savings = (1 - kept) * parts
        # Small features first: to be rid of those makes the largest ones' true size show.
        ranks = kept[..., 0].argsort(dim=1, stable=True)
        trials = step[:, None] - savings.take_along_dim(ranks[..., None], 1).cumsum(1)
        trials = torch.cat([step[:, None], step[:, None] - savings, trials], 1)
        lengths = self._norm.length(trials).where(self._flips(index, trials), math.inf)
        return trials[torch.arange(len(step)), lengths.argmin(1)]

    def _bisect(
        self, index: Tensor, steps_at: Callable[[Tensor], Tensor], trials: int, bisections: int
    ) -> Tensor:
        """About the least share [rows, trials, 1], from 0 to 1, at which the class changes."""
        low = torch.zeros(len(index), trials, 1)
        high = (~self._flips(index, steps_at(low))[..., None]).float()
        for _ in range(bisections):
            middle = (low + high) / 2
            flips = self._flips(index, steps_at(middle))[..., None]
            low, high = low.where(flips, middle), middle.where(flips, high)
        return high

    def _descend(
        self, index: Tensor, step: Tensor, radius: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """The rows whose class changed within `radius`, and the steps that did it."""
        price = 0 if self._norm.order == math.inf else _PRICE_OF_LENGTH
        unit = price * self._try(index, step[:, None] * 0)[:, 0] / radius

        def cost(trials: Tensor) -> tuple[Tensor, Tensor]:
            trials = self._within(index, trials, radius)
            leads = self._try(index, trials) + self._rows.clearance[index, None]
            costs = leads + unit[:, None] * self._norm.length(trials)
            return trials, costs.where(leads > 0, -1 / (1 + self._norm.length(trials)))

        step, now = (each[:, 0] for each in cost(step[:, None]))
        idle, flipped = torch.zeros_like(index), []
        for count in range(_ROUNDS + 1):
            flipped.append((index[now < 0], step[now < 0]))
            going = (now >= 0) & (idle < _PATIENCE)
            index, step, now, idle, radius, unit = (
                each[going] for each in (index, step, now, idle, radius, unit)
            )
            if count == _ROUNDS or not len(index):
                break
            chosen, values = self._moves(rng)
            trials, costs = cost(torch.where(chosen, values * radius[:, None, None], step[:, None]))
            # The best few moves together, which saves a round for each.
            ranks = costs.argsort(dim=1, stable=True)
            helps = (costs < now[:, None]).take_along_dim(ranks, 1)[..., None]
            sums = ((trials - step[:, None]).take_along_dim(ranks[..., None], 1) * helps).cumsum(1)
            blends, blend_costs = cost(step[:, None] + sums[:, [1, 3, 7, -1]])
            trials, (least, which) = (
                torch.cat([trials, blends], 1),
                torch.cat([costs, blend_costs], 1).min(1),
            )
            # A tie moves it too, so that it can wander across a plateau.
            step = trials[torch.arange(len(step)), which].where((least <= now)[:, None], step)
            idle, now = (idle + 1) * (least >= now), torch.minimum(least, now)
        indices, steps = zip(*flipped, strict=True)
        return torch.cat(indices), torch.cat(steps)

    def _moves(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """[moves, features]: which features each sets, and to what share of the radius."""
        shape = (_MOVES, self._features)
        chosen = self._some(rng, _MOVES)
        chosen[: _MOVES * 3 // 4] = False
        chosen[np.arange(_MOVES), np.resize(rng.permutation(self._free), _MOVES)] = True
        sizes = np.ones(shape)
        if self._norm.order == math.inf:  # The best changes lie mostly at corners.
            sizes[::4] = rng.uniform(0, 1, shape)[::4]
        else:
            sizes = rng.uniform(-0.15, 1, shape).clip(0) / chosen.sum(1, keepdims=True) ** 0.5
        return torch.from_numpy(chosen), torch.tensor(sizes * rng.choice([-1, 1], shape)).float()

    def _some(self, rng: np.random.Generator, trials: int) -> np.ndarray:
        """Random masks [trials, features], each of about one feature up to all of them."""
        share = float(len(self._free)) ** -rng.uniform(0, 1, (trials, 1))
        return rng.random((trials, self._features)) < share

    def _within(self, index: Tensor, steps: Tensor, radius: Tensor) -> Tensor:
        box, radius = self._rows.box[index], radius[:, None, None]
        steps = steps.clamp(box.low[:, None], box.high[:, None])
        if self._norm.order == math.inf:
            return steps.clamp(-radius, radius)
        return steps * quotient(radius, self._norm.length(steps)[..., None]).clamp_(max=1)

    def _flips(self, index: Tensor, steps: Tensor) -> Tensor:
        return self._try(index, steps) <= -self._rows.clearance[index, None]

    def _try(self, index: Tensor, steps: Tensor) -> Tensor:
        """The lead [rows, trials] that is left after each step. `best` is offered them all."""
        size, leads = max(1, _VALUES_PER_CALL // steps[0].numel()), []
        for some, part in zip(index.split(size), steps.split(size), strict=True):
            rows, trials = self._rows[some], part.shape[1]
            part = part.clamp(rows.box.low[:, None], rows.box.high[:, None])
            points = rows.space.clip(rows.space.move(rows.x[:, None], part)).flatten(0, 1)
            logits = torch.from_numpy(self._classifier.served_logits(points.numpy()))
            each, part = some.repeat_interleave(trials), part.flatten(0, 1)
            self.best.offer(each, part, self._norm.length(part), logits)
            leads.append(self._rows.criterion[each].lead(logits).reshape(-1, trials))
        return torch.cat(leads).nan_to_num_(math.inf)
