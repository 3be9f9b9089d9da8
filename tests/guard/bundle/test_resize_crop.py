import sys
from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node
from PIL import Image

import calibration
from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from guard import Guard, GuardError
from guard.bundle.input_map import InputMap
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.resize_crop import ResizeCrop
from guard.rows.reader import RowReader
from guard.tensors import TensorSpec
from support.graphs import make_model, save

PIXELS = np.random.default_rng(0).integers(256, size=(90, 16, 20, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for number, image in enumerate(PIXELS):
        Image.fromarray(image).save(folder / f"{number:02}.png")
    return folder


def test_arrays_are_resized_as_the_files_were(folder, tmp_path):
    nodes = [make_node("Flatten", ["x"], ["f"]), make_node("MatMul", ["f", "w"], ["y"])]
    weight = np.random.default_rng(0).normal(size=(192, 2))
    model = save(make_model(nodes, ["N", 3, 8, 8], ["N", 2], w=weight - weight.mean(0)), tmp_path)
    options = {"resize": 10, "crop": 8, "recall": 0.5, "confidence": 0.5}
    calibration.calibrate(model, folder, eps=0.005, out=tmp_path / "b", **options)
    guard = Guard.load(tmp_path / "b")
    resized = load_dataset(folder, reading=Reading.of(options)).x[:]
    by_pillow = np.asarray(Image.fromarray(PIXELS[0]).resize((12, 10), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(resized[0], by_pillow[1:9, 2:10])
    for images in (PIXELS, PIXELS.transpose(0, 3, 1, 2), resized):
        np.testing.assert_allclose(guard.prepare(images), resized.transpose(0, 3, 1, 2) / 255)


def reader(*row_shape, **resize_crop):
    preprocessing = Preprocessing(row_shape, (0,), (1,), 0, None, framing=ResizeCrop(**resize_crop))
    return RowReader(TensorSpec("x", "FP32", row_shape), InputMap(), preprocessing)


def test_grey_arrays_need_no_channel():
    prepared = reader(1, 4, 4, crop=(4, 4)).prepare(PIXELS[..., 0])
    np.testing.assert_allclose(prepared[:, 0], PIXELS[:, 6:10, 8:12, 0] / 255)


def test_images_of_several_sizes_are_resized_one_by_one():
    cropping = reader(3, 4, 4, crop=(4, 4))
    expected = np.stack([PIXELS[0, 6:10, 8:12], PIXELS[1, 2:6, 3:7]]).transpose(0, 3, 1, 2) / 255
    images = [PIXELS[0], PIXELS[1, :8, :10]]
    for each in (images, list(map(Image.fromarray, images))):
        np.testing.assert_allclose(cropping.prepare(each), expected)
    plain = replace(cropping.preprocessing, framing=None)
    with pytest.raises(GuardError, match="all have one shape"):
        RowReader(cropping.spec, InputMap(), plain).prepare(images)


@pytest.mark.parametrize(
    "image", [PIXELS[0], PIXELS[0, :8, :8], PIXELS[0].transpose(2, 0, 1), PIXELS[0, ..., 0]]
)
def test_one_image_without_a_batch_axis_is_refused_before_any_resizing(image, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(GuardError, match="without a batch axis"):
        reader(3, 8, 8, resize=(10,), crop=(8, 8)).prepare(image)
