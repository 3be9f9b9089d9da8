"""One way in for trees and networks: from a model's stored parts to what is known of each row."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from guard.bundle.manifest import ModelSpec, Verification
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array, as_float32
from guard.verification.networks.network import Network
from guard.verification.networks.prover import NetworkProver
from guard.verification.outcome import Outcome
from guard.verification.steps import GradientSteps
from guard.verification.trees.forest import Forest
from guard.verification.trees.search import TreeVerifier

Logits = Callable[[Array], Array]  # The model itself: from its input to float32 [rows, classes].


class Verifier(Protocol):
    def settle(
        self, batch: Array, decision: Array, eps: float, attacked: Array, proves: bool
    ) -> Outcome:
        """`decision` is the model's. A network attacks only the rows that `attacked` marks, and
        tries proofs only if `proves`. For trees the two are one search, which every row gets.
        """


@dataclass(frozen=True)
class VerifierParts:
    """Plain values, as a bundle holds them and a worker gets them."""

    spec: ModelSpec
    preprocessing: Preprocessing
    norm: str
    verification: Verification
    proof: bytes | None = field(default=None, repr=False)  # An .npz of a forest or a network.
    backward: bytes | None = field(default=None, repr=False)  # An ONNX graph.

    def open(self, logits: Logits, device: str = "cpu", threads: int | None = None) -> Verifier:
        if self.verification.proofs == "trees":
            return _Trees(self.trees(logits), self.verification.max_nodes)
        return _Network(self, logits, device, threads)

    def trees(self, logits: Logits) -> TreeVerifier:
        forest = Forest.from_arrays(self.arrays())
        return TreeVerifier(forest, logits, self.spec, self.preprocessing, self.norm)

    def arrays(self) -> dict[str, Array]:
        with np.load(io.BytesIO(self.proof or b""), allow_pickle=False) as file:
            return dict(file)


@dataclass(frozen=True)
class _Trees:
    verifier: TreeVerifier
    max_nodes: int

    def settle(
        self, batch: Array, decision: Array, eps: float, attacked: Array, proves: bool
    ) -> Outcome:
        # Margins are float32, so a distance that rounds to eps is within it.
        radius = np.full(len(batch), as_float32(eps) * (1 + 2.0**-24))
        return self.verifier.settle(batch, decision, radius, self.max_nodes, rounded=True)


@dataclass(frozen=True)
class _Network:
    """An example costs a few passes and a proof thousands, so the attack goes first."""

    parts: VerifierParts
    logits: Logits
    device: str
    threads: int | None

    def settle(
        self, batch: Array, decision: Array, eps: float, attacked: Array, proves: bool
    ) -> Outcome:
        proven, confirmed = np.zeros((2, len(batch)), bool)
        example = batch.copy()
        rule = self.parts.spec.decision
        if self.parts.backward is not None and len(rows := np.flatnonzero(attacked)):
            logits = self.logits(batch[rows])
            found, changed = self._steps.examples(batch[rows], logits, eps)
            # At a tie, this run of the model may decide otherwise than the served one did.
            found &= (rule.decide(logits) == decision[rows]).reshape(len(rows), -1).all(axis=1)
            confirmed[rows] = found
            example[rows[found]] = changed[found]
        if proves:
            proven[:] = rule.exempt(decision)
            rows = np.flatnonzero(~confirmed & ~proven)
            if self.parts.proof is not None:
                proven[rows] = self._prover.proves(batch[rows], decision[rows], eps)
        return Outcome(proven, confirmed, example)

    @cached_property
    def _steps(self) -> GradientSteps:
        parts = self.parts
        model = (parts.spec, parts.preprocessing, parts.norm)
        place = (self.device, self.threads)
        is_linear = parts.proof is not None and not self._prover.has_relus
        return GradientSteps(parts.backward or b"", self.logits, *model, *place, is_linear)

    @cached_property
    def _prover(self) -> NetworkProver:
        parts = self.parts
        network = Network.from_arrays(parts.arrays())
        return NetworkProver(network, parts.spec, parts.preprocessing, parts.norm)
