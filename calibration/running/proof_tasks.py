"""The tasks that run `guard.verification` on a chunk of rows."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from calibration.margins.bounds.exact_trees import exact_margins
from calibration.margins.examples import in_data_units, with_needed_changes
from calibration.margins.radius_search import bisected_margins
from calibration.models.classifier import Classifier
from calibration.running.tasks import Result
from guard.tensors import Array
from guard.verification.verifier import VerifierParts

# Each chunk opens the verifier anew, and rows of trees share the cost of each numpy call.
_TREE_ROWS = 256
_NETWORK_ROWS = 16
_SMALL_BYTES = 1 << 16  # A table's network of up to this size is as quick for a row as trees are.


@dataclass(frozen=True)
class Verify:
    """Verify rows at eps. The two figures are 1 for a confirmed row, and 1 for a proven one."""

    parts: VerifierParts
    eps: float
    examples: bool
    prunes: bool = True  # An example keeps only the changes that it needs, which takes long.
    label: ClassVar[str] = "Verifying"
    needs_torch: ClassVar[bool] = False

    def rows_per_chunk(self, rows_per_pass: int) -> int:
        is_trees = self.parts.verification.proofs == "trees"
        is_small = self.parts.preprocessing.is_table and len(self.parts.proof or b"") < _SMALL_BYTES
        return _TREE_ROWS if is_trees or is_small else min(_NETWORK_ROWS, 4 * rows_per_pass)

    def __call__(self, classifier: Classifier, x: Array) -> Result:
        served = classifier.served
        batch = served.imported.tensor(x)
        decision = classifier.rule.decide(served(batch))
        verifier = self.parts.open(served, threads=1)
        outcome = verifier.verify(batch, decision, self.eps, np.ones(len(x), bool), True)
        confirmed = outcome.confirmed
        examples = None
        if self.examples:
            examples = _examples(classifier, self, x, outcome.example, confirmed)
            confirmed = np.asarray(~np.isnan(examples).all(axis=1))
        return Result(np.stack([confirmed, outcome.proven], axis=1), examples)


@dataclass(frozen=True)
class Exact:
    """Solve for the margins of trees in Linf. The two figures are the lower and upper bound."""

    parts: VerifierParts
    examples: bool
    prunes: bool = True  # As in `Verify`.
    label: ClassVar[str] = "Solving for margins"
    needs_torch: ClassVar[bool] = False

    @property
    def is_bisected(self) -> bool:
        """Whether margins are only bracketed: under formulas they need not end at a threshold."""
        relations = self.parts.preprocessing.relations
        return relations is not None and relations.has_formulas

    def rows_per_chunk(self, _: int) -> int:
        return _TREE_ROWS

    def __call__(self, classifier: Classifier, x: Array) -> Result:
        lower, upper, examples = self.solve(classifier, x)
        return Result(np.stack([lower, upper], axis=1), examples if self.examples else None)

    def solve(self, classifier: Classifier, x: Array) -> tuple[Array, Array, Array]:
        """Lower bounds, upper bounds, and examples, which are NaN if not found or not wanted."""
        served = classifier.served
        batch = served.imported.tensor(x)
        decision = classifier.rule.decide(served(batch))
        max_nodes = self.parts.verification.max_nodes
        verifier = self.parts.trees(served)
        if self.is_bisected:
            lower, upper, changed = bisected_margins(
                lambda rows, radius: verifier.verify(
                    batch[rows], decision[rows], radius, max_nodes
                ),
                verifier.lengths,
                batch,
                proves=True,
            )
        else:
            lower, upper, changed = exact_margins(verifier, batch, decision, max_nodes)
        wanted = np.isfinite(upper) & self.examples
        examples = _examples(classifier, self, x, changed, wanted)
        return lower.astype(np.float32), upper.astype(np.float32), examples


def _examples(
    classifier: Classifier, task: Verify | Exact, x: Array, changed: Array, found: Array
) -> Array:
    examples = np.full_like(x, np.nan)
    if found.any():
        served = classifier.served
        batch, changed = served.imported.tensor(x[found]), changed[found]
        decision = classifier.rule.decide(served(batch))
        if task.prunes and task.parts.verification.proofs == "trees":
            changed = with_needed_changes(classifier, batch, changed, decision)
        examples[found] = in_data_units(classifier, x[found], changed, decision)
    return examples
