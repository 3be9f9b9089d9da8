"""The report's first screen, and its everyday changes against Pillow and a model in numpy."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import calibration
from support.bundles import PLAIN
from support.photos import by_pillow, encoded

pytestmark = pytest.mark.slow


def resized(image, method=Image.Resampling.BICUBIC):
    return image.resize((10, 10), method).crop((1, 1, 9, 9))


def tensor(image):
    return np.asarray(image).transpose(2, 0, 1) / 255 - 0.5


CHANGES = {
    "jpeg": lambda image: by_pillow(encoded(image, "JPEG", quality=75)),
    "shift": lambda image: tensor(resized(image))[:, :, [0, *range(7)]],
    "interpolation": lambda image: tensor(resized(image, Image.Resampling.BILINEAR)),
    "brightness": lambda image: tensor(resized(image).point(lambda level: round(1.05 * level))),
}


def text_of(page):
    body = Path(page).read_text().partition("<main>")[2]
    return " ".join(re.sub(r"<svg.*?</svg>|<[^>]*>", " ", body, flags=re.S).split())


@pytest.mark.parametrize("name", CHANGES)
def test_each_change_has_its_flips_and_who_foresees_them(pictures, name):
    report = json.loads((pictures.bundle / "report.json").read_text())
    (found,) = (each for each in report["everyday_changes"] if each["name"] == name)
    held_out = np.load(pictures.bundle / "held_out.npz")
    images = [Image.open(pictures.photos[row]) for row in held_out["row"]]
    logits = pictures.logits(np.stack([tensor(resized(each)) for each in images]))
    changed = pictures.logits(np.stack(list(map(CHANGES[name], images))))
    flipped = logits.argmax(1) != changed.argmax(1)
    flagged = held_out["score"] <= report["threshold"]
    confidence = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True)).max(1)
    unsure = confidence <= np.sort(confidence)[flagged.sum() - 1]

    assert found["rows"] == len(images)
    assert flipped.any()
    assert found["flipped_rows"] == flipped.sum()
    assert found["caught_ratio"] == pytest.approx(flagged[flipped].mean())
    assert found["softmax_caught_ratio"] == pytest.approx(unsure[flipped].mean())


def test_arrays_get_the_changes_in_any_units_and_other_rows_none(pictures, linear):
    x = np.stack([resized(Image.open(path)) for path in pictures.photos])

    def flips(data, **options):
        report = calibration.calibrate(pictures.model, data, **options, **PLAIN).report
        return [each.flipped_rows for each in report.everyday_changes]

    in_bytes = flips(x, eps=2 / 255, mean=0.5)
    assert min(in_bytes) > 0
    assert flips(np.float32(x / 255).transpose(0, 3, 1, 2), eps=2 / 255, mean=0.5) == in_bytes
    assert flips(np.float32(x), eps=2, mean=127.5, std=255, bounds=(0, 255)) == in_bytes
    assert json.loads((linear.bundle / "report.json").read_text())["everyday_changes"] == []


def test_the_first_screen_says_what_brittle_means_shows_it_and_counts_the_reviews(pictures):
    page = pictures.bundle.with_suffix(".report.html")
    flags = json.loads((pictures.bundle / "report.json").read_text())["per_thousand_requests"]
    first = page.read_text().partition("<h2>")[0]
    assert first.count('<img alt="A brittle input"') == 3
    text = text_of(page).partition("Does it foresee")[0]
    assert f"About {flags['flags'] / 10:.0f} in 100 images would be flagged" in text
    assert "no pixel moves by more than 2 on its scale from 0 to 255, which is too little" in text
    assert f"{flags['flags']} reviews in 1,000 requests" in text
    assert len(re.findall(r"(?:ant|bee|cat) turns into", text)) == 3
    assert not re.search(r"\b(eps|norm|margin|scorer|Linf|PGD)\b", text)
    assert re.findall("<h2>(.*)</h2>", page.read_text())[-1] == "The method's details"


def test_where_most_is_flagged_the_headline_says_so_and_names_the_flag(linear, tmp_path):
    options = {"eps": 0.25, "limit": 400, "out": tmp_path / "b", **PLAIN}
    result = calibration.calibrate(linear.model, linear.data, **options)
    assert result.report.flagged_ratio > 0.5
    (headline,) = re.findall("<h1>(.*)</h1>", (tmp_path / "b/report.html").read_text())
    for said in (headline, " ".join(str(result).split())):
        assert said.startswith("The flag would mark most of the traffic")
        assert "--flag-share" in said
    assert "most of the traffic" not in (linear.bundle / "report.html").read_text()
