import json
import sys

import numpy as np
import pytest
import torch
from torch import nn

import calibration
from calibration.inputs.problem import load_problem
from guard import Guard, GuardError
from support.graphs import exact_margin, random_rows
from support.measuring import attack

pytestmark = pytest.mark.slow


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
        (nn.Embedding(5, 2), "token ids"),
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


class FlattensByView(nn.Module):
    """`view` fails on what a convolution makes of a batch with channels-last strides."""

    def __init__(self, channels):
        super().__init__()
        self.conv, self.layer = nn.Conv2d(channels, 4, 3), nn.Linear(144, 3)

    def forward(self, x):
        return self.layer(self.conv(x).view(x.size(0), -1))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("layout", ["last", "first", "transposed"])
def test_a_module_gets_its_rows_with_the_usual_strides(channels, layout):
    module, last = FlattensByView(channels), np.random.default_rng(0).random((5, 8, 8, channels))
    last = last.astype(np.float32)
    transposed = last.transpose(0, 3, 1, 2)
    first = transposed.flatten().reshape(transposed.shape)
    problem = load_problem(module, {"last": last, "first": first, "transposed": transposed}[layout])
    np.testing.assert_allclose(problem.logits, module(torch.tensor(first)).detach(), atol=1e-5)


def test_a_refusal_shows_the_shape_that_caused_the_modules_error():
    with pytest.raises(GuardError, match=r"shape \[1, 8, 8\] .*to have 3 channels, but got 1"):
        load_problem(FlattensByView(3), np.zeros((5, 8, 8, 1), np.float32))


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.layer, self.wrap = nn.Linear(12, 3), wrap

    def forward(self, x):
        return self.wrap(self.layer(x), x)


def assert_exact(margin, layer, x):
    weight, bias = layer.weight.detach().numpy().T, layer.bias.detach().numpy()
    np.testing.assert_allclose(margin, exact_margin(weight, bias, x), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("wrap", "output"),
    [(lambda z, x: {"hidden": x, "logits": z}, None), (lambda z, x: (x, z), "1")],
)
def test_the_scores_are_found_among_a_modules_outputs(wrap, output):
    module, x = Wrapped(wrap), random_rows(5)
    assert_exact(attack(module, x, output=output)["margin"], module.layer, x)


def test_an_export_that_differs_from_the_module_is_refused():
    module = Wrapped(lambda z, _: z + float(torch.onnx.is_in_onnx_export()))
    with pytest.raises(GuardError, match="other outputs than the module"):
        attack(module, random_rows(5))


@pytest.mark.parametrize("shapes", [None, ({0: torch.export.Dim.AUTO},)], ids=["fixed", "free"])
def test_a_pt2_file_is_loaded_only_on_request(guard, tmp_path, monkeypatch, shapes):
    layer, x = nn.Linear(12, 3), random_rows(5)
    program = torch.export.export(layer, (torch.ones(2, 12),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    np.save(tmp_path / "x.npy", x)
    rest = [tmp_path / "x.npy", "-o", tmp_path / "out.npz"]
    assert guard("margins", tmp_path / "m.pt2", *rest, "--trust-model")[0] == 0
    assert_exact(np.load(tmp_path / "out.npz")["margin"], layer, x)

    monkeypatch.setattr(torch.export, "load", lambda *_: pytest.fail("it was loaded"))
    code, _, err = guard("margins", (tmp_path / "m.pt2").rename(tmp_path / "m.onnx"), *rest)
    assert (code, "--trust-model" in err) == (2, True)


def test_a_factory_in_the_working_folder(guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "our_models").mkdir()
    (tmp_path / "our_models/nets.py").write_text(
        "import torch\nlayer = torch.nn.Linear(12, 3)\n"
        "def build():\n    print('building')\n    return layer\n"
    )
    np.save("x.npy", x := random_rows(5))
    code, out, _ = guard("margins", "our_models.nets:build", "x.npy", "-o", "out.npz", "--json")
    assert (code, json.loads(out)["rows"]) == (0, 5)
    assert_exact(np.load("out.npz")["margin"], sys.modules["our_models.nets"].layer, x)
    code, _, err = guard("margins", "our_models.nets:absent", "x.npy", "-o", "out.npz")
    assert (code, "AttributeError" in err) == (2, True)


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        ("nets.py:build", "write nets:build\n"),
        ("nets.py", "write nets:FUNCTION"),
        ("our-code/nets.py:build", "write nets:build, with our-code on PYTHONPATH"),
    ],
)
def test_a_factory_named_by_its_file_is_told_how_to_name_it(
    guard, tmp_path, monkeypatch, model, remedy
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "our-code").mkdir()
    (tmp_path / model.partition(":")[0]).write_text("import torch\n")
    np.save("x.npy", random_rows(5))
    code, _, err = guard("margins", model, "x.npy", "-o", "out.npz")
    assert (code, remedy in err) == (2, True), err
