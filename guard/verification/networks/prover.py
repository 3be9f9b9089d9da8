"""Proves that no change within eps alters a network's decision: cheap bounds first, then tight.

No ReLU is split, so some robust rows stay undecided: few for a network with certified training, and
often most for one without. For a linear model the bounds are exact. A row also stays undecided if
its specification passes `_MAX_WEIGHTS`, as under `top_k` with many classes, or if its bounds would
take more than `MAX_WORK`.
"""

from collections.abc import Iterator

import numpy as np

from guard.bundle.decision import DecisionRule
from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.networks.crown import ALPHA_STEPS, Bounds, alpha_crown
from guard.verification.networks.layers import Relu
from guard.verification.networks.network import Network
from guard.verification.networks.region import Regions, ToleranceRegions
from guard.verification.slices import Work, finish

_MAX_WEIGHTS = 1 << 24  # The most weights in all of one row's forms together.
# Multiplications for each stage of one row's proof, were every form as wide as its tensor.
MAX_WORK = 1 << 36


class Specifier:
    """Holds what turns a decision rule's specification into linear forms of the logits."""

    def __init__(self, rule: DecisionRule, classes: int) -> None:
        self.kind = rule.kind
        self.matrix, offset = (each.astype(np.float64) for each in rule.affine(classes))
        self.offset = offset[0]
        self.error = rule.rounding(classes)


class OpenChanges:
    """The changes of one row's decision that no bound has ruled out yet, the weakest first."""

    def __init__(self, specifier: Specifier, decision: Array) -> None:
        self._specifier = specifier
        self._kind = specifier.kind
        self._decision = decision[None]
        _, self._higher, self._lower = self._kind.specification(
            self._decision, len(specifier.offset)
        )
        self._least = np.full(self._higher.shape, -np.inf)  # Lower bounds on the terms.

    def __len__(self) -> int:
        return len(self._least.T)

    @property
    def terms(self) -> int:
        return self._least.size

    @property
    def are_too_many(self) -> bool:
        return self.terms * len(self._specifier.matrix) > _MAX_WEIGHTS

    def forms(self) -> tuple[Array, Array]:
        """Weights [classes, terms] and constants, whose sum is at most each open term."""
        return self._forms(self._higher.ravel(), self._lower.ravel())

    def narrow(self, lowest: Array) -> None:
        """Drop the changes that the lower bounds `lowest` on the `forms` rule out."""
        least = np.fmax(self._least, lowest.reshape(self._least.shape))
        slack = self._kind.slack(least, self._decision)
        order = slack.argsort(kind="stable")
        left = order[~(slack[order] > 0)]
        self._higher, self._lower = self._higher[:, left], self._lower[:, left]
        self._least = least[:, left]

    def conditions(self) -> Iterator[tuple[Array, float]]:
        """Pairs of weights and a level. No change is left if each `weights · logits > level`."""
        for change in range(len(self)):
            weights, constant = self._forms(self._higher[:, change], self._lower[:, change])
            mix, levels = self._kind.conditions(self._least[:, [change]], self._decision)
            yield from zip((weights @ mix).T, (levels - constant @ mix).tolist(), strict=True)

    def _forms(self, higher: Array, lower: Array) -> tuple[Array, Array]:
        """Weights [classes, terms] and constants, whose sum is at most each served term."""
        matrix, offset = self._specifier.matrix, self._specifier.offset
        constant = offset[higher] - offset[lower] - self._specifier.error
        return matrix[:, higher] - matrix[:, lower], constant


class NetworkProver:
    """Proves one row at a time by intervals, CROWN and alpha-CROWN. It keeps no row's state."""

    def __init__(
        self, network: Network, spec: ModelSpec, preprocessing: Preprocessing, norm: str
    ) -> None:
        self._network = network
        regions = ToleranceRegions if preprocessing.has_rules else Regions
        self._regions = regions(network.encoding, preprocessing, norm, spec.input.dtype)
        self._specifier = Specifier(spec.decision, spec.classes)
        self.has_relus = any(isinstance(layer, Relu) for layer in network.layers)

    def proves(self, batch: Array, decision: Array, eps: float) -> Array:
        """Which rows of the model's input keep their `decision` within `eps`, in data units."""
        rows = zip(batch, decision, strict=True)
        return np.array([finish(self.proving(row, own, eps)) for row, own in rows], bool)

    def proving(self, row: Array, decision: Array, eps: float) -> Work[bool]:
        """`proves` for one row, as work that pauses at each layer of each pass."""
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
        if not self._affords(2 * ALPHA_STEPS * len(conditions)):
            return False
        for weights, level in conditions:
            if not (yield from alpha_crown(bounds, weights, level)):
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
