import numpy as np
import pytest
from onnx.helper import make_node
from scipy.stats import beta

from calibration.inputs.problem import load_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.triage import measure_at_eps
from calibration.running.work import working
from calibration.stats.triage import CutCheck, Triage
from support.graphs import exact_margin, linear_model, make_model, random_linear, random_rows, save
from support.measuring import images
from support.outside import RESNET, shared

pytestmark = pytest.mark.slow


def measured_at_eps(model, x, eps, norm="linf", **options):
    with working(load_problem(model, x, **options)) as work:
        return measure_at_eps(
            work, ThreatModel.of(norm, work.problem.preprocessing), eps, "standard"
        )


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_each_row_of_a_linear_model_gets_the_side_of_the_closed_form(tmp_path, norm):
    weight, bias = random_linear(classes=5)
    x = random_rows(400)
    x = np.concatenate([x, x[:50]])
    exact = exact_margin(weight, bias, x, norm)
    eps = float(np.mean(np.sort(exact[:400])[119:121]))
    found = measured_at_eps(save(linear_model(weight, bias), tmp_path), x, eps, norm)
    assert found.bounds.brittle(eps).tolist() == (exact <= eps).tolist()
    assert (found.bounds.upper >= exact * (1 - 1e-4)).all()
    assert np.median(found.bounds.margin / exact) == pytest.approx(1, abs=0.01)
    assert not found.bounds.unbroken.any()
    triage = found.triage
    assert triage.confirmed_rows + triage.attacked_rows + triage.skipped_rows == 400
    assert triage.skipped_rows > 200


def cliff(steepness):
    """Class 1 leads by x0, less that many times any part of x1 above zero."""
    nodes = [
        make_node("MatMul", ["x", "pick"], ["z"]),
        make_node("Relu", ["z"], ["h"]),
        make_node("MatMul", ["h", "w"], ["y"]),
    ]
    weight = np.array([[0.0, 1], [steepness, 0]])
    return make_model(nodes, ["N", 2], ["N", 2], pick=np.eye(2), w=weight)


def test_the_cut_widens_where_gradients_hide_brittle_rows(tmp_path):
    """No row's gradient shows the cliff, so PGD alone would pass every one."""
    rng = np.random.default_rng(0)
    x = np.float32([rng.uniform(0.16, 0.45, 150), rng.uniform(-0.2, -0.01, 150)]).T
    exact = np.minimum(x[:, 0], (x[:, 0] - 10 * x[:, 1]) / 11)
    found = measured_at_eps(save(cliff(10), tmp_path), x, 0.1)
    first = found.triage.checks[0]
    assert first.brittle_rows > 0
    assert first.brittle_ratio_interval[0] < np.mean(exact <= 0.1) < first.brittle_ratio_interval[1]
    assert "The cut was widened" in str(found.triage)
    assert not found.bounds.brittle(0.1)[exact > 0.1].any()
    assert found.bounds.brittle(0.1)[exact <= 0.1].mean() >= 0.95


def test_it_says_how_many_rows_a_clean_sample_still_allows():
    check = CutCheck.of(1.5, 2100, np.full(100, 2.0), np.full(100, 2.0), np.full(8, 1.2))
    most = int(np.ceil(2000 * beta.ppf(0.975, 1, 100)))
    assert check.passed
    assert f"up to {most} among those skipped" in str(Triage("standard", 900, 108, 2000, [check]))


@pytest.mark.parametrize(
    ("estimate", "sample", "nearest"), [(2, 0.9, 1.2), (2, 2, 0.9), (4, 2, 1.2)]
)
def test_a_brittle_row_or_an_overestimate_fails_the_check(estimate, sample, nearest):
    check = CutCheck.of(1.5, 100, *np.array([[estimate], [sample], [nearest]], float))
    assert not check.passed
    assert check.wider_cut >= 2


def test_it_finds_the_brittle_rows_of_an_independent_attack():
    truth = np.load(shared("truth/resnet_2b_linf.npz"))
    x, brittle = images("cifar10", truth["rows"][:1500]), truth["margin"][:1500] <= 2 / 255
    found = measured_at_eps(shared("models/resnet_2b.onnx"), x, 2 / 255, **RESNET)
    assert found.bounds.brittle(2 / 255)[brittle].mean() >= 0.995
    assert found.triage.attacked_rows <= 100
