"""docs/examples.md, as it is written."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.optimize import brentq
from sklearn.datasets import load_sample_image

from guard.cli import guard as commands_of_guard
from support.docs import code_blocks, commands
from support.outside import absent
from support.rest import REST, send
from support.running import serving

pytestmark = pytest.mark.slow

PAGE = "docs/examples.md"


def test_the_pipeline_on_a_csv_file(guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_blocks(PAGE, "python")[1], names := {})
    for _, *arguments in commands(PAGE, "pipeline.onnx"):
        code, _, err = guard(*arguments)
        assert (code, "WARNING" in err) == (0, False), err

    scores, aside = pd.read_csv("scores.csv"), names["aside"].drop(columns="target")
    assert scores["id"].tolist() == aside.index.tolist()
    scaler, model = names["pipeline"]
    slopes = np.abs(model.coef_[0]) / scaler.scale_ * aside.std(ddof=0)
    gaps = np.abs(names["pipeline"].decision_function(aside.to_numpy()))
    slopes["mean texture"] = 0
    # No feature is negative in the data, so one that the attack lowers stops at 0.
    falls = np.outer(2 * names["pipeline"].predict(aside.to_numpy()) - 1, model.coef_[0]) > 0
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


def test_the_credit_model_from_a_csv_file_to_a_flag_over_rest(guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_blocks(PAGE, "python")[2], names := {})
    (tmp_path / "tolerances.toml").write_text(code_blocks(PAGE, "toml")[0])
    (_, *calibrate), (_, _, bundle, *flags) = commands(PAGE, "credit.json")
    code, _, err = guard(*calibrate)
    assert (code, "WARNING" in err) == (0, False), err
    _, url, _, body = shlex.split(next(b for b in code_blocks(PAGE, "sh") if "curl" in b))
    assert flags[-2:] == [REST[0], "8000"]
    with serving(bundle, *flags[:-2], *REST) as server:
        _, reply = send(server.http, url.partition(":8000")[2], body.encode())
    shown = json.loads(code_blocks(PAGE, "json")[0])
    assert {name: reply[name] for name in shown} == shown

    sent = json.loads(body)["instances"][:2]
    column, _, _, value = reply["guard_explanation"][0].split()
    loans = pd.DataFrame([*sent, sent[0] | {column: float(value)}]).drop(columns="id")
    risk = names["model"].predict_proba(loans.astype({"home": names["loans"]["home"].dtype}))[:, 1]
    first, second, explained = (risk > 0.2).tolist()
    assert reply["guard_prediction"][:2] == [first, second]
    assert explained != first


@pytest.mark.install
@pytest.mark.release
def test_the_imagenet_model_on_a_folder(guard, tmp_path, monkeypatch):
    """Its margins, on one image. The calibration would take an hour, so it is only parsed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_model.py").write_text(source := code_blocks(PAGE, "python")[0])
    try:
        exec(f"{source}\nmodule = resnet50()", names := {})
    except OSError:
        absent("needs microsoft/resnet-50 from Hugging Face")
    (tmp_path / "photos").mkdir()
    Image.fromarray(load_sample_image("flower.jpg")).save("photos/Flower.JPG")
    monkeypatch.setattr("calibration.margins.attacks.square.MAX_ROUNDS", 0)  # For time.
    ((_, *margins),) = commands(PAGE, "guard margins")
    assert guard(*margins)[0] == 0
    ((prediction, margin, name),) = pd.read_csv("margins.csv").itertuples(index=False)
    pixels = np.array(Image.open("photos/Flower.JPG").resize((383, 256), Image.BICUBIC))
    pixels = (pixels[16:240, 80:304] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    logits = names["module"](torch.tensor(pixels).float().permute(2, 0, 1)[None]).logits
    assert (prediction, name) == (logits.argmax(), "Flower.JPG")
    assert 0 < margin < 1 / 255
    for _, command, *arguments in commands(PAGE, "-o resnet50"):
        settings = commands_of_guard.context_settings  # Click keeps the first names of --help.
        commands_of_guard.commands[command].make_context(command, arguments, **settings)
