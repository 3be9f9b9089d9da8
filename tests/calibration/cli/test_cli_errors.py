"""Bad input gets one line and exit code 2, before any long work, and leaves no file behind."""

import os
import shutil
import socket

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

from calibration.running import tasks
from support.graphs import linear_model, make_model, random_rows, save
from support.running import FREE_PORTS, GUARD, run

pytestmark = pytest.mark.slow

WITHOUT_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, linear):
    folder = tmp_path_factory.mktemp("inputs")
    shutil.copy(linear.model, folder / "model.onnx")
    shutil.copy(linear.data, folder / "data.npz")
    shutil.copytree(linear.bundle, folder / "bundle")
    (folder / "empty").touch()
    (folder / "photos").mkdir()
    torch.save(torch.ones(1), folder / "weights.pth")
    shutil.copy(folder / "weights.pth", folder / "sheet.xlsx")
    (folder / "photos/manifest.json").write_text("{}")
    (folder / "booster.json").write_text('{"learner": {}}')
    (folder / "cut.onnx").write_bytes(linear.model.read_bytes()[:200])
    (folder / "garbled.onnx").write_bytes(linear.model.read_bytes().replace(b"\x01y", b"\x01\xff"))
    (folder / "cut.npz").write_bytes(linear.data.read_bytes()[:2000])

    x = random_rows(100)
    holed = x.copy()
    holed[17, 3] = np.nan
    for name, arrays in {
        "nan": {"x": holed},
        "huge": {"x": np.full((100, 12), 1e300)},
        "narrow": {"x": x[:, :5]},
        "no_rows": {"x": x[:0]},
        "no_x": {"images": x},
        "pickled": {"x": x.astype(object)},
        "text": {"x": np.full(x.shape, "abc")},
        "short_y": {"x": x, "y": np.zeros(7)},
        "pixels": {"x": np.zeros((100, 12), np.uint8)},
    }.items():
        np.savez(folder / name, **arrays)

    odd = [
        make_node(op, [a], [b])
        for op, a, b in zip(["Acosh", "Sinh", "Asinh"], "xab", "aby", strict=True)
    ]
    save(make_model(odd, ["N", 12], ["N", 12]), folder, "odd.onnx")
    same = [make_node("Identity", ["x"], ["y"])]
    save(make_model(same, ["N", 3, 4], ["N", 3, 4]), folder, "segmenter.onnx")
    tokens = make_model(
        [make_node("Gather", ["e", "x"], ["y"])], ["N", 12], ["N", 12], e=np.ones(50)
    )
    tokens.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    save(tokens, folder, "tokens.onnx")
    two = linear_model(linear.weight, linear.bias, "Abs")
    two.graph.output.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, None))
    save(two, folder, "two.onnx")
    future = linear_model(linear.weight, linear.bias)
    future.ir_version = 99
    save(future, folder, "future.onnx")
    return folder


def calibrate(model="model.onnx", data="data.npz", flags=""):
    return f"calibrate {model} {data} --eps 0.1 -o out {flags}"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (calibrate(model="absent.onnx"), "absent.onnx: No such file"),
        (calibrate(model="cut.onnx"), "cut.onnx is damaged"),
        (calibrate(model="garbled.onnx"), "garbled.onnx is damaged"),
        (calibrate(model="empty"), "not an ONNX model"),
        (calibrate(model="data.npz"), "not an ONNX model"),
        (calibrate(model="photos"), "the folder that calibrate wrote"),
        (calibrate(model="odd.onnx"), "NaN or infinity"),
        (calibrate(model="segmenter.onnx"), "give a classifier"),
        (calibrate(model="tokens.onnx"), "not floating-point"),
        (calibrate(model="two.onnx"), "['y', 'z']"),
        (calibrate(model="two.onnx", flags="--output w"), "--output is 'w'"),
        (calibrate(flags="--input w"), "give one of ['x']"),
        (calibrate(flags="--hold x"), "not a number"),
        (calibrate(model="weights.pth"), "package.module:factory"),
        (calibrate(data="sheet.xlsx"), "as CSV"),
        (calibrate(flags="--resize 8"), "for a folder of images"),
        (calibrate(flags="--crop 0"), "--crop"),
        (calibrate(flags="--label-column y"), "for a table"),
        (calibrate(flags="--scale 1,2"), "2 values for 12 features"),
        (calibrate(flags="--scale wide"), "give std, range"),
        (calibrate(flags="--scale 0=-1"), "below 0"),
        (calibrate(flags="--freeze age"), "from 0 to 11"),
        (calibrate(flags="--feature-bounds 3=0:"), "for the feature '3'"),
        (calibrate(flags="--feature-bounds 3=1:0"), "LO not above HI"),
        ("audit bundle narrow.npz", "the model takes [12]"),
        ("audit bundle data.npz --metrics-file data.npz", "ends in .prom"),
        (calibrate(model="future.onnx"), "upgrade ONNX Runtime"),
        (calibrate(data="absent.npz"), "absent.npz: No such file"),
        (calibrate(data="cut.npz"), "cut.npz is damaged"),
        (calibrate(data="empty"), "not an .npy or .npz"),
        (calibrate(data="photos"), "holds no images"),
        (calibrate(data="nan.npz"), "row 17 of the data holds NaN"),
        (calibrate(data="huge.npz"), "row 0 of the data holds NaN or infinity"),
        (calibrate(data="narrow.npz"), "shape [5], but the model takes [12]"),
        (calibrate(data="no_rows.npz"), "one or more rows"),
        (calibrate(data="no_x.npz"), "['images']"),
        (calibrate(data="pickled.npz"), "pickled"),
        (calibrate(model="booster.json"), "cannot load booster.json"),
        (calibrate(data="text.npz"), "is text"),
        (calibrate(data="short_y.npz"), "x has 100 rows"),
        (calibrate(data="pixels.npz", flags="--eps 2"), "2/255"),
        (calibrate(data="pixels.npz", flags="--bounds 0,255"), "read as [0, 1]"),
        (calibrate(flags="--limit 40"), "give about 380 rows"),
        (calibrate(flags="--limit 0"), "--limit"),
        (calibrate(flags="--eps 0"), "--eps"),
        (calibrate(flags="--eps 1/0"), "'1/0' is not a number"),
        (calibrate(flags="--eps nan"), "'nan' is not a number"),
        (calibrate(flags="--recall 95"), "such as 0.95"),
        (calibrate(flags="--confidence 1"), "--confidence"),
        (calibrate(flags="--mean 1,2,3"), "one for each channel"),
        (calibrate(flags="--std 0"), "--std"),
        (calibrate(flags="--std 1e-60"), "--std"),
        (calibrate(flags="--bounds 0,1"), "the data spans ["),
        (calibrate(flags="--bounds 1,0"), "LO below HI"),
        (calibrate(flags="--norm l0"), "linf"),
        pytest.param(calibrate(flags="--device cuda"), "give --device cpu", marks=WITHOUT_GPU),
        (calibrate(flags="--ray nowhere"), "it names no port"),
        (calibrate(flags="-o photos"), "not a bundle"),
        (calibrate(flags="-o data.npz"), "not a bundle"),
        (calibrate(flags="-o data.npz/out"), "not a folder"),
        (calibrate(flags="-o ."), "working folder"),
        ("calibrate model.onnx data.npz -o out", "--eps"),
        ("margins model.onnx nan.npz -o out.npz", "row 17"),
        ("margins model.onnx data.npz -o out.txt", ".npz or .csv"),
        ("margins model.onnx data.npz -o data.npz", "would replace the data"),
        ("margins model.onnx data.npz -o out.csv --save-examples", "ends in .npz"),
        ("margins model.onnx data.npz -o out.csv --method clever --radius -1", "--radius"),
        ("margins model.onnx data.npz -o out.csv --target 1", "needs --method clever"),
        ("margins model.onnx data.npz -o out.csv --method clever --target 5", "from 0 to 4"),
        ("score absent data.npz -o out.csv", "no such folder"),
        ("score photos data.npz -o out.csv", "not a bundle's"),
        ("score bundle narrow.npz -o out.csv", "the model takes [12]"),
        ("serve model.onnx", "it is a file"),
        ("serve bundle bundle", "would both be 'bundle'"),
        ("serve bundle --port 70000", "--port"),
        ("serve bundle --upstream nowhere", "HOST:PORT"),
        ("serve bundle --upstream ftp://127.0.0.1:1", "HOST:PORT"),
        ("serve bundle --upstream 127.0.0.1:1 --upstream-protocol v1", "http://HOST:PORT"),
        ("serve bundle --upstream-ca empty", "give --upstream"),
        ("serve bundle --upstream 127.0.0.1:1 --device cuda", "takes no --device"),
        ("serve bundle --upstream 127.0.0.1:1 --upstream-ca empty", "holds no certificate"),
        ("serve bundle --upstream 127.0.0.1:1 --upstream-probe-header x", "KEY=VALUE"),
        ("serve bundle --tls-cert empty", "half of a pair"),
        ("serve bundle --tls-cert absent --tls-key empty", "cannot read absent"),
        ("serve bundle --tls-cert empty --tls-key empty", "no passphrase"),
        pytest.param("serve bundle --device cuda", "margin-guard[gpu]", marks=WITHOUT_GPU),
        pytest.param("score bundle data.npz --device cuda", "margin-guard[gpu]", marks=WITHOUT_GPU),
        ("sevre", "No such command"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_bad_input(guard, folder, monkeypatch, command, cause):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(tasks.Attack, "__call__", lambda *_: pytest.fail("the attack began"))
    before = sorted(folder.rglob("*"))
    ports = FREE_PORTS if command.startswith("serve") and "--port" not in command else []
    code, out, err = guard(*command.split(), *ports)
    assert (code, out) == (2, "")
    (line,) = err.splitlines()
    assert line.startswith("guard: error: ")
    assert cause in line
    assert sorted(folder.rglob("*")) == before


@pytest.mark.parametrize(("eps", "cause"), [("1e-6", "give about"), ("100", "smaller --eps")])
def test_a_failed_calibration_leaves_the_old_bundle(guard, linear, tmp_path, eps, cause):
    out = shutil.copytree(linear.bundle, tmp_path / "b")
    code, _, err = guard("calibrate", linear.model, linear.data, "--eps", eps, "-o", out)
    (line,) = err.splitlines()
    assert code == 2
    assert cause in line
    assert all(p.read_bytes() == (out / p.name).read_bytes() for p in linear.bundle.iterdir())


def test_no_server_at_the_address(guard, linear):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        code, _, err = guard("predict", f"127.0.0.1:{unused.getsockname()[1]}", linear.data)
    (line,) = err.splitlines()
    assert code == 2
    assert "guard serve" in line


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [
        ("onnxruntime", "serve bundle", "cpu"),
        ("torch", calibrate(), "calibrate"),
        ("ray", calibrate(flags="--ray local"), "ray"),
    ],
)
def test_a_missing_extra_gets_its_install_command(folder, tmp_path, module, command, extra):
    (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
    result = run(
        *GUARD, *command.split(), cwd=folder, env={**os.environ, "PYTHONPATH": str(tmp_path)}
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert line.endswith(f"pip install 'margin-guard[{extra}]'")
