"""The main job on a real model, with the README's own commands, judged by another's attack."""

import base64
import json

import numpy as np
import pytest
import tritonclient.grpc as triton

from support.docs import code_blocks, commands
from support.graphs import run_onnx
from support.measuring import images
from support.outside import RESNET, program, shared
from support.running import serving, succeed, triton_input

pytestmark = pytest.mark.slow

EPS = 2 / 255


@pytest.fixture(scope="module")
def resnet(resnet_folder):
    """That folder, and the README's `guard serve`, running in it."""
    _, serve = commands("README.md", "guard calibrate")
    assert serve[:2] == ["guard", "serve"]
    with serving(*serve[2:], cwd=resnet_folder) as server:
        yield resnet_folder, server


@pytest.fixture(scope="module")
def unseen():
    """The model's tensor for rows that calibration never saw, and their margins."""
    truth = np.load(shared("truth/resnet_2b_linf.npz"))
    assert truth["rows"].min() >= 4000
    batch = (images("cifar10", truth["rows"]) / 255 - RESNET["mean"]) / RESNET["std"]
    return np.ascontiguousarray(batch.transpose(0, 3, 1, 2), np.float32), truth["margin"]


def test_tritonclient_gets_right_flags_logits_and_counters(resnet, unseen):
    (folder, server), (batch, margin) = resnet, unseen
    assert json.loads((folder / "resnet/report.json").read_text())["rows"] == 4000
    counters = ("guard_predictions_total", "guard_brittle_predictions_total")
    before = np.array([server.metric(name, model="resnet") for name in counters])

    with triton.InferenceServerClient(server.grpc) as client:
        parts = np.split(batch, [*range(1, 500), 600, 1000])  # From one row to 5,000.
        replies = [client.infer("resnet", [triton_input("input.1", part)]) for part in parts]
    flagged, logits, risk = (
        np.concatenate([reply.as_numpy(name) for reply in replies])
        for name in ("guard_brittle", "33", "guard_risk")
    )

    brittle = margin <= EPS
    print(f"recall {flagged[brittle].mean():.2%}, false flags {flagged[~brittle].mean():.2%}")
    assert flagged[brittle].mean() >= 0.94
    assert flagged[~brittle].mean() <= 0.12
    assert risk.mean() == pytest.approx(brittle.mean(), abs=0.02)
    expected = run_onnx(shared("models/resnet_2b.onnx"), batch, row_by_row=True)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
    after = np.array([server.metric(name, model="resnet") for name in counters])
    assert (after - before).tolist() == [len(batch), flagged.sum()]


def test_grpcurl_gets_a_flagged_prediction_through_reflection(resnet, unseen):
    (_, server), (batch, margin) = resnet, unseen
    grpcurl, service = [program("grpcurl"), "-plaintext"], "inference.GRPCInferenceService"
    assert service in succeed(*grpcurl, server.grpc, "list").split()

    rows = batch[[margin.argmin(), margin.argmax()]]
    tensor = {"name": "input.1", "datatype": "FP32", "shape": rows.shape}
    request = {
        "model_name": "resnet",
        "inputs": [tensor | {"contents": {"fp32_contents": rows.ravel().tolist()}}],
        "outputs": [{"name": "guard_brittle"}],
    }
    reply = succeed(
        *grpcurl, "-d", "@", server.grpc, f"{service}/ModelInfer", input=json.dumps(request)
    )
    assert base64.b64decode(json.loads(reply)["rawOutputContents"][0]) == b"\x01\x00"


@pytest.mark.parametrize("page", ["README.md", "docs/serving.md"])
def test_the_python_examples_run(resnet, monkeypatch, capsys, page):
    folder, server = resnet
    monkeypatch.chdir(folder)
    names = {}
    for block in code_blocks(page, "python"):
        exec(block.replace("127.0.0.1:8001", server.grpc), names)
    assert "True" in capsys.readouterr().out
