import sys

import numpy as np
import pytest
from onnx.helper import make_node
from PIL import Image

import calibration
from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from guard import Guard, GuardError
from guard.bundle.framing import Framing
from guard.bundle.preprocessing import Preprocessing
from support.graphs import make_model, save

PIXELS = np.random.default_rng(0).integers(256, size=(90, 16, 20, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for number, image in enumerate(PIXELS):
        Image.fromarray(image).save(folder / f"{number:02}.png")
    return folder


def test_arrays_are_framed_as_the_files_were(folder, tmp_path, monkeypatch):
    nodes = [make_node("Flatten", ["x"], ["f"]), make_node("MatMul", ["f", "w"], ["y"])]
    weight = np.random.default_rng(0).normal(size=(192, 2))
    model = save(make_model(nodes, ["N", 3, 8, 8], ["N", 2], w=weight - weight.mean(0)), tmp_path)
    options = {"resize": 10, "crop": 8, "recall": 0.5, "confidence": 0.5}
    calibration.calibrate(model, folder, eps=0.005, out=tmp_path / "b", **options)
    guard = Guard.load(tmp_path / "b")
    framed = load_dataset(folder, reading=Reading.of(options)).x[:]
    by_pillow = np.asarray(Image.fromarray(PIXELS[0]).resize((12, 10), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(framed[0], by_pillow[1:9, 2:10])
    for images in (PIXELS, PIXELS.transpose(0, 3, 1, 2), framed):
        np.testing.assert_allclose(guard.prepare(images), framed.transpose(0, 3, 1, 2) / 255)

    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(GuardError, match=r"margin-guard\[data\]"):
        guard.prepare(PIXELS)


def test_grey_arrays_need_no_channel():
    preprocessing = Preprocessing((1, 4, 4), (0,), (1,), 0, None, framing=Framing(crop=(4, 4)))
    prepared = preprocessing.prepare(PIXELS[..., 0])
    np.testing.assert_allclose(prepared[:, 0], PIXELS[:, 6:10, 8:12, 0] / 255)
