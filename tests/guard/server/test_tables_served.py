"""A table's own columns and its decision rule, over gRPC and REST, embedded and in a sidecar."""

import json
import shutil

import numpy as np
import pytest
import tritonclient.grpc as triton
from hypothesis import given
from hypothesis import strategies as st

import calibration
from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from exact_table import feed, open_model
from guard import Client, Guard
from guard.bundle.columns import UNKNOWN_TEXT
from guard.bundle.decision import EXEMPT
from guard.bundle.folder import read_bundle
from guard.bundle.input_map import InputMap
from guard.rows.schema import Schema
from guard.tensors import DATATYPES, TensorSpec
from support.graphs import linear_model, random_linear, random_rows, save
from support.outside import ROOT
from support.rest import REST, outputs_of, send
from support.running import eventually, serving, triton_input
from support.tables import applicants, scorecard
from support.wire import MockUpstream

pytestmark = pytest.mark.slow

FIXTURES = ROOT / "tests/fixtures"
FRAME = applicants(60, seed=4)
FRAME.loc[:2, "home"] = ["boat", "étage", None]
SESSION = open_model(scorecard())
COLUMNS = feed(SESSION, FRAME)
SHARES = SESSION.run(None, COLUMNS)[0]


@pytest.fixture(scope="module", params=["embedded", "sidecar"])
def served(request, scorecard_bundle):
    with serving(scorecard_bundle, *REST) as server:
        if request.param == "embedded":
            yield server
            return
        with serving(scorecard_bundle, *REST, "--upstream", server.grpc) as sidecar:
            yield sidecar


def check(shares, prediction, margin, brittle):
    np.testing.assert_allclose(shares, SHARES, rtol=1e-6)
    denied = SHARES[:, 0] > 0.2
    assert list(prediction) == denied.tolist()
    assert (np.float32(margin) == EXEMPT)[1:].tolist() == (~denied)[1:].tolist()
    assert (margin[0], brittle[0]) == (0, True)
    assert 0 < np.sum(brittle[1:]) == np.sum(np.array(brittle)[1:][denied[1:]]) < denied.sum()


def test_clients_send_their_own_columns(served, guard, tmp_path):
    names = ("p", "guard_prediction", "guard_margin", "guard_brittle")
    with triton.InferenceServerClient(served.grpc) as client:
        described = {t.name: t.datatype for t in client.get_model_metadata("scorecard").inputs}
        assert described == {name: DATATYPES[array.dtype] for name, array in COLUMNS.items()}
        reply = client.infer("scorecard", [triton_input(*column) for column in COLUMNS.items()])
    check(*map(reply.as_numpy, names))

    rows = json.loads(FRAME.to_json(orient="records", double_precision=15))
    _, reply = send(served.http, "/v1/models/scorecard:predict", {"instances": rows})
    check(reply["predictions"], *map(reply.get, names[1:]))
    inputs = [
        {"name": name, "datatype": kind, "shape": [60, 1], "data": [row[name] for row in rows]}
        for name, kind in described.items()
    ]
    _, reply = send(served.http, "/v2/models/scorecard/infer", {"inputs": inputs})
    check(*map(outputs_of(reply).get, names))

    with Client(served.grpc) as client:
        verdicts = client.predict(client.prepare(FRAME))
    check(verdicts.outputs["p"], verdicts.prediction, verdicts.margin, verdicts.brittle)

    denied = SHARES[:, 0] > 0.2
    assert served.metric("guard_uncovered_predictions_total", reason="unknown_category") == 4
    assert served.metric("guard_margin_eps_count") == served.metric("guard_predictions_total")
    assert served.metric("guard_margin_eps_sum") < 1e6
    assert served.metric("guard_calibration_margin_eps_count") == served.metric(
        "guard_calibration_rows"
    )
    assert (
        served.metric("guard_class_predictions_total", **{"class": "<b>deny"}) == 4 * denied.sum()
    )
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    answer = json.loads(guard("predict", served.grpc, tmp_path / "rows.csv", "--json")[1])
    assert answer["class"] == np.where(denied, "<b>deny", "grant").tolist()


def test_a_sidecar_decides_on_each_label(tmp_path):
    weight, bias = random_linear(3)
    model, x = save(linear_model(weight, bias, "Sigmoid"), tmp_path), random_rows(200)
    calibration.calibrate(model, x, eps=0.1, multi_label=True, cutoff=0.3, out=tmp_path / "m")
    upstream = MockUpstream(lambda x: np.float32(1 / (1 + np.exp(-x @ weight - bias))))
    flags = ["--review-log", log := tmp_path / "review.jsonl", "--upstream"]
    with (
        upstream.listening(),
        serving(tmp_path / "m", *flags, upstream.address) as sidecar,
        Client(sidecar.grpc, "m") as client,
    ):
        verdicts = client.predict(x)
        labels = upstream.scores(x) > 0.3
        assert verdicts.prediction.tolist() == labels.tolist()
        assert verdicts.brittle.tolist() == Guard.load(tmp_path / "m").predict(x).brittle.tolist()
        assert (
            sidecar.metric("guard_class_predictions_total", **{"class": "2"}) == labels[:, 2].sum()
        )
        with triton.InferenceServerClient(sidecar.grpc) as theirs:
            shapes = {t.name: t.shape for t in theirs.get_model_metadata("m").outputs}
        assert shapes["guard_prediction"] == [-1, 3]
        eventually(log.read_text)
    first = json.loads(log.read_text().splitlines()[0])
    assert first["prediction"] == labels[first["row"]].tolist()


def test_a_stored_capture_of_version_2_opens(tmp_path):
    manifest = read_bundle(FIXTURES / "bundle-v4").manifest
    schema = Schema.of_bundle(manifest.preprocessing, manifest.model.input_map)
    reading = Reading().for_bundle(schema)
    captured = load_dataset(shutil.copytree(FIXTURES / "capture-v2", tmp_path / "c"), None, reading)
    sent = load_dataset(FIXTURES / "applicants.csv", 5, reading)
    np.testing.assert_array_equal(*(x[x[:, 0].argsort()] for x in (captured.x[:], sent.x[:])))


@given(
    st.lists(st.text(min_size=1, max_size=3), unique=True, max_size=4),
    st.lists(st.tuples(st.text(max_size=3), st.integers(-(2**53), 2**53)), min_size=1, max_size=5),
)
def test_columns_come_back_from_the_batch_as_the_model_would_read_them(texts, rows):
    parts = (TensorSpec("text", "BYTES", (1,)), TensorSpec("count", "INT64", (1,)))
    input_map = InputMap(("text", "count"), typed=parts, texts=(tuple(texts), None))
    tensor = TensorSpec("batch", "FP64", (2,))
    sent = [np.array([[row[n]] for row in rows], part.dtype) for n, part in enumerate(parts)]
    back = input_map.inputs(tensor, input_map.join(tensor, sent))
    assert back["count"].tolist() == sent[1].tolist()
    assert back["text"].tolist() == [[t if t in ("", *texts) else UNKNOWN_TEXT] for t, _ in rows]
