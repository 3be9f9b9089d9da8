"""Where gradients are computed, and how much of a model fits there at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from guard.errors import GuardError

# Small networks are fastest when the activations of a pass stay in the processor's cache.
_CPU_VALUES_PER_PASS = 1 << 21
# Float32 activations, their gradients and the softened slopes, with as much again to spare.
_GPU_BYTES_PER_VALUE = 4 * 4 * 2
_GPU_IN_USE = threading.RLock()


def find_device(name: str) -> torch.device:
    """The torch device of that name. Raises `GuardError` for a GPU that is not there."""
    if name == "cuda" and not torch.cuda.is_available():
        cause = "torch finds no GPU" if torch.version.cuda else "this build of torch has no CUDA"
        raise GuardError(
            f"--device is cuda, but {cause}; install a CUDA build of torch on a machine with "
            "an NVIDIA GPU, or give --device cpu"
        )
    return torch.device(name)


def values_per_pass(device: torch.device) -> int:
    """How many activations one pass may compute."""
    if device.type != "cuda":
        return _CPU_VALUES_PER_PASS
    # Of the whole memory, not what is free now, so that a resumed run uses the same batches.
    _, total = torch.cuda.mem_get_info(device)
    return total // _GPU_BYTES_PER_VALUE


@contextmanager
def exact_on(device: torch.device | str) -> Iterator[None]:
    """Have a GPU to this thread alone, in true float32. On the CPU this does nothing.

    cuDNN rounds to TF32 by default, which moves logits, and may sum in any order. The switches are
    the whole process's, and a pass is sized to the whole memory, so threads take turns.
    """
    if torch.device(device).type == "cpu":
        yield
        return
    backends: Any = torch.backends
    # Older releases of torch hide this switch behind a module of the same name, once it is loaded.
    recurrent = getattr(type(backends.cudnn), "rnn", backends.cudnn.rnn)
    # torch's own `cudnn.flags` reads the older TF32 flag, and fails once a caller has set the new.
    wanted = [
        (backends.cudnn.conv, "fp32_precision", "ieee"),
        (recurrent, "fp32_precision", "ieee"),
        (backends.cuda.matmul, "fp32_precision", "ieee"),
        (backends.cudnn, "deterministic", True),
        (backends.cudnn, "benchmark", False),
    ]
    with _GPU_IN_USE:
        before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
        try:
            for setting in wanted:
                setattr(*setting)
            yield
        finally:
            for setting in before:
                setattr(*setting)
