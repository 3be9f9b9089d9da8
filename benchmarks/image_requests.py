"""A JPEG request's server CPU, beside Pillow with the bare model, and transformers' pipeline.

Usage: python benchmarks/image_requests.py [SHARED [KEEP [MODEL...]]]

Each model comes from Hugging Face, and gets a short calibration unless KEEP holds its bundle. The
photos are crops of scikit-learn's two, and the large ones are enlarged, with a camera's noise.
Everything that is timed runs on one core, in turns. Exits 1 if a target is missed, or if a served
class is not the pipeline's.
"""

import http.client
import io
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from callers import CALLER_CORE, SERVER_CORE, cpu_seconds
from guard import Client
from guard.backends.onnx_runtime import open_session
from imagenet_memory import EXPORT
from rig import python
from servers.launch import Running, launched

MOST = 1.15
# For the bare model: the shorter side or both, the filter, the mean and the std.
MODELS: dict[str, tuple[Any, ...]] = {
    "microsoft/resnet-50": (256, "BICUBIC", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "google/vit-base-patch16-224": ((224, 224), "BILINEAR", (0.5,), (0.5,)),
}
SIZES = {"0.3 megapixels": ((640, 480), 100), "12 megapixels": ((4000, 3000), 40)}
SHORT = ["--flag-share=0.5", "--only-eps", "--recall=0.6", "--confidence=0.6"]
CALIBRATION_PHOTOS, A_TURN, SIDE = 64, 5, 224


def photos(size: tuple[int, int], count: int, seed: int) -> list[bytes]:
    rng, sources, files = np.random.default_rng(seed), load_sample_images().images, []
    for number in range(count):
        source, height = sources[number % 2], rng.integers(120, 427)
        top, left = rng.integers(428 - height), rng.integers(641 - height * 4 // 3)
        crop = Image.fromarray(source[top : top + height, left : left + height * 4 // 3])
        noise = rng.integers(-3, 4, (size[1], size[0], 1), np.int16)
        pixels = (np.asarray(crop.resize(size)) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def bundle_of(name: str, folder: Path) -> Path:
    bundle = folder / name.rpartition("/")[2]
    if not bundle.exists():
        with tempfile.TemporaryDirectory() as data:
            for number, file in enumerate(photos((640, 480), CALIBRATION_PHOTOS, seed=0)):
                Path(data, f"{number}.jpg").write_bytes(file)
            python("-m", "guard", "calibrate", f"hf:{name}", data, *SHORT, "-o", bundle)
    return bundle


def bare_model(name: str) -> Callable[[bytes], int]:
    """What a team would write by hand, on torch's own export."""
    with tempfile.TemporaryDirectory() as folder:
        python("-c", EXPORT, name, path := Path(folder, "model.onnx"))
        session = open_session(onnx.load(path).SerializeToString(), threads=1)
    size, method, *scaling = MODELS[name]
    mean, std = (np.array(each, np.float32) for each in scaling)

    def classify(file: bytes) -> int:
        image = Image.open(io.BytesIO(file))
        sides = (size * image.width // image.height, size) if isinstance(size, int) else size
        left, top = ((side - SIDE) // 2 for side in sides)
        resized = np.asarray(image.resize(sides, Image.Resampling[method]))
        pixels = resized[top : top + SIDE, left : left + SIDE] / np.float32(255)
        batch = np.ascontiguousarray(((pixels - mean) / std).transpose(2, 0, 1)[None])
        return int(session.run(None, {session.get_inputs()[0].name: batch})[0].argmax())

    return classify


def by_pipeline(name: str) -> Callable[[bytes], int]:
    pipeline = transformers.pipeline("image-classification", model=name, device="cpu")
    pipeline.model.config.id2label = {n: n for n in pipeline.model.config.id2label}  # Names repeat.
    return lambda file: int(pipeline(Image.open(io.BytesIO(file)))[0]["label"])


def over_rest(connection: http.client.HTTPConnection, model: str, file: bytes) -> int:
    connection.request("POST", f"/v2/models/{model}/infer", file, {"Content-Type": "image/jpeg"})
    outputs = json.load(connection.getresponse())["outputs"]
    return int(next(each["data"][0] for each in outputs if each["name"] == "guard_prediction"))


def in_turns(
    ways: dict[str, Callable[[bytes], int]], server: Running, files: list[bytes]
) -> tuple[dict[str, float], dict[str, list[int]]]:
    """Each way's CPU seconds a photo, and its classes. A way named for a transport is served."""
    seconds = dict.fromkeys(ways, 0.0)
    classes: dict[str, list[int]] = {name: [] for name in ways}
    for start in range(0, len(files), A_TURN):
        for name, way in ways.items():
            is_served = name in ("REST", "gRPC")
            clock = partial(cpu_seconds, server) if is_served else time.process_time
            os.sched_setaffinity(0, [CALLER_CORE if is_served else SERVER_CORE])
            before = clock()
            classes[name] += map(way, files[start : start + A_TURN])
            seconds[name] += (clock() - before) / len(files)
    return seconds, classes


def measure(name: str, folder: Path) -> bool:
    bundle, met = bundle_of(name, folder), True
    ways = {"bare": bare_model(name), "pipeline": by_pipeline(name)}
    with (
        launched("guard", bundle, core=SERVER_CORE) as server,
        closing(http.client.HTTPConnection(server.http)) as connection,
        Client(server.address) as client,
    ):
        ways["REST"] = lambda file: over_rest(connection, bundle.name, file)
        ways["gRPC"] = lambda file: int(client.predict(file).prediction[0])
        for label, (size, count) in SIZES.items():
            files = photos(size, count, seed=1)
            connection.close()  # It has been idle.
            in_turns(ways, server, files[:2])
            seconds, classes = in_turns(ways, server, files)
            print(
                f"{name}, {label}: Pillow and the bare model take {1e3 * seconds['bare']:.0f} ms, "
                f"and the pipeline {seconds['pipeline'] / seconds['bare']:.2f} times that."
            )
            for way in ("REST", "gRPC"):
                same = int(np.equal(classes[way], classes["pipeline"]).sum())
                ratio = seconds[way] / seconds["bare"]
                print(f"  {way}: {ratio:.3f} times, with the pipeline's class on {same} of {count}")
                met &= ratio <= MOST and seconds[way] < seconds["pipeline"] and same == count
    return met


def main(folder: Path) -> int:
    torch.set_num_threads(1)
    cores, met = os.sched_getaffinity(0), []
    for name in sys.argv[3:] or MODELS:
        os.sched_setaffinity(0, cores)
        met.append(measure(name, folder))
    return int(not all(met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(sys.argv[2] if sys.argv[2:] else temporary).resolve()))
