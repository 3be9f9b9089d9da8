"""Graphs that take their weights from model.onnx, against the onnx package's own reading."""

import hashlib
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node

import calibration
from guard import Guard, GuardError
from guard.backends.onnx_runtime import open_session
from guard.bundle.folder import (
    BACKWARD,
    GRADIENT,
    MODEL,
    SCORER,
    read_bundle,
    sharing_weights,
    write_bundle,
)
from guard.bundle.shared_weights import with_weights, without_weights
from support.graphs import make_model, random_rows, save

FIXTURES = Path(__file__).parents[2] / "fixtures"
STORED = FIXTURES / "bundle-v7"
WEIGHT = np.random.default_rng(0).normal(size=(40, 30))


def holding(tensor, place="initializer"):
    """A model that has this tensor in that place."""
    model = make_model([node("Identity", ["x"], ["y"])], ["N", 40], ["N", 40])
    constant = node("Constant", [], ["c"], value=tensor)
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "constant":
        model.graph.node.append(constant)
    elif place == "subgraph":
        branch = helper.make_graph([], "branch", [], [], [tensor])
        model.graph.node.append(node("If", ["x"], ["c"], then_branch=branch, else_branch=branch))
    elif place == "function":
        model.functions.append(helper.make_function("own", "F", [], ["c"], [constant], []))
    else:
        model.graph.sparse_initializer.add().values.CopyFrom(tensor)
    return model.SerializeToString()


def external(**entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[256])
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ({"location": MODEL, "offset": 0, "length": 1024} | entries).items():
        if value is not None:
            tensor.external_data.add(key=key, value=str(value))
    return tensor


def written(bundle, path, files):
    """The bundle with these files in place of its own, and a manifest that has their hashes."""
    files = {**bundle.files, **files}
    sha256 = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = replace(bundle.manifest, sha256=sha256)
    write_bundle(replace(bundle, manifest=manifest, files=files), path)
    return path


@pytest.mark.parametrize("place", ["initializer", "constant"])
@pytest.mark.parametrize(
    ("dtype", "raw"), [("f4", True), ("f2", True), ("i1", True), ("f4", False), ("f8", False)]
)
def test_onnx_reads_a_shared_weight_as_we_do(tmp_path, place, dtype, raw):
    weight = (10 * WEIGHT).astype(dtype)
    kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
    values = weight.tobytes() if raw else weight.flatten()
    model, graph = (
        holding(helper.make_tensor(name, kind, weight.shape, values, raw), place) for name in "ab"
    )
    shared = without_weights(graph, model)
    assert len(shared) < 300
    (tmp_path / MODEL).write_bytes(model)
    (tmp_path / BACKWARD).write_bytes(shared)
    for read in (
        onnx.load(tmp_path / BACKWARD),
        onnx.load_from_string(with_weights(shared, model)),
    ):
        tensor = (read.graph.initializer or [read.graph.node[1].attribute[0].t])[0]
        assert tensor.name == "b"
        np.testing.assert_array_equal(numpy_helper.to_array(tensor), weight, strict=True)


def test_a_weight_that_differs_in_one_value_stays():
    other = WEIGHT.copy()
    other[20, 15] += 1
    model, graph = (holding(numpy_helper.from_array(each, "w")) for each in (WEIGHT, other))
    assert without_weights(graph, model) == graph


@pytest.mark.parametrize(("scorer", "dtype"), [("logit", "f2"), ("gradient", "f4")])
def test_a_bundles_graphs_hold_none_of_the_models_weights(tmp_path, scorer, dtype):
    rng, out = np.random.default_rng(0), tmp_path / "bundle"
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("Tanh", ["h"], ["t"])]
    nodes.append(node("Gemm", ["t", "b"], ["y"], transB=1))
    layers = {"a": rng.normal(size=(12, 6000)) / 4, "b": rng.normal(size=(4, 6000)) / 80}
    model = save(make_model(nodes, ["N", 12], ["N", 4], dtype=dtype, **layers), tmp_path)
    settings = {"recall": 0.8, "effort": "fast", "clever": False, "adaptive_attack": False}
    calibration.calibrate(model, random_rows(100), eps=0.1, scorer=scorer, out=out, **settings)
    bundle = read_bundle(out)
    for name in [BACKWARD, GRADIENT] if scorer == "gradient" else [BACKWARD]:
        assert len(bundle.files[name]) < len(bundle.files[MODEL]) / 10
        weights = (
            {each.name: numpy_helper.to_array(each).tobytes() for each in read.graph.initializer}
            for read in (onnx.load(out / name), onnx.load_from_string(bundle.graph(name)))
        )
        assert next(weights) == next(weights)


def test_a_stored_bundle_finds_examples_without_its_folder(tmp_path):
    guard = Guard.load(path := shutil.copytree(STORED, tmp_path / "bundle"))
    shutil.rmtree(path)
    batch = guard.prepare(np.load(FIXTURES / "points.npy"))
    verdicts = guard.predict(batch, outputs=["guard_confirmed", "guard_example"])
    assert verdicts.confirmed.any()
    changed = guard.predict(verdicts.example).prediction != verdicts.prediction
    np.testing.assert_array_equal(changed, verdicts.confirmed)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "probes.npz"}, "in 'probes.npz', and not in model.onnx"),
        ({"location": "../bundle/model.onnx"}, "and not in model.onnx"),
        ({"offset": -1}, "a place that model.onnx does not have"),
        ({"offset": 10**6}, "a place that model.onnx does not have"),
        ({"offset": "9" * 5000}, "a place that model.onnx does not have"),
        ({"length": "²"}, "a place that model.onnx does not have"),
        ({"length": None}, "a place that model.onnx does not have"),
    ],
)
@pytest.mark.parametrize("name", [BACKWARD, GRADIENT])
def test_a_reference_to_any_other_place_is_refused_at_load(tmp_path, name, entries, cause):
    path = written(read_bundle(STORED), tmp_path / "bundle", {name: holding(external(**entries))})
    with pytest.raises(GuardError, match=f"{name} is damaged.*{cause}"):
        read_bundle(path)


def test_references_cannot_make_a_graph_larger_than_any_model():
    graph = onnx.load_from_string(holding(external()))
    graph.graph.initializer.extend([external(length=1 << 20)] * 2048)
    with pytest.raises(GuardError, match="over the limit of 2 GiB"):
        with_weights(graph.SerializeToString(), bytes(1 << 20))


@pytest.mark.parametrize("place", ["initializer", "constant", "subgraph", "function", "sparse"])
def test_onnx_runtime_never_gets_a_graph_that_names_a_file(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").write_bytes(bytes(1024))
    with pytest.raises(GuardError, match="looks for weights in another file"):
        open_session(holding(external(location="other"), place))


@pytest.mark.parametrize("name", [MODEL, SCORER])
def test_no_other_graph_of_a_bundle_may_name_a_file(tmp_path, name):
    bundle = read_bundle(FIXTURES / "bundle-v2")
    path = written(bundle, tmp_path / "bundle", {name: holding(external())})
    with pytest.raises(GuardError, match="looks for weights in another file"):
        Guard.load(path)


def test_a_model_may_speak_of_a_location():
    tensor = numpy_helper.from_array(WEIGHT, "location")
    tensor.external_data.add(key="location", value="once.bin")  # Some tools leave it behind.
    x = random_rows(2, 40)
    np.testing.assert_array_equal(open_session(holding(tensor)).run(None, {"x": x})[0], x)


@pytest.fixture
def large(tmp_path):
    """A bundle whose model is too large to be kept in memory, and its whole backward graph."""
    graph = holding(numpy_helper.from_array(np.arange(5 << 20, dtype=np.float32), "w"))
    files = sharing_weights({MODEL: graph, BACKWARD: graph})
    return written(read_bundle(FIXTURES / "bundle-v5-top-k"), tmp_path / "bundle", files), graph


def test_a_large_model_takes_no_memory_until_its_backward_graph_is_needed(large):
    path, graph = large
    tracemalloc.start()
    try:
        read = read_bundle(path).deferred(BACKWARD)
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
    written(read_bundle(STORED), path, {})
    assert read() == graph


def test_a_model_that_was_overwritten_lends_no_weights(large):
    path, graph = large
    read = read_bundle(path).deferred(BACKWARD)
    (path / MODEL).write_bytes(bytes(len(graph)))
    with pytest.raises(GuardError, match=r"model\.onnx has changed since it was loaded"):
        read()
