"""A network under construction, with arithmetic that appends layers to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from guard.tensors import Array
from guard.verification.networks.layers import (
    Convolution,
    Dense,
    Layer,
    Relu,
    Scale,
    Shift,
    Sum,
    Take,
)

ZERO = 0  # The id of a value that is always 0.


@dataclass(frozen=True)
class Computed:
    """A tensor for one row, as the id of each value. Rearranging the ids adds no layer."""

    ids: Array


Operand: TypeAlias = Computed | Array


class Stack:
    """The layers so far. Each of their values has an id, counted on from those of the input."""

    def __init__(self, inputs: int) -> None:
        self.layers: list[Layer] = []
        # The first id of each tensor, and of the next.
        self._starts = [ZERO + 1, ZERO + 1 + inputs]
        self.input = Computed(np.arange(*self._starts))

    def finish(self, x: Computed) -> tuple[Layer, ...]:
        """The layers, of which the last gives `x`."""
        if self._tensor(x.ids) != len(self.layers) or not self.layers:
            self._take(x.ids)
        return tuple(self.layers)

    def constant(self, values: Array) -> Computed:
        return self.add(Computed(np.full(values.shape, ZERO)), values)

    def add(self, x: Computed, other: Operand) -> Computed:
        if isinstance(other, Computed):
            first, second = np.broadcast_arrays(x.ids, other.ids)
            sources = (self._tensor(first), self._tensor(second))
            return self._push(Sum(sources, first.size), first.shape)
        ids, offset = np.broadcast_arrays(x.ids, other)
        if not offset.any():
            return Computed(ids)
        return self._push(Shift((self._tensor(ids),), ids.size, _flat(offset)), ids.shape)

    def times(self, x: Computed, other: Array | float) -> Computed:
        ids, factor = np.broadcast_arrays(x.ids, other)
        if (factor == 1).all():
            return Computed(ids)
        return self._push(Scale((self._tensor(ids),), ids.size, _flat(factor)), ids.shape)

    def negated(self, x: Operand) -> Operand:
        return self.times(x, -1) if isinstance(x, Computed) else -x

    def relu(self, x: Computed) -> Computed:
        channels = x.ids.shape[1] if x.ids.ndim > 2 else 1
        return self._push(Relu((self._tensor(x.ids),), x.ids.size, channels), x.ids.shape)

    def maximum(self, x: Computed, other: Operand) -> Computed:
        return self.add(self.relu(self.add(x, self.negated(other))), other)

    def minimum(self, x: Computed, other: Operand) -> Computed:
        shortfall = self.relu(self.add(self.times(x, -1), other))
        return self.add(self.times(shortfall, -1), other)

    def dense(self, x: Computed, weight: Array) -> Computed:
        """Apply a weight [outputs, inputs] to the last axis of `x`."""
        *others, inputs = x.ids.shape
        if math.prod(others) == 1:
            layer = Dense((self._tensor(x.ids),), len(weight), np.ascontiguousarray(weight))
            return self._push(layer, (*others, len(weight)))
        image = Computed(x.ids.reshape(-1, inputs).T[:, :, None])
        result = self.convolve(image, weight[:, :, None, None], image.ids.shape[1:])
        return Computed(result.ids[:, :, 0].T.reshape(*others, len(weight)))

    def sum_rows(self, x: Computed) -> Computed:
        """Sum each row of the matrix `x`."""
        ones = np.ones((*x.ids.shape, 1, 1), np.float32)
        return Computed(self.convolve(Computed(x.ids.reshape(-1, 1, 1)), ones, (1, 1)).ids.ravel())

    def convolve(
        self,
        image: Computed,
        weight: Array,
        sizes: Sequence[int],
        strides: Sequence[int] = (1, 1),
        dilations: Sequence[int] = (1, 1),
        padding: Sequence[int] = (0, 0),
    ) -> Computed:
        """Convolve an image [channels, height, width] to [outputs, *sizes]."""
        result = (len(weight), *sizes)
        geometry = map(tuple, (image.ids.shape, result, strides, dilations, padding))
        layer = Convolution((self._tensor(image.ids),), math.prod(result), weight, *geometry)
        return self._push(layer, result)

    def _tensor(self, ids: Array) -> int:
        """The number of a tensor that holds just these `ids` in order, which may be new."""
        flat = ids.ravel()
        if flat[0] in self._starts:
            number = self._starts.index(flat[0])
            if np.array_equal(flat, np.arange(*self._starts[number : number + 2])):
                return number
        self._take(flat)
        return len(self.layers)

    def _take(self, ids: Array) -> None:
        flat = ids.ravel()
        tensors = np.searchsorted(self._starts, flat, side="right") - 1
        sources = np.unique(tensors[flat != ZERO]).tolist() or [0]
        part = np.where(flat == ZERO, -1, np.searchsorted(sources, tensors))
        place = np.where(flat == ZERO, 0, flat - np.take(self._starts, tensors))
        self._push(Take(tuple(sources), flat.size, part, place), flat.shape)

    def _push(self, layer: Layer, shape: Sequence[int]) -> Computed:
        self.layers.append(layer)
        self._starts.append(self._starts[-1] + layer.size)
        return Computed(np.arange(*self._starts[-2:]).reshape(shape))


def _flat(values: Array) -> Array:
    return values.astype(np.float64).ravel()
