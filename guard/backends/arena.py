"""One arena for the activations of all of a server's sessions, which can be emptied.

Otherwise each session of ONNX Runtime keeps what its largest run took. Without any arena, a large
run spends much of its time on page faults.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

# A session and the options of its run. ONNX Runtime shrinks an arena only at the end of a run.
_shrinkers: list[tuple[Any, Any]] = []


def share(runtime: ModuleType) -> None:
    """Create the shared arena, which the sessions that are opened from now on use."""
    if _shrinkers:
        return
    kind, memory = runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, runtime.OrtMemType.DEFAULT
    runtime.create_and_register_allocator(
        runtime.OrtMemoryInfo("Cpu", kind, 0, memory), runtime.OrtArenaCfg({})
    )
    options, shrinking = runtime.SessionOptions(), runtime.RunOptions()
    options.intra_op_num_threads = 1
    _use_it(options)
    shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    smallest = import_module("onnxruntime.datasets").get_example("sigmoid.onnx")
    session = runtime.InferenceSession(smallest, options, ["CPUExecutionProvider"])
    _shrinkers.append((session, shrinking))


def join(options: Any) -> None:
    """Make a session with these options use the shared arena, if there is one."""
    if _shrinkers:
        _use_it(options)


def shrink() -> None:
    """Free each of the shared arena's regions that no run and no output is using."""
    for session, shrinking in _shrinkers:
        (tensor,) = session.get_inputs()
        session.run(None, {tensor.name: np.zeros(tensor.shape, np.float32)}, shrinking)


def _use_it(options: Any) -> None:
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Weights stay out of it, where they would keep whole regions from being freed.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
