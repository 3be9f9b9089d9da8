"""What ten times the rows cost `guard margins --save-examples`, and what a second core gains.

Usage: python benchmarks/scaling.py [SHARED]

Exits 1 if they take over 11 times the CPU time or 1.3 times the peak memory.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from rig import RESNET_FLAGS, Cost, python, shared, use_cores

FEW, MANY = 2_000, 20_000
MAX_TIME_RATIO, MAX_MEMORY_RATIO = 11, 1.3


def write_data(folder: Path) -> None:
    """The test images and their mirror images, since a row that comes twice is attacked once."""
    images = np.load(shared("data/cifar10_test.npz"))["x"]
    images = np.concatenate([images, images[:, :, ::-1]])
    for rows in (FEW, MANY):
        (folder / f"{rows}").mkdir()
        with (folder / f"{rows}.npy").open("wb") as file:
            layout = {"descr": "<f4", "fortran_order": False, "shape": images[:rows].shape}
            np.lib.format.write_array_header_1_0(file, layout)
            for number, image in enumerate(images[:rows]):
                file.write((image.astype("<f4") / 255).tobytes())
                Image.fromarray(image).save(folder / f"{rows}/{number:05}.png")


def margins(data: Path) -> Cost:
    flags = [*RESNET_FLAGS, "--bounds=0,1", "--save-examples", "-o", data.parent / "margins.npz"]
    return python("-m", "guard", "margins", shared("models/resnet_2b.onnx"), data, *flags)


def main(folder: Path) -> int:
    write_data(folder)
    cores = use_cores(2)
    together = margins(folder / f"{MANY}.npy")
    use_cores(1)
    met, lines = True, [f"data    CPU seconds for {FEW} and {MANY} rows, ratio    peak MB, ratio"]
    for name, suffix in (("folder", ""), (".npy", ".npy")):
        few, many = (margins(folder / f"{rows}{suffix}") for rows in (FEW, MANY))
        time, memory = many.cpu_seconds / few.cpu_seconds, many.peak_bytes / few.peak_bytes
        lines.append(
            f"{name:7} {few.cpu_seconds:20.1f} {many.cpu_seconds:9.1f} {time:11.1f}"
            f" {few.peak_bytes / 1e6:7.0f} {many.peak_bytes / 1e6:4.0f} {memory:5.2f}"
        )
        met &= time <= MAX_TIME_RATIO and memory <= MAX_MEMORY_RATIO
    gain = many.wall_seconds / together.wall_seconds
    print(*lines, f"{cores} cores finish the larger .npy {gain:.2f} times as fast as one", sep="\n")
    return int(not met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
