"""A bundle holds no row, id or text from the data. Marks are planted, and every byte searched."""

import base64
import io
import itertools
import json
import re
import shutil
import zipfile

import numpy as np
import pytest
from onnx.helper import make_node
from PIL import Image

import calibration
from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from calibration.running import tasks
from calibration.running.provenance import digest
from guard import Guard
from support.bundles import PLAIN
from support.graphs import linear_model, make_model, random_linear, save
from support.outside import ROOT
from support.tables import HOMES, THREAT, applicants, scorecard

pytestmark = pytest.mark.slow

MARK = "hush"


def every_byte(folder):
    """Of each file, with the members of archives and the pixels of pictures unpacked."""
    parts = []
    for path in folder.iterdir():
        parts += [path.name.encode(), content := path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                parts += map(archive.read, archive.namelist())
        for picture in re.findall(rb"base64,([\w+/=]+)", content):
            parts.append(Image.open(io.BytesIO(base64.b64decode(picture))).tobytes())
    return b"\n".join(parts)


def holds_mark(content):
    return any(MARK.encode(form) in content for form in ("utf-8", "utf-32-le"))


def count_held(content, values):
    """How many of these float32 numbers are there: in binary, in either width, or in digits."""
    forms = [(v.tobytes(), np.float64(v).tobytes(), f"{v:.9f}"[:9].encode()) for v in values]
    return sum(any(form in content for form in each) for each in forms)


def test_a_table_leaves_no_id_text_name_or_value_even_over_an_older_bundle(tmp_path):
    frame = applicants(400)
    frame.insert(0, "who", [f"{MARK}-{number}" for number in range(400)])
    frame.loc[::50, "home"] = f"{MARK} lane"
    (tmp_path / MARK).mkdir()
    frame.to_csv(data := tmp_path / MARK / f"{MARK}.csv", index=False)
    out = shutil.copytree(ROOT / "tests/fixtures/bundle-v4", tmp_path / "b")
    for name in ("report.html", "report.json", "margins.npz", "clever.npz", "held_out.npz"):
        (out / name).write_text(MARK)
    model = save(scorecard(), tmp_path)
    calibration.calibrate(model, data, eps=0.4, id_column="who", effort="fast", out=out, **THREAT)

    content, page = every_byte(out), (tmp_path / "b.report.html").read_bytes()
    incomes = frame["income"].to_numpy()
    assert not holds_mark(content)
    assert count_held(content, incomes) == 0
    assert f"{MARK}.csv".encode() in page
    examples = json.loads((out / "report.json").read_text())["examples"]
    assert [each["name"] for each in examples] == [None] * 6
    assert all(f">{MARK}-{each['row']}<".encode() in page for each in examples)


def test_an_older_bundle_as_the_model_passes_on_no_text_of_its_data(tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/bundle-v4", tmp_path / "old")
    manifest = json.loads((old / "manifest.json").read_text())
    manifest["model"]["wiring"]["texts"][-1].append(MARK)
    manifest["preprocessing"]["table"][-1]["texts"].append(MARK)
    (old / "manifest.json").write_text(json.dumps(manifest))
    calibration.calibrate(old, applicants(600), accept="lost-report", out=tmp_path / "b", **PLAIN)
    assert not holds_mark(every_byte(tmp_path / "b"))


def test_a_captured_unknown_text_is_left_out_for_a_model_that_may_know_it(tmp_path):
    frame = applicants(200).replace({"home": {"étage": "barge"}})
    model = save(scorecard(), tmp_path)
    calibration.calibrate(model, frame, eps=0.4, recall=0.5, out=tmp_path / "b", **PLAIN)
    with Guard.load(tmp_path / "b", capture=tmp_path / "capture") as guard:
        guard.predict(frame)
    for homes, lost in ((HOMES, 0), ([*HOMES, "barge"], (frame["home"] == "barge").sum())):
        reading = Reading(vocabularies=(None, None, None, None, tuple(homes)), takes_missing=True)
        assert load_dataset(tmp_path / "capture", None, reading).left_out.uncovered == lost


def test_a_folder_of_images_leaves_no_file_name_and_no_pixels(tmp_path):
    weight, _ = random_linear(3, features=48)
    nodes = [make_node("Flatten", ["x"], ["a"]), make_node("MatMul", ["a", "w"], ["y"])]
    model = save(make_model(nodes, ["N", 4, 4, 3], ["N", 3], w=weight), tmp_path)
    images = np.random.default_rng(0).integers(0, 256, (200, 4, 4, 3), np.uint8)
    (folder := tmp_path / MARK).mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{MARK}{number}.png")
    (folder / f"{MARK}.txt").write_text("Not an image.")
    calibration.calibrate(model, folder, eps=0.04, mean=0.5, out=tmp_path / "b")

    def images_in(content):
        scaled = np.float32(images) / 255
        forms = zip(images, scaled, scaled - np.float32(0.5), strict=True)
        return sum(any(form[0].tobytes() in content for form in each) for each in forms)

    content = every_byte(tmp_path / "b")
    assert (holds_mark(content), images_in(content)) == (False, 0)
    (tmp_path / "page").mkdir()
    shutil.copy(tmp_path / "b.report.html", tmp_path / "page")
    page = every_byte(tmp_path / "page")
    assert (holds_mark(page), images_in(page)) == (True, 6)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A bundle on four columns with 20 values each, all its possible rows, and its own."""
    folder = tmp_path_factory.mktemp("narrow")
    possible = np.float32(list(itertools.product(np.arange(-10, 10) / 4, repeat=4)))
    x = np.random.default_rng(0).permutation(possible)[:400]
    model = save(linear_model(*random_linear(3, features=4)), folder)
    calibration.calibrate(model, x, eps=0.2, scorer="logit", out=folder / "b")
    return folder / "b", possible, x


def test_no_digest_of_a_guessable_row_is_there_to_check_a_guess_against(narrow):
    bundle, _, x = narrow
    content = every_byte(bundle)
    assert not any(digest(row.tobytes())[:8] in content for row in x)
    assert len(np.load(bundle / "margins.npz")["margin"]) == 400


def test_the_margins_beside_such_a_bundle_are_reused(narrow, monkeypatch):
    bundle, _, x = narrow
    monkeypatch.setattr(tasks.Attack, "__call__", lambda *_: pytest.fail("it measured again"))
    options = {"eps": 0.3, "report_examples": 0}
    assert calibration.calibrate(bundle, x, **options, **PLAIN).report.rows == 400


def test_such_a_bundle_keeps_its_rows_out_of_an_audit_wherever_it_is(guard, narrow, tmp_path):
    bundle, possible, x = narrow
    others = np.random.default_rng(0).permutation(possible)[400:800]
    np.save(tmp_path / "x.npy", np.concatenate([others, x]))
    home, away = (
        json.loads(guard("audit", each, tmp_path / "x.npy", "--json")[1])
        for each in (bundle, shutil.copytree(bundle, tmp_path / "b"))
    )
    assert (home["calibration_rows"], home["rows"]) == (400, 400)
    assert 400 < away["calibration_rows"] < 460
