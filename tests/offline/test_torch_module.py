import numpy as np
import pytest
import torch
from torch import nn

import calibration
from guard import Guard, GuardError
from support.graphs import exact_margin, random_rows
from support.measuring import attack


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def test_a_module_in_train_mode_is_measured_in_eval_mode_and_left_as_it_was():
    module = nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(0.5), nn.Linear(12, 3), nn.Dropout())
    module[0].running_mean.fill_(0.5)
    module[0].running_var.fill_(4)
    module[3].eval()
    state, x = {name: value.clone() for name, value in module.state_dict().items()}, random_rows(30)

    margin = attack(module, x)["margin"]

    weight, bias = state["2.weight"].numpy().T, state["2.bias"].numpy()
    np.testing.assert_allclose(
        margin, exact_margin(weight / 2, bias, x - 0.5), rtol=1e-3, atol=1e-4
    )
    assert [part.training for part in module.modules()] == [True, True, True, True, False]
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, training=True)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (AlwaysDrops(), "differently each time"),
        (nn.Linear(5, 2), r"rows of shape \[12\]"),
        (nn.LSTM(12, 2), "something other than a tensor"),
    ],
)
def test_an_unfit_module_is_refused_and_keeps_its_mode(module, cause):
    with pytest.raises(GuardError, match=cause):
        calibration.calibrate(module, random_rows(100), eps=0.1)
    assert module.training


def test_an_image_module_calibrates_and_serves(tmp_path):
    module = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3, bias=False)
    )
    x = np.random.default_rng(0).integers(256, size=(200, 8, 8, 3), dtype=np.uint8)
    calibration.calibrate(module, x, eps=0.02, mean=0.5, std=0.1, out=tmp_path / "b")
    guard = Guard.load(tmp_path / "b")
    expected = module((torch.tensor(x).permute(0, 3, 1, 2) / 255 - 0.5) / 0.1).detach()
    np.testing.assert_allclose(
        guard.predict(guard.prepare(x)).outputs["output"], expected, atol=1e-5
    )
