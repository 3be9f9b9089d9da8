"""`--device cuda`, against a stand-in for ONNX Runtime's GPU wheel, and a GPU if there is one."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from onnx.helper import make_node

from guard import Guard, GuardError
from guard.backends.onnx_runtime import OnnxGraph, import_onnxruntime
from guard.bundle.folder import PROBES, Bundle, read_bundle
from guard.predictor import Predictor
from support.bundles import save_bundle
from support.graphs import make_model, random_rows

runtime = import_onnxruntime()
errors = runtime.capi.onnxruntime_pybind11_state
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@dataclass
class Gpu:
    """What the stand-in was asked to do."""

    asked: list = field(default_factory=list)
    runs: list = field(default_factory=list)  # The rows of each.
    plans: int = 0  # Runs whose shapes were not their session's last.
    tensors: set = field(default_factory=set)  # The names of all that went up or down.


def pretend(monkeypatch, granted=(CUDA, CPU), before_run=lambda rows: None):
    gpu = Gpu()

    class Session(runtime.InferenceSession):
        def __init__(self, graph, options, providers, **rest):
            gpu.asked.append(providers[0])
            self.on_gpu, self.last_rows = providers[0] != CPU, None
            super().__init__(graph, options, [CPU], **rest)

        def get_providers(self):
            return granted

        def run(self, names, feed, options=None):
            if self.on_gpu:
                rows = len(next(iter(feed.values())))
                before_run(rows)
                gpu.runs.append(rows)
                gpu.plans += rows != self.last_rows
                gpu.tensors |= {*feed, *(names or ())}
                self.last_rows = rows
            return super().run(names, feed, options)

    monkeypatch.setattr(runtime, "preload_dlls", lambda: gpu.asked.append("libraries"))
    monkeypatch.setattr(runtime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(runtime, "InferenceSession", Session)
    return gpu


def channel_sums(side):
    """A warmed-up convolution on the GPU, and 300 rows for it, or 16 large ones."""
    node, shape = make_node("Conv", ["x", "w"], ["y"]), (3, side, side)
    model = make_model([node], ["N", *shape], None, w=np.ones((1, 3, 1, 1)))
    rows = np.random.default_rng(0).integers(9, size=(300 if side < 9 else 16, *shape))
    graph = OnnxGraph(model.SerializeToString(), device="cuda")
    graph.warm_up(np.float32(rows[:2]))
    return graph, np.float32(rows)


def test_16_rows_of_imagenet_take_one_run(monkeypatch):
    gpu = pretend(monkeypatch)
    graph, rows = channel_sums(224)
    assert gpu.runs == [1, 4, 16, 32]
    graph.run(rows)
    assert gpu.runs[4:] == [16]


def test_no_size_of_batch_plans_a_convolution_again(monkeypatch):
    gpu = pretend(monkeypatch)
    graph, rows = channel_sums(2)
    planned = gpu.plans
    for count in np.random.default_rng(0).permutation(300) + 1:
        assert np.array_equal(graph.run(rows[:count])["y"][:, 0], rows[:count].sum(axis=1))
    assert gpu.plans == planned == 5


def test_a_model_without_convolutions_is_not_padded(cascade, monkeypatch):
    gpu = pretend(monkeypatch)
    predictor = Predictor(read_bundle(cascade), "cuda")
    predictor.logits(random_rows(37))
    assert gpu.runs[-1] == 37


def test_runs_stay_within_the_memory_of_the_gpu(monkeypatch):
    def allocate(rows):
        if rows > 20:
            raise errors.RuntimeException("Failed to allocate memory for requested buffer")

    gpu = pretend(monkeypatch, before_run=allocate)
    graph, rows = channel_sums(2)
    assert np.array_equal(graph.run(rows[:35])["y"][:, 0], rows[:35].sum(axis=1))
    assert gpu.runs[-3:] == [16, 16, 4]


def test_a_float16_model_keeps_its_tensor_cores(cascade, monkeypatch, tmp_path):
    bundle = read_bundle(cascade)
    save_bundle(bundle, tmp_path / "half", {**bundle.arrays(PROBES), "half_inside": True})
    gpu = pretend(monkeypatch)
    Guard.load(tmp_path / "half", device="cuda")
    model, gradients = (each[1] for each in gpu.asked if each[0] == CUDA)
    assert (model["use_tf32"], gradients["use_tf32"]) == ("1", "0")


def test_no_activations_travel_between_the_gpu_and_the_host(cascade, monkeypatch):
    bundle, rows = read_bundle(cascade), random_rows(200)
    here, gpu = Predictor(bundle), pretend(monkeypatch)
    there = Predictor(bundle, "cuda")
    gpu.tensors.clear()
    np.testing.assert_allclose(there.predict(rows).margin, here.predict(rows).margin, rtol=1e-4)
    assert bundle.manifest.activations
    assert gpu.tensors == {"x", "y", "guard_features", "input", "logits", "rival", "margin"}


def test_a_missing_cudnn_is_laid_to_the_gpu_and_a_damaged_bundle_is_not(cascade, monkeypatch):
    def convolve(_):
        raise errors.NotImplemented("cuDNN is unavailable: dlopen failed for libcudnn.so")

    pretend(monkeypatch, before_run=convolve)
    bundle = read_bundle(cascade)
    with pytest.raises(GuardError, match=r"fails on the GPU.*libcudnn.*--device cpu") as raised:
        Predictor(bundle, "cuda")
    assert "manifest" not in str(raised.value)
    model = replace(bundle.manifest.model, logits_tensor="no such tensor")
    damaged = Bundle(replace(bundle.manifest, model=model), {**bundle.files})
    with pytest.raises(GuardError, match=r"restore its manifest\.json"):
        Predictor(damaged, "cuda")


def test_the_model_and_its_gradients_ask_for_cuda_without_tf32(cascade, monkeypatch):
    asked = pretend(monkeypatch).asked
    Guard.load(cascade, device="cuda")
    gpu = ["libraries", (CUDA, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"})]
    assert asked == [*gpu, CPU, *gpu]


def test_operators_that_stay_on_the_cpu_are_named(linear, monkeypatch, caplog):
    pretend(monkeypatch)
    Guard.load(linear.bundle, device="cuda")
    assert "runs these operators on the CPU: Gemm" in caplog.text


def test_the_silent_fallback_is_an_error(linear, monkeypatch):
    pretend(monkeypatch, [CPU])
    with pytest.raises(GuardError, match=r"fell back to the CPU.*--device cpu"):
        Guard.load(linear.bundle, device="cuda")


@pytest.mark.skipif(CUDA not in runtime.get_available_providers(), reason="needs onnxruntime-gpu")
def test_a_gpu_gives_the_cpus_verdicts(cascade):
    here, there = (Guard.load(cascade, device=d).predict(random_rows(300)) for d in ("cpu", "cuda"))
    np.testing.assert_allclose(there.margin, here.margin, rtol=1e-3, atol=1e-5)
