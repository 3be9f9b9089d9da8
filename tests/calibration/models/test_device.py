"""`--device cuda`: on a GPU where there is one, and everywhere on a fake one."""

import threading
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx.helper import make_graph, make_node, make_tensor_value_info

from calibration.graph.to_torch.interpreter import Interpreter
from calibration.inputs.problem import load_problem
from calibration.margins.bounds.sampling import Sampling
from calibration.margins.threats.norms import NORMS
from calibration.margins.threats.threat_model import ThreatModel
from calibration.models.building import build_classifier
from calibration.models.devices import exact_on, values_per_pass
from calibration.running.local import LocalRunner
from calibration.running.tasks import Attack, Clever, Search
from guard import GuardError
from guard.backends.cpus import available_cpus
from support.device import DEVICE, PretendedDevice
from support.graphs import core_of, make_model, random_rows, relu_model, run_onnx, save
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


def test_the_fake_gpu_refuses_what_cuda_would():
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
    owners = (torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul)
    with ExitStack() as stack:
        for each in owners:
            stack.callback(setattr, each, "fp32_precision", each.fp32_precision)
            each.fp32_precision = "tf32"
        with exact_on(torch.device("cuda")):
            assert [each.fp32_precision for each in owners] == ["ieee"] * 3
        assert [each.fp32_precision for each in owners] == ["tf32"] * 3


def test_an_lstm_keeps_its_exact_gradients_where_tf32_would_round_it(tmp_path, monkeypatch):
    real = torch.lstm

    def as_cudnn(x, *rest):
        rounds = not x.is_cpu and torch.backends.cudnn.rnn.fp32_precision != "ieee"
        return real(x.half().float() if rounds else x, *rest)  # Both have ten bits.

    monkeypatch.setattr(torch, "lstm", as_cudnn)
    nodes = [
        make_node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        make_node("LSTM", ["steps", "w", "r"], ["", "last"], hidden_size=4),
        make_node("Squeeze", ["last", "first"], ["y"]),
    ]
    weights = {"w": random_rows(16, 4)[None], "r": random_rows(16, 4, seed=2)[None]}
    model = make_model(nodes, ["N", 3, 4], ["N", 4], first=[0], **weights)
    problem = load_problem(save(model, tmp_path), random_rows(8).reshape(8, 3, 4))
    with PretendedDevice():
        classifier = build_classifier(problem.imported, DEVICE)
        logits = classifier.logits(torch.tensor(problem.rows(slice(None))).to(DEVICE)).cpu()
    assert classifier.gradients == "exact"
    np.testing.assert_allclose(logits, problem.logits, atol=2e-6)


def flattening(output):
    """From [N, 3, 4] to [N, 12] by a computed shape, as torch exports it."""
    return [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Gather", ["shape", "first"], ["rows"]),
        make_node("Concat", ["rows", "rest"], ["sizes"], axis=0),
        make_node("Reshape", ["x", "sizes"], [output]),
    ]


def branch(nodes):
    return make_graph(nodes, "branch", [], [make_tensor_value_info(nodes[-1].output[0], 1, None)])


SHAPED = {
    "flattened": flattening("y"),
    "sizes-as-values": [
        *flattening("flat"),
        make_node("Shape", ["flat"], ["sizes_now"]),
        make_node("ConstantOfShape", ["sizes_now"], ["zeros"]),
        make_node("Concat", ["rows", "first"], ["both"], axis=0),
        make_node("Cast", ["both"], ["floats"], to=1),
        make_node("ReduceSum", ["floats", "first"], ["count"]),
        make_node("Sum", ["flat", "count", "zeros"], ["y"]),
    ],
    "branch-on-the-size": [
        make_node("Size", ["x"], ["size"]),
        make_node("Greater", ["size", "first"], ["any"]),
        make_node(
            "If",
            ["any"],
            ["y"],
            then_branch=branch(flattening("flat")),
            else_branch=branch([make_node("Flatten", ["x"], ["empty"])]),
        ),
    ],
}


@pytest.mark.parametrize("name", SHAPED)
def test_computed_sizes_are_not_read_back_from_a_device(name):
    model = make_model(SHAPED[name], ["N", 3, 4], ["N", 12], first=[0], rest=[-1])
    x = random_rows(5).reshape(5, 3, 4)
    # Outside the fake GPU, a tensor on that device has no values, so reading one raises.
    y = Interpreter(core_of(model), DEVICE)(torch.tensor(x).to(DEVICE))
    assert (y.shape, y.device) == ((5, 12), DEVICE)
    with PretendedDevice():
        y = Interpreter(core_of(model), DEVICE)(torch.tensor(x).to(DEVICE)).cpu()
    np.testing.assert_allclose(y, run_onnx(model, x), rtol=1e-6)


@pytest.mark.parametrize(("side", "is_large"), [(8, False), (400, True)])
def test_a_model_is_as_large_on_a_gpu_as_on_the_cpu(tmp_path, monkeypatch, side, is_large):
    nodes = [
        make_node("Conv", ["x", "w"], ["wide"]),
        make_node("ReduceMean", ["wide"], ["y"], axes=[2, 3], keepdims=0),
    ]
    model = make_model(nodes, ["N", 1, side, side], ["N", 8], w=random_rows(8, 1)[..., None, None])
    x = random_rows(4, side * side).reshape(4, 1, side, side)
    problem = load_problem(save(model, tmp_path), x)
    monkeypatch.setattr(
        "calibration.models.gradients.values_per_pass",
        lambda device: values_per_pass(device) * (1000 if device == DEVICE else 1),
    )
    with PretendedDevice():
        there = build_classifier(problem.imported, DEVICE)
    assert there.rows_per_pass > 1
    assert there.is_large == problem.classifier.is_large == is_large


@pytest.mark.skipif(available_cpus() < 2, reason="needs two cores")
def test_cores_confirm_side_by_side_and_take_turns_on_a_device(problem, monkeypatch):
    with PretendedDevice():
        classifier = build_classifier(problem.imported, DEVICE)
    task, chunks = TASKS[0], np.split(problem.rows(slice(None)), 2)
    real, turns, met, both = classifier.engine.gradient, [], set(), threading.Barrier(2, timeout=20)

    def gradient(*arguments):
        turns.append(threading.get_ident())
        return real(*arguments)

    def confirming(rows):
        """Each thread's first call after its attack waits for the other's."""
        if (thread := threading.get_ident()) in turns and thread not in met:
            met.add(thread)
            both.wait()
        return classifier.model_logits(rows)

    def on_the_device(_, x):
        with PretendedDevice():
            return task(replace(classifier, model_logits=confirming), x)

    on_the_device.needs_torch = True
    monkeypatch.setattr(classifier.engine, "gradient", gradient)
    with monkeypatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS", raising=False)
        patch.setattr(torch, "get_num_threads", lambda: 2)
        runner = LocalRunner(replace(classifier, device=torch.device("cuda")))
    results = dict(runner.map(on_the_device, chunks))
    assert len(met) == 2
    assert np.count_nonzero(np.diff(turns)) == 1
    for number, x in enumerate(chunks):
        expected = task(problem.classifier, x).figures
        np.testing.assert_allclose(results[number].figures, expected, rtol=0.02)
