"""Making an ONNX file's model whole and loadable: its weights inlined, in versions that run.

A model may be up to 2 GiB with its weights, which is protobuf's limit on one message.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from guard.backends.onnx_runtime import open_session
from guard.errors import GuardError, one_line, quote

MAX_BYTES = 2**31 - 1  # Protobuf's limit on one message.
_STANDARD_DOMAINS = ("", "ai.onnx")
_SAFE_OPSET, _SAFE_IR_VERSION = 21, 10  # Every ONNX Runtime that pyproject.toml allows has these.


def too_large(path: Path) -> GuardError:
    return GuardError(f"{path} is over the limit of 2 GiB with its weights; use a smaller model")


def inline_weights(model: onnx.ModelProto, path: Path) -> None:
    """Read a model's external weights into it, and make its sparse weights dense.

    Unlike the onnx package's loader, this follows links, of which model caches are made. A link is
    the user's own doing. A location comes with the file, so one that is absolute or holds `..` is
    refused.
    """
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    tensors = [*model.graph.initializer, *_tensors(nodes)]
    try:
        spans = [(t, *_span(t, path)) for t in tensors if t.data_location == TensorProto.EXTERNAL]
        written_out = sum(4 * math.prod(each.dims) for each in model.graph.sparse_initializer)
        if written_out + sum(length for *_, length in spans) > MAX_BYTES:
            raise too_large(path)
        _densify(model.graph)
        for tensor, source, offset, length in spans:
            with source.open("rb") as file:
                file.seek(offset)
                tensor.raw_data = file.read(length)
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]
    except (OSError, ValueError, TypeError, IndexError) as error:
        raise GuardError(
            f"cannot read the external weights of {path} ({one_line(error)}); "
            "keep them, whole, beside the model"
        ) from error


def _densify(graph: onnx.GraphProto) -> None:
    """Write out the weights that are stored sparsely, which onnx_ir does not read."""
    for sparse in graph.sparse_initializer:
        values, places = map(numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.flat[np.ravel_multi_index(places.T, dense.shape) if places.ndim > 1 else places] = (
            values
        )
        graph.initializer.append(numpy_helper.from_array(dense, sparse.values.name))
    del graph.sparse_initializer[:]


def _span(tensor: TensorProto, model: Path) -> tuple[Path, int, int]:
    """The file, the offset and the length in bytes of a tensor that is stored externally."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = PureWindowsPath(entries.get("location", ""))  # It takes both kinds of slash.
    if location.anchor or ".." in location.parts:
        raise GuardError(
            f"{model} looks for external weights outside its folder, at "
            f"{quote(entries['location'])}; export it again, with the weights beside it"
        )
    beside = (folder.joinpath(*location.parts) for folder in (model.parent, model.resolve().parent))
    source = next((candidate for candidate in beside if candidate.is_file()), None)
    if source is None:
        raise ValueError(f"there is no file {quote(str(location))}")
    size, offset = source.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if min(offset, length) < 0 or offset + length > size:
        raise ValueError(f"{quote(source.name)} is cut short")
    return source, offset, length


def _tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for graph in (attribute.g, *attribute.graphs):
            yield from (*graph.initializer, *_tensors(graph.node))


def to_supported_versions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert a model down to an opset and an IR version that ONNX Runtime loads, if onnx can.

    The onnx package's newest versions run ahead of the runtime's.
    """
    _list_each_opset_once(model)
    opset = own = max((o.version for o in model.opset_import if not o.domain), default=1)
    if _SAFE_OPSET < opset <= onnx.defs.onnx_opset_version():
        while opset > _SAFE_OPSET and not _loads(opset, _SAFE_IR_VERSION):
            opset -= 1
        if opset != own:
            with contextlib.suppress(RuntimeError, version_converter.ConvertError):
                model = version_converter.convert_version(model, opset)
    while _SAFE_IR_VERSION < model.ir_version <= onnx.IR_VERSION and not _loads(
        _SAFE_OPSET, model.ir_version
    ):
        model.ir_version -= 1
    return model


def _list_each_opset_once(model: onnx.ModelProto) -> None:
    """Keep each domain's last opset entry, as ONNX Runtime does. onnx's tools fail on two."""
    versions = {
        "" if each.domain in _STANDARD_DOMAINS else each.domain: each.version
        for each in model.opset_import
    }
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*pair) for pair in versions.items())


@cache
def _loads(opset: int, ir_version: int) -> bool:
    """Whether the installed ONNX Runtime loads a model of these versions."""
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1])] for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "trial", x, y)
    opsets = [helper.make_opsetid("", opset)]
    try:
        model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
        open_session(model.SerializeToString(), threads=1)
    except GuardError:
        return False
    return True
