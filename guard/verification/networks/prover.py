"""Proving that no change within eps alters a network's decision: cheap bounds first, then tight."""

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.networks.claims import Claimer, Claims
from guard.verification.networks.crown import Bounds
from guard.verification.networks.layers import Relu
from guard.verification.networks.network import Network
from guard.verification.networks.region import Regions
from guard.verification.networks.slopes import STEPS, reaches

# Multiplications for each stage of one row's proof, were every form as wide as its tensor.
MAX_WORK = 1 << 36


class NetworkProver:
    """It takes one row at a time, and keeps nothing of it."""

    def __init__(
        self, network: Network, spec: ModelSpec, preprocessing: Preprocessing, norm: str
    ) -> None:
        self._network = network
        self._regions = Regions(network.encoding, preprocessing, norm, spec.input.dtype)
        self._claimer = Claimer(spec.decision, spec.classes)
        self.has_relus = any(isinstance(layer, Relu) for layer in network.layers)

    def proves(self, batch: Array, decision: Array, eps: float) -> Array:
        """For the model's input and its decisions there. `eps` is in data units."""
        with np.errstate(all="ignore"):  # What is not finite proves nothing.
            rows = zip(batch, decision, strict=True)
            return np.array([self._proves(row.ravel(), own, eps) for row, own in rows], bool)

    def _proves(self, row: Array, decision: Array, eps: float) -> bool:
        region = self._regions.around(row, eps)
        if region is None:
            return False
        claims = self._claimer.claims(np.asarray(decision))
        bounds = Bounds(self._network, region)
        bounds.propagate()
        if not bounds.overflows:
            claims = claims.left_by(bounds.by_intervals(claims.weights))
            claims = self._left_by_crown(bounds, claims)
        if not len(claims) or not self.has_relus:
            return not len(claims)

        bounds.propagate(MAX_WORK)
        if bounds.overflows:
            return False
        claims = self._left_by_crown(bounds, claims).strongest()
        return self._affords(2 * STEPS * len(claims)) and all(
            reaches(bounds, weights, level)
            for weights, level in zip(claims.weights.T, claims.level, strict=True)
        )

    def _left_by_crown(self, bounds: Bounds, claims: Claims) -> Claims:
        if not len(claims) or not self._affords(len(claims)):
            return claims
        starts = range(0, len(claims), bounds.forms_a_pass)
        parts = [claims.weights[:, start : start + bounds.forms_a_pass] for start in starts]
        return claims.left_by(np.concatenate([bounds.by_crown(part) for part in parts]))

    def _affords(self, passes: int) -> bool:
        return passes * self._network.work[-1] <= MAX_WORK
