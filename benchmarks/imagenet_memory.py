"""Memory and time of `guard margins` on two ImageNet models, beside plain inference.

Usage: python benchmarks/imagenet_memory.py

It downloads the models from Hugging Face, and exports them with torch's default exporter. The eight
images are crops of scikit-learn's two sample photographs. Exits 1 past 4 GB, or if a margin is
missing.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from rig import python

LIMIT_BYTES = 4e9
MODELS = {
    "microsoft/resnet-50": ["--mean=0.485,0.456,0.406", "--std=0.229,0.224,0.225"],
    "google/vit-base-patch16-224": ["--mean=0.5", "--std=0.5"],
}
EXPORT = """
import sys, torch, transformers
model = transformers.AutoModelForImageClassification.from_pretrained(sys.argv[1]).eval()
torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), sys.argv[2])
"""
INFER = """
import sys, numpy
from guard.backends.onnx_runtime import import_onnxruntime
session = import_onnxruntime().InferenceSession(sys.argv[1])
for _ in range(8):
    session.run(None, {"pixel_values": numpy.zeros((1, 3, 224, 224), "f4")})
"""


def main(folder: Path) -> int:
    (photos := folder / "photos").mkdir()
    for number, photo in enumerate(load_sample_images().images):
        for left in range(0, 280, 70):
            Image.fromarray(photo[:, left : left + 400]).save(photos / f"{number}-{left}.png")
    met = True
    for name, flags in MODELS.items():
        model, out = folder / "model.onnx", folder / "margins.npz"
        python("-c", EXPORT, name, model)
        plain = python("-c", INFER, model)
        resize_crop = ["--resize=256", "--crop=224"]
        ours = python("-m", "guard", "margins", model, photos, *flags, *resize_crop, "-o", out)
        margin = np.load(out)["margin"]
        print(
            f"{name}: {np.isfinite(margin).sum()} of 8 margins, median {np.median(margin):.2g}; "
            f"{ours.peak_bytes / 1e9:.2f} GB, {ours.peak_bytes / plain.peak_bytes:.1f} times "
            f"plain inference; {ours.wall_seconds:.0f} s, "
            f"{ours.wall_seconds / plain.wall_seconds:.0f} times",
            flush=True,
        )
        met &= ours.peak_bytes < LIMIT_BYTES and bool(np.isfinite(margin).all())
    return int(not met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
