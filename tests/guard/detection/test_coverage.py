"""Uncovered rows: in a `Guard`, in the server and in the sidecar."""

from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier

import calibration
from guard import Client, Guard, GuardError
from guard.bundle.preprocessing import Preprocessing
from guard.detection.coverage import Coverage, Reason
from guard.tensors import TensorSpec
from support.bundles import NO_CHECKS, PLAIN
from support.graphs import linear_model, random_rows, run_onnx, save
from support.measuring import images
from support.outside import RESNET
from support.running import serving
from support.wire import MockUpstream, infer

COUNTER = "guard_uncovered_predictions_total"
X = random_rows(60, seed=3).clip(-3, 3)


@given(
    mean=st.floats(-2, 2),
    std=st.floats(1 / 255, 4),
    tensor=st.sampled_from(["FP16", "FP32", "FP64"]),
    arithmetic=st.sampled_from([np.float16, np.float32, np.float64]),
)
def test_rounding_is_forgiven_and_two_more_pixel_levels_are_not(mean, std, tensor, arithmetic):
    if arithmetic is np.float16 or tensor == "FP16":
        mean = abs(mean) / 2  # As for pixels. Farther out, float16 cannot hold a pixel level.
    spec = TensorSpec("x", tensor, (1,))
    coverage = Coverage(spec, Preprocessing((1,), (mean,), (std,), 0, (0.0, 1.0)))
    levels = np.arange(256, dtype=arithmetic)[:, None]
    sent = (levels / arithmetic(255) - arithmetic(mean)) / arithmetic(std)
    assert coverage.reasons(sent.astype(spec.dtype)) is None
    beyond = (np.array([[-2], [257], [np.nan], [np.inf]]) / 255 - mean) / std
    reasons = coverage.reasons(beyond.astype(spec.dtype))
    assert list(reasons) == [Reason.OUT_OF_BOUNDS] * 2 + [
        Reason.MISSING_VALUE,
        Reason.OUT_OF_BOUNDS,
    ]


@pytest.mark.slow
def test_normalised_images_are_never_uncovered_and_raw_pixels_always_are(resnet_folder):
    guard, pixels = Guard.load(resnet_folder / "resnet"), images("cifar10").transpose(0, 3, 1, 2)
    # Raw pixels are hardest to tell in a dark image, and rounding matters most at 0 and at 255.
    by_brightness = pixels.max((1, 2, 3)).argsort(kind="stable")
    pixels = pixels[np.r_[by_brightness[:500], by_brightness[-500:]]]
    assert [len(np.unique(pixels[:, channel])) for channel in range(3)] == [256] * 3
    mean, std = (np.reshape(RESNET[name], (3, 1, 1)) for name in ("mean", "std"))
    for kind in (np.float16, np.float32, np.float64):
        batch = (pixels.astype(kind) / kind(255) - mean.astype(kind)) / std.astype(kind)
        assert not guard.predict(batch).uncovered.any()
    for wrong in (pixels, (pixels - mean) / std):
        verdicts = guard.predict(wrong.astype(np.float32))
        assert verdicts.uncovered.all()
        assert verdicts.brittle.all()


@pytest.fixture(scope="module")
def bounded(linear, tmp_path_factory):
    """The linear model within [-3, 3], with a first feature that stays above -2.5."""
    out, x = tmp_path_factory.mktemp("bounded") / "linear", random_rows(350).clip(-2.5, 3)
    threat = {"bounds": (-3, 3), "feature_bounds": {0: (-2.5, None)}}
    calibration.calibrate(linear.model, x, eps=0.1, out=out, **threat, **NO_CHECKS)
    return out


@pytest.mark.parametrize("where", ["in process", "server", "sidecar"])
@pytest.mark.parametrize("eps", [None, 0.2])
def test_only_the_row_that_is_outside_the_bounds_is_affected(linear, bounded, where, eps):
    x = X.clip(-2.5)
    usual = Guard.load(bounded).predict(x, eps=eps)
    x[3, 5], x[7, 0] = 40, -2.6
    outside = np.isin(np.arange(len(x)), [3, 7])
    with ExitStack() as stack:
        model = Guard.load(bounded)
        if where != "in process":
            upstream = stack.enter_context(MockUpstream(linear.logits).listening())
            flags = ["--upstream", upstream.address] if where == "sidecar" else []
            server = stack.enter_context(serving(bounded, *flags))
            model = stack.enter_context(Client(server.grpc))
        verdicts = model.predict(x, eps=eps)
        if where != "in process":
            assert server.metric(COUNTER) == server.metric(COUNTER, reason="out_of_bounds") == 2
            assert infer(server.grpc, x).as_numpy("guard_uncovered") is None
            named = infer(server.grpc, x, outputs=["guard_uncovered"])
            assert named.as_numpy("guard_uncovered").tolist() == outside.tolist()
    assert verdicts.uncovered.tolist() == outside.tolist()
    assert verdicts.brittle.tolist() == (usual.brittle | outside).tolist()
    np.testing.assert_allclose(verdicts.margin, np.where(outside, 0, usual.margin), atol=1e-5)
    np.testing.assert_allclose(verdicts.risk, np.where(outside, 1, usual.risk), atol=1e-3)
    np.testing.assert_allclose(verdicts.outputs["y"], linear.logits(x), atol=1e-3)


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_sidecar_forwards_what_it_cannot_judge(linear):
    def too_busy_for_probes_of_version_2(request, context):
        if request.id == "guard-probe" and request.model_version == "2":
            context.abort(grpc.StatusCode.UNAVAILABLE, "not now")

    upstream = MockUpstream(lambda x: linear.logits(np.resize(np.nan_to_num(x), (len(x), 12))))
    upstream.before_reply = too_busy_for_probes_of_version_2
    gap, overflow = X[:3].copy(), X[:3].copy()
    gap[1, 4], overflow[2] = np.nan, 3e38
    with upstream.listening(), serving(linear.bundle, "--upstream", upstream.address) as sidecar:
        for x, fields, reason, expected in [
            (gap, {}, "missing_value", [False, True, False]),
            (overflow, {}, "non_finite_logits", [False, False, True]),
            (X[:3, :5], {}, "shape", [True] * 3),
            (X[:3], {"model_version": "2"}, "unprobed_version", [True] * 3),
        ]:
            reply = infer(sidecar.grpc, x, outputs=["y", "guard_uncovered"], **fields)
            np.testing.assert_array_equal(reply.as_numpy("y"), upstream.scores(x))
            assert reply.as_numpy("guard_uncovered").tolist() == expected
            assert sidecar.metric(COUNTER, reason=reason) == sum(expected)


def test_a_network_has_no_answer_for_a_gap_and_a_forest_has(linear, tmp_path):
    gap = X[:3].copy()
    gap[1, 4] = np.nan
    with pytest.raises(GuardError, match="NaN or infinity in row 1"):
        Guard.load(linear.bundle).predict(gap)

    x = random_rows(200)
    forest = RandomForestClassifier(10, random_state=0).fit(x, x[:, 0] + x[:, 4] > 0)
    model = to_onnx(forest, x[:1], options={"zipmap": False})
    model.graph.input[0].name = model.graph.node[0].input[0] = "x"
    calibration.calibrate(save(model, tmp_path), x, eps=0.5, effort="fast", out=tmp_path / "linear")
    assert Guard.load(tmp_path / "linear").predict(gap).uncovered.tolist() == [False, True, False]
    with serving(tmp_path / "linear") as server:
        assert infer(server.grpc, gap).as_numpy("label").tolist() == run_onnx(model, gap).tolist()
        assert server.metric(COUNTER, reason="missing_value") == 1


def test_a_float16_model_covers_its_own_bounds(linear, tmp_path):
    model = save(linear_model(linear.weight, linear.bias, dtype=np.float16), tmp_path)
    pixels = np.random.default_rng(0).choice(np.uint8([0, 90, 255]), (350, 12))
    calibration.calibrate(model, pixels, eps=0.05, mean=0.45, std=0.22, out=tmp_path / "b", **PLAIN)
    guard = Guard.load(tmp_path / "b")
    assert not guard.predict(guard.prepare(pixels)).uncovered.any()
    assert guard.predict(pixels.astype(np.float16)).uncovered.all()


def test_an_unknown_extra_output_is_refused_by_name(server):
    parameters = {"guard_extra_outputs": {"string_param": "guard_other"}}
    with pytest.raises(grpc.RpcError, match=r"guard_uncovered.*guard_other"):
        infer(server.grpc, X, parameters=parameters)
