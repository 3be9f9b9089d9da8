"""`--device cuda`: on a GPU where there is one, and everywhere on a stand-in."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from onnx.helper import make_node

from calibration.inputs.problem import load_problem
from calibration.margins.bounds.clever import Sampling
from calibration.margins.threats.norms import NORMS
from calibration.margins.threats.threat_model import ThreatModel
from calibration.models.building import build_classifier
from calibration.models.devices import exact_on, values_per_pass
from calibration.running.tasks import Attack, Clever, Search
from guard import GuardError
from support.device import DEVICE, PretendedDevice
from support.graphs import make_model, random_rows, relu_model, save
from support.measuring import images
from support.outside import shared

pytestmark = pytest.mark.slow

TASKS = [
    *(Attack(ThreatModel(norm), "standard", 0, examples=True) for norm in NORMS),
    Attack(ThreatModel("linf"), "thorough", 0, examples=False),
    Search(Attack(ThreatModel("l2"), "fast", 0, examples=True), random_rows(8)),
    Clever(ThreatModel("l2"), Sampling(None, 5, 40, 0)),
]
DEVICES = [DEVICE, *([torch.device("cuda")] if torch.cuda.is_available() else [])]


@pytest.fixture
def problem(tmp_path):
    return load_problem(save(relu_model((12, 32, 12)), tmp_path), random_rows(4), bounds=(-4, 4))


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("task", TASKS, ids=lambda task: type(task).__name__)
def test_a_device_gives_the_cpus_margins(problem, task, device):
    x = problem.rows(slice(None))
    with PretendedDevice() if device == DEVICE else nullcontext():
        there = task(build_classifier(problem.imported, device), x).figures[:, 0]
    np.testing.assert_allclose(there, task(problem.classifier, x).figures[:, 0], rtol=0.02)


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_a_row_without_a_gradient_is_searched_on_a_device(tmp_path, device):
    nodes = [make_node("Relu", ["x"], ["z"]), make_node("Sub", ["z", "one"], ["y"])]
    x = np.float32([[-1], [3]])
    flat = load_problem(save(make_model(nodes, ["N", 1], ["N", 1], one=1.0), tmp_path), x)
    task = Search(Attack(ThreatModel("linf"), "fast", 0, examples=False), x)
    with PretendedDevice() if device == DEVICE else nullcontext():
        figures = task(build_classifier(flat.imported, device), x[:1]).figures
    np.testing.assert_allclose(figures, [[2, 1]], rtol=0.01)


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("name", ["cifar10_vit_pgd_2_3_16", "cifar10_resnet20_standard"])
def test_graphs_that_make_tensors_of_their_own_run_on_a_device(name, device):
    problem = load_problem(shared(f"models/{name}.onnx"), images("cifar10", slice(3)))
    x, weights = torch.tensor(problem.rows(slice(None))), torch.eye(3, 10)
    with PretendedDevice() if device == DEVICE else nullcontext():
        classifier = build_classifier(problem.imported, device)
        there = classifier.gradient(x.to(device), weights.to(device))[1].cpu()
    here = problem.classifier.gradient(x, weights)[1]
    assert (there - here).norm() < 0.01 * here.norm()


def test_the_stand_in_refuses_what_cuda_would():
    with PretendedDevice(), pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2).to(DEVICE) + torch.ones(2)


def test_passes_grow_with_the_gpus_memory(monkeypatch):
    sizes = []
    for total in (8 << 30, 80 << 30):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, total=total: (1, total))
        sizes.append(values_per_pass(torch.device("cuda")))
    assert sizes[1] == 10 * sizes[0]
    assert 4 * sizes[0] < 8 << 30


@pytest.mark.parametrize("room", [3, 0])
def test_a_pass_that_runs_out_of_memory_is_halved(problem, monkeypatch, room):
    classifier, x = problem.classifier, torch.tensor(problem.rows(slice(None)))
    real = classifier.engine.logits

    def cramped(rows):
        if len(rows) > room:
            raise torch.OutOfMemoryError
        return real(rows)

    monkeypatch.setattr(classifier.engine, "logits", cramped)
    with nullcontext() if room else pytest.raises(GuardError, match="--device cpu"):
        np.testing.assert_allclose(classifier.logits(x), problem.logits, atol=1e-5)


def test_tf32_is_off_for_a_gpu_and_a_callers_own_setting_comes_back():
    owners = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    before, owners[1].fp32_precision = owners[1].fp32_precision, "tf32"
    try:
        with exact_on(torch.device("cuda")):
            assert [each.fp32_precision for each in owners] == ["ieee", "ieee"]
        assert [each.fp32_precision for each in owners] == ["tf32", "tf32"]
    finally:
        owners[1].fp32_precision = before
