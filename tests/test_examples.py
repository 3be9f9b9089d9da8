"""The manual's examples of calibration, and the README's table model, as they are written."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.optimize import brentq
from sklearn.datasets import load_sample_image

from guard.cli import guard as commands_of_guard
from support import photos
from support.docs import code_block, code_blocks, commands, curl, on_free_ports
from support.graphs import exact_margin, linear_model, random_linear, random_rows, save
from support.outside import ROOT, absent
from support.rest import outputs_of
from support.running import eventually, serving

pytestmark = pytest.mark.slow

IMAGES, TABLES = "docs/images.md", "docs/tables.md"


@pytest.fixture
def run(guard, tmp_path, monkeypatch):
    """Run lines of a page in an empty folder. Each must succeed without a warning."""
    monkeypatch.chdir(tmp_path)

    def run_lines(*lines):
        for _, *arguments in lines:
            code, out, err = guard(*arguments)
            assert (code, "WARNING" in err) == (0, False), err
        return out

    return run_lines


@pytest.fixture
def credit(run):
    """The variables of the credit example's script, whose files are in the working folder."""
    exec(code_block(TABLES, "python", "XGBClassifier"), names := {})
    Path("tolerances.toml").write_text(code_blocks(TABLES, "toml")[0])
    return names


def test_the_pipeline_on_a_csv_file(run, tmp_path):
    exec(code_block(TABLES, "python", "make_pipeline"), names := {})
    run(*commands(TABLES, "pipeline.joblib"))

    scores, aside = pd.read_csv("scores.csv"), names["aside"].drop(columns="target")
    assert scores["id"].tolist() == aside.index.tolist()
    scaler, model = names["pipeline"]
    slopes = np.abs(model.coef_[0]) / scaler.scale_ * aside.std(ddof=0)
    gaps = np.abs(names["pipeline"].decision_function(aside))
    slopes["mean texture"] = 0
    # No feature is negative in the data, so one that the attack lowers stops at 0.
    falls = np.outer(2 * names["pipeline"].predict(aside) - 1, model.coef_[0]) > 0
    rooms = np.where(falls, aside / aside.std(ddof=0), np.inf)
    exact = np.array(
        [
            brentq(lambda r, room, gap: slopes @ np.minimum(r, room) - gap, 0, 100, pair)
            for pair in zip(rooms, gaps, strict=True)
        ]
    )
    np.testing.assert_allclose(
        np.load("tumours/margins.npz")["margin"], exact, rtol=2e-3, atol=1e-4
    )
    assert scores["brittle"][exact <= 0.25].mean() >= 0.95
    assert json.loads((tmp_path / "tumours/report.json").read_text())["accuracy"] > 0.9


def test_the_credit_model_from_a_csv_file_to_a_flag_over_rest(run, credit):
    calibrate, serve = commands(TABLES, "guard serve")
    run(calibrate)
    with serving(*on_free_ports(serve)) as server:
        reply = curl(TABLES, server)
    shown = json.loads(code_blocks(TABLES, "json")[0])
    assert {name: reply[name] for name in shown} == shown

    sent = json.loads(code_block(TABLES, "sh", "curl").split("'")[1])["instances"][:2]
    column, _, _, value = reply["guard_explanation"][0].split()
    loans = pd.DataFrame([*sent, sent[0] | {column: float(value)}]).drop(columns="id")
    loans = loans.astype({"home": credit["loans"]["home"].dtype})
    risk = credit["model"].predict_proba(loans)[:, 1]
    first, second, explained = (risk > 0.2).tolist()
    assert reply["guard_prediction"][:2] == [first, second]
    assert explained != first


def test_the_credit_models_segments(run, credit):
    run(*commands(TABLES, "--segments"))
    segments = json.loads(Path("credit/report.json").read_text())["segments"]
    homes = credit["loans"]["home"][1500:].value_counts().to_dict()
    assert {home: each["rows"] for home, each in segments["home"].items()} == homes
    kinds = sorted(each["kind"] for each in segments["income"].values())
    assert kinds == [*["band"] * 5, "missing"]


def test_the_readmes_table_goes_from_drafted_tolerances_to_an_audit(run, credit):
    Path("tolerances.toml").unlink()
    draft, calibrate, serve = commands("README.md", "guard tolerances")
    assert commands(TABLES, "guard tolerances") == [draft]
    run(draft, calibrate)
    with serving(*on_free_ports(serve)) as server:
        assert curl("README.md", server)["guard_brittle"] == [False]
        eventually(lambda: server.metric("guard_capture_rows") == 1)
    (audit,) = re.findall(r"`(guard audit .+?)`", (ROOT / "README.md").read_text())
    assert "Passed" in run(audit.split())


def test_a_model_of_transformers_flags_a_jpeg(run):
    """A small ResNet in a folder stands for the one on Hugging Face."""
    paths = photos.write_photos(Path("photos"), 500)
    hub = photos.save_pretrained(Path("hub"), photos.small_resnet(), photos.processor(), paths)
    calibrate, serve = commands(IMAGES, "guard serve")
    run([hub if word.startswith("hf:") else word for word in calibrate])
    report = json.loads(Path("r50/report.json").read_text())
    assert report["flagged_ratio"] == pytest.approx(0.2, abs=0.07)

    photos.photo(np.random.default_rng(1)).save("photo.jpg")
    with serving(*on_free_ports(serve)) as server:
        reply = outputs_of(curl(IMAGES, server))
    expected = photos.pipeline_logits(hub, ["photo.jpg"])
    np.testing.assert_allclose(reply["logits"], expected, atol=1e-3)
    assert reply["guard_prediction"] == expected.argmax()
    assert reply["guard_brittle"].shape == (1,)


def test_a_class_of_ones_own_with_its_state_dict(run):
    Path("fashion_model.py").write_text(source := code_block(IMAGES, "python", "load_state_dict"))
    exec(source, names := {})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = names["Net"]()
    torch.save(module.state_dict(), "weights.pth")
    pixels = np.random.default_rng(0).integers(256, size=(3, 28, 28), dtype=np.uint8)
    Path("images").mkdir()
    for row, each in enumerate(pixels):
        Image.fromarray(each).save(f"images/{row}.png")
    run(*commands(IMAGES, "fashion_model:load"))
    logits = module((torch.tensor(pixels)[:, None] / 255 - 0.286) / 0.353)
    found = pd.read_csv("margins.csv")
    assert found["prediction"].tolist() == logits.argmax(1).tolist()
    assert found["margin"].between(0, 1, inclusive="neither").all()


def test_signals_are_measured_in_l2(run):
    (weight, bias), x = random_linear(classes=3), random_rows(600)
    x /= 4 * np.abs(x).max()  # So that no nearest example lies past the bounds.
    bias = bias - (x @ weight + bias).mean(0)
    save(linear_model(weight, bias), Path(), "signals.onnx")
    np.save("signals.npy", x)
    run(*commands(IMAGES, "signals.onnx"))
    margin = np.load("signals/margins.npz")["margin"]
    np.testing.assert_allclose(margin, exact_margin(weight, bias, x, "l2"), rtol=2e-3, atol=1e-4)


def test_calibrating_and_comparing_from_python(run):
    (weight, bias), x = random_linear(classes=3), random_rows(1200) / 20
    bias = -(x @ weight).mean(0)
    save(linear_model(weight, bias), Path())
    np.savez("data.npz", x=x[:600])
    np.savez("test.npz", x=x[600:])
    exec(code_block("docs/calibration.md", "python", "calibration.calibrate("), names := {})
    brittle = exact_margin(weight, bias, x[:600]) <= 2 / 255
    assert names["result"].report.flagged_ratio == pytest.approx(brittle.mean(), abs=0.06)

    shutil.copytree("bundle", "bundle-2")
    exec(code_block("docs/calibration.md", "python", "calibration.compare("), names)
    assert (names["comparison"].newly_brittle_rows, names["comparison"].passed) == (0, True)


@pytest.mark.install
@pytest.mark.release
def test_the_imagenet_model_on_a_folder(guard, tmp_path, monkeypatch):
    """Its margins, on one image. The calibration would take an hour, so it is only parsed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_model.py").write_text(source := code_block(IMAGES, "python", "def resnet50"))
    try:
        exec(f"{source}\nmodule = resnet50()", names := {})
    except OSError:
        absent("needs microsoft/resnet-50 from Hugging Face")
    (tmp_path / "photos").mkdir()
    Image.fromarray(load_sample_image("flower.jpg")).save("photos/Flower.JPG")
    monkeypatch.setattr("calibration.margins.attacks.square.MAX_ROUNDS", 0)  # For time.
    ((_, *margins),) = commands(IMAGES, "guard margins my_model")
    assert guard(*margins)[0] == 0
    ((prediction, margin, name),) = pd.read_csv("margins.csv").itertuples(index=False)
    pixels = np.array(Image.open("photos/Flower.JPG").resize((383, 256), Image.BICUBIC))
    pixels = (pixels[16:240, 80:304] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    logits = names["module"](torch.tensor(pixels).float().permute(2, 0, 1)[None]).logits
    assert (prediction, name) == (logits.argmax(), "Flower.JPG")
    assert 0 < margin < 1 / 255
    for _, command, *arguments in commands(IMAGES, "-o resnet50"):
        settings = commands_of_guard.context_settings  # Click keeps the first names of --help.
        commands_of_guard.commands[command].make_context(command, arguments, **settings)
