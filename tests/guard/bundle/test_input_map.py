"""Models with several inputs, or with text among their outputs, keep their contract."""

import grpc
import numpy as np
import onnx
import pandas as pd
import pytest
import tritonclient.grpc as triton
from onnx.helper import make_node, make_tensor_value_info
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tritonclient.utils import InferenceServerException

import calibration
from guard import Client, Guard, GuardError
from support.graphs import make_model, random_linear, random_rows, save
from support.running import serving, triton_input
from support.wire import MockUpstream

pytestmark = pytest.mark.slow

WEIGHT, BIAS = random_linear(3)


def test_a_pipeline_with_an_input_for_each_column_and_named_classes(tmp_path):
    frame = pd.DataFrame(random_rows(300, 3), columns=["a (cm)", "b", "c"])
    labels = np.array(["größer", "", "z"])[frame.to_numpy().argmax(1)]
    scaler = make_column_transformer((StandardScaler(), [0, 1, 2]))
    pipeline = make_pipeline(scaler, LogisticRegression()).fit(frame, labels)
    model, bundle = save(to_onnx(pipeline, frame[:1]), tmp_path), tmp_path / "m"
    result = calibration.calibrate(model, (frame.iloc[:, ::-1], labels), eps=0.2, out=bundle)
    assert result.report.accuracy == pipeline.score(frame, labels)

    some, guard = frame[:20], Guard.load(bundle)
    expected = guard.predict(guard.prepare(some[["b", "c", "a (cm)"]]))
    assert expected.outputs["output_label"].tolist() == pipeline.predict(some).tolist()
    with serving(bundle) as server, triton.InferenceServerClient(server.grpc) as theirs:
        names = [tensor.name for tensor in theirs.get_model_metadata("m").inputs]
        assert names == [tensor.name for tensor in onnx.load(model).graph.input]
        inputs = [triton_input(n, some.to_numpy()[:, [i]]) for i, n in enumerate(names)]
        reply = theirs.infer("m", inputs[::-1])
        with Client(server.grpc) as ours:
            own = ours.predict(ours.prepare(some))
        with pytest.raises(InferenceServerException, match="expected the input 'c'"):
            theirs.infer("m", inputs[:2])
    texts = [text.decode() for text in reply.as_numpy("output_label")]
    assert texts == own.outputs["output_label"].tolist() == pipeline.predict(some).tolist()
    probabilities = reply.as_numpy("output_probability")
    np.testing.assert_allclose(probabilities, pipeline.predict_proba(some), atol=1e-5)
    assert reply.as_numpy("guard_brittle").tolist() == expected.brittle.tolist()


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """The bundle of `(x * mask) @ WEIGHT`, which also has an input that it ignores."""
    folder = tmp_path_factory.mktemp("masked")
    nodes = [make_node("Mul", ["x", "mask"], ["h"]), make_node("MatMul", ["h", "w"], ["y"])]
    model = make_model(nodes, ["N", 12], ["N", 3], w=WEIGHT)
    model.graph.input.extend(
        [make_tensor_value_info("mask", 1, ["N", 12]), make_tensor_value_info("tag", 7, [1])]
    )
    path, x = save(model, folder), random_rows(300)
    with pytest.raises(GuardError, match=r"\['x', 'mask', 'tag'\].*--input"):
        calibration.calibrate(path, x, eps=0.1)
    calibration.calibrate(path, x, eps=0.1, input="x", hold={"mask": 1}, out=folder / "m")
    return folder / "m"


def ask(server, x, mask):
    inputs = {"x": x, "mask": np.full_like(x, mask), "tag": np.array([7])}
    with triton.InferenceServerClient(server.grpc) as client:
        return client.infer("m", [triton_input(*pair) for pair in inputs.items()])


def test_a_server_answers_only_for_the_held_value(masked):
    x = random_rows(5)
    with serving(masked) as server:
        np.testing.assert_allclose(ask(server, x, 1).as_numpy("y"), x @ WEIGHT, atol=1e-5)
        with pytest.raises(InferenceServerException, match="'mask': expected 1, as in calibration"):
            ask(server, x, 0.5)


def test_a_sidecar_probes_with_the_held_value_and_flags_any_other(masked):
    x, upstream = random_rows(50), MockUpstream(lambda x: np.float32(x @ WEIGHT))

    def needs_all(request, context):
        if [tensor.name for tensor in request.inputs] != ["x", "mask", "tag"]:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "an input is missing")

    upstream.before_reply = needs_all
    with upstream.listening(), serving(masked, "--upstream", upstream.address) as sidecar:
        assert 0 < ask(sidecar, x, 1).as_numpy("guard_brittle").sum() < 50
        assert ask(sidecar, x, 0.5).as_numpy("guard_brittle").all()
        assert sidecar.metric("guard_uncovered_predictions_total", reason="held_input") == 50
