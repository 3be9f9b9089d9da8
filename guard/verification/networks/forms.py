"""Linear forms of a tensor, which a backward pass carries from a layer to its sources."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from guard.tensors import Array


class Forms(NamedTuple):
    """Only the values that they depend on are listed, which spares convolutions much work."""

    places: Array  # In the flattened tensor. None comes twice.
    weights: Array  # [places, forms]

    def spread(self, size: int) -> Array:
        """[size, forms]: the weights of the whole tensor."""
        weights = np.zeros((size, self.weights.shape[1]))
        weights[self.places] = self.weights
        return weights


def total(parts: Sequence[Forms]) -> Forms:
    """Their sum, form by form."""
    if len(parts) == 1:
        return parts[0]
    places = np.flatnonzero(np.bincount(np.concatenate([part.places for part in parts])))
    weights = np.zeros((len(places), parts[0].weights.shape[1]))
    for part in parts:
        weights[places.searchsorted(part.places)] += part.weights
    return Forms(places, weights)
