"""A ReLU network as plain arrays, as a bundle's proof.npz stores it.

The file has `version`, which is 1, and `kinds`, which names the class of each layer. Each field of
layer N is the array `N.FIELD`, and each field of the `Encoding` is `encoding.FIELD`. The weights
are copies of the model's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np

from guard.errors import GuardError, one_line
from guard.tensors import Array
from guard.verification.networks.layers import (
    Affine,
    Convolution,
    Dense,
    Layer,
    Relu,
    Scale,
    Shift,
    Sum,
    Take,
)
from guard.verification.tolerances import same

FORMAT_VERSION = 1
_KINDS: dict[str, type[Layer]] = {
    "convolution": Convolution,
    "dense": Dense,
    "relu": Relu,
    "scale": Scale,
    "shift": Shift,
    "sum": Sum,
    "take": Take,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


@dataclass(frozen=True, eq=False)
class Encoding:
    """Maps the model's input to the network's, in which imputers and encoders are linear.

    The network takes each feature's number, and then 0 or 1 for each *level*. A level is a missing
    value in one column, or one of its categories. Images have none.
    """

    listed: Array  # For each feature: whether the model is known only at its levels.
    column: Array  # For each level: its column.
    value: Array  # For each level: its value as the model takes it. NaN is a missing value.
    answered: Array  # For each level: whether the model's arithmetic gets numbers there.

    @property
    def size(self) -> int:
        return len(self.listed) + len(self.column)

    def encode(self, row: Array) -> Array | None:
        """The network's input [size] for a flat row, or None if it has a value with no encoding."""
        held = same(row[self.column], self.value) & self.answered
        is_number = np.isfinite(row) & ~self.listed
        known = is_number.copy()
        known[self.column[held]] = True
        if not known.all():
            return None
        return np.concatenate([np.where(is_number, row, 0), held], dtype=np.float64)

    def level(self, column: int, value: float) -> int | None:
        """The index in the network's input of a column's level, or None if it has no such level."""
        found = np.flatnonzero((self.column == column) & same(self.value, value) & self.answered)
        return len(self.listed) + int(found[0]) if len(found) else None


@dataclass(frozen=True, eq=False)
class Network:
    """A graph of layers in topological order, whose last gives one logit for each class."""

    encoding: Encoding
    layers: tuple[Layer, ...]

    def evaluate(self, inputs: Array) -> Array:
        """The float64 logits [classes, count] of encoded inputs [size, count]."""
        tensors = [inputs]
        for layer in self.layers:
            sources = [tensors[number] for number in layer.sources]
            tensors.append(layer.forward(*sources))
        return tensors[-1]

    @cached_property
    def roundings(self) -> list[int]:
        """For each tensor, the most roundings that a term has met since the input or a ReLU."""
        counts = [1]
        for layer in self.layers:
            earlier = [counts[number] for number in layer.sources]
            counts.append(layer.roundings(*earlier) if isinstance(layer, Affine) else 0)
        return counts

    @cached_property
    def work(self) -> list[int]:
        """For each tensor, the multiplications in a pass up to it."""
        return list(accumulate((layer.work for layer in self.layers), initial=0))

    @cached_property
    def depth(self) -> list[int]:
        """For each tensor, how many layers up to it do more than move, scale or shift values."""
        mixes = (not isinstance(layer, Take | Scale | Shift) for layer in self.layers)
        return list(accumulate(map(int, mixes), initial=0))

    def arrays(self) -> dict[str, Array]:
        arrays = {
            "version": np.array(FORMAT_VERSION),
            "kinds": np.array([_NAMES[type(layer)] for layer in self.layers]),
        }
        for number, layer in enumerate(self.layers):
            arrays |= _named(number, layer)
        return arrays | _named("encoding", self.encoding)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        try:
            if (version := int(arrays["version"])) != FORMAT_VERSION:
                raise GuardError(
                    f"the bundle's network has the format {version}, and this release reads "
                    f"{FORMAT_VERSION}; upgrade margin-guard, or calibrate again"
                )
            kinds = [_KINDS[name] for name in arrays["kinds"].tolist()]
            layers = [kind(**_stored(arrays, n, kind)) for n, kind in enumerate(kinds)]
            network = cls(Encoding(**_stored(arrays, "encoding", Encoding)), tuple(layers))
            network.evaluate(np.zeros((network.encoding.size, 1)))  # The shapes must fit.
        except (LookupError, ValueError, TypeError) as error:
            raise GuardError(
                f"the bundle's network is damaged ({one_line(error)}); "
                "restore it or calibrate again"
            ) from error
        return network


def _named(prefix: str | int, part: Layer | Encoding) -> dict[str, Array]:
    return {f"{prefix}.{each.name}": np.asarray(getattr(part, each.name)) for each in fields(part)}


def _stored(arrays: Mapping[str, Array], prefix: str | int, kind: type) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field in fields(kind):
        array = arrays[f"{prefix}.{field.name}"]
        if field.type is int:
            values[field.name] = int(array)
        elif field.type == tuple[int, ...]:
            values[field.name] = tuple(map(int, array))
        else:
            values[field.name] = array
    return values
