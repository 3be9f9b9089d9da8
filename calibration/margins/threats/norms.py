"""The three norms: lengths, duals, projections, and the shortest step to a hyperplane.

Tensors are [N, features], and each row is treated alone. Radii and gaps are [N].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_NEWTON_STEPS = 30
_NEWTON_TOLERANCE = 1e-5
_BISECTIONS = 10
_FIRST_SORTED = 64


@dataclass(frozen=True)
class Box:
    """How far each feature of each row may fall and rise."""

    low: Tensor
    high: Tensor

    def __getitem__(self, index: Tensor) -> "Box":
        return Box(self.low[index], self.high[index])

    def clip_(self, step: Tensor) -> Tensor:
        return step.clamp_(self.low, self.high)

    def room(self, direction: Tensor) -> Tensor:
        """How far each feature can go in `direction`, which holds signs."""
        return torch.maximum(direction * self.low, direction * self.high)


@dataclass(frozen=True)
class Norm:
    """One norm's arithmetic on batches of steps and gradients."""

    name: str
    order: float
    dual_order: float
    # The least `move` in [0, room] with `sum(weight * move) = gap`. Nothing is negative.
    shortest_move: Callable[[Tensor, Tensor, Tensor], Tensor]
    # The nearest step in the box with about that length, or less. It may overwrite the step.
    project: Callable[[Tensor, Tensor, Box], Tensor]

    def length(self, vectors: Tensor) -> Tensor:
        return _length(vectors, self.order)

    def dual_length(self, gradients: Tensor) -> Tensor:
        return _length(gradients, self.dual_order)

    def step_to_plane(self, gradient: Tensor, gap: Tensor, box: Box) -> Tensor:
        """The shortest step in the box that lowers `gradient · step` by `gap`.

        Where the box does not allow that much, it goes as far as the box does.
        """
        direction = gradient.sign().neg_()
        move = self.shortest_move(gradient.abs(), box.room(direction), gap.clamp(min=0)[:, None])
        return move.mul_(direction)


def dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1)


def quotient(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with zero where the denominator is not positive."""
    return torch.where(denominator > 0, numerator / denominator, 0)


def _length(vectors: Tensor, order: float) -> Tensor:
    if order == 2:
        length: Tensor = torch.linalg.vector_norm(vectors, dim=-1)
        return length
    return vectors.abs().sum(-1) if order == 1 else vectors.abs().amax(-1)


def _fill(weight: Tensor, room: Tensor, gap: Tensor, speed: Tensor | None = None) -> Tensor:
    """The move `min(time * speed, room)` at the time when it closes the gap.

    What is closed is concave and piecewise linear in time, so Newton's method rises to the answer
    and never passes it. That takes a few steps, where the usual method sorts every row.
    """
    rate = weight if speed is None else weight * speed
    time = quotient(gap, rate.sum(1, keepdim=True))
    for _ in range(_NEWTON_STEPS):
        move = torch.minimum(time if speed is None else time * speed, room)
        left = gap - dot(weight, move)[:, None]
        left = left * (left > _NEWTON_TOLERANCE * gap)
        if not left.any():
            break
        more = quotient(left, (room - move).sign_().mul_(rate).sum(1, keepdim=True))
        if not more.any():
            break
        time = time + more
    return move


def _l2_move(weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
    return _fill(weight, room, gap, weight / weight.amax(1, keepdim=True).clamp_(min=1e-37))


def _l1_move(weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
    """Spend the heaviest feature first, then the next. Most rows need only the first few."""
    weight, features = weight * room.sign(), weight.shape[1]
    for count in (min(_FIRST_SORTED, features), features):
        heaviest, order = weight.topk(count)
        their_room = room.gather(1, order)
        capacity = torch.minimum(heaviest * their_room, gap)
        spent = capacity.cumsum(1)
        if count == features or (spent[:, -1:] >= gap).all():
            break
    left = (gap - (spent - capacity)).clamp_(min=0)
    move = torch.minimum(quotient(left, heaviest), their_room)
    return torch.zeros_like(room).scatter_(1, order, move)


def _linf_project(step: Tensor, radius: Tensor, box: Box) -> Tensor:
    return box.clip_(step.clamp_max_(radius[:, None]).clamp_min_(-radius[:, None]))


def _l2_project(step: Tensor, radius: Tensor, box: Box) -> Tensor:
    """The box shortens a scaled step, so the scale is corrected for that, twice."""
    scale = quotient(radius, _length(step, 2))
    for _ in range(2):
        scale = scale * quotient(radius, _length(box.clip_(step * scale[:, None]), 2))
    return box.clip_(step.mul_(scale[:, None]))


def _l1_project(step: Tensor, radius: Tensor, box: Box) -> Tensor:
    """Take the same amount off every feature (Croce and Hein, arXiv 2103.01208), by bisection."""
    direction, size = step.sign(), step.abs_()
    room, shrunk = box.room(direction), torch.empty_like(size)

    def shrink(amount: Tensor) -> Tensor:
        return torch.sub(size, amount[:, None], out=shrunk).relu_().clamp_max_(room)

    low, high = torch.zeros_like(radius), size.amax(1)
    excess, lack = shrink(low).sum(1) - radius, radius
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        left = shrink(middle).sum(1) - radius
        long = left > 0
        low, excess = torch.where(long, middle, low), torch.where(long, left, excess)
        high, lack = torch.where(long, high, middle), torch.where(long, lack, -left)
    return shrink(low.lerp(high, quotient(excess.relu(), excess + lack))).mul_(direction)


NORMS = {
    "linf": Norm("linf", math.inf, 1, _fill, _linf_project),
    "l2": Norm("l2", 2, 2, _l2_move, _l2_project),
    "l1": Norm("l1", 1, math.inf, _l1_move, _l1_project),
}
