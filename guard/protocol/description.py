"""ModelMetadata and ModelConfig: what a client can learn about a served model."""

from typing import Any

import msgspec

from guard.bundle.input_map import InputMap
from guard.bundle.manifest import Manifest
from guard.bundle.preprocessing import Preprocessing
from guard.detection.verdicts import GUARD_OUTPUTS, OPTIONAL_OUTPUTS
from guard.errors import GuardError
from guard.protocol.inference import MAX_REQUEST_ROWS, MODEL_VERSION
from guard.protocol.messages import Message
from guard.tensors import TEXT, TensorSpec

_PLATFORM = "onnxruntime_onnx"
# It travels in ModelConfig, since servers disagree on the type of ModelMetadata's own map.
_PREPROCESSING = "guard_preprocessing"
_INPUT = "guard_input"  # An upstream's own config may list others, or count the batch in its dims.
_INPUT_MAP = "guard_wiring"
# They are not listed as outputs, since clients take those for what every reply holds.
_OPTIONAL_OUTPUTS = "guard_optional_outputs"


def index_fields(name: str) -> dict[str, Any]:
    return {"name": name, "version": MODEL_VERSION, "state": "READY"}


def metadata_fields(name: str, manifest: Manifest) -> dict[str, Any]:
    model = manifest.model
    held = [
        {"name": h.name, "datatype": h.datatype, "shape": h.shape} for h in model.input_map.held
    ]
    return {
        "name": name,
        "versions": [MODEL_VERSION],
        "platform": _PLATFORM,
        "inputs": [*map(_in_metadata, model.input_map.parts(model.input)), *held],
        "outputs": list(map(_in_metadata, (*manifest.model.outputs, *GUARD_OUTPUTS))),
    }


def config_fields(name: str, manifest: Manifest) -> dict[str, Any]:
    return {
        "name": name,
        "platform": _PLATFORM,
        "max_batch_size": MAX_REQUEST_ROWS,
        "input": list(map(_in_config, manifest.model.input_map.parts(manifest.model.input))),
        "output": list(map(_in_config, (*manifest.model.outputs, *GUARD_OUTPUTS))),
        "parameters": {key: {"string_value": text} for key, text in _parameters(manifest).items()},
    }


def add_to_metadata(metadata: Message) -> None:
    """Our outputs, to an upstream's."""
    present = {tensor.name for tensor in metadata.outputs}
    for spec in GUARD_OUTPUTS:
        if spec.name not in present:
            metadata.outputs.add(**_in_metadata(spec))


def add_to_config(config: Message, manifest: Manifest) -> None:
    """Our outputs and parameters, to an upstream's. Without a batch size, dims count the rows."""
    present = {tensor.name for tensor in config.output}
    for spec in GUARD_OUTPUTS:
        if spec.name not in present:
            config.output.add(**_in_config(spec) | {"dims": [] if config.max_batch_size else [-1]})
    for key, text in _parameters(manifest).items():
        config.parameters[key].string_value = text


def read_config(config: Message) -> tuple[TensorSpec, InputMap, Preprocessing]:
    """What a client needs to build a request from data."""
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    if _PREPROCESSING not in parameters:
        raise GuardError(f"{config.name!r} is not a guarded model; start it with `guard serve`")
    preprocessing = msgspec.json.decode(parameters[_PREPROCESSING], type=Preprocessing)
    input_map = msgspec.json.decode(parameters.get(_INPUT_MAP, "{}"), type=InputMap)
    if _INPUT in parameters:
        return msgspec.json.decode(parameters[_INPUT], type=TensorSpec), input_map, preprocessing
    tensor = config.input[0]  # From a server of release 0.1.
    datatypes = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    datatype = datatypes[tensor.data_type].name.removeprefix("TYPE_")
    return TensorSpec(tensor.name, datatype, tuple(tensor.dims)), input_map, preprocessing


def read_optional_outputs(config: Message) -> list[str]:
    """A server of release 0.3 has none."""
    if _OPTIONAL_OUTPUTS not in config.parameters:
        return []
    return msgspec.json.decode(config.parameters[_OPTIONAL_OUTPUTS].string_value, type=list[str])


def _in_metadata(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": spec.datatype, "shape": [-1, *spec.row_shape]}


def _in_config(spec: TensorSpec) -> dict[str, Any]:
    kind = "STRING" if spec.datatype == TEXT else spec.datatype
    return {"name": spec.name, "data_type": f"TYPE_{kind}", "dims": spec.row_shape}


def _parameters(manifest: Manifest) -> dict[str, str]:
    model = manifest.model
    parts = {
        _PREPROCESSING: manifest.preprocessing,
        _INPUT: model.input,
        _INPUT_MAP: model.input_map,
        _OPTIONAL_OUTPUTS: [spec.name for spec in OPTIONAL_OUTPUTS],
    }
    return {key: msgspec.json.encode(part).decode() for key, part in parts.items()}
