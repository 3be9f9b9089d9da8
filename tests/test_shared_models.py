"""Each real model keeps its accuracy, gets confirmed examples, calibrates and is served."""

import numpy as np
import onnx
import pytest
import torch
from sklearn.datasets import load_digits, load_iris

import calibration
from calibration.inputs.problem import load_problem
from guard import Client
from guard.backends.onnx_runtime import import_onnxruntime
from support.graphs import run_onnx
from support.measuring import attack
from support.outside import RESNET, shared
from support.running import serving

pytestmark = pytest.mark.slow

IMAGENET_MEAN, RAW = (0.485, 0.456, 0.406), {"std": 1 / 255}
MODELS = {
    "resnet_2b": ("cifar10", RESNET, 69.25),
    "resnet_4b": ("cifar10", RESNET, 77.20),
    "cifar_base_kw": ("cifar10", {"mean": IMAGENET_MEAN, "std": 0.225}, 58.53),
    "cifar10_vit_pgd_2_3_16": ("cifar10", RESNET | {"std": (0.2023, 0.1994, 0.2010)}, 59.78),
    "cifar10_resnet20_standard": (
        *("cifar10", {"mean": IMAGENET_MEAN, "std": (0.229, 0.224, 0.225)}, 91.73),
    ),
    "cifar10_small": ("cifar10", {}, 63.14),
    "mnist_lenet5_pgd_eps0.3": ("mnist", {}, 98.64),
    "mnist_wk17a_eps0.1": ("mnist", {}, 98.11),
    "mnist_relu_9_200": ("mnist", {}, 94.95),
    "mnist_keras_10x2": ("mnist", {}, 94.09),
    "mnist-12-int8": ("mnist", RAW, 98.92),  # ONNX Runtime itself gives 98.91 on some CPUs.
    "gtsrb_bnn_30x30": ("gtsrb", RAW, 81.85),
    "sklearn_rf_iris": (load_iris().data, {}, None),
    "sklearn_logreg_iris": (load_iris().data[:, :2], {}, None),
    "digits_mlp": (load_digits().data / 16, {"bounds": (0, 1)}, None),
}


def classes_by_onnx_runtime(path, batch):
    session = import_onnxruntime().InferenceSession(path)
    name = session.get_inputs()[0].name
    first = np.concatenate([session.run(None, {name: row[None]})[0] for row in batch])
    return first if first.ndim == 1 else first.argmax(1)


def test_none_is_left_out():
    assert {path.stem for path in shared("models").iterdir()} == MODELS.keys()


@pytest.mark.parametrize("name", [name for name, (*_, accuracy) in MODELS.items() if accuracy])
def test_accuracy_is_reproduced_in_batches(name):
    data, options, accuracy = MODELS[name]
    model = shared(f"models/{name}.onnx")
    problem = load_problem(model, shared(f"data/{data}_test.npz"), **options)
    assert 100 * problem.accuracy == pytest.approx(accuracy, abs=0.015)
    assert (problem.model.spec.fixed_batch, problem.warnings) == (None, ())
    if name not in ("mnist-12-int8", "gtsrb_bnn_30x30"):  # These have a stand-in, and no copy.
        expected = run_onnx(model, problem.preprocessing.prepare(problem.dataset.x[:9]), True)
        ours = problem.classifier.logits(torch.tensor(problem.rows(slice(9))))
        np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_margins_then_a_bundle_then_a_server(name, tmp_path, monkeypatch):
    # For time. These cross-checks have tests of their own.
    monkeypatch.setattr("calibration.workflows.examine.CLEVER_ROWS", 1)
    monkeypatch.setattr("calibration.workflows.examine.EVASION_ROWS", {False: 2, True: 2})
    monkeypatch.setattr("calibration.margins.attacks.square.MAX_ROUNDS", 1)
    (data, options, _), model = MODELS[name], shared(f"models/{name}.onnx")
    x = (
        np.load(shared(f"data/{data}_test.npz"))["x"][:40]
        if isinstance(data, str)
        else data[:150:3]
    )
    options = options | {"effort": "fast"}
    found = attack(model, x, **options)
    confirmed = np.isfinite(found["margin"])
    assert confirmed.mean() >= 0.95

    few = {"recall": 0.8, "confidence": 0.8, "report_examples": 1, "out": tmp_path / "m"}
    calibration.calibrate(model, x, eps=np.nanmedian(found["margin"]), **few, **options)
    with serving(tmp_path / "m") as server, Client(server.grpc) as client:
        clean, attacked = client.prepare(x), client.prepare(found["example"][confirmed])
        verdicts = client.predict(clean)
    assert list(verdicts.outputs) == [output.name for output in onnx.load(model).graph.output]
    assert verdicts.prediction.tolist() == classes_by_onnx_runtime(model, clean).tolist()
    assert np.all(classes_by_onnx_runtime(model, attacked) != verdicts.prediction[confirmed])
    assert verdicts.brittle[found["margin"] <= np.nanmedian(found["margin"])].mean() >= 0.8
