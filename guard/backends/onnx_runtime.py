"""Runs an ONNX graph on batches of rows with ONNX Runtime."""

import contextlib
import copy
import math
import os
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any, Self

import numpy as np

from guard.backends import arena, cuda
from guard.backends.cpus import available_cpus
from guard.backends.devices import check_device
from guard.bundle.shared_weights import has_external_data
from guard.errors import GuardError, needs_extra, one_line
from guard.tensors import Array, filled

# Activations grow with the rows of one run, so a large batch goes through in slices.
_MAX_ROWS_PER_RUN = 256
_MAX_VALUES_PER_RUN = 1 << 20
# Waking a pool of threads costs more than it gains for so short a run, and doubles its CPU time.
_BRIEF_SECONDS = 0.0003
_SMALL_GRAPH_BYTES = 8 << 20  # A larger one is not worth a second copy, and is seldom that quick.
_TIMINGS = 4
_MOST_BYTES_TO_COPY = 256 << 20  # The largest model that a GPU holds once for each size of run.
_LOG_FATAL_ONLY = 4
_OP_TYPE_FIELD = b"\x22"  # The tag of NodeProto.op_type. Serving has no onnx package to parse with.
_TREES = (b"TreeEnsembleClassifier", b"TreeEnsembleRegressor", b"TreeEnsemble")
_ARITHMETIC = (
    *(b"Scaler", b"Normalizer", b"BatchNormalization", b"MatMul", b"Gemm"),
    *(b"Add", b"Sub", b"Mul", b"Div", b"Pow", b"Log", b"Exp", b"Sqrt"),
)
_CONVOLUTIONS = (b"Conv", b"ConvTranspose")
_CPU = "CPUExecutionProvider"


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


def open_session(
    graph: bytes, *, threads: int | None = None, device: str = "cpu", is_half: bool = False
) -> Any:
    """An `InferenceSession` on `device`. It raises where it would fall back to another.

    `is_half` says that the graph computes in float16.
    """
    runtime = import_onnxruntime()
    check_device(device)
    if has_external_data(graph):  # ONNX Runtime would read whichever file it names.
        raise GuardError("an ONNX graph looks for weights in another file; calibrate again")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads or available_cpus()
    options.log_severity_level = _LOG_FATAL_ONLY
    # A spinning pool would take the core that gRPC, or torch, needs between runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    arena.join(options)
    providers: list[object] = [_CPU]
    if device == "cuda":
        providers.insert(0, cuda.provider(runtime, is_half))
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with contextlib.redirect_stdout(sys.stderr):  # It prints what it cannot find.
            runtime.preload_dlls()
    try:
        session = runtime.InferenceSession(graph, options, providers, enable_fallback=False)
    except Exception as error:  # Its exceptions share no base class.
        if device == "cuda":
            raise cuda.unusable(f"ONNX Runtime fails on it ({one_line(error)[:300]})") from error
        raise GuardError(
            f"ONNX Runtime {runtime.__version__} cannot load the model ({one_line(error)}); "
            "export it again, or upgrade ONNX Runtime"
        ) from error
    session._model_bytes = None  # A second copy of the weights, kept only to fall back on.
    if device == "cuda" and cuda.PROVIDER not in session.get_providers():
        raise cuda.unusable("ONNX Runtime fell back to the CPU")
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


def _unchecked_run(session: Any) -> Callable[..., list[Array]]:
    """`session.run` without its checks in Python, which take an eighth of a small model's time."""
    run: Callable[..., list[Array]] = getattr(session, "_sess", session).run
    return run


class OnnxGraph:
    """An ONNX graph that runs any number of rows, even if it takes exactly `fixed_batch`.

    On a GPU a convolution keeps its plan only for the last shape that it saw. So runs are padded to
    a few sizes there, and `warm_up` gives each size a session of its own.
    """

    def __init__(
        self,
        graph: bytes,
        *,
        fixed_batch: int | None = None,
        threads: int | None = None,
        device: str = "cpu",
        is_half: bool = False,
    ) -> None:
        open_one = partial(open_session, graph, device=device, is_half=is_half)
        self.threads = threads
        self._session = open_one(threads=threads)
        self.inputs: list[str] = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._fixed_batch = fixed_batch
        self._most_rows = _MAX_ROWS_PER_RUN
        self._options = import_onnxruntime().RunOptions()  # A run takes longer to start without.
        self._on_gpu = device == "cuda"
        # By the count of rows: the session for a run of that size, where one was chosen.
        self._sessions = {fixed_batch or 1: self._session}
        # By the count of rows: a function that runs such a batch unpadded and unsliced.
        self._direct = {} if self._on_gpu else {fixed_batch or 1: _unchecked_run(self._session)}
        self._pads = self._on_gpu and any(_operator(name) in graph for name in _CONVOLUTIONS)
        if self._on_gpu:
            cuda.warn_of_cpu_operators(self._session)
            wants_more = self._pads and len(graph) <= _MOST_BYTES_TO_COPY
        else:
            wants_more = (threads or available_cpus()) > 1 and len(graph) <= _SMALL_GRAPH_BYTES
        self._open_another = partial(open_one, threads=1) if wants_more else None

    def without(self, outputs: Collection[str]) -> Self:
        """A view that shares these sessions and omits `outputs`. Call `warm_up` before this."""
        view = copy.copy(self)
        view._outputs = [name for name in self._outputs if name not in outputs]
        return view

    def warm_up(self, *batches: Array) -> None:
        """Prepare for serving, on rows like these."""
        open_another, self._open_another = self._open_another, None  # It holds the graph.
        if self._on_gpu:
            self._plan_each_size(batches, open_another)
        elif open_another is not None:
            self._keep_brief_runs_on(open_another(), batches)

    def run(self, *batches: Array) -> dict[str, Array]:
        """All outputs by name, from one batch for each of `inputs`, all with the same rows."""
        if len(batches) == 1 and (run := self._direct.get(len(batches[0]))) is not None:
            outputs = run(self._outputs, {self.inputs[0]: batches[0]}, self._options)
            return dict(zip(self._outputs, outputs))  # noqa: B905 (a keyword makes it slow)
        rows, sizes = len(batches[0]), self._sizes(batches)
        if rows <= (step := sizes[-1]):
            if not self._on_gpu and self._fixed_batch is None:
                self._direct[rows] = _unchecked_run(self._sessions.get(rows, self._session))
            return dict(zip(self._outputs, self._run_once(batches, sizes), strict=True))
        slices = ([batch[n : n + step] for batch in batches] for n in range(0, rows, step))
        parts = [self._run_once(each, sizes) for each in slices]
        return dict(zip(self._outputs, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def output(self, name: str, tensors: Mapping[str, Array]) -> Array:
        """One output, from `tensors` that hold the inputs by name."""
        feed = {}
        for each in self.inputs:  # A comprehension would be one more call.
            feed[each] = batch = tensors[each]
        if (run := self._direct.get(len(batch))) is None:
            return self.run(*feed.values())[name]
        found: Array = run([name], feed, self._options)[0]
        return found

    def _sizes(self, batches: Sequence[Array]) -> list[int]:
        """The counts of rows that a run may be padded to. The last is the most that one takes."""
        if self._fixed_batch is not None:
            return [self._fixed_batch]
        values = max([batch.size for batch in batches]) // len(batches[0])
        if self._on_gpu:
            return cuda.run_sizes(values, self._most_rows)
        return [min(self._most_rows, max(1, _MAX_VALUES_PER_RUN // values))]

    def _run_once(self, batches: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
        rows = size = len(batches[0])
        if self._pads or self._fixed_batch is not None:
            size = sizes[bisect_left(sizes, rows)]
        feed = {}
        for name, batch in zip(self.inputs, batches, strict=True):
            feed[name] = filled(batch, size)
        session = self._sessions.get(size, self._session)
        outputs: list[Array] = session.run(self._outputs, feed, self._options)
        return outputs if size == rows else [output[:rows] for output in outputs]

    def _keep_brief_runs_on(self, session: Any, batches: Sequence[Array]) -> None:
        """Time `session`, which has one thread, and give it the batches too small to need more."""
        rows, seconds = self._fixed_batch or 1, math.inf
        feed = dict(zip(self.inputs, (filled(batch, rows) for batch in batches), strict=True))
        for _ in range(_TIMINGS):
            start = time.perf_counter()
            session.run(None, feed)
            seconds = min(seconds, time.perf_counter() - start)
        most = min(self._sizes(batches)[-1], int(rows * _BRIEF_SECONDS / seconds))
        self._sessions.update(dict.fromkeys(range(rows, most + 1), session))
        self._direct.update(dict.fromkeys(range(rows, most + 1), _unchecked_run(session)))

    def _plan_each_size(
        self, batches: Sequence[Array], open_another: Callable[[], Any] | None
    ) -> None:
        """Run each size once. The largest for which the GPU has memory is the most of a run."""
        failures: tuple[type[Exception], ...] = (GuardError, *runtime_errors())
        sizes = self._sizes(batches)
        self.run(*(filled(batch, sizes[0]) for batch in batches))
        for last, size in pairwise(sizes):
            try:
                if open_another is not None:
                    self._sessions[size] = open_another()
                self.run(*(filled(batch, size) for batch in batches))
            except failures as error:
                if not cuda.is_out_of_memory(error):
                    raise
                self._sessions.pop(size, None)
                self._most_rows = last
                return
