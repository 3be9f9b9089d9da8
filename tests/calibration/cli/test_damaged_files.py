"""A damaged model or data file ends in a result or in exit 2, and earlier results stay whole."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from support.forests import random_forest
from support.graphs import random_rows, relu_model, save

pytestmark = pytest.mark.slow

TRIALS = 12
X = np.float32(1.5 + random_rows(3, 4) / 9)


def damaged(content, rng):
    """Cut short, or with a few bytes changed or left out."""
    content = bytearray(content)
    place = int(rng.integers(len(content)))
    match rng.integers(3):
        case 0:
            del content[place:]
        case 1:
            del content[place : place + 4]
        case _:
            for each in rng.integers(len(content), size=2):
                content[each] = rng.integers(256)
    return content


@pytest.fixture
def files(tmp_path):
    save(relu_model((4, 3, 2)), tmp_path, "network.onnx")
    save(random_forest(np.random.default_rng(0), 4, 2, trees=2, depth=2), tmp_path, "trees.onnx")
    np.save(tmp_path / "x.npy", X)
    np.savez_compressed(tmp_path / "x.npz", x=X, y=[0, 1, 0])
    table = pd.DataFrame(X, columns=list("abcd"))
    table.to_csv(tmp_path / "x.csv", index=False)
    table.to_parquet(tmp_path / "x.parquet")
    for suffix, dtype in (("png", np.uint16), ("tif", np.float32), ("jpg", np.uint8)):
        (tmp_path / suffix).mkdir()
        Image.fromarray((9 * X[0]).reshape(2, 2).astype(dtype)).save(
            tmp_path / suffix / f"a.{suffix}"
        )
    return tmp_path


@pytest.mark.parametrize(
    "name",
    [
        "network.onnx",
        "trees.onnx",
        "x.npy",
        "x.npz",
        "x.csv",
        "x.parquet",
        "png/a.png",
        "tif/a.tif",
        "jpg/a.jpg",
    ],
)
def test_no_damage_ends_in_a_traceback(guard, files, name):
    pair = (name, "x.npy") if name.endswith("onnx") else ("network.onnx", name.split("/")[0])
    command = [
        "margins",
        *(files / each for each in pair),
        "--effort",
        "fast",
        "-o",
        files / "out.csv",
    ]
    assert guard(*command)[0] == 0
    whole, rng, codes = (files / name).read_bytes(), np.random.default_rng(0), []
    for _ in range(TRIALS):
        earlier = (files / "out.csv").read_bytes()
        (files / name).write_bytes(damaged(whole, rng))
        code, _, errors = guard(*command)
        codes.append(code)
        assert "Traceback" not in errors
        if code:
            assert (code, (files / "out.csv").read_bytes()) == (2, earlier), errors
            assert ";" in errors.splitlines()[-1]  # Between the cause and the remedy.
    assert 2 in codes
