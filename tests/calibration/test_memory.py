"""A lack of memory, or a GPU that fails, stops the run. No weaker method takes over."""

import numpy as np
import pytest
import torch
from onnx.helper import make_node

import calibration
from calibration.graph.to_backward.graph import Differentiator
from calibration.inputs.problem import load_problem
from calibration.models.building import build_classifier
from calibration.models.engines import TorchEngine
from calibration.running import tasks
from guard import GuardError
from guard.backends.onnx_runtime import OnnxGraph
from support.bundles import PLAIN
from support.device import DEVICE, PretendedDevice
from support.graphs import make_model, random_rows, relu_model, save

pytestmark = pytest.mark.slow

TOO_MANY = 1 << 58  # More bytes than any address space has, so nothing is ever taken.


def in_numpy(*_):
    np.empty(TOO_MANY, np.uint8)


def in_torch(*_):
    torch.empty(TOO_MANY, dtype=torch.uint8)


def in_onnx_runtime(*_):
    nodes = [make_node("Cast", ["x"], ["shape"], to=7), make_node("Expand", ["x", "shape"], ["y"])]
    OnnxGraph(make_model(nodes, [1], None).SerializeToString()).run(np.float32([TOO_MANY]))


def on_a_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(relu_model((12, 8, 3)), tmp_path_factory.mktemp("memory"))


@pytest.mark.parametrize(
    ("owner", "step", "failure", "words"),
    [
        (TorchEngine, "gradient", on_a_gpu, "GPU ran out of memory.*--device cpu"),
        (TorchEngine, "gradient", in_torch, "machine ran out of memory"),
        (TorchEngine, "gradient", in_numpy, "machine ran out of memory"),
        (Differentiator, "gradient", in_onnx_runtime, "machine ran out of memory"),
        (tasks.Attack, "__call__", in_torch, "machine ran out of memory"),
    ],
)
def test_a_lack_of_memory_stops_a_calibration(model, monkeypatch, owner, step, failure, words):
    monkeypatch.setattr(owner, step, failure)
    with pytest.raises(GuardError, match=words):
        calibration.calibrate(model, random_rows(300), eps=0.2, effort="fast", **PLAIN)


def test_a_gpu_that_cannot_take_the_gradients_gets_no_weaker_attack(model, monkeypatch):
    imported, real = load_problem(model, random_rows(4)).imported, TorchEngine.gradient

    def only_on_the_cpu(self, x, *rest):
        if x.device == DEVICE:
            raise RuntimeError("no kernel image is available for execution on the device")
        return real(self, x, *rest)

    monkeypatch.setattr(TorchEngine, "gradient", only_on_the_cpu)
    with PretendedDevice(), pytest.raises(GuardError, match=r"fail on the GPU.*--device cpu"):
        build_classifier(imported, DEVICE)
