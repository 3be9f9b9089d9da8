"""From a flag to retraining: the review log's keys, --review-inputs and `guard review`."""

import json
import resource
import shutil
from html.parser import HTMLParser
from itertools import compress

import numpy as np
import pandas as pd
import pytest

import calibration
from calibration.data.dataset import load_dataset
from guard import Client, Guard
from guard.bundle.decision import DecisionRule
from support.bundles import PLAIN
from support.graphs import random_rows
from support.outside import ROOT
from support.photos import NAMES, instances
from support.rest import send, v2_body
from support.running import eventually, serving
from support.tables import applicants
from support.wire import MockUpstream, call, infer_request

INFER, PREDICT = "/v2/models/pictures/infer", "/v1/models/pictures:predict"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
HOSTILE = '../../<script>alert(1)</script>"=cmd|\u202e'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def records_in(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.rglob("2*.json"))]


@pytest.fixture(scope="module")
def kept(pictures, tmp_path_factory):
    """The folder, the photos that were sent, and their verdicts."""
    folder, paths = tmp_path_factory.mktemp("kept") / "review", pictures.photos[:60]
    with (
        serving(pictures.bundle, "--review-inputs", folder) as server,
        Client(server.grpc) as client,
    ):
        verdicts = client.predict(paths, request_id=HOSTILE)
    assert 0 < verdicts.brittle.sum() < len(paths)
    return folder, paths, verdicts


def test_flagged_photos_are_kept_as_they_came_and_no_id_chooses_a_path(kept, pictures):
    folder, paths, verdicts = kept
    assert [path.name for path in folder.parent.iterdir()] == ["review"]
    assert folder.stat().st_mode & 0o077 == 0
    files = list(folder.glob("pictures/*/*.jpg"))
    rows = []
    for file in files:
        record = json.loads(file.with_suffix(".json").read_text())
        rows.append(row := record["row"])
        assert file.read_bytes() == paths[row].read_bytes()
        second, first = pictures.logits_of([file.read_bytes()])[0].argsort()[-2:]
        assert (record["id"], record["class"], record["rival"]) == (
            HOSTILE,
            NAMES[first],
            NAMES[second],
        )
        assert record["margin"] == verdicts.margin[row]
    assert sorted(rows) == np.flatnonzero(verdicts.brittle).tolist()


def test_the_page_has_the_most_brittle_first_and_keeps_text_as_text(guard, kept, tmp_path):
    folder, _, verdicts = kept
    assert guard("review", folder, "-o", tmp_path / "page.html")[0] == 0
    page = Page(tmp_path / "page.html")
    assert page.tags.count("img") == verdicts.brittle.sum()
    assert not {"script", "b"} & set(page.tags)
    assert "<b>bee" in page.text
    assert HOSTILE[:-1] + "?" in page.text
    rows = np.flatnonzero(verdicts.brittle)[verdicts.margin[verdicts.brittle].argsort()]
    places = [page.text.index(f"Row {row}, at") for row in rows]
    assert places == sorted(places)
    guard("review", folder, "--limit", 2, "-o", tmp_path / "two.html")
    assert Page(tmp_path / "two.html").tags.count("img") == 2


def test_the_table_lists_each_photo_for_labelling(guard, kept, tmp_path):
    folder, paths, verdicts = kept
    assert guard("review", folder, "-o", tmp_path / "list.csv")[0] == 0
    rows = pd.read_csv(tmp_path / "list.csv")
    assert len(rows) == verdicts.brittle.sum()
    for file, row, name in zip(rows["file"], rows["row"], rows["class"], strict=True):
        assert (folder / file).read_bytes() == paths[row].read_bytes()
        assert name == NAMES[verdicts.prediction[row]]


def test_a_normalised_table_comes_back_in_its_own_units(guard, linear, tmp_path):
    frame = pd.DataFrame(random_rows(400) * 10 + 50, columns=["=flat", "flat", *"cdefghijkl"])
    options = {"mean": 50, "std": 10, "out": tmp_path / "b", **PLAIN}
    calibration.calibrate(linear.model, frame, eps=10 * linear.eps, **options)
    with (
        serving(tmp_path / "b", "--review-inputs", tmp_path / "r") as server,
        Client(server.grpc) as client,
    ):
        flags = client.predict(client.prepare(frame[:50])).brittle
    guard("review", tmp_path / "r", "-o", tmp_path / "rows.csv")
    rows = pd.read_csv(tmp_path / "rows.csv").sort_values("guard_row")
    np.testing.assert_allclose(rows[["'=flat", *frame.columns[1:]]], frame[:50][flags], rtol=1e-6)
    np.testing.assert_allclose(
        load_dataset(tmp_path / "r").x[:].sum(), frame[:50][flags].sum().sum(), 1e-5
    )


def test_the_folder_is_data_but_no_sample_of_traffic(guard, kept, pictures, tmp_path):
    folder, _, verdicts = kept
    assert guard("score", pictures.bundle, folder, "-o", tmp_path / "s.csv")[0] == 0
    scores = pd.read_csv(tmp_path / "s.csv")
    np.testing.assert_allclose(
        np.sort(scores["margin"]), np.sort(verdicts.margin[verdicts.brittle]), atol=1e-6
    )
    assert all((folder / name).is_file() for name in scores["id"])
    assert load_dataset(folder, 1).labels is None
    for job in (["audit"], ["calibrate", "-o", tmp_path / "b"]):
        code, _, errors = guard(job[0], pictures.bundle, folder, *job[1:])
        assert (code, "--accept only-flagged" in errors) == (2, True)


def test_damage_costs_only_the_inputs_that_it_hit(guard, kept, tmp_path):
    folder = shutil.copytree(kept[0], tmp_path / "review")
    gone, cut, torn, forged, *rest = sorted(folder.rglob("*.jpg"))
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:100])
    torn.with_suffix(".json").write_text("{")
    record = json.loads(forged.with_suffix(".json").read_text())
    forged.with_suffix(".json").write_text(json.dumps(record | {"suffix": "/../../../../x.jpg"}))
    assert guard("review", folder, "-o", tmp_path / "page.html")[0] == 0
    page = Page(tmp_path / "page.html")
    assert (page.tags.count("img"), page.text.count("is damaged")) == (len(rest), 1)
    assert guard("review", tmp_path / "nowhere", "-o", tmp_path / "page.html")[0] == 2


def test_tensors_and_files_together_are_data(guard, pictures, tmp_path):
    paths, local = pictures.photos[:40], Guard.load(pictures.bundle)
    with (
        serving(pictures.bundle, "--review-inputs", tmp_path / "r") as server,
        Client(server.grpc) as client,
    ):
        flags = client.predict(paths).brittle
        client.predict(local.prepare(paths))
    sent = {row.tobytes() for row in local.prepare(paths)[flags]}
    assert {np.load(path).tobytes() for path in tmp_path.rglob("*.npy")} == sent
    guard("score", pictures.bundle, tmp_path / "r", "-o", tmp_path / "s.csv")
    expected = np.sort(local.predict(paths).margin[flags].repeat(2))
    found = np.sort(pd.read_csv(tmp_path / "s.csv")["margin"])
    np.testing.assert_allclose(found, expected, atol=1e-6)
    guard("review", tmp_path / "r", "-o", tmp_path / "page.html")
    assert Page(tmp_path / "page.html").tags.count("img") == 2 * flags.sum()


def test_a_tables_rows_are_kept_in_their_own_words(guard, scorecard_bundle, tmp_path):
    frame, folder = applicants(200, seed=3), tmp_path / "r"
    frame["home"] = frame["home"].fillna("")
    frame.loc[0, ["home", "kids"]] = "=<i>castle", 2**24 + 1  # Unknown, and past float32's digits.
    kinds = {"kids": "INT64", "home": "BYTES"}
    inputs = [
        {"name": name, "datatype": kinds.get(name, "FP32"), "shape": [200, 1], "data": list(cells)}
        for name, cells in frame.astype(object).items()
    ]
    with serving(scorecard_bundle, "--review-inputs", folder, "--http-port", 0) as server:
        reply = send(server.http, "/v2/models/scorecard/infer", {"inputs": inputs, "id": "=1"})[1]
    flags = next(each["data"] for each in reply["outputs"] if each["name"] == "guard_brittle")

    assert guard("review", folder, "-o", tmp_path / "rows.csv")[0] == 0
    rows = pd.read_csv(tmp_path / "rows.csv").set_index("guard_row").sort_index()
    expected = frame[flags].replace({"home": {"=<i>castle": "'=<i>castle"}})
    found = rows[list(frame)].fillna({"home": ""}).astype(frame.dtypes)
    pd.testing.assert_frame_equal(found, expected, check_names=False, check_exact=True)
    assert set(rows["guard_id"]) == {"'=1"}
    assert set(zip(rows["guard_class"][1:], rows["guard_rival"][1:], strict=True)) == {
        ("<b>deny", "grant")
    }

    guard("review", folder, "-o", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert "=<i>castle" in page.text
    assert not {"i", "b"} & set(page.tags)
    assert guard("score", scorecard_bundle, folder, "-o", tmp_path / "s.csv")[0] == 0
    scores = pd.read_csv(tmp_path / "s.csv")
    assert (len(scores), scores["brittle"].all(), scores["uncovered"].sum()) == (len(rows), True, 1)
    assert guard("margins", scorecard_bundle, folder, "-o", tmp_path / "m.csv")[0] == 0
    assert len(pd.read_csv(tmp_path / "m.csv")) == len(rows) - 1


def test_a_full_quota_fails_no_request_removes_nothing_and_passes(pictures, tmp_path):
    folder, files = tmp_path / "r", [path.read_bytes() for path in pictures.photos]
    flags = ["--review-inputs", folder, "--review-mb", 1, "--http-port", 0]
    with serving(pictures.bundle, *flags) as server:

        def outcome(name):
            return server.metric("guard_review_input_rows_total", outcome=name)

        replies = [send(server.http, PREDICT, instances(files)) for _ in range(3)]
        flagged = sum(sum(reply["guard_brittle"]) for _, reply in replies)
        eventually(lambda: outcome("written") + outcome("over_quota") == flagged)
        written = outcome("written")
        assert 0 < written == len(records_in(folder)) < flagged
        assert sum(path.stat().st_blocks for path in folder.rglob("*.*")) * 512 <= 1 << 20

        shutil.rmtree(folder)
        one = next(compress(files, replies[0][1]["guard_brittle"]))
        eventually(lambda: send(server.http, INFER, one)[0] == 200 and outcome("written") > written)


def test_a_full_disk_fails_no_request_and_leaves_no_part_of_a_file(pictures, tmp_path):
    files = [path.read_bytes() for path in pictures.photos[:40]]
    with serving(pictures.bundle, "--review-inputs", tmp_path, "--http-port", 0) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (900, 900))
        status, reply = send(server.http, PREDICT, instances(files))
        assert status == 200
        failed = sum(reply["guard_brittle"])
        eventually(
            lambda: server.metric("guard_review_input_rows_total", outcome="failed") == failed
        )
        assert send(server.http, PREDICT, instances(files)) == (status, reply)
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} <= {"review.json"}


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(guard, linear, tmp_path):
    (tmp_path / "file").touch()
    flags = ["--review-inputs", tmp_path / "file/r", "--port=0", "--metrics-port=0"]
    code, _, errors = guard("serve", linear.bundle, *flags)
    assert (code, "give --review-inputs a folder" in errors) == (2, True)


@pytest.mark.parametrize("is_sidecar", [False, True])
def test_the_log_has_the_rival_the_trace_and_a_clients_own_id(linear, tmp_path, is_sidecar):
    log, x = tmp_path / "log.jsonl", random_rows(40)
    parent = f"00-{TRACE}-00f067aa0ba902b7-01"
    with MockUpstream(linear.logits).listening() as upstream:
        flags = [
            "--review-log",
            log,
            "--http-port",
            0,
            *["--upstream", upstream.address] * is_sidecar,
        ]
        with serving(linear.bundle, *flags) as server, Client(server.grpc, "linear") as client:
            ids = [client.predict(x).request_id for _ in range(2)]
            call(server.grpc, infer_request(x, id="grpc"), metadata=[("traceparent", parent)])
            for name, header in (("rest", parent), ("zeros", parent.replace(TRACE, "0" * 32))):
                body = v2_body(x, id=name)
                send(server.http, "/v2/models/linear/infer", body, {"Traceparent": header})
    lines = list(map(json.loads, log.read_text().splitlines()))
    traces = dict.fromkeys([*ids, "zeros"]) | {"grpc": TRACE, "rest": TRACE}
    assert {line["id"]: line["trace_id"] for line in lines} == traces
    assert len(traces) == 5
    order = linear.logits(x).argsort(axis=1)
    assert all([line["rival"], line["class"]] == order[line["row"], -2:].tolist() for line in lines)


@pytest.mark.parametrize(
    ("rule", "logits", "rival"),
    [
        ({}, [1, 3, 2.5, 0], 2),
        ({"flips": ((1, 3),)}, [1, 3, 2.5, 0], 3),
        ({"top_k": 2}, [1, 3, 0, 2.5], [0, 1]),
        ({"min_confidence": 0.6}, [0, 2, 0, 0], -1),
        ({"min_confidence": 0.9}, [0, 2, 0, 0], 1),
        ({"min_confidence": 0.5, "link": "votes"}, [0.2, 0.6, 0.2], -1),
        ({"cutoffs": (0.2, 0.5, 0.9)}, [0, -0.1], 2),
        ({"cutoffs": (0.5,), "multi_label": True}, [2, -0.1, -3], [1, 1, 0]),
    ],
)
def test_each_rule_names_its_nearest_other_decision(rule, logits, rival):
    assert DecisionRule(**rule).rivals(np.float32([logits])).tolist() == [rival]


def test_a_stored_folder_of_version_1_opens(guard, tmp_path):
    fixtures = ROOT / "tests/fixtures"
    stored = fixtures / "review-v1"
    assert guard("review", stored, "-o", tmp_path / "page.html")[0] == 0
    assert Page(tmp_path / "page.html").tags.count("figure") == len(records_in(stored)) == 4
    for name in ("bundle-v8", "bundle-v6"):
        assert guard("score", fixtures / name, stored / name, "-o", tmp_path / "s.csv")[0] == 0
        margins = [record["margin"] for record in records_in(stored / name)]
        np.testing.assert_allclose(pd.read_csv(tmp_path / "s.csv")["margin"], margins, atol=1e-6)
