"""An imported model, from which attacks, backward graphs and proofs all start."""

from dataclasses import dataclass

import numpy as np
import onnx

from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array


@dataclass(frozen=True)
class ImportedModel:
    """The graph that is served, and all that another process needs to read it the same way."""

    proto: onnx.ModelProto
    spec: ModelSpec
    preprocessing: Preprocessing
    sample: Array  # A few rows to check it on, [N, features].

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
