"""ModelMetadata and ModelConfig, as their JSON: what a client can learn about a served model.

ModelConfig carries the guard's own facts as parameters, each a string of JSON:

    guard_preprocessing     the manifest's preprocessing
    guard_input             the one tensor that the bundle's model takes
    guard_wiring            the inputs that clients send in its place
    guard_class_names       the classes' names, if the bundle has them
    guard_optional_outputs  the outputs that a reply has only if its request names them
    guard_offer             which output has the scores, and whether there are proofs and examples
"""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import msgspec

from guard.bundle.input_map import InputMap
from guard.bundle.manifest import Manifest
from guard.bundle.preprocessing import Preprocessing
from guard.detection.capabilities import Capabilities
from guard.detection.proofs import has_reasons
from guard.detection.verdicts import IN_WORDS, OPTIONAL_OUTPUTS
from guard.errors import GuardError
from guard.protocol.infer_types import MAX_REQUEST_ROWS, MODEL_VERSION
from guard.tensors import TEXT, TensorSpec

Fields: TypeAlias = dict[str, Any]

_PLATFORM = "onnxruntime_onnx"
_FORMATS = {0: "FORMAT_NCHW", 2: "FORMAT_NHWC"}  # By the axis of a row that has the channels.
_CHANNELS = (1, 3, 4)
# These travel in ModelConfig, since servers disagree on the type of ModelMetadata's own map.
_PREPROCESSING = "guard_preprocessing"
_INPUT = "guard_input"  # An upstream's own config may list others, or count the batch in its dims.
_INPUT_MAP = "guard_wiring"
_CLASS_NAMES = "guard_class_names"
_CAPABILITIES = "guard_offer"
# The metadata does not list optional outputs, since clients expect every listed one in each reply.
_OPTIONAL_OUTPUTS = "guard_optional_outputs"


class Description:
    """The metadata and the configuration of one served model.

    `ours` are the outputs that the guard adds to each reply. They follow the model's own.
    """

    def __init__(self, name: str, manifest: Manifest, ours: Sequence[TensorSpec]) -> None:
        self._name = name
        self._manifest = manifest
        self._ours = ours
        self._inputs = manifest.model.input_map.parts(manifest.model.input)
        self._outputs = (*manifest.model.outputs, *ours)

    def index(self) -> Fields:
        """The model's entry in RepositoryIndex."""
        return {"name": self._name, "version": MODEL_VERSION, "state": "READY"}

    def metadata(self) -> Fields:
        held = [
            {"name": each.name, "datatype": each.datatype, "shape": list(each.shape)}
            for each in self._manifest.model.input_map.held
        ]
        return {
            "name": self._name,
            "versions": [MODEL_VERSION],
            "platform": _PLATFORM,
            "inputs": [*map(_in_metadata, self._inputs), *held],
            "outputs": list(map(_in_metadata, self._outputs)),
        }

    def config(self) -> Fields:
        return {
            "name": self._name,
            "platform": _PLATFORM,
            "max_batch_size": MAX_REQUEST_ROWS,
            "input": [_in_config(spec) | self._image_format(spec) for spec in self._inputs],
            "output": list(map(_in_config, self._outputs)),
            "parameters": self.parameters(),
        }

    def metadata_outputs(self, present: Collection[str]) -> list[Fields]:
        """The guard's outputs that an upstream's metadata lacks, given those that are `present`."""
        return [_in_metadata(spec) for spec in self._ours if spec.name not in present]

    def config_outputs(self, present: Collection[str], batches: bool) -> list[Fields]:
        """The guard's outputs that an upstream's configuration lacks.

        `batches` says that it has a `max_batch_size`. Without one, its dims include the rows.
        """
        return [_in_config(spec, batches) for spec in self._ours if spec.name not in present]

    def parameters(self) -> Fields:
        """The `guard_*` parameters of ModelConfig."""
        left_out = () if has_reasons(self._manifest) else IN_WORDS
        parts: Fields = {
            _PREPROCESSING: self._manifest.preprocessing,
            _INPUT: self._manifest.model.input,
            _INPUT_MAP: self._manifest.model.input_map,
            _OPTIONAL_OUTPUTS: [name for name in OPTIONAL_OUTPUTS if name not in left_out],
            _CAPABILITIES: Capabilities.of(self._manifest),
        }
        if self._manifest.class_names is not None:
            parts[_CLASS_NAMES] = self._manifest.class_names
        return {k: {"string_value": msgspec.json.encode(v).decode()} for k, v in parts.items()}

    def _image_format(self, spec: TensorSpec) -> Fields:
        """Triton's name for the order of an image's axes. Its image clients need it."""
        if len(spec.row_shape) != 3 or spec.datatype == TEXT:
            return {}
        fitting = [axis for axis in _FORMATS if spec.row_shape[axis] in _CHANNELS]
        if self._manifest.preprocessing.axis in fitting:
            return {"format": _FORMATS[self._manifest.preprocessing.axis]}
        return {"format": _FORMATS[fitting[0]]} if fitting else {}


def read_config(config: Any) -> tuple[TensorSpec, InputMap, Preprocessing]:
    """What a client needs to build a request from data, read from gRPC's ModelConfig."""
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    if not parameters.keys() >= {_PREPROCESSING, _INPUT, _INPUT_MAP, _OPTIONAL_OUTPUTS}:
        raise GuardError(
            f"{config.name!r} is not a guarded model, or its server is older than this client; "
            "start it with this release's `guard serve`"
        )
    return (
        msgspec.json.decode(parameters[_INPUT], type=TensorSpec),
        msgspec.json.decode(parameters[_INPUT_MAP], type=InputMap),
        msgspec.json.decode(parameters[_PREPROCESSING], type=Preprocessing),
    )


def read_capabilities(config: Any) -> Capabilities:
    if _CAPABILITIES not in config.parameters:
        raise GuardError(
            f"the server of {config.name!r} is older than this client, and does not say which "
            "output has the scores; start it with this release's `guard serve`"
        )
    return msgspec.json.decode(config.parameters[_CAPABILITIES].string_value, type=Capabilities)


def read_class_names(config: Any) -> tuple[str, ...] | None:
    if _CLASS_NAMES not in config.parameters:
        return None
    return msgspec.json.decode(config.parameters[_CLASS_NAMES].string_value, type=tuple[str, ...])


def _in_metadata(spec: TensorSpec) -> Fields:
    return {"name": spec.name, "datatype": spec.datatype, "shape": [-1, *spec.row_shape]}


def _in_config(spec: TensorSpec, batches: bool = True) -> Fields:
    kind = "STRING" if spec.datatype == TEXT else spec.datatype
    fields = {"name": spec.name, "data_type": f"TYPE_{kind}"}
    if not batches:
        return {**fields, "dims": [-1, *spec.row_shape]}
    if spec.row_shape:
        return {**fields, "dims": list(spec.row_shape)}
    return {**fields, "dims": [1], "reshape": {"shape": []}}  # Triton's form of one value a row.
