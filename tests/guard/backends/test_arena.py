"""What ONNX Runtime keeps after its runs. The arena is the process's, so a child has it."""

import subprocess
import sys

import numpy as np
import pytest
from onnx.helper import make_node

from support.graphs import make_model, save

ACTIVATIONS_MIB = 32  # Of one run: 256 rows of 32,768 float32.
PROGRAM = """
import sys
from pathlib import Path
import numpy as np
from guard.backends import arena
from guard.backends.heap import trim_heap
from guard.backends.onnx_runtime import OnnxGraph, import_onnxruntime
from guard.server.core.memory import resident_bytes

arena.share(import_onnxruntime())
graphs = [OnnxGraph(Path(sys.argv[1]).read_bytes(), threads=1) for _ in range(8)]
trim_heap()
before = resident_bytes()
for graph in graphs * 2:
    assert (graph.run(np.ones((256, 1), "f4"))["y"] == 32768).all()
print(resident_bytes() - before >> 20)
trim_heap()
print(resident_bytes() - before >> 20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident memory from /proc")
def test_many_models_keep_one_run_of_activations_until_the_heap_is_trimmed(tmp_path):
    steps = [("MatMul", ["x", "a"], ["h"]), ("Relu", ["h"], ["r"]), ("MatMul", ["r", "b"], ["y"])]
    weights = {"a": np.ones((1, 32768)), "b": np.ones((32768, 1))}
    model = make_model([make_node(*step) for step in steps], ["N", 1], ["N", 1], **weights)
    command = [sys.executable, "-c", PROGRAM, save(model, tmp_path)]
    kept, trimmed = map(int, subprocess.check_output(command, timeout=60).split())
    assert ACTIVATIONS_MIB // 2 < kept < 4 * ACTIVATIONS_MIB
    assert trimmed < ACTIVATIONS_MIB // 4
