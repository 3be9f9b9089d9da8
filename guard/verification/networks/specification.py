"""What must hold throughout a region for a decision to stand, as linear forms of the logits."""

from collections.abc import Iterator

import numpy as np

from guard.bundle.decision import DecisionRule
from guard.tensors import Array

_MAX_WEIGHTS = 1 << 24  # In all of one row's forms.


class Specifier:
    """Writes a decision rule's specification on a model's logits."""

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
        """Rule out what these lower bounds on the `forms` can."""
        least = np.fmax(self._least, lowest.reshape(self._least.shape))
        slack = self._kind.slack(least, self._decision)
        order = slack.argsort(kind="stable")
        left = order[~(slack[order] > 0)]
        self._higher, self._lower = self._higher[:, left], self._lower[:, left]
        self._least = least[:, left]

    def conditions(self) -> Iterator[tuple[Array, float]]:
        """Weights and levels. No change is left if each `weights · logits > level`."""
        for change in range(len(self)):
            weights, constant = self._forms(self._higher[:, change], self._lower[:, change])
            mix, levels = self._kind.conditions(self._least[:, [change]], self._decision)
            yield from zip((weights @ mix).T, (levels - constant @ mix).tolist(), strict=True)

    def _forms(self, higher: Array, lower: Array) -> tuple[Array, Array]:
        """Weights [classes, terms] and constants, whose sum is at most each served term."""
        matrix, offset = self._specifier.matrix, self._specifier.offset
        constant = offset[higher] - offset[lower] - self._specifier.error
        return matrix[:, higher] - matrix[:, lower], constant
