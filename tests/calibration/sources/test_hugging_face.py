"""Models of transformers, held to its own pipeline."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import calibration
from calibration.audit.run import served_flags
from calibration.inputs.problem import load_problem
from calibration.sources import image_processor
from guard import Guard, GuardError
from guard.bundle.folder import read_bundle
from support import photos
from support.bundles import PLAIN
from support.outside import absent
from support.running import GUARD, free_port, run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Palette images")]

SIDES = {"height": 24, "width": 24}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the model hub, its photos, their bundle, and a few in odd modes."""
    folder = tmp_path_factory.mktemp("transformers")
    paths = photos.write_photos(folder / "photos", 300)
    photos.save_pretrained(folder / "hub", photos.small_resnet(), photos.processor(), paths)
    photos.write_photos(folder / "few", 6)
    for name, content in photos.odd_files().items():
        (folder / "few" / name).write_bytes(content)
    options = {"eps": 0.5 / 255, "only_eps": True, "recall": 0.8, "out": folder / "bundle", **PLAIN}
    calibration.calibrate(folder / "hub", folder / "photos", **options)
    return folder


@pytest.fixture
def hub(folder, tmp_path):
    return shutil.copytree(folder / "hub", tmp_path / "hub")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_bundle_gives_the_pipelines_logits_for_files_bytes_images_and_arrays(folder):
    guard, paths = Guard.load(folder / "bundle"), sorted((folder / "few").iterdir())
    expected = photos.pipeline_logits(folder / "hub", paths)
    for data in (paths, [path.read_bytes() for path in paths], list(map(Image.open, paths))):
        np.testing.assert_allclose(guard.predict(data).outputs["logits"], expected, atol=1e-4)

    # The pipeline resizes and crops even an image that has the model's size already.
    pixels = np.asarray(Image.open(paths[0]).resize((28, 28)))
    for image in (pixels, pixels[..., 0]):
        expected = photos.pipeline_logits(folder / "hub", [Image.fromarray(image)])
        for data in (image[None], image[None].astype(int), Image.fromarray(image)):
            logits = guard.predict(guard.prepare(data)).outputs["logits"]
            np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_its_tensors_and_classes_have_their_own_names(folder):
    manifest = json.loads((folder / "bundle/manifest.json").read_text())
    assert manifest["model"]["input"]["name"] == "pixel_values"
    assert manifest["class_names"] == photos.NAMES
    preprocessing = manifest["preprocessing"]
    assert (preprocessing["mean"], preprocessing["std"]) == (photos.MEAN, photos.STD)


@pytest.mark.parametrize("data", ["few", "arrays.npy"])
def test_no_command_frames_an_image_twice(guard, folder, tmp_path, data):
    images = [Image.open(path).resize((28, 28)) for path in sorted(folder.glob("photos/*"))[:12]]
    np.save(folder / "arrays.npy", np.stack(images))
    given = sorted((folder / "few").iterdir()) if data == "few" else images
    top = np.sort(photos.pipeline_logits(folder / "hub", given))
    assert guard("score", folder / "bundle", folder / data, "-o", tmp_path / "s.csv")[0] == 0
    scores = pd.read_csv(tmp_path / "s.csv")
    np.testing.assert_allclose(scores["logit_margin"], top[:, -1] - top[:, -2], atol=1e-4)
    for model in ("hub", "bundle"):
        logits = load_problem(folder / model, folder / data).logits
        np.testing.assert_allclose(np.sort(logits), top, atol=1e-4)


def test_an_audit_flags_what_a_server_would(folder):
    dataset = load_problem(folder / "bundle", folder / "photos").dataset
    by_files = Guard.load(folder / "bundle").predict(sorted(folder.glob("photos/*"))).brittle
    assert served_flags(read_bundle(folder / "bundle"), dataset)[0].tolist() == by_files.tolist()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 24, "width": 30}}),
        ("DeiT", {"size": {"height": 29, "width": 29}, "crop_size": SIDES}),
        ("Bit", {"size": {"shortest_edge": 27}, "crop_size": SIDES, "resample": 1}),
        ("MobileViT", {"size": {"shortest_edge": 27}, "crop_size": SIDES}),  # BGR, from 0 to 1.
        ("EfficientNet", {"size": SIDES, "resample": 0}),  # It normalises twice.
        ("PoolFormer", {"size": {"shortest_edge": 24}, "crop_size": SIDES}),
        ("Levit", {"size": {"shortest_edge": 24}, "crop_size": SIDES}),
        ("ViT", {"size": SIDES, "rescale_factor": 1.0, "do_normalize": False}),
    ],
)
def test_each_kind_of_processor_is_reproduced(folder, tmp_path, kind, settings):
    paths = sorted((folder / "few").iterdir())
    photos.save_pretrained(
        tmp_path, photos.small_resnet(), photos.processor(kind, **settings), paths
    )
    logits = load_problem(tmp_path, folder / "few").logits
    np.testing.assert_allclose(logits, photos.pipeline_logits(tmp_path, paths), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("Perceiver", {"size": SIDES, "crop_size": {"height": 28, "width": 28}}, "which it pads"),
        ("Perceiver", {"size": SIDES, "crop_size": {"height": 20, "width": 20}}, "the shape"),
        ("Bit", {"size": {"shortest_edge": 27}, "do_center_crop": False}, "another shape"),
        ("ViT", {"size": {"shortest_edge": 24, "longest_edge": 30}}, "it resizes to"),
        ("ViT", {"size": SIDES, "do_pad": True, "pad_size": {"height": 26, "width": 26}}, "shape"),
    ],
)
def test_a_step_that_cannot_be_reproduced_stops_the_run(guard, folder, hub, kind, settings, cause):
    photos.processor(kind, **settings).save_pretrained(hub)
    code, _, errors = guard("margins", hub, folder / "few", "-o", hub / "m.csv")
    assert code == 2
    assert "cannot be reproduced" in errors
    assert cause in errors


@pytest.mark.parametrize("fault", [{"interpolation": "bilinear"}, {"convention": "torchvision"}])
def test_the_parity_check_finds_a_wrong_reading(folder, monkeypatch, fault):
    of = image_processor.ImageProcessor.of

    def misread(*arguments):
        read = of(*arguments)
        return replace(read, resize_crop=replace(read.resize_crop, **fault))

    monkeypatch.setattr(image_processor.ImageProcessor, "of", misread)
    with pytest.raises(GuardError, match=r"on row \d+ its tensor differs from ours by"):
        load_problem(folder / "hub", folder / "photos", limit=30)


def test_a_vision_transformer_has_the_pipelines_logits_and_exact_gradients(folder, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=24, patch_size=8, num_hidden_layers=1, **sizes)
    model, paths = transformers.ViTForImageClassification(config), sorted(folder.glob("few/*"))
    photos.save_pretrained(tmp_path, model.eval(), photos.processor("ViT", size=SIDES), paths)
    problem = load_problem(tmp_path, folder / "few")
    np.testing.assert_allclose(problem.logits, photos.pipeline_logits(tmp_path, paths), atol=1e-3)
    assert problem.classifier.gradients == "exact"
    assert problem.class_names is None  # It has only transformers' placeholders.


def test_the_models_files_state_its_labels_and_a_shared_name_gets_numbers(folder, hub):
    names = {"0": "crane", "1": "bee", "2": "crane"}
    edit(hub / "config.json", problem_type="multi_label_classification", id2label=names)
    problem = load_problem(hub, folder / "few")
    assert problem.class_names == ("crane (0)", "bee", "crane (2)")
    assert (problem.prediction == (problem.logits > 0)).all()


def test_its_own_files_outrank_like_and_no_flag_overrides_them(guard, folder, hub):
    photos.processor("ViT", size=SIDES).save_pretrained(hub)
    edit(hub / "config.json", id2label={"0": "x", "1": "y", "2": "z"})
    problem = load_problem(hub, folder / "few", like=folder / "bundle")
    expected = photos.pipeline_logits(hub, sorted(folder.glob("few/*")))
    np.testing.assert_allclose(problem.logits, expected, atol=1e-3)
    assert problem.class_names == ("x", "y", "z")
    for flag in ("--mean=0", "--resize=32", "--interpolation=box", "--channels=bgr"):
        code, _, errors = guard("margins", hub, folder / "few", flag, "-o", hub / "m.csv")
        assert (code, flag.partition("=")[0] in errors) == (2, True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.BertConfig(architectures=["BertForSequenceClassification"]), "of text"),
        (transformers.GPT2Config(), "of text"),
        (transformers.ViTConfig(architectures=["ViTModel"]), "'ViTModel', and no image"),
        (transformers.YolosConfig(architectures=["YolosForObjectDetection"]), "Detection', and no"),
        (transformers.ResNetConfig(problem_type="regression"), "is a regressor"),
        (transformers.ResNetConfig(pretrained_cfg={"crop_pct": 0.95}), "crop_pct 0.95"),
        (transformers.ResNetConfig(), "has no preprocessor_config.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_classifier_is_refused(guard, folder, tmp_path, config, message):
    config.save_pretrained(tmp_path)
    code, _, errors = guard("margins", tmp_path, folder / "few", "-o", tmp_path / "m.csv")
    assert code == 2
    assert message in errors


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({}, "--resize 235 --crop 224 --interpolation bicubic --mean 0.5,0.4,0.3 --std 0.2,1,2"),
        ({"crop_mode": "squash"}, "--resize 235x235 --crop 224 "),
        ({"crop_mode": "squash", "input_size": [3, 96, 64]}, "--resize 101x67 --crop 96x64 "),
        ({"crop_mode": "border"}, "crop_mode 'border'"),
        ({"input_size": [3, 96, 64]}, "input_size [3, 96, 64]"),
        ({"crop_pct": 0}, "crop_pct 0,"),
    ],
)
def test_a_model_of_timm_is_told_its_factory_and_its_flags(tmp_path, monkeypatch, changes, shown):
    settings = {"input_size": [3, 224, 224], "crop_pct": 0.95, "interpolation": "bicubic"}
    settings |= {"mean": [0.5, 0.4, 0.3], "std": [0.2, 1, 2], **changes}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(tmp_path))
    for model, name in [("hf:timm/a.b", "hf-hub:timm/a.b"), (tmp_path, f"local-dir:{tmp_path}")]:
        with pytest.raises(GuardError) as refusal:
            load_problem(model, np.zeros((2, 8, 8, 3), np.uint8))
        assert f"timm.create_model('{name}', pretrained=True)" in str(refusal.value)
        assert shown in str(refusal.value)


def test_a_backbone_does_not_get_a_random_head(folder, hub):
    photos.small_resnet().resnet.save_pretrained(hub)
    edit(hub / "config.json", architectures=["ResNetForImageClassification"])
    with pytest.raises(GuardError, match=r"no weights for 'classifier.*at random"):
        load_problem(hub, folder / "few")


def test_a_pickle_needs_trust(folder, hub):
    state = transformers.AutoModelForImageClassification.from_pretrained(hub).state_dict()
    torch.save(state, hub / "pytorch_model.bin")
    (hub / "model.safetensors").unlink()
    with pytest.raises(GuardError, match="--trust-model"):
        load_problem(hub, folder / "few")
    trusted = load_problem(hub, folder / "few", trust_model=True).logits
    np.testing.assert_allclose(trusted, load_problem(folder / "hub", folder / "few").logits)


def test_its_own_code_runs_only_with_trust_and_then_decides(folder, hub, tmp_path):
    (hub / "own.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Own(transformers.ResNetForImageClassification):\n"
        "    def forward(self, x):\n"
        "        return {'logits': -super().forward(x).logits}\n"
    )
    edit(hub / "config.json", auto_map={"AutoModelForImageClassification": "own.Own"})
    job = [*GUARD, "margins", hub, folder / "few", "--effort=fast", "-o", tmp_path / "m.csv"]
    with pytest.raises(GuardError, match="--trust-model"):
        load_problem(hub, folder / "few")
    assert not (tmp_path / "ran").exists()
    result = run(*job, "--trust-model", env=os.environ | {"HF_HOME": str(tmp_path / "home")})
    assert result.returncode == 0, result.stderr
    lowest = load_problem(folder / "hub", folder / "few").logits.argmin(axis=1)
    assert pd.read_csv(tmp_path / "m.csv")["prediction"].tolist() == lowest.tolist()


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_a_damaged_file_gets_a_message(guard, folder, hub, name):
    (hub / name).write_bytes((hub / name).read_bytes()[:40])
    code, _, errors = guard("margins", hub, folder / "few", "-o", hub / "m.csv")
    assert (code, errors.count("\n")) == (2, 1)


def test_data_that_is_no_photos_is_refused(folder):
    rng = np.random.default_rng(0)
    with pytest.raises(GuardError, match="not yet normalised"):
        load_problem(folder / "hub", rng.normal(size=(9, 3, 28, 28)))
    with pytest.raises(GuardError, match="the model takes photos"):
        load_problem(folder / "hub", rng.random((9, 3, 40, 40)))
    with pytest.raises(GuardError, match="would clip to white"):
        load_problem(folder / "hub", [Image.fromarray(np.full((40, 40), 999, np.uint16))])


def test_a_name_that_cannot_be_fetched_names_the_remedy(folder, tmp_path):
    nowhere = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HOME": str(tmp_path)}
    job = ["margins", "hf:nobody/nothing", folder / "few", "-o", tmp_path / "m.csv"]
    result = run(*GUARD, *job, env=os.environ | nowhere)
    assert result.returncode == 2
    assert "cannot fetch hf:nobody/nothing" in result.stderr
    assert "give a folder that save_pretrained wrote" in result.stderr
    with pytest.raises(GuardError, match="give hf:ORG/NAME"):
        load_problem("hf:resnet-50", folder / "few")


def test_a_model_of_the_hub_has_the_pipelines_classes_and_logits(folder):
    from huggingface_hub import snapshot_download

    name, paths = "microsoft/resnet-50", sorted(folder.glob("few/turned*"))[:3]
    try:
        files = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    except OSError:
        absent(f"needs {name} from Hugging Face")
    problem = load_problem(f"hf:{name}@main", paths)
    results = transformers.pipeline("image-classification", model=files)(
        list(map(str, paths)), function_to_apply="none", top_k=1
    )
    assert [problem.class_names[n] for n in problem.prediction] == [r[0]["label"] for r in results]
    np.testing.assert_allclose(problem.logits.max(1), [r[0]["score"] for r in results], atol=1e-3)
    assert problem.model_name == f"hf:{name}@{files.rpartition('/')[2]}"
