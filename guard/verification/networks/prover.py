"""Proving that no change within eps alters a network's decision: cheap bounds first, then tight."""

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.networks.crown import Bounds
from guard.verification.networks.layers import Relu
from guard.verification.networks.network import Network
from guard.verification.networks.region import Regions
from guard.verification.networks.ruled import RuledRegions
from guard.verification.networks.slopes import STEPS, reaches
from guard.verification.networks.specification import OpenChanges, Specifier
from guard.verification.slices import Work, finish

# Multiplications for each stage of one row's proof, were every form as wide as its tensor.
MAX_WORK = 1 << 36


class NetworkProver:
    """Proves one row at a time by intervals, CROWN and alpha-CROWN, and keeps nothing of it."""

    def __init__(
        self, network: Network, spec: ModelSpec, preprocessing: Preprocessing, norm: str
    ) -> None:
        self._network = network
        regions = RuledRegions if preprocessing.has_rules else Regions
        self._regions = regions(network.encoding, preprocessing, norm, spec.input.dtype)
        self._specifier = Specifier(spec.decision, spec.classes)
        self.has_relus = any(isinstance(layer, Relu) for layer in network.layers)

    def proves(self, batch: Array, decision: Array, eps: float) -> Array:
        """Which rows of the model's input keep their `decision` within `eps`, in data units."""
        rows = zip(batch, decision, strict=True)
        return np.array([finish(self.proving(row, own, eps)) for row, own in rows], bool)

    def proving(self, row: Array, decision: Array, eps: float) -> Work[bool]:
        """The work of `proves` for one row. It pauses at each layer of each pass."""
        region = self._regions.around(row.ravel(), eps)
        if region is None:
            return False
        changes = OpenChanges(self._specifier, np.asarray(decision))
        if changes.are_too_many:
            return False
        bounds = Bounds(self._network, region)
        yield from bounds.propagating()
        if not bounds.overflows:
            weights, constant = changes.forms()
            changes.narrow(bounds.by_intervals(weights) + constant)
            yield from self._narrow_by_crown(changes, bounds)
        if not len(changes):
            return True
        if self.has_relus:
            yield from bounds.propagating(MAX_WORK)
        elif not self._specifier.kind.is_curved:
            return False  # Each term's bound was exact, and no mix of terms is tried.
        if bounds.overflows:
            return False
        if self.has_relus:
            yield from self._narrow_by_crown(changes, bounds)
        conditions = list(changes.conditions())
        if not self._affords(2 * STEPS * len(conditions)):
            return False
        for weights, level in conditions:
            if not (yield from reaches(bounds, weights, level)):
                return False
        return True

    def _narrow_by_crown(self, changes: OpenChanges, bounds: Bounds) -> Work[None]:
        if len(changes) and self._affords(changes.terms):
            weights, constant = changes.forms()
            starts = range(bounds.forms_a_pass, changes.terms, bounds.forms_a_pass)
            lowest = []
            for part in np.hsplit(weights, starts):
                lowest.append((yield from bounds.backward_pass(part)))
            changes.narrow(np.concatenate(lowest) + constant)

    def _affords(self, passes: int) -> bool:
        return passes * self._network.work[-1] <= MAX_WORK
