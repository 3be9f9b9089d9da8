"""Exporting a torch module, or an exported program, to ONNX."""

import contextlib
import importlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from calibration.graph.analysis import Tensors
from calibration.graph.original import Original
from calibration.graph.precision import agree
from calibration.memory import stop_if_out_of_memory
from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.preprocessing import Preprocessing, match_layout
from guard.errors import GuardError, one_line, quote
from guard.tensors import Array

_MAX_CHANNELS = 4
_OPSET = 17


class Names(NamedTuple):
    """The names of the export's input and output tensors."""

    input: str = "input"
    output: str = "output"

    @property
    def options(self) -> dict[str, Any]:
        return {"input_names": [self.input], "output_names": [self.output]}


class _Scores(nn.Module):
    """Wraps a module to return only its class scores.

    Of a tuple or a mapping, they are the tensor that `output` names by key or place, or else the
    only one, or else the one named logits.
    """

    def __init__(self, module: nn.Module, output: str | None) -> None:
        super().__init__()
        self.module, self._output, self.training = module, output, False

    def forward(self, x: Tensor) -> Any:
        result = self.module(x)
        if not isinstance(result, Mapping | tuple | list):
            return result
        pairs = result.items() if isinstance(result, Mapping) else enumerate(result)
        tensors = {str(key): value for key, value in pairs if isinstance(value, Tensor)}
        if hasattr(result, "_asdict"):
            tensors = {k: v for k, v in result._asdict().items() if isinstance(v, Tensor)}
        name = self._output or (
            next(iter(tensors)) if len(result) == len(tensors) == 1 else "logits"
        )
        if name not in tensors:
            raise GuardError(
                f"the module returns something other than a tensor, with the tensors "
                f"{quote(list(tensors))} in it; choose the class scores with --output"
            )
        return tensors[name]


def export(
    model: nn.Module | ExportedProgram, sample: Array, output: str | None, names: Names
) -> tuple[onnx.ModelProto, Original]:
    """Export a model to ONNX, and wrap torch's own as the reference for the parity check.

    `sample` is a few rows in data units. A module is exported in eval mode, and gets its own mode
    back. A program keeps the batch size and the mode that it was exported in. The run stops unless
    the export gives the module's outputs.
    """
    size = None
    in_mode: Callable[[], AbstractContextManager[None]]
    exporters: list[Callable[[nn.Module, Tensor], bytes]]
    if isinstance(model, nn.Module):
        scores, in_mode = _Scores(model, output), partial(_in_eval_mode, model)
        with in_mode(), torch.no_grad():
            batch = _fit_layout(scores, torch.tensor(sample))
        # The tracing exporter is deprecated, but takes seconds less, so it goes first.
        exporters = [partial(_by_tracing, names), partial(_by_dynamo, names)]
    else:
        scores, example, in_mode = _Scores(model.module(), output), _example(model), nullcontext
        size = example.shape[0] if isinstance(example.shape[0], int) else None
        shape = match_layout(sample.shape[1:], row_shape(model))[0]
        rows = Preprocessing(shape, (0,), (1,), 0, None).arrange(sample)
        batch = torch.tensor(np.resize(rows, (size or len(sample), *shape)))
        batch = batch.to(example.device, example.dtype)
        exporters = [partial(_by_dynamo, names, free_batch=size is None)]
    if batch.dtype == torch.bfloat16:
        raise GuardError(
            "the module is in bfloat16, which ONNX Runtime cannot run on a CPU; give it in "
            "float32, as .float() does, and serve that"
        )

    def run(feed: Tensors) -> Tensors:
        with in_mode(), torch.no_grad():
            found = scores(_fresh(torch.tensor(feed[names.input]).to(batch)))
            return {names.output: found[:1].cpu().numpy()}

    with in_mode(), torch.no_grad():
        return _export(scores, batch, exporters, size, names), Original(
            lambda: run, size or 1, is_module=True
        )


def row_shape(program: ExportedProgram) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in _example(program).shape[1:])


def _example(program: ExportedProgram) -> Tensor:
    names = program.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in program.graph.nodes if node.name in names]
    if len(names) != 1 or not isinstance(inputs[0], Tensor) or inputs[0].ndim < 2:
        raise GuardError(
            f"the exported program has the inputs {quote(list(names))}; export it with one, "
            "of shape [rows, ...], or export it to ONNX and choose with --input"
        )
    if not inputs[0].is_floating_point():
        raise GuardError(
            "the exported program's input is not floating-point. Integers such as token ids have "
            "no small changes to measure; export it with a float input"
        )
    return inputs[0]


def _export(
    module: nn.Module,
    batch: Tensor,
    exporters: list[Callable[[nn.Module, Tensor], bytes]],
    fixed_batch: int | None,
    names: Names,
) -> onnx.ModelProto:
    """The first export that gives the module's outputs, on other rows than it was made from too."""
    other = batch.flip(0)[: fixed_batch or 1] * 0.9
    expected = [module(_fresh(rows)) for rows in (batch, other)]
    if not torch.equal(expected[0].nan_to_num(), module(_fresh(batch)).nan_to_num()):
        raise GuardError(
            "the module answers differently each time, even in eval mode; "
            "make its forward pass deterministic"
        )
    if not all(scores.isfinite().all() for scores in expected):
        raise GuardError("the module returns NaN or infinity on this data; check its weights")
    datatype, causes = "FP16" if batch.dtype == torch.half else "FP32", []
    for exporter in exporters:
        try:
            with _quietly():
                content = exporter(module, _fresh(batch))
            graph = OnnxGraph(content)
            actual = [graph.run(rows.cpu().numpy())[names.output] for rows in (batch, other)]
        except Exception as error:  # The module's own code runs here.
            stop_if_out_of_memory(error)
            causes.append(one_line(error)[:300])
            continue
        if all(agree(a, e.cpu().numpy(), datatype) for a, e in zip(actual, expected, strict=True)):
            return onnx.load_model_from_string(content)
        causes.append("its ONNX export gives other outputs than the module")
    raise GuardError(
        f"torch cannot export the module ({causes[0]}); "
        "export it to ONNX yourself, and give that file"
    )


def _by_tracing(names: Names, module: nn.Module, batch: Tensor) -> bytes:
    file = io.BytesIO()
    axes = {names.input: [0], names.output: [0]}
    torch.onnx.export(
        module,
        (batch,),
        file,  # type: ignore[arg-type]
        dynamic_axes=axes,
        opset_version=_OPSET,
        dynamo=False,
        **names.options,
    )
    return file.getvalue()


def _by_dynamo(names: Names, module: nn.Module, batch: Tensor, free_batch: bool = True) -> bytes:
    shapes = ({0: torch.export.Dim.AUTO},) if free_batch else None
    exported = torch.onnx.export(
        module, (batch,), dynamic_shapes=shapes, dynamo=True, verbose=False, **names.options
    )
    if exported is None:
        raise RuntimeError("the exporter gave nothing")
    content: bytes = exported.model_proto.SerializeToString()
    return content


@contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
    except NotImplementedError as error:
        raise GuardError(
            "this module is from an exported program; give that program, or its .pt2 file"
        ) from error
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def _fresh(batch: Tensor) -> Tensor:
    """A copy for a module, which may write to it, with the strides that a DataLoader would give.

    With other strides a convolution may run channels-last, and a later `view` then fails.
    `contiguous()` is not enough, since it leaves the strides of a single channel as they are.
    """
    return batch.clone(memory_format=torch.contiguous_format)


def _fit_layout(module: nn.Module, rows: Tensor) -> Tensor:
    """The rows in the first layout that the module accepts, since it declares no input shape."""
    if (weight := next(module.parameters(), None)) is not None:
        rows = rows.to(weight)
    layouts = [rows, rows[:, None], rows.flatten(1)]
    if rows.ndim == 4 and rows.shape[3] <= _MAX_CHANNELS < rows.shape[1]:
        layouts.insert(0, rows.permute(0, 3, 1, 2))
    failures = []
    for batch in layouts:
        try:
            output = module(_fresh(batch))
        except GuardError:
            raise
        except Exception as error:  # The module's own code.
            stop_if_out_of_memory(error)
            failures.append(one_line(error))
            continue
        if isinstance(output, Tensor) and output.ndim in (1, 2) and len(output) == len(batch):
            return _fresh(batch)
        failures.append("it returns something other than a tensor [rows, classes]")
    takes_ids = "indices" in failures[0] and any(
        isinstance(m, nn.Embedding) for m in module.modules()
    )
    raise GuardError(
        "the module takes integers such as token ids, which have no small changes to measure; "
        "give one that takes floats, such as embeddings"
        if takes_ids
        else f"the module cannot classify rows of shape {list(layouts[0].shape[1:])} "
        f"({failures[0]}); check that the data belongs to it"
    )


def load_program(path: Path, trusted: bool) -> ExportedProgram:
    if not path.is_file():
        raise GuardError(f"cannot read {path}: it is no file; check the path")
    if not trusted:
        raise GuardError(
            f"{path} can run code when it is loaded; give --trust-model if you trust its author"
        )
    with _quietly():
        try:
            with path.open("rb") as file:
                return torch.export.load(file)
        except Exception as error:  # Whatever the file's pickles raise.
            raise GuardError(
                f"torch {torch.__version__} cannot load {path} ({one_line(error)[:300]}); "
                "save it again with torch.export.save"
            ) from error


def call_factory(module: str, name: str) -> nn.Module | ExportedProgram:
    """Import `module`, and return the torch module that `name` is, or that calling it gives.

    As with `python -m`, the working folder is searched too, but last, so it shadows nothing.
    """
    sys.path.append(here := str(Path.cwd()))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for our result.
            found = reduce(getattr, name.split("."), importlib.import_module(module))
            model = found() if callable(found) and not isinstance(found, nn.Module) else found
    except Exception as error:  # The user's own code runs here.
        raise GuardError(
            f"cannot get a model from {module}:{name} ({type(error).__name__}: {one_line(error)}); "
            "give package.module:factory, importable from here and callable without arguments, or "
            "hf:ORG/NAME"
        ) from error
    finally:
        sys.path.remove(here)
    if not isinstance(model, nn.Module | ExportedProgram):
        raise GuardError(
            f"{module}:{name} gives a {quote(type(model).__name__)}; return a torch.nn.Module"
        )
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence torch's exporters, which warn and log on matters that the user cannot act on."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(before)
