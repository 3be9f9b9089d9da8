"""Freeing a model's batch size, and proving on sample rows that this mixed no rows."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from calibration.graph.analysis import branching
from calibration.graph.batch_axis import unsqueeze_outputs, with_a_free_batch
from calibration.graph.head.scores import behind_probabilities, link_of, shows_labels, stays_a_share
from calibration.graph.importing import OnnxFile
from calibration.graph.precision import precision_of
from calibration.graph.unfusing import unfused
from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.decision import DecisionRule
from guard.bundle.input_map import InputMap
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
        return _run(self.runtime, batch.astype(self.spec.input.dtype, copy=False))


def make_batched(file: OnnxFile, sample: Array, multi_label: bool = False) -> BatchedModel:
    """The first rewrite that gives the original's outputs on `sample`, a few normalised rows.

    If none does, the graph stays as it is, and is run at its own batch size.
    """
    tensor = TensorSpec(file.input_name, file.input_datatype, sample.shape[1:])
    sample = sample.astype(tensor.dtype)
    own_batch = file.declared_batch or 1
    original = OnnxGraph(file.proto.SerializeToString(), fixed_batch=own_batch)
    rows = np.resize(sample, (own_batch, *sample.shape[1:]))
    first = _run(original, rows)
    if own_batch == 1 and _is_squeezed(first[file.scores_output]):
        unsqueeze_outputs(file.proto.graph, first)
        return make_batched(file, sample, multi_label)
    if unfit := _unfit_outputs(file, first, original.run(rows), own_batch):
        return make_batched(_without(file, unfit), sample, multi_label)
    expected = _run(original, sample)
    if not all(np.isfinite(each).all() for each in expected.values() if each.dtype.kind == "f"):
        raise GuardError(
            "the model returns NaN or infinity on this data; check --mean and --std, and its gaps"
        )
    precision = precision_of(file.proto)
    for proto in unfused(file.proto):
        if _gives(proto, own_batch, sample, expected, precision):
            return make_batched(replace(file, proto=proto), sample, multi_label)
    scores = expected[file.scores_output]
    multi_label = multi_label or shows_labels(file, expected)

    def scores_of(rows: Array, graph: OnnxGraph = original) -> Array:
        return graph.run(rows)[file.scores_output]

    is_share = partial(stays_a_share, scores_of, sample)
    if (exposed := behind_probabilities(file, scores, multi_label, is_share)) is not None:
        return make_batched(exposed, sample, multi_label)
    link = link_of(file, scores, multi_label, is_share)
    if own_batch > 1 and not _reproduces(original, sample, expected, precision):
        raise GuardError(
            "the model's answer for a row depends on the others in its batch; "
            "export it in eval mode"
        )

    del original, scores_of, is_share  # Each session holds the weights twice.
    freed = _freed(file, own_batch, sample, expected, precision)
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
        input_map=_with_row_shape(file.input_map, tensor),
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
    scale = max(1.0, float(np.abs(expected).max(initial=0)))
    return np.allclose(actual, expected, rtol=0, atol=tolerance * scale)


def _with_row_shape(input_map: InputMap, tensor: TensorSpec) -> InputMap:
    if input_map.levels is None:
        return input_map
    return replace(input_map, typed=(replace(input_map.typed[0], row_shape=tensor.row_shape),))


def _run(graph: OnnxGraph, rows: Array) -> dict[str, Array]:
    try:
        return graph.run(rows)
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise GuardError(
            f"the model cannot run on rows of shape {list(rows.shape[1:])} ({one_line(error)}); "
            "check that the data belongs to it"
        ) from error


def _is_squeezed(one_row: object) -> bool:
    return (
        isinstance(one_row, np.ndarray) and one_row.ndim < 2 and one_row.shape not in ((0,), (1,))
    )


def _unfit_outputs(
    file: OnnxFile, first: Mapping[str, Array], again: Mapping[str, Array], own_batch: int
) -> list[str]:
    """Those that are no tensor [rows, ...], and so cannot be shared out among a batch's callers."""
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
    file: OnnxFile, own_batch: int, sample: Array, expected: Mapping[str, Array], precision: str
) -> onnx.ModelProto | None:
    # A whole batch sets that scale, or takes one branch, though a few rows may not show it.
    nodes = file.proto.graph.node
    if any(node.op_type.startswith("DynamicQuantize") for node in nodes):
        return None
    if branching(nodes, [file.input_name]):
        return None
    candidates = with_a_free_batch(file.proto, file.input_name, own_batch)
    return next((c for c in candidates if _gives(c, None, sample, expected, precision)), None)


def _gives(
    proto: onnx.ModelProto,
    fixed_batch: int | None,
    sample: Array,
    expected: Mapping[str, Array],
    precision: str,
) -> bool:
    try:
        graph = OnnxGraph(proto.SerializeToString(), fixed_batch=fixed_batch)
    except GuardError:
        return False
    return _reproduces(graph, sample, expected, precision)


def _reproduces(
    graph: OnnxGraph, sample: Array, expected: Mapping[str, Array], precision: str
) -> bool:
    for rows in (slice(None), slice(None, None, -2), slice(1)):
        try:
            actual = graph.run(np.ascontiguousarray(sample[rows]))
        except Exception:  # A size that is baked in somewhere else.
            return False
        if not all(agree(actual[name], expected[name][rows], precision) for name in expected):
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
