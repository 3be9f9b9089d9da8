"""Proofs that take many slices: of a real forest, in Python, embedded and in a sidecar."""

import http.client
import json
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import pytest

import calibration
from guard import Client, Guard
from guard.bundle.folder import read_bundle
from guard.predictor import Predictor
from guard.verification.slices import advance, cut_short
from support.forests import random_forest
from support.graphs import run_onnx, save
from support.rest import REST, send, v2_body
from support.running import serving
from support.wire import MockUpstream

pytestmark = pytest.mark.slow

INFER = "/v2/models/trees/infer"
NAMED = ["guard_confirmed", "guard_proven", "guard_example"]
MODEL = random_forest(np.random.default_rng(3), features=10, outputs=2, trees=80, depth=4)
X = np.float32(np.random.default_rng(1).uniform(1, 2, (600, 10)))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hard")
    calibration.calibrate(save(MODEL, folder), X[:10], eps=0.1, effort="fast", out=folder / "trees")
    return folder / "trees"


@pytest.fixture(scope="module", params=["embedded", "sidecar"])
def served(request, bundle):
    with MockUpstream(lambda x: run_onnx(MODEL, x)).listening() as upstream:
        flags = ["--upstream", upstream.address] if request.param == "sidecar" else []
        with serving(bundle, *REST, "--allow-examples", *flags) as server:
            yield server


def test_a_search_that_is_cut_short_at_any_step_has_only_final_verdicts(bundle):
    predictor = Predictor(read_bundle(bundle), "cpu")
    work = (X[:40], predictor.estimate(X[:40]), predictor.rules.calibrated)
    whole = predictor.proofs.verified(*work)
    search = predictor.proofs.verifying(*work)
    steps = next(n for n in count() if advance(search, 0) is not None)
    assert steps > 2
    for stop in range(1, steps + 1):
        search = predictor.proofs.verifying(*work)
        for _ in range(stop):
            advance(search, 0)
        part = cut_short(search)
        assert (part.proven <= whole.proven).all()
        assert (part.confirmed <= whole.confirmed).all()
    assert part.proven.any()


@pytest.mark.parametrize("asked", [{}, {"eps": 0.15, "outputs": NAMED}])
def test_verdicts_depend_on_neither_the_batch_nor_the_load_and_count_once(served, bundle, asked):
    truth = Guard.load(bundle).predict(X, **asked)
    assert 0 < truth.brittle.sum() < len(X)
    before = served.metric("guard_predictions_total")
    with Client(served.grpc, "trees") as client, ThreadPoolExecutor(8) as pool:
        batches = np.split(X, [400, 500, *range(570, 600)])
        parts = list(pool.map(lambda batch: client.predict(batch, **asked), batches))
    for name in ("brittle", "risk", *(("proven", "confirmed", "example") if asked else ())):
        found = np.concatenate([getattr(part, name) for part in parts])
        assert found.tolist() == getattr(truth, name).tolist(), name
    assert served.metric("guard_predictions_total") == before + len(X)


def test_short_requests_pass_a_long_one_which_ends_with_its_deadline(served):
    def body(x, seconds):
        return v2_body(x, NAMED, parameters={"guard_eps": 0.3, "timeout": int(seconds * 1e6)})

    with closing(http.client.HTTPConnection(served.http, timeout=30)) as long:
        payload = json.dumps(body(np.tile(X, (50, 1)), 2))
        long.request("POST", INFER, payload, {"Content-Type": "application/json"})
        statuses = []
        while not select.select([long.sock], [], [], 0.05)[0]:
            statuses.append(send(served.http, INFER, body(X[:1], 5))[0])
        assert long.getresponse().status == 504
    assert len(statuses) > 1
    assert set(statuses) == {200}
