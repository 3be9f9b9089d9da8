"""A model in the form that `guard.verification` bounds, or the reason why it has none."""

from dataclasses import dataclass, field
from typing import Literal

from calibration.data.tables import to_npz
from calibration.graph.model import ImportedModel
from calibration.graph.to_forest.reading import has_trees, read_trees
from calibration.graph.to_layers.reading import read_network
from guard.verification.outcome import UnsupportedError

SERVED_NODES = 1000  # The default budget of a row. It bounds what one request can cost.
OFFLINE_NODES = 1_000_000


@dataclass(frozen=True)
class ProofModel:
    has_trees: bool
    kind: Literal["trees", "network"] | None
    content: bytes | None = field(default=None, repr=False)  # An .npz.
    why_not: str | None = None


def read_proof_model(imported: ImportedModel) -> ProofModel:
    trees = has_trees(imported)
    try:
        arrays = (read_trees if trees else read_network)(imported).arrays()
    except UnsupportedError as error:
        return ProofModel(trees, None, why_not=str(error))
    return ProofModel(trees, "trees" if trees else "network", to_npz(arrays))
