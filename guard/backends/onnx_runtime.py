"""A graph with one input, run in this process by ONNX Runtime."""

import os
from types import ModuleType
from typing import Any

import numpy as np

from guard.backends.cpus import available_cpus
from guard.errors import GuardError, needs_extra, one_line
from guard.tensors import Array

# Activations grow with the rows of one run, so a large batch goes through in slices.
_MAX_ROWS_PER_RUN = 256
_MAX_VALUES_PER_RUN = 1 << 20
_LOG_FATAL_ONLY = 4


def import_onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, at import.
    with needs_extra("cpu", "onnxruntime"):
        import onnxruntime

    module: ModuleType = onnxruntime
    module.disable_telemetry_events()  # In case the caller imported it first.
    return module


def open_session(graph: bytes, *, threads: int | None = None) -> Any:
    """An `InferenceSession` on the CPU."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads or available_cpus()
    options.log_severity_level = _LOG_FATAL_ONLY
    # A spinning pool would take the core that gRPC, or torch, needs between runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return runtime.InferenceSession(
            graph, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # Its exceptions share no base class.
        raise GuardError(
            f"ONNX Runtime {runtime.__version__} cannot load the model ({one_line(error)}); "
            "export it again, or upgrade ONNX Runtime"
        ) from error


class OnnxGraph:
    """Runs any number of rows, even where the graph takes exactly `fixed_batch`."""

    def __init__(
        self, graph: bytes, *, fixed_batch: int | None = None, threads: int | None = None
    ) -> None:
        self._session = open_session(graph, threads=threads)
        self._input = self._session.get_inputs()[0].name
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._fixed_batch = fixed_batch

    def run(self, batch: Array) -> dict[str, Array]:
        step = self._fixed_batch or min(
            _MAX_ROWS_PER_RUN, max(1, _MAX_VALUES_PER_RUN // batch[0].size)
        )
        parts = [self._run_once(batch[i : i + step]) for i in range(0, len(batch), step)]
        columns = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        return dict(zip(self._outputs, columns, strict=True))

    def _run_once(self, batch: Array) -> list[Array]:
        rows = len(batch)
        if self._fixed_batch is not None and rows < self._fixed_batch:
            filled = np.resize(batch, (self._fixed_batch, *batch.shape[1:]))
            return [output[:rows] for output in self._run_once(filled)]
        outputs: list[Array] = self._session.run(self._outputs, {self._input: batch})
        return outputs
