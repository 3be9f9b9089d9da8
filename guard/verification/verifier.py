"""The common interface to the verifiers of trees and of networks.

The package's docstring says what a proof assumes of the runtime's arithmetic.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from guard.bundle.manifest import ModelSpec, Verification
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array, as_float32
from guard.verification.column_search import ColumnSearch
from guard.verification.gradient_attack import GradientAttack
from guard.verification.networks.network import Network
from guard.verification.networks.prover import NetworkProver
from guard.verification.outcome import Outcome
from guard.verification.slices import Work, finish
from guard.verification.trees.forest import Forest
from guard.verification.trees.search import TreeVerifier

Logits = Callable[[Array], Array]  # The model itself: from its input to float32 [rows, classes].


class Verifier(ABC):
    """Proves rows, or confirms them with an example. `VerifierParts.open` makes one."""

    def verify(
        self, batch: Array, decision: Array, eps: float, attacked: Array, proves: bool
    ) -> Outcome:
        """Verify each row of `batch` within `eps`. `decision` is the model's on that batch.

        A network attacks only the rows that `attacked` marks, and tries proofs only if `proves`.
        For trees the two are one search, which every row gets.
        """
        outcome = Outcome.undecided(batch)
        finish(self.verifying(outcome, batch, decision, eps, attacked, proves))
        return outcome

    @abstractmethod
    def verifying(
        self,
        outcome: Outcome,
        batch: Array,
        decision: Array,
        eps: float,
        attacked: Array,
        proves: bool,
    ) -> Work[None]:
        """`verify` as pausable work, which fills in `outcome`."""


@dataclass(frozen=True)
class VerifierParts:
    """What a verifier is built from, as plain values that can be sent to a worker."""

    spec: ModelSpec
    preprocessing: Preprocessing
    norm: str
    verification: Verification
    proof: bytes | None = field(default=None, repr=False)  # An .npz of a forest or a network.
    backward: bytes | None = field(default=None, repr=False)  # An ONNX graph.

    def open(self, logits: Logits, device: str = "cpu", threads: int | None = None) -> Verifier:
        if self.verification.proofs != "trees":
            return _Network(self, logits, device, threads)
        relations, search = self.preprocessing.relations, None
        if relations is not None and relations.has_formulas:
            search = ColumnSearch(logits, self.spec, self.preprocessing, self.norm, restarts=1)
        return _Trees(self.trees(logits), self.verification.max_nodes, search)

    def trees(self, logits: Logits) -> TreeVerifier:
        forest = Forest.from_arrays(self.arrays())
        return TreeVerifier(forest, logits, self.spec, self.preprocessing, self.norm)

    def arrays(self) -> dict[str, Array]:
        with np.load(io.BytesIO(self.proof or b""), allow_pickle=False) as file:
            return dict(file)


@dataclass(frozen=True)
class _Trees(Verifier):
    verifier: TreeVerifier
    max_nodes: int
    search: ColumnSearch | None  # For the rows that formulas leave undecided.

    def verifying(
        self,
        outcome: Outcome,
        batch: Array,
        decision: Array,
        eps: float,
        attacked: Array,
        proves: bool,
    ) -> Work[None]:
        radius = _radius(eps).repeat(len(batch))
        yield from self.verifier.verifying(outcome, batch, decision, radius, self.max_nodes, True)
        if self.search is not None:
            left = ~outcome.proven & ~outcome.confirmed
            yield from _attacking(self.search, outcome, batch, decision, eps, left)


@dataclass(frozen=True)
class _Network(Verifier):
    """Verifies a model that is no forest, by an attack and by bound propagation.

    By gradients, an example costs a few passes and a proof thousands, so the attack goes first. The
    column search costs about as much as a table's proof, which decides most rows, so it goes last.
    """

    parts: VerifierParts
    logits: Logits
    device: str
    threads: int | None

    def verifying(
        self,
        outcome: Outcome,
        batch: Array,
        decision: Array,
        eps: float,
        attacked: Array,
        proves: bool,
    ) -> Work[None]:
        if self.parts.backward is not None and attacked.any():
            yield from _attacking(self._attack, outcome, batch, decision, eps, attacked)
        if proves:
            yield from self._proving(outcome, batch, decision, eps)
        if self.parts.verification.has_column_search:
            left = attacked & ~outcome.proven
            yield from _attacking(self._attack, outcome, batch, decision, eps, left)

    def _proving(self, outcome: Outcome, batch: Array, decision: Array, eps: float) -> Work[None]:
        outcome.proven[:] = self.parts.spec.decision.exempt(decision)
        if self.parts.proof is not None:
            for row in np.flatnonzero(~outcome.confirmed & ~outcome.proven):
                yield
                outcome.proven[row] = yield from self._prover.proving(
                    batch[row], decision[row], eps
                )

    @cached_property
    def _attack(self) -> GradientAttack | ColumnSearch:
        parts = self.parts
        model = (parts.spec, parts.preprocessing, parts.norm)
        is_linear = parts.proof is not None and not self._prover.has_relus
        if parts.backward is None:
            return ColumnSearch(self.logits, *model, restarts=int(not is_linear))
        place = (self.device, self.threads)
        return GradientAttack(parts.backward, self.logits, *model, *place, is_linear)

    @cached_property
    def _prover(self) -> NetworkProver:
        parts = self.parts
        network = Network.from_arrays(parts.arrays())
        return NetworkProver(network, parts.spec, parts.preprocessing, parts.norm)


@lru_cache(maxsize=16)
def _radius(eps: float) -> Array:
    """The radius [1] for `eps`. Margins are float32, so a distance that rounds to eps counts."""
    return np.array([as_float32(eps) * (1 + 2.0**-24)])


def _attacking(
    attack: GradientAttack | ColumnSearch,
    outcome: Outcome,
    batch: Array,
    decision: Array,
    eps: float,
    attacked: Array,
) -> Work[None]:
    if len(rows := np.flatnonzero(attacked)):
        logits = attack.logits(batch[rows])
        found, changed = yield from attack.seeking(batch[rows], logits, eps)
        # At a tie, this run of the model may decide otherwise than the served one did.
        found &= (attack.rule.decide(logits) == decision[rows]).reshape(len(rows), -1).all(axis=1)
        outcome.confirmed[rows] = found
        outcome.example[rows[found]] = changed[found]
