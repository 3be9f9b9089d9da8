"""A model that takes BGR gets it, in calibration and wherever its bundle reads rows."""

import numpy as np
import pytest
from onnx.helper import make_node, set_model_props
from PIL import Image

import calibration
from calibration.data.dataset import load_dataset
from calibration.inputs.problem import load_problem
from guard import Guard, GuardError
from support.bundles import PLAIN
from support.graphs import make_model, save

RGB = np.random.default_rng(0).integers(60, 200, (80, 4, 5, 3), dtype=np.uint8)
WEIGHT = np.random.default_rng(1).normal(size=(60, 4))
WEIGHT -= WEIGHT.mean(0)
PLANES = (RGB[..., ::-1] / 255).transpose(0, 3, 1, 2)
CLASSES = (PLANES.reshape(80, 60) @ WEIGHT).argmax(1)


def model(folder, shape=(3, 4, 5), **declared):
    nodes = [make_node("Flatten", ["x"], ["f"]), make_node("MatMul", ["f", "w"], ["y"])]
    proto = make_model(nodes, ["N", *shape], ["N", 4], w=WEIGHT)
    set_model_props(proto, {f"Image.{key}": value for key, value in declared.items()})
    return save(proto, folder)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number, image in enumerate(RGB):
        Image.fromarray(image).save(folder / f"{number:02}.png")
    return folder


@pytest.mark.parametrize("shape", [(3, 4, 5), (4, 5, 3), (60,)])
def test_the_colours_are_reversed_before_the_mean_is_taken_off(tmp_path, shape):
    mean = np.array([0.1, 0.2, 0.3])
    problem = load_problem(model(tmp_path, shape), RGB, channels="bgr", mean=mean)
    expected = RGB[..., ::-1] / 255 - mean
    expected = expected.transpose(0, 3, 1, 2) if shape[0] == 3 else expected.reshape(80, *shape)
    np.testing.assert_allclose(problem.batch(slice(None)), expected, atol=1e-6)


def test_a_declared_order_holds_for_the_bundle_its_capture_and_its_examples(tmp_path, photos):
    declared, out = model(tmp_path, BitmapPixelFormat="Bgr8"), tmp_path / "b"
    calibration.calibrate(declared, photos, eps=0.01, recall=0.5, out=out, **PLAIN)
    with Guard.load(out, capture=tmp_path / "capture") as guard:
        np.testing.assert_allclose(guard.prepare(RGB), PLANES, atol=1e-6)
        guard.predict(guard.prepare(RGB[:1]))
    captured = load_dataset(tmp_path / "capture").x[:]
    np.testing.assert_allclose(guard.prepare(captured), PLANES[:1], atol=1e-6)
    for same in (load_problem(out, RGB), load_problem(declared, RGB, like=out)):
        np.testing.assert_array_equal(same.prediction, CLASSES)
    found = calibration.verify(out, photos)
    flipped = guard.predict(guard.prepare(found.example[found.confirmed])).prediction
    assert len(flipped)
    assert (flipped != CLASSES[found.confirmed]).all()
    assert np.abs(found.example - RGB.transpose(0, 3, 1, 2) / 255)[found.confirmed].max() < 0.0101


def test_an_array_does_not_say_its_order(tmp_path):
    declared = model(tmp_path, BitmapPixelFormat="bgr8")
    with pytest.raises(GuardError, match="--channels bgr"):
        load_problem(declared, RGB)
    for data, channels in ((RGB, "bgr"), (RGB[..., ::-1], "rgb")):
        np.testing.assert_array_equal(
            load_problem(declared, data, channels=channels).prediction, CLASSES
        )


def test_labels_show_the_other_order(tmp_path):
    with pytest.raises(GuardError, match=r"to 100\.0%.*give --channels bgr"):
        load_problem(model(tmp_path), (RGB, CLASSES))
    with pytest.raises(GuardError, match="give --channels rgb"):
        load_problem(model(tmp_path), (RGB[..., ::-1], CLASSES), channels="bgr")
    with pytest.raises(GuardError, match="three colours"):
        load_problem(model(tmp_path, (60,)), RGB.reshape(80, 60), channels="bgr")


def test_a_declared_range_of_pixels_must_be_answered(tmp_path):
    declared = model(tmp_path, NominalPixelRange="NominalRange_0_255")
    with pytest.raises(GuardError, match="give --std 1/255"):
        load_problem(declared, RGB)
    assert load_problem(declared, RGB, std=1 / 255).batch(slice(None)).max() == RGB.max()
