"""What ONNX Runtime needs on an NVIDIA GPU: its options, and the sizes of runs."""

import logging
from types import ModuleType
from typing import Any

from guard.errors import GuardError

log = logging.getLogger(__name__)

PROVIDER = "CUDAExecutionProvider"
_MAX_VALUES_PER_RUN = 1 << 23  # 32 rows of ImageNet.
_GROWTH = 4  # From one size of run to the next.
_OUT_OF_MEMORY = ("failed to allocate", "out of memory", "alloc_failed")


def provider(runtime: ModuleType, is_half: bool) -> tuple[str, dict[str, str]]:
    """The CUDA provider's name and options. `is_half` says that the graph computes in float16."""
    if PROVIDER not in runtime.get_available_providers():
        raise GuardError(
            "--device is cuda, but this ONNX Runtime has no CUDA; uninstall onnxruntime and run "
            "pip install 'margin-guard[gpu]', or give --device cpu"
        )
    # TF32 would move float32 logits, which the threshold was set on. It is as precise as float16,
    # whose convolutions lose their tensor cores too if it is off.
    # The default search takes longer to plan a convolution.
    return PROVIDER, {"use_tf32": str(int(is_half)), "cudnn_conv_algo_search": "HEURISTIC"}


def warn_of_cpu_operators(session: Any) -> None:
    parts = session.get_provider_graph_assignment_info()
    nodes = [node for part in parts if part.ep_name != PROVIDER for node in part.get_nodes()]
    if operators := sorted({node.op_type for node in nodes}):
        log.warning("ONNX Runtime runs these operators on the CPU: %s", ", ".join(operators))


def unusable(cause: str) -> GuardError:
    return GuardError(
        f"--device is cuda, but {cause}; check for an NVIDIA GPU, its driver, and the CUDA and "
        "cuDNN that onnxruntime-gpu needs, or give --device cpu"
    )


def is_out_of_memory(error: Exception) -> bool:
    return any(words in str(error.__cause__ or error).lower() for words in _OUT_OF_MEMORY)


def run_sizes(values_per_row: int, most_rows: int) -> list[int]:
    """The few counts of rows that runs are padded to, ascending."""
    fitting = max(1, _MAX_VALUES_PER_RUN // values_per_row)
    most = min(most_rows, 1 << fitting.bit_length() - 1)
    return [*(size for n in range(most.bit_length()) if (size := _GROWTH**n) < most), most]
