"""A model in the form that `guard.verification` bounds, or the reason why it has none."""

from dataclasses import dataclass, field
from typing import Literal

from calibration.data.result_files import to_npz
from calibration.graph.parity import Parity
from calibration.graph.to_forest.reading import read_trees
from calibration.memory import stop_if_out_of_memory
from guard.verification.outcome import UnsupportedError

OFFLINE_NODES = 1_000_000


@dataclass(frozen=True)
class ProofModel:
    """The trees or layers that proofs work on, or in `why_not` the reason why there are none."""

    has_trees: bool
    kind: Literal["trees", "network"] | None
    content: bytes | None = field(default=None, repr=False)  # An .npz.
    leaves: int = 0  # Of all the trees.
    why_not: str | None = None


def read_proof_model(parity: Parity) -> ProofModel:
    """Read the model's trees or layers, and check that they give the model's own outputs."""
    imported = parity.imported
    try:
        if imported.has_rounded_scores:
            raise UnsupportedError("the model's scores are rounded so far that classes tie")
        if imported.has_trees:
            if imported.preprocessing.has_rules and imported.preprocessing.normalises:
                raise UnsupportedError(
                    "--mean and --std stand between the tolerances and the trees"
                )
            parity.check_forest(forest := read_trees(imported))
            return ProofModel(True, "trees", to_npz(forest.arrays()), len(forest.logits))
        from calibration.graph.to_layers.reading import read_network  # It loads torch.

        parity.check_network(network := read_network(imported))
        return ProofModel(False, "network", to_npz(network.arrays()))
    except UnsupportedError as error:
        stop_if_out_of_memory(error)
        return ProofModel(imported.has_trees, None, why_not=str(error))
