"""Proving that no change within eps alters a network's decision: cheap bounds first, then tight."""

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.networks.crown import Bounds
from guard.verification.networks.layers import Relu
from guard.verification.networks.network import Network
from guard.verification.networks.region import Regions
from guard.verification.networks.slopes import STEPS, reaches
from guard.verification.networks.specification import OpenChanges, Specifier

# Multiplications for each stage of one row's proof, were every form as wide as its tensor.
MAX_WORK = 1 << 36


class NetworkProver:
    """Proves one row at a time by intervals, CROWN and alpha-CROWN, and keeps nothing of it."""

    def __init__(
        self, network: Network, spec: ModelSpec, preprocessing: Preprocessing, norm: str
    ) -> None:
        self._network = network
        self._regions = Regions(network.encoding, preprocessing, norm, spec.input.dtype)
        self._specifier = Specifier(spec.decision, spec.classes)
        self.has_relus = any(isinstance(layer, Relu) for layer in network.layers)

    def proves(self, batch: Array, decision: Array, eps: float) -> Array:
        """Which rows of the model's input keep their `decision` within `eps`, in data units."""
        with np.errstate(all="ignore"):  # What is not finite proves nothing.
            rows = zip(batch, decision, strict=True)
            return np.array([self._proves(row.ravel(), own, eps) for row, own in rows], bool)

    def _proves(self, row: Array, decision: Array, eps: float) -> bool:
        region = self._regions.around(row, eps)
        if region is None:
            return False
        changes = OpenChanges(self._specifier, np.asarray(decision))
        if changes.are_too_many:
            return False
        bounds = Bounds(self._network, region)
        bounds.propagate()
        if not bounds.overflows:
            changes.narrow(bounds.by_intervals)
            self._narrow_by_crown(changes, bounds)
        if not len(changes):
            return True
        if self.has_relus:
            bounds.propagate(MAX_WORK)
        elif not self._specifier.kind.is_curved:
            return False  # Each term's bound was exact, and no mix of terms is tried.
        if bounds.overflows:
            return False
        if self.has_relus:
            self._narrow_by_crown(changes, bounds)
        conditions = list(changes.conditions())
        return self._affords(2 * STEPS * len(conditions)) and all(
            reaches(bounds, weights, level) for weights, level in conditions
        )

    def _narrow_by_crown(self, changes: OpenChanges, bounds: Bounds) -> None:
        def lowest(weights: Array) -> Array:
            starts = range(bounds.forms_a_pass, changes.terms, bounds.forms_a_pass)
            return np.concatenate([bounds.by_crown(part) for part in np.hsplit(weights, starts)])

        if len(changes) and self._affords(changes.terms):
            changes.narrow(lowest)

    def _affords(self, passes: int) -> bool:
        return passes * self._network.work[-1] <= MAX_WORK
