import base64
import hashlib
import io
import json
import re
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser

import numpy as np
import pytest
from onnx.helper import make_node
from PIL import Image

import calibration
from calibration.report.quality import Quality, weaknesses
from guard import Guard
from guard.bundle.folder import beside, read_manifest
from support.bundles import PLAIN
from support.graphs import exact_margin, make_model, random_linear, random_rows, save

pytestmark = pytest.mark.slow

CLASSES = ['<img src=x onerror="alert(1)">', "a & {{ 7 * 7 }} $x$", "naïve <script>"]
FILE_NUMBER = re.compile(r"<b>(\d+)")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join("".join(self.words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)

    def pictures(self):
        sources = [
            a["src"].removeprefix("data:image/png;base64,") for t, a in self.tags if t == "img"
        ]
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(s)))) for s in sources]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A bundle from a folder whose names are markup, for a model that takes channels first."""
    folder, (weight, _) = tmp_path_factory.mktemp("photos"), random_linear(3, features=60)
    weight /= np.abs(weight).sum(0)
    nodes = [make_node("Flatten", ["x"], ["a"]), make_node("MatMul", ["a", "w"], ["y"])]
    model = save(make_model(nodes, ["N", 3, 4, 5], ["N", 3], w=weight), folder)
    x = np.random.default_rng(0).integers(0, 256, (300, 4, 5, 3), np.uint8)
    labels = ((x.transpose(0, 3, 1, 2).reshape(300, -1) / 255 - 0.5) @ weight).argmax(1)
    for number, (image, label) in enumerate(zip(x, labels, strict=True)):
        (folder / "x" / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "x" / CLASSES[label] / f"<b>{number}\udcff.png", "PNG")
    calibration.calibrate(model, folder / "x", eps=0.02, mean=0.5, out=folder / "b")
    return x, Page(folder / "b.report.html"), json.loads((folder / "b/report.json").read_text())


def test_class_and_file_names_stay_text(photos):
    _, page, report = photos
    assert [each["name"] for each in report["classes"]] == CLASSES
    assert all(name in page.text for name in CLASSES)
    assert len(FILE_NUMBER.findall(page.text)) == len(report["examples"])
    assert not any(tag == "script" or "onerror" in attributes for tag, attributes in page.tags)


def test_the_page_needs_nothing_else(photos):
    _, page, _ = photos
    links = [v for _, a in page.tags for k, v in a.items() if k.endswith(("href", "src"))]
    ids = [attributes["id"] for _, attributes in page.tags if "id" in attributes]
    assert len(ids) == len(set(ids))
    assert all(link.startswith("data:") or link[1:] in ids for link in links)
    assert "http" not in page.text
    assert [tag for tag, _ in page.tags].count("svg") == 6


def test_the_pictures_are_the_most_brittle_files_and_their_examples(photos):
    x, page, report = photos
    on_top, pictures = page.pictures()[:3], page.pictures()[3:]
    assert len(pictures) == 3 * len(report["examples"]) == 18
    assert np.array_equal(on_top, pictures[:9:3])
    for example, number, clean, moved in zip(
        report["examples"],
        FILE_NUMBER.findall(page.text),
        pictures[::3],
        pictures[1::3],
        strict=True,
    ):
        assert np.array_equal(clean, x[int(number)])
        assert np.abs(moved.astype(int) - clean).max() <= np.ceil(255 * example["margin"])
        assert example["prediction"] != example["adversarial_prediction"]


def test_the_figures_are_the_closed_forms_and_the_page_says_the_same(linear):
    report = json.loads((linear.bundle / "report.json").read_text())
    x, held_out = np.load(linear.data)["x"], np.load(linear.bundle / "held_out.npz")
    margin = exact_margin(linear.weight, linear.bias, x)
    prediction = (x @ linear.weight + linear.bias).argmax(1)

    curve = report["curves"]["robust_against_eps"]
    np.testing.assert_allclose(curve["y"], [np.mean(margin > e) for e in curve["x"]], atol=0.002)
    assert [each["row"] for each in report["examples"]] == np.argsort(margin)[:6].tolist()
    for each in report["classes"]:
        rows = prediction == each["number"]
        assert each["brittle_ratio"] == pytest.approx(np.mean(margin[rows] <= linear.eps), abs=0.01)
        brittle = rows[held_out["row"]] & (held_out["margin"] <= linear.eps)
        assert each["recall"] == np.mean(held_out["score"][brittle] <= report["threshold"])
    for name, scorer in report["scorers"].items():
        roc = report["curves"]["roc"][name]
        assert np.trapezoid(roc["y"], roc["x"]) == pytest.approx(scorer["auroc"], abs=0.002)

    text = Page(beside(linear.bundle, "report.html")).text
    assert f"among them {int(100 * report['recall'])}% of those with a brittle decision" in text
    assert all(f"{scorer['cost']:.2f}x" in text for scorer in report["scorers"].values())
    assert f"changed the class of {report['evasion']['flipped_rows']}." in text
    assert sum(str(value) in text for value in x[report["examples"][0]["row"]]) == 6


def test_examples_of_a_sample_have_their_numbers_in_the_data(linear):
    report = calibration.calibrate(linear.model, linear.data, eps=0.2, sample=200, **PLAIN).report
    exact = exact_margin(linear.weight, linear.bias, np.load(linear.data)["x"])
    rows, margins = zip(*((each.row, each.margin) for each in report.examples), strict=True)
    np.testing.assert_allclose(margins, exact[list(rows)], atol=1e-4)


def test_a_check_that_was_accepted_is_on_record(linear, tmp_path):
    data, out = (random_rows(300), np.arange(300) % 5), tmp_path / "b"
    options = {"accept": ["accuracy", "ties"], "out": out, **PLAIN}
    result = calibration.calibrate(linear.model, data, eps=0.1, **options)
    assert json.loads((out / "report.json").read_text())["accepted"] == ["accuracy"]
    assert read_manifest(out).accepted == ("accuracy",)
    for text in (str(result), Page(out / "report.html").text):
        assert "--accept accuracy: the accuracy is near chance" in text


def test_no_examples_keeps_the_data_out(linear, tmp_path):
    options = {"eps": 0.1, "limit": 300, "report_examples": 0, "out": tmp_path / "b"}
    assert calibration.calibrate(linear.model, linear.data, **options).report.examples == []
    assert "most brittle inputs" not in Page(tmp_path / "b.report.html").text


@pytest.mark.parametrize(
    ("rates", "advice"),
    [
        (
            {"logit": 0.2, "pseudo": 0.1, "gradient": 0.01, "cascade": 0.012},
            "--scorer cascade would",
        ),
        (
            {"logit": 0.2, "pseudo": 0.1, "gradient": 0.01, "cascade": 0.05},
            "--scorer gradient would",
        ),
        ({"logit": 0.2, "pseudo": 0.1, "gradient": 0.3}, "--scorer pseudo would"),
        ({"logit": 0.2, "pseudo": 0.3, "gradient": 0.3}, "--scorer logit is still the best"),
        ({"logit": 0.2, "gradient": 0.3}, "--scorer pseudo, which was not tried"),
    ],
)
def test_weak_consistency_names_the_better_scorer(rates, advice):
    def scorers(tau):
        return {
            name: Quality(tau, 0.9, 0.9, rate, false_positive_rate=rate)
            for name, rate in rates.items()
        }

    (warning,) = weaknesses("logit", scorers(0.6), 0.2)
    assert "consistency is weak" in warning
    assert advice in warning
    assert weaknesses("logit", scorers(0.8), 0.2) == []


def test_the_page_names_what_was_measured(linear):
    report = json.loads((linear.bundle / "report.json").read_text())
    text = Page(beside(linear.bundle, "report.html")).text
    for key, path in (("model", linear.model), ("data", linear.data)):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        assert report[key] == {"name": path.name if key == "model" else None, "sha256": digest}
        assert path.name in text
        assert digest in text
    assert datetime.now(UTC) - datetime.fromisoformat(report["created"]) < timedelta(hours=6)
    assert all(part in text for part in (report["created"][:10], "Effort standard", "0.06 (Linf)"))


def test_every_false_flag_rate_of_the_scorer_in_use_is_the_served_one(linear):
    report = json.loads((linear.bundle / "report.json").read_text())
    x = np.load(linear.data)["x"][np.load(linear.bundle / "held_out.npz")["row"]]
    flagged = Guard.load(linear.bundle).predict(x).brittle
    brittle = exact_margin(linear.weight, linear.bias, x) <= linear.eps
    served = report["scorers"][report["scorer"]]["false_positive_rate"]
    assert served == report["false_positive_rate"]
    assert served == pytest.approx(flagged[~brittle].mean(), abs=0.004)
    assert report["per_thousand_requests"]["flags"] == pytest.approx(1000 * flagged.mean(), abs=1)
