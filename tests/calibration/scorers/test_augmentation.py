import numpy as np
import pytest
from onnx.helper import make_node

from calibration.inputs.problem import load_problem
from calibration.scorers.augmentation import Augmenter
from support.graphs import linear_model, make_model, random_linear, random_rows, save
from support.measuring import images
from support.outside import RESNET, shared


def made(problem, index, count=400):
    augmenter = Augmenter(problem, np.arange(len(problem)), np.random.default_rng(0))
    return np.concatenate(list(augmenter.rows(np.array(index), count, 4)))


@pytest.mark.parametrize("shape", [(12,), (20, 30)], ids=["table", "series"])
def test_what_is_no_image_is_only_mixed_and_only_with_the_rows_that_are_named(tmp_path, shape):
    size = int(np.prod(shape))
    nodes = [make_node("Flatten", ["x"], ["h"]), make_node("MatMul", ["h", "w"], ["y"])]
    model = make_model(nodes, ["N", *shape], ["N", 3], w=random_linear(3, size)[0])
    x = random_rows(50, size)
    rows = made(load_problem(save(model, tmp_path), x.reshape(-1, *shape)), [3, 7])
    share = (rows - x[3]) / (x[7] - x[3])
    assert np.median(np.ptp(share, axis=1)) < 1e-2
    assert -1e-3 < share[:, 0].min() < 0.1 < 0.9 < share[:, 0].max() < 1 + 1e-3


def test_new_rows_stay_within_the_bounds(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(20, 16, 16), dtype=np.uint8)
    rows = made(load_problem(save(linear_model(*random_linear(3, 256)), tmp_path), x), range(20))
    assert (rows.min(), rows.max()) == (0, 1)


@pytest.mark.parametrize(
    ("name", "data", "options", "is_photograph"),
    [("resnet_2b", "cifar10", RESNET, True), ("mnist_relu_9_200", "mnist", {}, False)],
)
def test_images_are_shifted_and_only_photographs_are_mirrored_and_relit(
    name, data, options, is_photograph
):
    problem = load_problem(shared(f"models/{name}.onnx"), images(data, slice(200)), **options)
    side = 32 if is_photograph else 28
    image = problem.rows(np.array([1])).reshape(-1, side, side)
    padded = np.pad(image, [(0, 0), (3, 3), (3, 3)], "reflect")
    shifts = np.stack([padded[:, n // 7 :, n % 7 :][:, :side, :side] for n in range(49)])
    moves = np.concatenate([shifts, shifts[..., ::-1]]).reshape(98, -1)
    rows = made(problem, [1])
    nearest = np.corrcoef(rows, moves)[: len(rows), len(rows) :].argmax(axis=1)
    assert len(set(nearest % 49)) > 30
    assert (nearest >= 49).any() == is_photograph
    assert (np.abs(rows - moves[nearest]).max(axis=1) < 1e-6).any() != is_photograph
