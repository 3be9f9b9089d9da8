"""Records by name go in, and the columns that flip them come out, on every transport."""

import csv
import json
import queue
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import calibration
from guard import Client, Guard, GuardError
from guard.rows.records import Spelling
from guard.server.core.actions.review_reasons import ReasonFinder, Reasons
from support.bundles import PLAIN
from support.forests import stumps
from support.graphs import linear_model, random_rows, run_onnx, save
from support.rest import REST, MockRestUpstream, outputs_of, send
from support.running import eventually, serving, triton_input
from support.tables import applicants, logit

pytestmark = pytest.mark.slow

DEBT = "=<b>debt"  # A name that a spreadsheet or a page must not take for more than text.
NAMES = ["age", DEBT, "rooms"]
RECORDS = [
    {"id": "a", "rooms": 2, DEBT: 9, "age": 29, "notes": {"by": [1, None]}},
    {"id": 7, "age": "50", "rooms": 2.0, DEBT: 20.5},
    {DEBT: 5, "age": 29, "rooms": True, "other": None, "id": None},
    {"age": 40, DEBT: 5, "rooms": 3},
]
X = np.float32([[29, 9, 2], [50, 20.5, 2], [29, 5, 1], [40, 5, 3]])
FLAGS = [True, False, True, True]
REASONS = ["age", "", f"age, {DEBT}", DEBT]
EXPLANATIONS = ["age 29 to 30", "", f"age 29 to 30; {DEBT} 5 to 5.5", f"{DEBT} 5 to 5.5"]
IN_WORDS = ["guard_reasons", "guard_explanation"]
V1, V2 = "/v1/models/loans:predict", "/v2/models/loans/infer"


def trees():
    """A model whose logit is positive from an age of 30 and a debt of 5.5. Rooms barely count."""
    return stumps(3, "BRANCH_LT", [(0, 29.5, -3, 1), (1, 5.5, -3, 1), (2, 2.5, 0, 0.1)])


@pytest.fixture(scope="module")
def loans(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("loans"), np.random.default_rng(0)
    rows = rng.integers(18, 70, 100), rng.uniform(0, 30, 100), rng.integers(1, 6, 100)
    frame = pd.DataFrame(dict(zip(NAMES, rows, strict=True)))
    threat = {"scale": [1, 0.5, 1], "integer": ["age", "rooms"], "eps": 1}
    calibration.calibrate(save(trees(), folder), frame, out=folder / "loans", **threat)
    return folder / "loans"


@pytest.fixture(scope="module")
def embedded(loans, scorecard_bundle):
    with serving(loans, scorecard_bundle, *REST, "--allow-examples") as server:
        yield server


@pytest.fixture(scope="module", params=["embedded", "sidecar"])
def served(request, embedded, loans, scorecard_bundle):
    if request.param == "embedded":
        yield embedded
        return
    flags = ["--allow-examples", "--upstream", embedded.grpc]
    with serving(loans, scorecard_bundle, *REST, *flags) as sidecar:
        yield sidecar


def texts(array):
    return [each.decode() if isinstance(each, bytes) else each for each in array.tolist()]


def check(get):
    assert list(get("guard_brittle")) == FLAGS
    assert [texts(np.asarray(get(name))) for name in IN_WORDS] == [REASONS, EXPLANATIONS]


def test_v1_takes_records_and_named_columns(served):
    parameters = {"guard_extra_outputs": ",".join([*IN_WORDS, "guard_example"])}
    reply = send(served.http, V1, {"instances": RECORDS, "parameters": parameters})[1]
    check(reply.get)
    assert reply["guard_example"] == [[30, 9, 2], [50, 20.5, 2], [30, 5.5, 1], [40, 5.5, 3]]
    columns = {name: [each[name] for each in RECORDS] for name in NAMES[::-1]}
    columns["notes"] = [{"a": 1}, [], None]
    check(send(served.http, V1, {"inputs": columns, "parameters": parameters})[1].get)

    many = send(served.http, V1, {"instances": RECORDS * 2000})[1]  # It is read in pieces.
    assert many["guard_brittle"] == FLAGS * 2000
    assert not many.keys() & {*IN_WORDS}


def test_v2_takes_an_input_for_each_column(served):
    columns = {
        "id": np.array([*"abcd"], object),
        "rooms": np.int8(X[:, 2]),
        DEBT: np.float64(X[:, 1:2]),
        "age": np.array(["29", "50", "29", "40"], object),
    }
    parameters = {"guard_extra_outputs": ",".join(IN_WORDS)}
    inputs, results = [triton_input(*each) for each in columns.items()], queue.Queue()
    with triton.InferenceServerClient(served.grpc) as client:
        check(client.infer("loans", inputs, parameters=parameters).as_numpy)
        client.start_stream(lambda result, error: results.put(result or error))
        client.async_stream_infer("loans", inputs, parameters=parameters)
        check(results.get(timeout=30).as_numpy)

    described = [(n, list(a.shape), np_to_triton_dtype(a.dtype)) for n, a in columns.items()]
    binary = [triton_http.InferInput(*d).set_data_from_numpy(columns[d[0]]) for d in described]
    with triton_http.InferenceServerClient(served.http) as client:
        check(client.infer("loans", binary, parameters=parameters).as_numpy)
    inputs = [
        {"name": name, "shape": shape, "datatype": kind, "data": columns[name].tolist()}
        for name, shape, kind in described
    ]
    outputs = [{"name": name} for name in ("guard_brittle", *IN_WORDS)]
    check(outputs_of(send(served.http, V2, {"inputs": inputs, "outputs": outputs})[1]).get)


def test_python_takes_records_and_frames(served, loans):
    with Client(served.grpc, "loans") as client:
        for model in (client, Guard.load(loans)):
            for data in (RECORDS, pd.DataFrame(X, columns=NAMES).assign(id=[{}] * 4).iloc[:, ::-1]):
                verdicts = model.predict(data, outputs=IN_WORDS)
                check(verdicts.tensors().get)
                assert verdicts.reasons.tolist() == REASONS
            assert model.predict(X).reasons is None
            nearer = model.predict(np.float32([[28, 9, 2]] * 2), eps=2, outputs=IN_WORDS)
            assert nearer.explanation.tolist() == ["age 28 to 30"] * 2
            with pytest.raises(GuardError, match=r"row 1 has no key 'age'.*nearest is 'aeg'"):
                model.predict([RECORDS[0], {"aeg": 3, DEBT: 1, "rooms": 1}])


def test_a_model_with_an_input_for_each_column_takes_records_too(served):
    frame = applicants(100, seed=5).fillna({"home": "rent"})
    records = json.loads(frame.to_json(orient="records", double_precision=15))
    sent = [r | {"kids": f"{r['kids']}", f"note{n}": [n, {}]} for n, r in enumerate(records)]
    asked = {"instances": sent, "parameters": {"guard_extra_outputs": "guard_explanation"}}
    reply = send(served.http, "/v1/models/scorecard:predict", asked)[1]
    level = np.log(0.2 / 0.8)
    assert reply["guard_prediction"] == (logit(frame) > level).tolist()
    told = [pair for pair in zip(records, reply["guard_explanation"], strict=True) if pair[1]]
    assert told
    for record, explanation in told:
        changes = {
            name: after if name == "home" else float(after.replace("missing", "nan"))
            for name, _, _, after in map(str.split, explanation.split("; "))
        }
        fewer = [record | changes | {name: record[name]} for name in changes]
        flipped, *others = logit(pd.DataFrame([record | changes, *fewer])) - level
        assert flipped < 1e-5
        assert min(others) > -1e-5


@pytest.mark.parametrize(
    ("instances", "cause"),
    [
        ([{"aeg": 29, DEBT: 1, "rooms": 2}], "expected the column 'age' once"),
        ([RECORDS[0], {"aeg": 29, DEBT: 1, "rooms": 2}], "row 1 has no key 'age'"),
        ([*RECORDS * 2000, {DEBT: 1, "rooms": 2}], "row 8000 has no key 'age'"),
        ([RECORDS[0], [29, 1, 2]], "row 1 has no key"),
        ([RECORDS[3] | {"age": "1,200"}], "'age': expected a number, got the text '1,200'"),
        ([RECORDS[3] | {"age": {"years": 3}}], "'age': expected one value in each row"),
        ([RECORDS[3] | {"age": [1, 2]}], "'age': expected shape [N, 1]"),
        ([RECORDS[3] | {"age": 10**400}], "'age'"),
        ([{"id": 1}], "the input 'x' once, or the columns ['age'"),
        ([RECORDS[3]] * 65_537, "at most 65536 rows"),
        ([{"id": 1, "Ages": 29, DEBT: 1, "rooms": 2}], "the nearest is 'Ages'"),
        ([RECORDS[0], {"aeg": 29, DEBT: 1, "rooms": 2}], "the nearest is 'aeg'"),
        (RECORDS[3], "put even a single row in a list"),
    ],
    ids=range(13),
)
def test_a_record_that_does_not_fit_is_refused_by_name(embedded, instances, cause):
    status, reply = send(embedded.http, V1, {"instances": instances})
    assert status == 400
    assert cause in reply["error"]


def test_extra_outputs_may_be_a_list(embedded):
    asked = {"instances": RECORDS, "parameters": {"guard_extra_outputs": IN_WORDS}}
    assert send(embedded.http, V1, asked)[1]["guard_reasons"] == REASONS


def test_null_is_a_missing_value(embedded):
    reply = send(embedded.http, V1, {"instances": [RECORDS[1] | {"age": None}]})[1]
    assert reply["predictions"] == run_onnx(trees(), np.float32([[np.nan, 20.5, 2]])).tolist()
    assert reply["guard_brittle"] == [True]


def test_a_category_may_come_as_a_number_or_a_boolean():
    terms = Spelling(["36", "60.0", "0.5", "07", "007", "TRUE"])
    sent = [36, 36.0, "36", 60, "60", 0.5, 7, True, False, None]
    assert list(map(terms, sent)) == [*["36"] * 3, "60.0", "60", "0.5", "7", "TRUE", "False", ""]


def test_a_number_for_a_text_column_is_a_category_and_no_code(served):
    record = {"income": 0, "debt": 0, "kids": 1.0, "age": 30}
    asked = {"instances": [record | {"home": home} for home in (1, True, "rent")]}
    asked["parameters"] = {"guard_extra_outputs": "guard_uncovered"}
    path = "/v1/models/scorecard:predict"
    assert send(served.http, path, asked)[1]["guard_uncovered"] == [True, True, False]
    status, reply = send(served.http, path, {"instances": [record | {"home": 1, "kids": 0.5}]})
    assert status == 400
    assert "'kids': expected a whole number" in reply["error"]


class RecordsUpstream(MockRestUpstream):
    """An upstream that takes only plain records. Its model `other` answers with each one's id."""

    def answer(self, path, headers, body):
        if not path.endswith(":predict"):
            return 200, {}
        records = json.loads(body)["instances"]
        if not all(type(each) is dict and type(each["age"]) is not list for each in records):
            return 400, {"error": "records only"}
        if "other" in path:
            return 200, {"predictions": [[each.get("notes", {}).get("n", 0.5)] for each in records]}
        self.calls.append(body)
        x = np.float32([[each[name] for name in NAMES] for each in records])
        return 200, {"predictions": self.scores(x).tolist()}


def test_an_upstream_that_takes_only_records_gets_them_as_they_came(loans):
    records = [each | {"notes": {"n": 10.0 + n}} for n, each in enumerate(RECORDS)]
    flags = ["--upstream-protocol", "v1", "--on-brittle", "fallback", "--fallback", "other"]
    with (
        RecordsUpstream(lambda x: run_onnx(trees(), x)).listening() as upstream,
        serving(loans, *REST, *flags, "--upstream", upstream.address) as sidecar,
    ):
        for times in (1, 2000):
            body = json.dumps({"instances": records * times}, indent=1).encode()
            reply = send(sidecar.http, V1, body)[1]
            assert body in upstream.calls
            assert reply["guard_brittle"] == reply["guard_fallback"] == FLAGS * times
            assert reply["predictions"] == [[10], [2], [12], [13]] * times
        assert sidecar.metric("guard_uncovered_predictions_total") == 0


def test_records_in_the_users_units_are_normalised(tmp_path):
    frame = pd.DataFrame(100 + 20 * random_rows(400, 2), columns=["x", "b"]).round(1)
    model = save(linear_model(np.float32([[1, 0], [0, 1]]), np.zeros(2, np.float32)), tmp_path)
    units = {"mean": (105, 110), "std": (20, 10), "eps": 4}
    calibration.calibrate(model, frame, out=tmp_path / "loans", **units, **PLAIN)
    records, guard = frame[["b", "x"]].to_dict("records"), Guard.load(tmp_path / "loans")
    expected = guard.predict(guard.prepare(records), outputs=IN_WORDS)
    flags = ["--review-log", log := tmp_path / "review.jsonl"]
    with serving(tmp_path / "loans", *REST, *flags) as server:
        asked = {"instances": records, "parameters": {"guard_extra_outputs": "guard_reasons"}}
        reply = send(server.http, V1, asked)[1]
        asked["parameters"]["guard_extra_outputs"] = "guard_explanation"
        assert "--allow-examples" in send(server.http, V1, asked)[1]["error"]
    np.testing.assert_allclose(reply["predictions"], (frame - [105, 110]) / [20, 10], atol=1e-5)
    assert reply["guard_reasons"] == expected.reasons.tolist()
    logged = [", ".join(json.loads(line)["reasons"]) for line in log.read_text().splitlines()]
    assert logged == expected.reasons[expected.brittle].tolist()
    assert any(logged)
    with pytest.raises(GuardError, match=r"give prepare\(table\)"):
        guard.predict(records)


def test_rows_that_are_no_table_have_no_reasons(server, guard, linear, tmp_path):
    with triton.InferenceServerClient(server.grpc) as client:
        outputs = [triton.InferRequestedOutput("guard_reasons")]
        with pytest.raises(InferenceServerException, match="its rows have no named columns"):
            client.infer("linear", [triton_input("x", random_rows(2))], outputs=outputs)
    np.save(rows := tmp_path / "rows.npy", random_rows(3))
    assert "reasons" not in json.loads(guard("predict", server.grpc, rows, "--json")[1])
    code, _, errors = guard("score", linear.bundle, rows, "--explain")
    assert code == 2
    assert "no guard_explanation" in errors


def test_review_has_the_reasons_and_a_capture_the_rows(loans, guard, tmp_path):
    log, kept, captured = (tmp_path / name for name in ("review.jsonl", "kept", "captured"))
    flags = ["--review-log", log, "--review-inputs", kept, "--capture", captured]
    with serving(loans, *REST, *flags) as server:
        send(server.http, V1, {"instances": [*RECORDS, RECORDS[1] | {"age": None}]})
        eventually(log.read_text)
    lines = list(map(json.loads, log.read_text().splitlines()))
    assert [line["reasons"] for line in lines] == [["age"], ["age", DEBT], [DEBT], []]
    assert "29 to" not in log.read_text()
    assert "cells" not in lines[0]

    guard("review", kept, "-o", page := tmp_path / "review.html")
    assert "a change of <bdi>age, =&lt;b&gt;debt</bdi>" in page.read_text()
    guard("review", kept, "-o", table := tmp_path / "review.csv")
    rows = csv.DictReader(table.read_text().splitlines())
    found = {(each["age"], each["guard_reasons"]) for each in rows}
    assert found == {("29", "age"), ("29", f"age, {DEBT}"), ("40", f"'{DEBT}"), ("", "")}
    assert set(json.loads(guard("score", loans, captured, "--json")[1])["reasons"]) == {*REASONS}


@pytest.mark.parametrize("fault", ["raises", "never ends", "hangs"])
def test_reasons_that_fail_do_not_hold_up_the_review(loans, fault, caplog):
    released = threading.Event()

    class Faulty:
        def explaining(self, *_):
            while fault == "never ends":
                yield
            if fault == "hangs":
                released.wait()
            raise ValueError("age is 29")

    reasons = Reasons(Faulty(), SimpleNamespace(), X, Guard.load(loans).predict(X))
    ReasonFinder().fill_in([reasons])
    released.set()
    eventually(lambda: "without reasons" in caplog.text)
    assert reasons.names == {}
    assert all("29" not in each.cause for each in caplog.records)


def test_score_files_name_the_reasons(embedded, loans, guard, tmp_path):
    frame = pd.DataFrame([*X, [np.nan, 1, 1]], columns=NAMES)
    frame.to_csv(data := tmp_path / "rows.csv", index=False)
    for command in (["score", loans, data], ["predict", embedded.grpc, data, "--name", "loans"]):
        rows = list(csv.DictReader(guard(*command)[1].splitlines()))
        assert [row["reasons"] for row in rows] == [*REASONS[:3], f"'{DEBT}", ""]
        assert "explanation" not in rows[0]
        guard(*command, "--explain", "--no-reasons", "-o", tmp_path / "scores.npz")
        with np.load(tmp_path / "scores.npz") as scores:
            assert scores["explanation"].tolist() == [*EXPLANATIONS, ""]
            assert "reasons" not in scores


def test_an_explanation_has_short_decimals(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).uniform(0, 9, (100, 2)), columns=["a", "b"])
    model = save(stumps(2, "BRANCH_LEQ", [(0, 4.5, -1, 1)]), tmp_path)
    calibration.calibrate(model, frame, eps=1, out=tmp_path / "b")
    verdicts = Guard.load(tmp_path / "b").predict([{"a": 4, "b": 1}], outputs=IN_WORDS)
    assert verdicts.explanation.tolist() == ["a 4 to 4.51"]
