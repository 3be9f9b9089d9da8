"""A ReLU network as plain arrays, as a bundle stores it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np

from guard.errors import GuardError, one_line
from guard.tensors import Array
from guard.verification.networks.convolution import Convolution
from guard.verification.networks.encoding import Encoding
from guard.verification.networks.layers import (
    Affine,
    Dense,
    Layer,
    Relu,
    Scale,
    Shift,
    Sum,
    Take,
)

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
class Network:
    """Its last layer gives the logits, one for each class."""

    encoding: Encoding
    layers: tuple[Layer, ...]

    def evaluate(self, inputs: Array) -> Array:
        """[classes, count] for encoded inputs [size, count], in float64."""
        tensors = [inputs]
        for layer in self.layers:
            sources = [tensors[number] for number in layer.sources]
            tensors.append(layer.forward(*sources))
        return tensors[-1]

    @cached_property
    def roundings(self) -> list[int]:
        """For each tensor, the most that any term of it has met since the input or a ReLU."""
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
