"""Each form's own lines below the ReLUs, as in alpha-CROWN (Xu et al., arXiv 2011.13824).

Any slope in [0, 1] gives a valid bound, so nothing here bears on soundness.
"""

import numpy as np

from guard.tensors import Array
from guard.verification.networks.crown import Bounds
from guard.verification.networks.forms import Forms
from guard.verification.networks.layers import Affine
from guard.verification.slices import Work

STEPS = 12
_FIRST_STEP = 0.4
_DECAY = 0.8


def reaches(bounds: Bounds, weights: Array, level: float) -> Work[bool]:
    """Whether signed gradient ascent lifts the bound on one form of the logits above `level`."""
    slopes = {number: each.below[:, None] for number, each in bounds.relaxations.items()}
    for step in range(STEPS):
        trail: dict[int, Forms] = {}
        if (yield from bounds.backward_pass(weights[:, None], slopes, trail))[0] > level:
            return True
        if 0 not in trail or not slopes:
            break
        for number, rise in _gradients(bounds, slopes, trail).items():
            moved = slopes[number] + _FIRST_STEP * _DECAY**step * np.sign(rise)
            slopes[number] = moved.clip(0, 1)
    return False


def _gradients(
    bounds: Bounds, slopes: dict[int, Array], trail: dict[int, Forms]
) -> dict[int, Array]:
    """Up to positive factors: the ReLUs' inputs, where each form is lowest on its own lines."""
    tensors = [bounds.region.corner(trail[0])]
    gradients = {}
    for number, layer in enumerate(bounds.network.layers, start=1):
        sources = [tensors[n] for n in layer.sources]
        if isinstance(layer, Affine):
            tensors.append(layer.forward(*sources))
            continue
        lines, (value,) = bounds.relaxations[number], sources
        is_below = trail[number].spread(layer.size) > 0 if number in trail else value > np.inf
        above = lines.above[:, None] * value + lines.intercept[:, None]
        tensors.append(np.where(is_below, slopes[number] * value, above))
        gradients[number] = value * (is_below & lines.unstable[:, None])
    return gradients
