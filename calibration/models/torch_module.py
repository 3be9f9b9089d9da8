"""From a torch module to the ONNX model that is measured and served."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from calibration.models.batching import agree
from guard.backends.onnx_runtime import OnnxGraph
from guard.errors import GuardError, one_line
from guard.tensors import Array

_MAX_CHANNELS = 4
_OPSET = 17


def export_module(module: nn.Module, sample: Array) -> bytes:
    """The module in eval mode, from `input` to `output`. `sample` is a few rows in data units."""
    with _in_eval_mode(module), torch.no_grad():
        batch, logits = _fit_layout(module, torch.tensor(sample))
        if not torch.equal(logits.nan_to_num(), module(batch.clone()).nan_to_num()):
            raise GuardError(
                "the module answers differently each time, even in eval mode; "
                "make its forward pass deterministic"
            )
        file = io.BytesIO()
        try:
            # The tracing exporter is deprecated, but takes seconds less and needs no other package.
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(
                    module,
                    (batch.clone(),),
                    file,  # type: ignore[arg-type]
                    input_names=["input"],
                    output_names=["output"],
                    dynamic_axes={"input": [0], "output": [0]},
                    opset_version=_OPSET,
                    dynamo=False,
                )
        except Exception as error:  # The module's own code runs here.
            raise GuardError(
                f"torch cannot export the module ({one_line(error)}); "
                "export it to ONNX yourself, and give that file"
            ) from error
    exported = OnnxGraph(file.getvalue()).run(batch.cpu().numpy())["output"]
    if not agree(exported, logits.cpu().numpy(), "FP16" if batch.dtype == torch.half else "FP32"):
        raise GuardError(
            "the module's ONNX export gives other outputs than the module; "
            "export it yourself, and give that file"
        )
    return file.getvalue()


@contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def _fit_layout(module: nn.Module, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in the first layout that the module takes, and its output. It declares no shape."""
    if (weight := next(module.parameters(), None)) is not None:
        rows = rows.to(weight)
    layouts = [rows, rows[:, None], rows.flatten(1)]
    if rows.ndim == 4 and rows.shape[3] <= _MAX_CHANNELS < rows.shape[1]:
        layouts.insert(0, rows.permute(0, 3, 1, 2).contiguous())
    failures = []
    for batch in layouts:
        try:
            output = module(batch.clone())
        except Exception as error:  # The module's own code.
            failures.append(one_line(error))
            continue
        if isinstance(output, Tensor) and output.ndim in (1, 2) and len(output) == len(batch):
            return batch, output
        failures.append("it returns something other than a tensor [rows, classes]")
    raise GuardError(
        f"the module cannot classify rows of shape {list(rows.shape[1:])} ({failures[0]}); "
        "check that the data belongs to it"
    )
