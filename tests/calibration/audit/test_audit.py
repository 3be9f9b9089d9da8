import json
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import calibration
from calibration.audit.tally import decide, tally
from calibration.data.reading import LeftOut
from guard import Client, Guard
from guard.bundle.manifest import Guarantee
from support.bundles import PLAIN
from support.forests import stumps
from support.graphs import exact_margin, random_rows, save
from support.measuring import images
from support.outside import ROOT, program, shared
from support.running import eventually, serving, succeed
from support.tables import applicants

pytestmark = pytest.mark.slow

PROMISE = Guarantee(0.95, 0.95, 1000, 100)


def audited(guard, *arguments):
    code, out, _ = guard("audit", *arguments, "--json")
    return code, json.loads(out)


@given(brittle=st.integers(1, 3000), missed_share=st.floats(0, 0.2))
def test_it_fails_exactly_where_the_binomial_test_does(brittle, missed_share):
    flagged = np.arange(brittle) >= missed_share * brittle
    counts = tally(flagged, np.ones(brittle, bool))
    result = decide(counts, counts, LeftOut(), PROMISE)
    assert (result.outcome == "failed") == (binom.cdf(flagged.sum(), brittle, 0.95) < 0.025)
    assert result.outcome != "passed" or brittle >= 59
    assert result.promise_shown == (binom.sf(flagged.sum() - 1, brittle, 0.95) <= 0.025)


@pytest.mark.parametrize(
    ("left_out", "outcome", "cause"),
    [
        (LeftOut(uncovered=30, unreadable=20), "passed", None),
        (LeftOut(uncovered=60), "inconclusive", "left_out"),
        (LeftOut(unreadable=5000), "inconclusive", "left_out"),
        (LeftOut(uncovered=80), "failed", "uncovered"),
    ],
)
def test_an_audit_that_left_many_rows_out_does_not_pass(left_out, outcome, cause):
    perfect = tally(np.ones(1000, bool), np.ones(1000, bool))
    result = decide(perfect, perfect, left_out, PROMISE)
    assert (result.outcome, result.cause, result.promise_shown) == (outcome, cause, cause is None)


@pytest.fixture(scope="module")
def loose(linear, tmp_path_factory):
    """A bundle whose flag misses some rows; and brittle rows that it catches, and misses."""
    out, x = tmp_path_factory.mktemp("loose") / "b", random_rows(20_000, seed=9)
    calibration.calibrate(linear.model, linear.data, eps=linear.eps, out=out, **PLAIN)
    x = x[exact_margin(linear.weight, linear.bias, x) <= 0.99 * linear.eps]
    flagged = Guard.load(out).predict(x).brittle
    return out, x[flagged], x[~flagged]


@pytest.mark.parametrize(
    ("caught", "missed", "code", "shown", "words"),
    [
        (52, 7, 0, False, "only not refuted"),
        (200, 0, 0, True, "the promise is shown"),
        (40, 19, 1, False, "missed 19 brittle rows"),
    ],
)
def test_it_says_whether_the_promise_is_shown(
    guard, loose, tmp_path, caught, missed, code, shown, words
):
    bundle, *kinds = loose
    np.save(tmp_path / "x.npy", np.concatenate([kinds[0][:caught], kinds[1][:missed]]))
    exit_code, result = audited(guard, bundle, tmp_path / "x.npy")
    assert (exit_code, result["promise_shown"]) == (code, shown)
    assert result["outcome"] == ("failed" if code else "passed")
    text = " ".join(guard("audit", bundle, tmp_path / "x.npy")[1].split())
    assert words in text
    assert "unlike" not in text


def test_a_popular_input_that_is_missed_fails_it_by_request(guard, loose, tmp_path):
    bundle, caught, missed = loose
    np.save(tmp_path / "x.npy", np.concatenate([caught[:200], missed[:1].repeat(100, 0)]))
    code, result = audited(guard, bundle, tmp_path / "x.npy")
    assert (code, result["outcome"], result["cause"]) == (1, "failed", "recall_by_request")
    assert (result["recall"], result["by_request"]["recall"]) == (200 / 201, 200 / 300)
    assert "Recall by request: 66.7%" in guard("audit", bundle, tmp_path / "x.npy")[1]


@pytest.mark.parametrize("right_rows", [0, 300])
def test_a_capture_of_raw_pixels_fails_it(guard, resnet_folder, tmp_path, right_rows):
    bundle, capture = resnet_folder / "resnet", tmp_path / "kept"
    rows = images("cifar10", slice(4000, 4100 + right_rows))
    with serving(bundle, "--capture", capture) as server, Client(server.grpc) as client:
        batch = client.prepare(rows)
        batch[:100] = rows[:100].transpose(0, 3, 1, 2)
        client.predict(batch)
        eventually(lambda: server.metric("guard_capture_rows") == len(rows))
    code, result = audited(guard, bundle, capture)
    assert (code, result["outcome"], result["cause"]) == (1, "failed", "uncovered")
    assert (result["uncovered_rows"], result["rows"]) == (100, right_rows)


def test_its_counts_are_those_of_the_closed_form(guard, linear, tmp_path):
    x = random_rows(1000, seed=9)
    np.save(tmp_path / "x.npy", np.concatenate([x, x[:7]]))
    brittle = exact_margin(linear.weight, linear.bias, x) <= linear.eps
    flagged = Guard.load(linear.bundle).predict(x).brittle
    metrics = tmp_path / "audit.prom"
    code, result = audited(guard, linear.bundle, tmp_path / "x.npy", "--metrics-file", metrics)
    assert (code, result["outcome"], result["model"]) == (0, "passed", "linear")
    assert (result["rows"], result["repeated_rows"], result["calibration_rows"]) == (1000, 7, 0)
    assert result["recall"] == flagged[brittle].mean()
    assert result["false_positive_rate"] == flagged[~brittle].mean()
    assert f"}} {brittle.sum()}.0\n" in metrics.read_text()
    succeed(program("promtool"), "check", "metrics", input=metrics.read_text())


def test_it_names_the_attack_that_skips_rows_and_full_skips_none(guard, linear, tmp_path):
    np.save(tmp_path / "x.npy", random_rows(300, seed=9))
    short, full = (
        audited(guard, linear.bundle, tmp_path / "x.npy", *f)[1] for f in ([], ["--full"])
    )
    assert short["triage"]["skipped_rows"] > 100
    assert full["triage"] is None
    assert short["by_request"] == full["by_request"]
    text = " ".join(guard("audit", linear.bundle, tmp_path / "x.npy")[1].split())
    assert "brittle to a short PGD" in text
    assert "found 0 brittle in a random sample of 20 rows" in text


def test_it_says_when_rows_are_too_few_or_were_calibrated_on(guard, linear):
    code, out, _ = guard("audit", linear.bundle, linear.data)
    assert code == 0
    assert "too few rows to tell" in out
    assert "1,500 rows match those that calibration used, and were left out" in out


def test_calibration_rows_among_others_change_no_figure(guard, linear, tmp_path):
    fresh, used = random_rows(400, seed=9), np.load(linear.data)["x"][:700]
    np.save(tmp_path / "fresh.npy", fresh)
    mixed = np.random.default_rng(0).permutation(np.concatenate([fresh, used, used[:5]]))
    pd.DataFrame(mixed).add_prefix("x").to_csv(tmp_path / "mixed.csv", index=False)
    alone, among = (
        audited(guard, linear.bundle, tmp_path / n)[1] for n in ("fresh.npy", "mixed.csv")
    )
    assert (alone["calibration_rows"], among["calibration_rows"]) == (0, 705)
    assert among["by_request"] == alone["by_request"]


def test_a_stored_bundle_leaves_its_calibration_rows_out_too(guard, tmp_path):
    pd.concat([applicants(30, seed=9), applicants(240)]).to_parquet(tmp_path / "x.parquet")
    result = audited(guard, ROOT / "tests/fixtures/bundle-v4", tmp_path / "x.parquet")[1]
    assert (result["calibration_rows"], result["rows"]) == (240, 30)


def test_a_bundle_that_lost_the_record_of_its_rows_does_not_pass(guard, linear, tmp_path):
    shutil.copytree(linear.bundle, tmp_path / "b", ignore=shutil.ignore_patterns("margins.npz"))
    result = audited(guard, tmp_path / "b", linear.data)[1]
    assert (result["outcome"], result["cause"]) == ("inconclusive", "calibration_unknown")


def test_unseen_images_pass_and_a_set_rich_in_misses_fails(guard, resnet_folder, tmp_path):
    bundle, truth = resnet_folder / "resnet", np.load(shared("truth/resnet_2b_linf.npz"))
    rows, served = images("cifar10", truth["rows"]), Guard.load(bundle)
    missed = (truth["margin"] <= 2 / 255) & ~served.predict(served.prepare(rows)).brittle
    np.save(tmp_path / "natural.npy", rows[:1500])
    np.save(tmp_path / "enriched.npy", rows[missed | (np.arange(len(rows)) < 600)])

    code, natural = audited(guard, bundle, tmp_path / "natural.npy")
    assert (code, natural["outcome"]) == (0, "passed")
    code, enriched = audited(guard, bundle, tmp_path / "enriched.npy")
    assert (code, enriched["outcome"]) == (1, "failed")
    print(*({k: r[k] for k in ("rows", "recall", "recall_interval")} for r in (natural, enriched)))


def test_a_sidecars_scorer_is_audited_on_request(guard, cascade, tmp_path):
    np.save(tmp_path / "x.npy", random_rows(300, seed=9))
    own, sidecar = (audited(guard, cascade, tmp_path / "x.npy", *f)[1] for f in ([], ["--sidecar"]))
    assert own["scorer"] == "cascade" != sidecar["scorer"]
    assert own["brittle_rows"] == sidecar["brittle_rows"]
    assert own["flagged_rows"] < sidecar["flagged_rows"]


@pytest.mark.parametrize("version", [1, 2])
def test_released_bundles_audit_the_released_capture(guard, version):
    fixtures = ROOT / "tests/fixtures"
    code, result = audited(guard, fixtures / f"bundle-v{version}", fixtures / "capture-v1")
    assert (code, result["rows"], result["model"]) == (0, 5, "bundle-v2")


def test_the_loop_closes_from_a_capture_to_a_new_bundle(guard, resnet_folder, tmp_path):
    """The capture knows the normalisation, so none is given again."""
    bundle, capture = shutil.copytree(resnet_folder / "resnet", tmp_path / "m"), tmp_path / "kept"
    rows = images("cifar10", slice(4000, 4380))
    with serving(bundle, "--capture", capture, "--watch") as server, Client(server.grpc) as client:
        eventually(lambda: list(capture.glob("m/*/capture.json")))
        code, result = audited(guard, bundle, capture)
        assert (code, result["outcome"], result["rows"]) == (0, "inconclusive", 0)

        before = client.predict(client.prepare(rows))
        eventually(lambda: server.metric("guard_capture_rows") == len(rows))
        model = shared("models/resnet_2b.onnx")
        assert guard("calibrate", model, capture, "--eps", "2/255", "-o", bundle)[0] == 0
        eventually(lambda: 0 < server.metric("guard_calibration_rows") <= len(rows))
        after = client.predict(client.prepare(rows))
    np.testing.assert_allclose(after.logit_margin, before.logit_margin, atol=1e-5)
    truth = np.load(shared("truth/resnet_2b_linf.npz"))
    theirs = np.sort(truth["margin"][truth["rows"] < 4380])
    ours = np.sort(np.load(bundle / "margins.npz")["margin"])
    assert np.median(ours / theirs) == pytest.approx(1, abs=0.02)


def test_a_pass_by_proofs_on_one_row_says_how_little_it_checked(guard, tmp_path):
    model, rows = (
        save(stumps(2, "BRANCH_LT", [(0, 0.5, -1, 1)]), tmp_path),
        np.random.default_rng(0),
    )
    x = rows.uniform(-1, 2, (400, 2)).astype(np.float32)
    calibration.calibrate(model, x[:200], eps=0.2, out=tmp_path / "b")
    np.save(tmp_path / "one.npy", x[[200, 200]])
    np.save(tmp_path / "many.npy", x[200:])
    one, many = (
        " ".join(guard("audit", tmp_path / "b", tmp_path / name)[1].split())
        for name in ("one.npy", "many.npy")
    )
    assert "of 1 row is brittle" in one
    assert "1 row repeats another" in one
    assert "a check of only 1 row, and up to 84.2% of such traffic may be uncovered" in one
    assert many.endswith("no attack contradicts a proof.")
