"""The user's own model as a black box, which is the reference for the parity check.

A model of XGBoost, LightGBM or scikit-learn has two references: the ONNX graph that we wrote of it,
and its library's own predictions. A bundle does not hold the library, so only the commands that are
given the native model can ask it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx

from calibration.graph.analysis import Tensors
from calibration.graph.library import Library
from guard.backends.onnx_runtime import open_session
from guard.bundle.manifest import ModelSpec
from guard.tensors import Array

Run = Callable[[Tensors], Tensors]  # From a model's own inputs to its own outputs.


@dataclass(frozen=True)
class Original:
    """The user's model, which is opened anew for each use so that it holds no memory between."""

    open: Callable[[], Run]
    batch: int = 1  # The rows that it takes at a time.
    is_joined: bool = False  # It takes our one tensor, as the graph in a bundle does.
    is_module: bool = False  # It is torch's, and gives only its scores.
    library: Library | None = None  # Where the graph is our conversion of a native model.

    def feeds(self, spec: ModelSpec, rows: Array) -> Iterator[Tensors]:
        """Yield the model's own inputs for each row, which is repeated to fill a batch."""
        for row in rows:
            batch = row[None].repeat(self.batch, axis=0)
            yield (
                {spec.input.name: batch}
                if self.is_joined
                else spec.input_map.inputs(spec.input, batch)
            )


def onnx_original(
    proto: onnx.ModelProto, batch: int, takes_batches: bool = True, is_joined: bool = False
) -> Original:
    """Wrap an ONNX model as a black box that returns the outputs for a batch's first row.

    The one change to `proto` is that a ZipMap, which only names columns, becomes an Identity.
    """
    for node in (node for node in proto.graph.node if node.op_type == "ZipMap"):
        node.op_type, node.domain = "Identity", ""
        del node.attribute[:]

    def open_model() -> Run:
        session = open_session(proto.SerializeToString(), threads=1)
        names = [each.name for each in session.get_outputs()]

        def run(feed: Tensors) -> Tensors:
            own = dict(feed)
            if not takes_batches:
                own[next(iter(own))] = next(iter(own.values()))[0]
            found = zip(names, map(_as_array, session.run(None, own)), strict=True)
            return {name: value[:1] if batch > 1 and value.ndim else value for name, value in found}

        return run

    return Original(open_model, batch, is_joined)


def _as_array(output: Array | list[Array]) -> Array:
    """An output as one array. A model with several labels may give a sequence of tensors."""
    if not isinstance(output, list):
        return np.asarray(output)
    return np.hstack([each.reshape(len(each), -1) for each in output] or [np.empty((1, 0))])
