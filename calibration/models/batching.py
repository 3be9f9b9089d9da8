"""Freeing a model's batch size, and proving on sample rows that this mixed no rows."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx
from onnx import numpy_helper

from calibration.models.onnx_file import OnnxFile
from calibration.models.scores import behind_probabilities, link_of, shows_labels, stays_a_share
from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.decision import DecisionRule
from guard.bundle.manifest import ModelSpec
from guard.detection.verdicts import as_logits
from guard.errors import GuardError, one_line, quote
from guard.tensors import DATATYPES, Array, TensorSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchedModel:
    """The graph that goes into the bundle."""

    proto: onnx.ModelProto
    spec: ModelSpec
    runtime: OnnxGraph

    def logits(self, batch: Array) -> Array:
        """ONNX Runtime's [N, classes], for normalised rows."""
        return as_logits(self.outputs(batch)[self.spec.logits_tensor])

    def outputs(self, batch: Array) -> dict[str, Array]:
        return self.runtime.run(batch.astype(self.spec.input.dtype, copy=False))


def make_batched(file: OnnxFile, sample: Array, multi_label: bool = False) -> BatchedModel:
    """The first rewrite that gives the original's outputs on `sample`, a few normalised rows.

    If none does, the graph stays as it is, and is run at its own batch size.
    """
    tensor = TensorSpec(file.input_name, file.input_datatype, sample.shape[1:])
    sample = sample.astype(tensor.dtype)
    own_batch = file.declared_batch or 1
    original = OnnxGraph(file.proto.SerializeToString(), fixed_batch=own_batch)
    if unfit := _unfit_outputs(file, original, sample, own_batch):
        return make_batched(_without(file, unfit), sample, multi_label)
    expected = original.run(sample)
    if not all(np.isfinite(each).all() for each in expected.values() if each.dtype.kind == "f"):
        raise GuardError(
            "the model returns NaN or infinity on this data; check --mean and --std, and its gaps"
        )
    scores = expected[file.scores_output]
    multi_label = multi_label or shows_labels(file, expected)

    def scores_of(rows: Array, graph: OnnxGraph = original) -> Array:
        return graph.run(rows)[file.scores_output]

    is_share = partial(stays_a_share, scores_of, sample)
    if (exposed := behind_probabilities(file, scores, multi_label, is_share)) is not None:
        return make_batched(exposed, sample, multi_label)
    link = link_of(file, scores, multi_label, is_share)
    if own_batch > 1 and not _reproduces(original, sample, expected):
        raise GuardError(
            "the model's answer for a row depends on the others in its batch; "
            "export it in eval mode"
        )

    del original, scores_of, is_share  # Each session holds the weights twice.
    freed = _freed(file, own_batch, sample, expected)
    proto, fixed_batch = (file.proto, own_batch) if freed is None else (freed, None)

    spec = ModelSpec(
        weights_sha256=file.weights_sha256,
        input=tensor,
        outputs=tuple(
            TensorSpec(name, DATATYPES[expected[name].dtype], expected[name].shape[1:])
            for name in file.output_names
        ),
        scores_output=file.scores_output,
        activation=file.activation,
        logits_tensor=file.logits_tensor,
        classes=_count_classes(expected[file.logits_tensor], file.scores_output),
        fixed_batch=fixed_batch,
        input_map=file.input_map,
        decision=DecisionRule((0.5,) if multi_label else (), multi_label, link=link),
    )
    return BatchedModel(proto, spec, OnnxGraph(proto.SerializeToString(), fixed_batch=fixed_batch))


def agree(actual: Array, expected: Array, datatype: str) -> bool:
    """Equal but for rounding, in a model that computes in `datatype`."""
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    tolerance = 2e-2 if datatype == "FP16" else 1e-4
    scale = max(1.0, float(np.abs(expected).max()))
    return np.allclose(actual, expected, rtol=0, atol=tolerance * scale)


def _unfit_outputs(file: OnnxFile, original: OnnxGraph, sample: Array, own_batch: int) -> list[str]:
    """Those that are no tensor [rows, ...], and so cannot be shared out among a batch's callers."""
    rows = np.resize(sample, (own_batch, *sample.shape[1:]))
    try:
        first, again = original.run(rows), original.run(rows)
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise GuardError(
            f"the model cannot run on rows of shape {list(sample.shape[1:])} ({one_line(error)}); "
            "check that the data belongs to it"
        ) from error
    unfit = []
    for name, output in first.items():
        is_tensor = isinstance(output, np.ndarray) and output.dtype in DATATYPES
        if not is_tensor or output.shape[:1] != (own_batch,) or not output.size:
            unfit.append(name)
        elif not np.array_equal(output, again[name], equal_nan=output.dtype.kind == "f"):
            raise GuardError("the model answers differently each time; export it in eval mode")
    if {file.scores_output, file.logits_tensor}.intersection(unfit):
        raise GuardError(
            f"the model's output {quote(file.scores_output)} is not a tensor of shape "
            "[rows, ...]; export it so, or choose another with --output"
        )
    return unfit


def _without(file: OnnxFile, outputs: list[str]) -> OnnxFile:
    log.warning(
        "The outputs %s are no tensors [rows, ...], and will not be served.", quote(outputs)
    )
    graph = file.proto.graph
    for output in [each for each in graph.output if each.name in outputs]:
        graph.output.remove(output)
    return replace(file, output_names=tuple(n for n in file.output_names if n not in outputs))


def _freed(
    file: OnnxFile, own_batch: int, sample: Array, expected: Mapping[str, Array]
) -> onnx.ModelProto | None:
    # Its scale comes from the whole batch, though a few sample rows may not show that.
    if any(node.op_type == "DynamicQuantizeLinear" for node in file.proto.graph.node):
        return None
    for candidate in _rewrites(file, own_batch):
        with contextlib.suppress(GuardError):
            if _reproduces(OnnxGraph(candidate.SerializeToString()), sample, expected):
                return candidate
    return None


def _reproduces(graph: OnnxGraph, sample: Array, expected: Mapping[str, Array]) -> bool:
    for rows in (slice(None), slice(None, None, -2), slice(1)):
        try:
            actual = graph.run(np.ascontiguousarray(sample[rows]))
        except Exception:  # A size that is baked in somewhere else.
            return False
        datatype = DATATYPES[sample.dtype]
        if not all(agree(actual[name], expected[name][rows], datatype) for name in expected):
            return False
    return True


def _count_classes(logits: Array, name: str) -> int:
    if logits.size == 0 or sum(size > 1 for size in logits.shape[1:]) > 1:
        raise GuardError(
            f"the model's output {quote(name)} has rows of shape {list(logits.shape[1:])}; "
            "give a classifier, with one score for each class"
        )
    classes: int = as_logits(logits).shape[1]
    return classes


def _rewrites(file: OnnxFile, own_batch: int) -> Iterator[onnx.ModelProto]:
    proto = copy.deepcopy(file.proto)
    graph = proto.graph
    del graph.value_info[:]  # Inner shapes, recorded for the old batch size.
    for tensor in (*(t for t in graph.input if t.name == file.input_name), *graph.output):
        for first in tensor.type.tensor_type.shape.dim[:1]:
            first.dim_param = "rows"
    yield proto
    yield _free_reshapes(proto, file.input_name, own_batch)


def _free_reshapes(proto: onnx.ModelProto, input_name: str, own_batch: int) -> onnx.ModelProto:
    """Let each Reshape of the rows, to a constant shape led by the batch size, infer that size."""
    graph = proto.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    from_input = {input_name}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        if from_input.isdisjoint(node.input):
            continue
        from_input.update(node.output)
        if node.op_type != "Reshape" or node.input[-1] not in constants:
            continue
        shape = numpy_helper.to_array(constants[node.input[1]]).copy()
        if shape[:1].tolist() != [own_batch]:
            continue
        shape[0] = 0 if -1 in shape else -1  # Only one size can be inferred; 0 copies the old one.
        del node.attribute[:]  # Its only attribute, allowzero, would turn that off.
        node.input[1] = f"{node.output[0]}/free_shape"  # Other nodes may share the old constant.
        graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
    return proto
