"""A graph on rows, run in this process by ONNX Runtime."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from guard.backends.cpus import available_cpus
from guard.backends.devices import check_device
from guard.errors import GuardError, needs_extra, one_line
from guard.tensors import Array

log = logging.getLogger(__name__)

# Activations grow with the rows of one run, so a large batch goes through in slices.
_MAX_ROWS_PER_RUN = 256
_MAX_VALUES_PER_RUN = 1 << 20
# Waking a pool of threads costs more than it gains for so short a run, and doubles its CPU time.
_BRIEF_SECONDS = 0.0003
_SMALL_GRAPH_BYTES = 8 << 20  # A larger one is not worth a second copy, and is seldom that quick.
_TIMINGS = 4
_LOG_FATAL_ONLY = 4
_OP_TYPE_FIELD = b"\x22"  # The tag of NodeProto.op_type. Serving has no onnx package to parse with.
_TREES = (b"TreeEnsembleClassifier", b"TreeEnsembleRegressor", b"TreeEnsemble")
_ARITHMETIC = (
    *(b"Scaler", b"Normalizer", b"BatchNormalization", b"MatMul", b"Gemm"),
    *(b"Add", b"Sub", b"Mul", b"Div", b"Pow", b"Log", b"Exp", b"Sqrt"),
)
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def import_onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, at import.
    with needs_extra("cpu"):
        import onnxruntime

    module: ModuleType = onnxruntime
    module.disable_telemetry_events()  # In case the caller imported it first.
    return module


def runtime_errors() -> tuple[type[Exception], ...]:
    """ONNX Runtime's exceptions, which share no base class but `Exception`."""
    defined = vars(import_onnxruntime().capi.onnxruntime_pybind11_state).values()
    own = (each for each in defined if isinstance(each, type) and issubclass(each, Exception))
    return RuntimeError, *own


def open_session(graph: bytes, *, threads: int | None = None, device: str = "cpu") -> Any:
    """An `InferenceSession` on that device, and never on another in silence."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads or available_cpus()
    options.log_severity_level = _LOG_FATAL_ONLY
    # A spinning pool would take the core that gRPC, or torch, needs between runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = _providers(runtime, device)
    if device == "cuda":
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with contextlib.redirect_stdout(sys.stderr):  # It prints what it cannot find.
            runtime.preload_dlls()
    try:
        session = runtime.InferenceSession(graph, options, providers, enable_fallback=False)
    except Exception as error:  # Its exceptions share no base class.
        if device == "cuda":
            raise _no_gpu(f"ONNX Runtime fails on it ({one_line(error)[:300]})") from error
        raise GuardError(
            f"ONNX Runtime {runtime.__version__} cannot load the model ({one_line(error)}); "
            "export it again, or upgrade ONNX Runtime"
        ) from error
    session._model_bytes = None  # A second copy of the weights, kept only to fall back on.
    if device == "cuda":
        _check_placement(session)
    return session


def takes_missing_values(graph: bytes) -> bool:
    """Whether the model has an operator that gives NaN a meaning.

    Running it cannot tell: a Relu may turn NaN into 0, and so give a finite answer that is void.
    """
    return has_trees(graph) or any(_operator(name) in graph for name in (b"Imputer", b"IsNaN"))


def has_trees(graph: bytes) -> bool:
    return any(_operator(name) in graph for name in _TREES)


def computes_before_trees(graph: bytes) -> bool:
    """Whether the model has trees that may split on rounded results, such as a scaler's."""
    last_trees = max(graph.rfind(_operator(name)) for name in _TREES)  # Nodes are sorted.
    return any(graph.find(_operator(name), 0, max(last_trees, 0)) >= 0 for name in _ARITHMETIC)


def _operator(name: bytes) -> bytes:
    return _OP_TYPE_FIELD + bytes([len(name)]) + name


def _providers(runtime: ModuleType, device: str) -> list[object]:
    check_device(device)
    if device == "cpu":
        return [_CPU]
    if _CUDA not in runtime.get_available_providers():
        raise GuardError(
            "--device is cuda, but this ONNX Runtime has no CUDA; uninstall onnxruntime and run "
            "pip install 'margin-guard[gpu]', or give --device cpu"
        )
    # TF32 is on by default, and would move the logits that the threshold was set on.
    # The default search times every convolution algorithm again for each new batch size.
    return [(_CUDA, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}), _CPU]


def _check_placement(session: Any) -> None:
    if _CUDA not in session.get_providers():
        raise _no_gpu("ONNX Runtime fell back to the CPU")
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == _CPU]
    if operators := sorted({node.op_type for part in parts for node in part.get_nodes()}):
        log.warning("ONNX Runtime runs these operators on the CPU: %s", ", ".join(operators))


def _no_gpu(cause: str) -> GuardError:
    return GuardError(
        f"--device is cuda, but {cause}; check for an NVIDIA GPU, its driver, and the CUDA and "
        "cuDNN that onnxruntime-gpu needs, or give --device cpu"
    )


class OnnxGraph:
    """Runs any number of rows, even where the graph takes exactly `fixed_batch`."""

    def __init__(
        self,
        graph: bytes,
        *,
        fixed_batch: int | None = None,
        threads: int | None = None,
        device: str = "cpu",
    ) -> None:
        self._session = open_session(graph, threads=threads, device=device)
        self.inputs: list[str] = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._fixed_batch = fixed_batch
        self._options = import_onnxruntime().RunOptions()  # A run takes longer to start without.
        # By the count of rows: the session that takes such a batch as it is, in one run.
        self._direct = {fixed_batch or 1: self._session}
        has_pool = device == "cpu" and (threads or available_cpus()) > 1
        self._small_graph = graph if has_pool and len(graph) <= _SMALL_GRAPH_BYTES else None

    def warm_up(self, *batches: Array) -> None:
        """Prepare for serving, on rows like these. Brief runs then stay on the caller's thread."""
        graph, self._small_graph = self._small_graph, None
        if graph is None:
            return
        rows, session = self._fixed_batch or 1, open_session(graph, threads=1)
        feed = dict(zip(self.inputs, (_filled(batch, rows) for batch in batches), strict=True))
        seconds = min(_seconds(session, feed) for _ in range(_TIMINGS))
        count = int(_BRIEF_SECONDS / max(seconds, _BRIEF_SECONDS / _MAX_ROWS_PER_RUN))
        counts = range(rows, rows + (min(count, 1) if self._fixed_batch else count))
        self._direct |= dict.fromkeys(counts, session)

    def run(self, *batches: Array) -> dict[str, Array]:
        """One batch for each of `inputs`, all with the same number of rows."""
        if len(batches) == 1 and (session := self._direct.get(len(batches[0]))) is not None:
            outputs = session.run(self._outputs, {self.inputs[0]: batches[0]}, self._options)
            return dict(zip(self._outputs, outputs))  # noqa: B905 (a keyword makes it slow)
        rows, values = len(batches[0]), max([batch.size for batch in batches])
        step = self._fixed_batch or min(
            _MAX_ROWS_PER_RUN, max(1, _MAX_VALUES_PER_RUN * rows // values)
        )
        if rows <= step:
            return dict(zip(self._outputs, self._run_once(batches), strict=True))
        parts = [self._run_once([b[i : i + step] for b in batches]) for i in range(0, rows, step)]
        return dict(zip(self._outputs, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def output(self, name: str, tensors: Mapping[str, Array]) -> Array:
        """One output, from `tensors` that hold the inputs by name."""
        feed = {}
        for each in self.inputs:  # A comprehension would be one more call.
            feed[each] = batch = tensors[each]
        if (session := self._direct.get(len(batch))) is None:
            return self.run(*feed.values())[name]
        found: Array = session.run([name], feed, self._options)[0]
        return found

    def _run_once(self, batches: Sequence[Array]) -> list[Array]:
        rows, size = len(batches[0]), self._fixed_batch
        if size is not None and rows < size:
            filled = [_filled(batch, size) for batch in batches]
            return [output[:rows] for output in self._run_once(filled)]
        feed = dict(zip(self.inputs, batches, strict=True))
        session = self._direct.get(rows, self._session)
        outputs: list[Array] = session.run(self._outputs, feed, self._options)
        return outputs


def _filled(batch: Array, rows: int) -> Array:
    """That many rows, by repeating the batch's own."""
    return np.resize(batch, (rows, *batch.shape[1:]))


def _seconds(session: Any, feed: dict[str, Array]) -> float:
    start = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - start
