"""A request that names its own eps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton

from calibration.stats.evaluation import calibration_error, reliability
from guard import Client, Guard, GuardError
from support.graphs import exact_margin, random_rows
from support.running import triton_input


def infer(server, x, eps):
    with triton.InferenceServerClient(server.grpc) as client:
        return client.infer("linear", [triton_input("x", x)], parameters={"guard_eps": eps})


@pytest.mark.parametrize(("given", "eps"), [(0.03, 0.03), ("0.12", 0.12), ("51/255", 0.2)])
def test_the_promise_and_the_risk_hold_there_too(server, linear, given, eps):
    x = random_rows(20_000, seed=7)
    brittle = exact_margin(linear.weight, linear.bias, x) <= eps
    reply = infer(server, x, given)
    flagged = reply.as_numpy("guard_brittle")
    assert flagged[brittle].mean() >= 0.95
    assert flagged[~brittle].mean() <= 0.05
    assert calibration_error(reliability(reply.as_numpy("guard_risk"), brittle)) <= 0.02


@pytest.mark.parametrize("given", [1e-6, 50, -0.1, 0.0, 1e308, "1e-320"])
def test_an_eps_out_of_range_is_refused_with_the_range(server, given):
    with pytest.raises(
        triton.InferenceServerException, match=r"INVALID_ARG.*from 0\.\d+ to 0\.\d+"
    ):
        infer(server, random_rows(1), given)


@pytest.mark.parametrize(
    "given",
    ["big", "", "1/0", "nan", float("inf"), True, "1" * 10**5],
    ids=lambda given: repr(given)[:9],
)
def test_an_eps_that_is_no_number_is_refused(server, given):
    with pytest.raises(triton.InferenceServerException, match=r"INVALID_ARG.*expected a number"):
        infer(server, random_rows(1), given)


def test_python_takes_the_eps_that_the_server_takes(server, linear):
    x = random_rows(200)
    expected = infer(server, x, 0.2).as_numpy("guard_brittle")
    with Client(server.grpc) as client:
        for model in (client, Guard.load(linear.bundle)):
            for given in ("51/255", "0.2", np.float32(0.2), np.array(0.2)):
                np.testing.assert_array_equal(model.predict(x, eps=given).brittle, expected)
            for given in ("big", "", "1/0", float("nan"), True, [0.2], 10**400):
                with pytest.raises(GuardError, match=r"eps is .*; give a number, .*'4/255'"):
                    model.predict(x, eps=given)


def test_callers_in_one_batch_each_get_their_own_and_metrics_keep_the_calibrated(server, linear):
    x, choices, guard = random_rows(200), [None, 0.03, 0.2] * 10, Guard.load(linear.bundle)
    before = server.metric("guard_brittle_predictions_total", model="linear")
    with Client(server.grpc) as client, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda eps: client.predict(x, eps=eps), choices))
    assert replies[1].brittle.sum() < replies[0].brittle.sum() < replies[2].brittle.sum()
    for eps, reply in zip(choices, replies, strict=True):
        expected = guard.predict(x, eps=eps)
        np.testing.assert_array_equal(reply.brittle, expected.brittle)
        np.testing.assert_allclose(reply.risk, expected.risk, atol=1e-3)
    counted = server.metric("guard_brittle_predictions_total", model="linear") - before
    assert counted == 30 * replies[0].brittle.sum()


def test_both_commands_take_it(guard, server, linear):
    scored = guard("score", linear.bundle, linear.data, "--eps", "1/5")
    assert scored == guard("predict", server.grpc, linear.data, "--eps", "0.2")
    assert scored[2] != guard("score", linear.bundle, linear.data)[2]
    assert guard("score", linear.bundle, linear.data, "--eps", "9")[0] == 2
