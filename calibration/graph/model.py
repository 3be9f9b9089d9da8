"""An imported model, from which attacks, backward graphs and proofs all start."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir

from calibration.graph.analysis import Graph, names
from calibration.graph.lower import BEFORE_ROUNDING, LOGITS, lower
from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array

MAX_WEIGHTS = 1 << 23  # Of a network that gets proofs.
_DISCONTINUOUS = ("TreeEnsemble", "TopK", "Sign", "Round", "Binarizer")


@dataclass(frozen=True)
class ImportedModel:
    """The graph that is served, and all that another process needs to read it the same way."""

    proto: onnx.ModelProto
    spec: ModelSpec
    preprocessing: Preprocessing
    sample: Array  # A few rows to check it on, [N, features].

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def graph(self) -> Graph:
        return Graph.of(self.proto)

    @cached_property
    def core(self) -> Graph:
        """The lowered graph from the input to the logits."""
        return lower(self.graph, self.spec.logits_tensor)

    @property
    def has_rounded_scores(self) -> bool:
        """Whether the scores are rounded so far that they tie where the logits do not."""
        return BEFORE_ROUNDING in self.graph.values

    @property
    def logits_from_probabilities(self) -> bool:
        """Whether the logits are worked out from probabilities."""
        return any(n.op_type == "Log" and LOGITS in names(n.outputs)[0] for n in self._path)

    @property
    def is_too_large_for_proofs(self) -> bool:
        stored = (each.const_value for each in self.graph.model.graph.initializers.values())
        return sum(each.size for each in stored if each) > 2 * MAX_WEIGHTS and not self.has_trees

    @property
    def has_trees(self) -> bool:
        return any(node.op_type.startswith("TreeEnsemble") for node in self._path)

    @property
    def is_smooth(self) -> bool:
        """Whether the logits move without jumps, as those of trees do not."""
        return not any(node.op_type.startswith(_DISCONTINUOUS) for node in self._path)

    @property
    def _path(self) -> list[ir.Node]:
        return self.graph.ancestors([self.spec.logits_tensor])

    def tensor(self, rows: Array) -> Array:
        """What the model takes, for rows [N, features] in data units."""
        batch = self.preprocessing.normalise(rows.reshape(-1, *self.preprocessing.row_shape))
        return self.spec.input_map.rounded(batch).astype(self.spec.input.dtype, copy=False)

    @property
    def level(self) -> Array | None:
        """[features]: the step in data units, where the model takes an image of whole numbers."""
        if self.spec.input_map.levels is None:
            return None
        std = self.preprocessing.broadcast(self.preprocessing.std)
        return np.broadcast_to(std, self.preprocessing.row_shape).flatten()
