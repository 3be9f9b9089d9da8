"""--segments in calibrate, audit and compare, against a groupby on closed-form margins."""

import html
import json
import re
from datetime import date

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

import calibration
from guard import Guard, GuardError
from guard.bundle.folder import read_manifest
from guard.capture.audit_metrics import read_audits
from guard.capture.recorder import Recorder
from guard.capture.store import Quota
from support.bundles import NO_CHECKS
from support.forests import stumps
from support.graphs import exact_margin, random_rows, save
from support.outside import ROOT
from support.tables import applicants

pytestmark = pytest.mark.slow

CUTS = {"old": 25.5, "new": 45.5}
ODD_NAMES = [
    "<script>alert(1)</script>",
    r"$\frac{$ and $x$",
    '"} id="a",\\ url(#',
    "=1+1",
    "東京\x1b[2J",
]


def customers(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.uniform(18, 70, rows), "income": rng.normal(size=rows)})
    frame["region"] = np.where(frame["age"] < 30, "north", rng.choice(["south", "west"], rows))
    frame.loc[:4, "region"] = "Lone Pine"
    frame.loc[5:49, "region"] = None
    return frame.assign(note=np.resize(ODD_NAMES, rows))


def is_brittle(frame, side="old"):
    return (frame["age"] - CUTS[side]).abs() <= 3


def regions(frame):
    return frame["region"].fillna("(missing)").replace("Lone Pine", "(pooled)")


def bands(values, edges):
    return pd.cut(values, [-np.inf, *edges, np.inf], right=False)


def by_name(segments, key):
    return {name: each[key] for name, each in segments.items()}


def captured(bundle, frame, folder):
    recorder = Recorder("m", folder, Quota(10_000, 1 << 30), np.random.default_rng(0))
    offer = recorder.follow(read_manifest(bundle), False, date.today())
    if len(frame):
        offer(Guard.load(bundle).prepare(frame))
    recorder.flush(date.today())
    return folder


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    """Two bundles of one split on age each, of which only the old one has segments."""
    folder = tmp_path_factory.mktemp("segments")
    customers(1300, 0).to_csv(folder / "first.csv", index=False)
    customers(500, 1).to_csv(folder / "later.csv", index=False)
    options = {
        "old": {"segments": ["region", "age", "note"], "gates": {"max_segment_gap": 0.9}},
        "new": {},
    }
    for side, cut in CUTS.items():
        model = save(stumps(2, "BRANCH_LEQ", [(0, cut, -2, 2)]), folder, f"{side}.onnx")
        given = {"eps": 3, "columns": ["age", "income"], "score_type": "logit", **options[side]}
        calibration.calibrate(model, folder / "first.csv", out=folder / side, **given)
    return folder


def report_of(bundle):
    return json.loads((bundle / "report.json").read_text())


def test_a_proven_flag_is_counted_on_all_rows(trees):
    report, rows = report_of(trees / "old"), customers(1300, 0)
    found, truth = report["segments"]["region"], is_brittle(rows).groupby(regions(rows))
    assert report["guarantee"]["rows"] == len(rows)
    assert by_name(found, "rows") == by_name(found, "scored_rows") == truth.size().to_dict()
    assert by_name(found, "flagged_ratio") == pytest.approx(truth.mean().to_dict())
    assert by_name(found, "brittle_ratio") == by_name(found, "flagged_ratio")
    assert (found["north"]["recall"], found["south"]["recall"]) == (1, None)
    ages = is_brittle(rows).groupby(bands(rows["age"], report["segment_edges"]["age"])).mean()
    assert list(by_name(report["segments"]["age"], "flagged_ratio").values()) == ages.tolist()
    (gate,) = read_manifest(trees / "old").gates
    assert gate.passed
    assert gate.value == max(np.ptp(ages), np.ptp(truth.mean().drop("(pooled)")))
    assert not any(b"Lone Pine" in file.read_bytes() for file in (trees / "old").iterdir())


@pytest.mark.parametrize("options", [{"eps": 0.06, "only_eps": True}, {"flag_share": 0.4}])
def test_an_estimated_flag_is_counted_on_held_out_rows(linear, tmp_path, options):
    x, out = random_rows(700), tmp_path / "b"
    rows = pd.DataFrame(x).add_prefix("x").assign(shop=np.where(x[:, 0] > 0.6, "a", "b"))
    given = {"segments": "shop", "scorer": "pseudo", **NO_CHECKS, **options}
    report = calibration.calibrate(linear.model, rows, out=out, **given).report
    rows["flagged"] = Guard.load(out).predict(x).brittle
    rows["brittle"] = exact_margin(linear.weight, linear.bias, x) <= report.eps
    held_out = rows.iloc[np.load(out / "held_out.npz")["row"]]
    assert len(held_out) < len(rows)
    for shop, some in held_out.groupby("shop"):
        found = report.segments["shop"][shop]
        assert (found.scored_rows, found.flagged_ratio) == (len(some), some["flagged"].mean())
        assert found.recall == pytest.approx(some["flagged"][some["brittle"]].mean(), abs=0.01)
        brittle = rows["brittle"][rows["shop"] == shop]
        assert found.brittle_ratio == pytest.approx(brittle.mean(), abs=0.005)


def test_without_the_flag_no_output_has_segments(guard, trees):
    later = trees / "later.csv"
    outputs = [
        (trees / "new/report.json").read_text(),
        (trees / "new/report.html").read_text(),
        (trees / "new/manifest.json").read_text(),
        guard("audit", trees / "old", later, "--json")[1],
        calibration.compare(trees / "old", trees / "new", later, limit=50).to_json(),
    ]
    assert [text and "segment" not in text for text in outputs] == [True] * 5


def test_an_audit_takes_the_bundles_bands_and_leaves_out_what_it_does_overall(
    guard, trees, tmp_path
):
    rows = customers(500, 1).query("age < 55")
    uncovered, used = rows[:10].assign(income=np.nan), customers(1300, 0)[:40]
    pd.concat([uncovered, used, rows]).to_csv(tmp_path / "d.csv", index=False)
    flags = ["--segments=age", "--max-segment-gap=0.1", "--json"]
    code, out, errors = guard("audit", trees / "old", tmp_path / "d.csv", *flags)
    found, edges = json.loads(out), report_of(trees / "old")["segment_edges"]
    assert (found["uncovered_rows"], found["calibration_rows"]) == (10, 40)
    assert found["segment_edges"] == edges
    truth = is_brittle(rows).groupby(bands(rows["age"], edges["age"]), observed=True).mean()
    assert list(by_name(found["segments"]["age"], "flagged_ratio").values()) == truth.tolist()
    assert (code, found["outcome"], found["cause"]) == (1, "failed", "gate")
    assert found["gates"][0]["value"] == np.ptp(truth)
    assert "--max-segment-gap 0.1 failed" in errors


def test_a_capture_is_split_by_the_models_inputs_with_texts_as_they_are_spelt(
    guard, scorecard_bundle, tmp_path
):
    rows = applicants(300, seed=5).dropna(subset="home")
    capture = captured(scorecard_bundle, rows, tmp_path)
    rows["flagged"] = (served := Guard.load(scorecard_bundle)).predict(served.prepare(rows)).brittle
    found = json.loads(guard("audit", scorecard_bundle, capture, "--segments=home", "--json")[1])
    assert found["calibration_rows"] == 0
    truth = rows.groupby("home")["flagged"].mean().to_dict()
    assert by_name(found["segments"]["home"], "flagged_ratio") == pytest.approx(truth)
    code, _, errors = guard("audit", scorecard_bundle, capture, "--segments=region")
    assert (code, "holds only the model's inputs" in errors) == (2, True)


@pytest.mark.parametrize("rows", [0, 40])
def test_the_gate_fails_on_a_capture_without_a_new_row(guard, trees, tmp_path, rows):
    capture = captured(trees / "old", customers(1300, 0)[:rows], tmp_path / "kept")
    flags = ["--segments=age", "--max-segment-gap=1", "--report", tmp_path / "a.html", "--json"]
    code, out, _ = guard("audit", trees / "old", capture, *flags)
    found = json.loads(out)
    assert (code, found["segments"], found["gates"][0]["value"]) == (1, {"age": {}}, None)
    assert "no two segments" in (tmp_path / "a.html").read_text()


def test_float32_fractions_are_named_as_they_were_written(guard, linear, tmp_path):
    x = random_rows(80, seed=3)
    x[:, 2] = np.resize([0.7, 0.1], len(x))
    np.save(tmp_path / "x.npy", x)
    _, out, _ = guard("audit", linear.bundle, tmp_path / "x.npy", "--segments=2", "--json")
    assert by_name(json.loads(out)["segments"]["2"], "rows") == {"0.1": 40, "0.7": 40}


def test_a_comparison_has_both_bundles_figures_in_the_same_bands(guard, trees, tmp_path):
    rows, page = customers(500, 1), tmp_path / "page.html"
    flags = ["--segments=region,age", "--max-segment-gap=0.1", "--report", page, "--json"]
    code, out, _ = guard("compare", trees / "old", trees / "new", trees / "later.csv", *flags)
    found = json.loads(out)
    assert (code, found["passed"]) == (1, False)
    assert found["segment_edges"] == report_of(trees / "old")["segment_edges"]
    old, new = (is_brittle(rows, side).groupby(regions(rows)).mean() for side in CUTS)
    for name, each in found["segments"]["region"].items():
        assert (each["old"]["flagged_ratio"], each["flagged_ratio"]) == (old[name], new[name])
        assert each["flagged"]["change"] == pytest.approx(new[name] - old[name])
    gap = found["segment_gaps"]["region"]
    assert [gap["old"]["gap"], gap["gap"]] == [np.ptp(each.drop("(pooled)")) for each in (old, new)]
    assert f"The old bundle&#39;s gap is {100 * gap['old']['gap']:.1f} points" in page.read_text()


@pytest.mark.parametrize(("seed", "warnings"), [(1, 2), (7, 0)])
def test_a_comparison_warns_of_recall_on_the_calibrations_own_rows(linear, seed, warnings):
    rows = random_rows(80, seed=seed)
    found = calibration.compare(linear.bundle, linear.bundle, rows, segments="0", only_eps=True)
    assert sum("recall by segment may be too high" in each for each in found.warnings) == warnings


def test_a_name_stays_text_in_pages_charts_terminals_and_labels(guard, trees, tmp_path):
    page, metrics = tmp_path / "audit.html", tmp_path / "audit.prom"
    flags = ["--segments=note", "--report", page, "--metrics-file", metrics]
    _, out, _ = guard("audit", trees / "old", trees / "later.csv", *flags)
    names = {name.replace("\x1b", "?") for name in ODD_NAMES}
    short = {name for name in names if "script" not in name}  # The chart cuts that one.
    assert "\x1b" not in out
    assert all(name in out for name in short)
    for text in (page.read_text(), (trees / "old/report.html").read_text()):
        assert "<script" not in text
        assert names <= set(map(html.unescape, re.findall("<td><bdi>(.*?)</bdi>", text)))
        assert short <= set(map(html.unescape, re.findall("<text[^>]*>(.*?)</text>", text)))
    for families in (
        text_string_to_metric_families(metrics.read_text()),
        read_audits(tmp_path, ["old"]),
    ):
        assert {s.labels.get("segment") for f in families for s in f.samples} == {None, *names}


def test_a_server_exports_every_segment_of_a_long_audit(guard, trees, tmp_path):
    towns, metrics = [f"{n} {'x' * 90}" for n in range(50)], tmp_path / "audit.prom"
    customers(1800, 4).assign(town=towns * 36).to_csv(tmp_path / "d.csv", index=False)
    guard("audit", trees / "new", tmp_path / "d.csv", "--segments=town", "--metrics-file", metrics)
    exported = [sample for family in read_audits(tmp_path, ["new"]) for sample in family.samples]
    assert metrics.stat().st_size > 1 << 16
    assert len(exported) == metrics.read_text().count("\nguard_audit_")
    documented = re.findall(r"guard_audit_segment_\w+", (ROOT / "docs/reference.md").read_text())
    assert {each.name for each in exported if "_segment_" in each.name} == set(documented)


@pytest.mark.parametrize("extra", ["id", "label"])
def test_a_segment_does_not_give_up_its_place_among_unnamed_features(trees, extra):
    rows = customers(120, 3)[["age", "income"]].assign(**{extra: np.arange(120) % 2})
    given = {"eps": 3, "score_type": "logit", "segments": "age"}
    with pytest.raises(GuardError, match=r"has 3 columns of features .* --drop-columns"):
        calibration.calibrate(trees / "new.onnx", rows, **given)
    given |= {"segments": ["age", extra], "drop_columns": extra}
    report = calibration.calibrate(trees / "new.onnx", rows, **given).report
    truth = is_brittle(rows, "new").groupby(rows[extra]).mean().tolist()
    assert [each.flagged_ratio for each in report.segments[extra].values()] == truth


def test_like_inherits_the_columns_the_bands_and_the_gate(trees):
    rows = customers(500, 1).query("age < 60")
    report = calibration.calibrate(trees / "new.onnx", rows, like=trees / "old").report
    assert list(report.segments) == ["region", "age", "note"]
    assert list(report.segment_edges["age"]) == report_of(trees / "old")["segment_edges"]["age"]
    assert [(gate.name, gate.limit) for gate in report.gates] == [("max_segment_gap", 0.9)]
    with pytest.raises(GuardError, match=r"no column 'note'.*--max-segment-gap needs; give"):
        calibration.calibrate(trees / "new.onnx", rows.drop(columns="note"), like=trees / "old")


def test_an_inherited_column_that_a_capture_lacks_is_only_a_warning(trees, tmp_path):
    rows, first = customers(200, 2), tmp_path / "first"
    calibration.calibrate(trees / "new", rows, segments=["region", "age"], out=first)
    report = calibration.calibrate(first, captured(first, rows, tmp_path / "kept")).report
    assert list(report.segments) == ["age"]
    assert any("no column 'region'" in warning for warning in report.warnings)


@pytest.mark.parametrize("command", ["calibrate", "audit", "compare"])
@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--segments=regoin"], 2, "no column 'regoin', only .*; check --segments"),
        (["--max-segment-gap=0.2"], 2, "needs segments; name their column with --segments"),
        (["--max-segment-gap=1", "--segments=age,id"], 1, "undefined, since a column has no two"),
    ],
)
def test_a_gate_or_a_column_that_cannot_work_is_told(
    guard, trees, tmp_path, command, flags, code, words
):
    data, new = tmp_path / "d.csv", trees / "new"
    customers(120, 3).assign(id=[f"c{n}" for n in range(120)]).to_csv(data, index=False)
    first = {"calibrate": [new, "-o", tmp_path / "b"], "audit": [new], "compare": [new, new]}
    found, _, errors = guard(command, *first[command], data, *flags)
    assert (found, bool(re.search(words, errors))) == (code, True)
    assert (tmp_path / "b").exists() == ((command, code) == ("calibrate", 1))
