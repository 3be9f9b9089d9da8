"""The onnx package's newest opset and file version run ahead of those that ONNX Runtime loads."""

import contextlib
from functools import cache

import onnx
from onnx import TensorProto, helper, version_converter

from guard.backends.onnx_runtime import open_session
from guard.errors import GuardError

_STANDARD_DOMAINS = ("", "ai.onnx")
_SAFE_OPSET, _SAFE_IR_VERSION = 21, 10  # Every ONNX Runtime that pyproject.toml allows has these.


def for_the_runtime(model: onnx.ModelProto) -> onnx.ModelProto:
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
