"""`guard calibrate --only-eps`: its false flags on CIFAR-10, and its cost on ImageNet's size.

Usage: python benchmarks/only_eps.py [SHARED [KEEP [MODEL...]]]

The CIFAR-10 models are calibrated and judged as in scorers.py, whose bundles in KEEP it reuses.
microsoft/resnet-50 comes from Hugging Face, and gets random crops of scikit-learn's two
photographs, on one core. Its CPU time is the whole command's. Exits 1 if a target is missed.
"""

import json
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from PIL import Image
from sklearn.datasets import load_sample_images

import calibration
from guard import Guard
from guard.backends.onnx_runtime import open_session
from imagenet_memory import EXPORT
from rig import python, shared, timed, use_cores
from scorers import MODELS, ROWS, SEEDS

LARGE = "microsoft/resnet-50"
LARGE_ROWS, LARGE_EPS = 400, 0.016 / 255
MOST_FALSE_FLAGS = 1.5
MOST_PASSES, MOST_BYTES, MOST_SIZE = 30, 2.5e9, 1.3


def on_cifar(model: str, folder: Path) -> bool:
    data, eps, options = MODELS[model]
    path, truth = shared(f"models/{model}.onnx"), np.load(shared(f"truth/{model}_linf.npz"))
    x, brittle = np.load(shared(f"data/{data}_test.npz"))["x"], truth["margin"] <= eps

    def rates(only_eps: bool, seed: int) -> list[float]:
        out = folder / (f"{model}-only-eps" if only_eps else model)
        settings = {"eps": eps, "only_eps": only_eps, "seed": seed, **options}
        calibration.calibrate(
            path, x[:ROWS], out=out, adaptive_attack=False, clever=False, **settings
        )
        guard = Guard.load(out)
        flagged = guard.predict(guard.prepare(x[truth["rows"]])).brittle
        return [flagged[brittle].mean(), flagged[~brittle].mean()]

    (_, by_full), (recall, false_flags) = (
        np.mean([rates(only_eps, seed) for seed in range(SEEDS)], axis=0)
        for only_eps in (False, True)
    )
    print(
        f"{model}: recall {recall:.1%}, false flags {false_flags:.1%}, "
        f"{false_flags / by_full:.2f} times a full calibration's",
        flush=True,
    )
    return bool(recall >= 0.95 and false_flags <= MOST_FALSE_FLAGS * by_full)


def write_crops(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    rng, photos = np.random.default_rng(0), load_sample_images().images
    for number in range(LARGE_ROWS):
        photo = photos[number % len(photos)]
        side = rng.integers(160, len(photo))
        top, left = (rng.integers(size - side + 1) for size in photo.shape[:2])
        Image.fromarray(photo[top : top + side, left : left + side]).save(folder / f"{number}.png")


def seconds_a_pass(model: Path) -> float:
    session = open_session(onnx.load(model).SerializeToString(), threads=1)
    feed = {session.get_inputs()[0].name: np.zeros((1, 3, 224, 224), np.float32)}
    return float(np.median([timed(session.run, None, feed)[1] for _ in range(40)]))


def on_imagenet(folder: Path) -> bool:
    use_cores(1)
    model, photos = folder / "resnet50.onnx", folder / "photos"
    if not model.exists():
        python("-c", EXPORT, LARGE, model)
    write_crops(photos)
    flags = ["--resize=224", "--mean=0.485,0.456,0.406", "--std=0.229,0.224,0.225", "--only-eps"]
    with tempfile.TemporaryDirectory() as name:
        out, before = Path(name, "bundle"), seconds_a_pass(model)
        cost = python(
            "-m", "guard", "calibrate", model, photos, *flags, "--eps", LARGE_EPS, "-o", out
        )
        size = (
            sum(each.stat().st_size for each in out.iterdir()) / (out / "model.onnx").stat().st_size
        )
        report = json.loads((out / "report.json").read_text())
        passes = cost.cpu_seconds / LARGE_ROWS / np.mean([before, seconds_a_pass(model)])
    print(
        f"{LARGE}: {report['brittle_ratio']:.0%} of {LARGE_ROWS} rows are brittle. {passes:.1f} "
        f"plain passes a row, {cost.cpu_seconds:.0f} s in all, and {cost.peak_bytes / 1e9:.2f} GB. "
        f"The scorer is {report['scorer']}, and the bundle {size:.2f} times its model. "
        f"{report['triage']}"
    )
    return bool(passes <= MOST_PASSES and cost.peak_bytes < MOST_BYTES and size <= MOST_SIZE)


def main(folder: Path) -> int:
    logging.disable(logging.WARNING)
    models = sys.argv[3:] or [*list(MODELS)[:4], LARGE]
    met = [on_imagenet(folder) if name == LARGE else on_cifar(name, folder) for name in models]
    return int(not all(met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(sys.argv[2] if sys.argv[2:] else temporary)))
