"""`--device cuda`, against a stand-in for ONNX Runtime's GPU wheel, and a GPU if there is one."""

import numpy as np
import pytest

from guard import Guard, GuardError
from guard.backends.onnx_runtime import import_onnxruntime
from support.graphs import random_rows

runtime = import_onnxruntime()
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def pretend(monkeypatch, granted):
    asked = []
    monkeypatch.setattr(runtime, "preload_dlls", lambda: asked.append("libraries"))

    class Session(runtime.InferenceSession):
        def __init__(self, graph, options, providers, **rest):
            asked.append(providers[0])
            super().__init__(graph, options, [CPU], **rest)

        def get_providers(self):
            return granted

    monkeypatch.setattr(runtime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(runtime, "InferenceSession", Session)
    return asked


def test_the_model_and_its_gradients_ask_for_cuda_without_tf32(cascade, monkeypatch):
    asked = pretend(monkeypatch, [CUDA, CPU])
    Guard.load(cascade, device="cuda")
    gpu = ["libraries", (CUDA, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"})]
    assert asked == [*gpu, CPU, *gpu]


def test_operators_that_stay_on_the_cpu_are_named(linear, monkeypatch, caplog):
    pretend(monkeypatch, [CUDA, CPU])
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
