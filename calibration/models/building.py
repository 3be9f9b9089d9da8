"""Building the `Classifier` of an imported model, with gradients where attacks can use them."""

from dataclasses import replace
from functools import partial

import numpy as np

from calibration.graph.lower import is_classical
from calibration.graph.model import ImportedModel
from calibration.graph.precision import precision_of
from calibration.memory import stop_if_out_of_memory
from calibration.models.classifier import Classifier, Device, Served, ServedEngine
from guard.backends.onnx_runtime import OnnxGraph, runtime_errors
from guard.detection.verdicts import as_logits
from guard.errors import GuardError
from guard.tensors import Array

_ROWS_WITHOUT_GRADIENTS = 64  # Each is tried in many places at once.
_ROWS_BY_COLUMNS = (4, 256)
_VALUES_BY_COLUMNS = 1 << 23


def build_classifier(imported: ImportedModel, device: Device = "cpu") -> Classifier:
    """Build the classifier on that device. Raises if a GPU would weaken the attack."""
    classifier = _best_classifier(imported, device)
    is_in_doubt = str(device) != "cpu" and classifier.gradients != "exact"
    if is_in_doubt and classifier.gradients != _best_classifier(imported, "cpu").gradients:
        raise GuardError(
            "the model's gradients fail on the GPU, or are not the CPU's, so the attack would be "
            "weaker there; give --device cpu"
        )
    return classifier


def _best_classifier(imported: ImportedModel, device: Device) -> Classifier:
    """The classifier with the best gradients on offer. One that needs none loads no torch."""
    spec = imported.spec
    if imported.level is not None:
        whole = imported.preprocessing.denormalise(imported.tensor(imported.sample))
        imported = replace(imported, sample=whole.reshape(imported.sample.shape))
    served = OnnxGraph(imported.proto.SerializeToString(), fixed_batch=spec.fixed_batch, threads=1)
    width = served.run(imported.tensor(imported.sample[:1]))[spec.logits_tensor].size
    own_logits = partial(_logits_or_nan, served, imported, width)
    gradient_free = Classifier(
        ServedEngine(own_logits, None),
        lambda rows: as_logits(own_logits(rows)),
        Served(served, imported),
        imported.preprocessing,
        spec.classes,
        spec.decision,
        single_logit=width == 1,
        rows_per_pass=_rows_without_gradients(imported),
        device="cpu",
        gradients="none",
        is_smooth=imported.is_smooth,
        is_coarse=precision_of(imported.graph) == "FP16" or imported.has_rounded_scores,
        level=imported.level,
    )
    is_typed_table = spec.input_map.typed and imported.level is None
    if imported.preprocessing.needs_search or is_typed_table or imported.preprocessing.origin:
        return gradient_free
    if is_classical(imported.graph, spec.logits_tensor):
        return gradient_free

    import torch

    from calibration.models.gradients import with_gradients

    return with_gradients(imported, gradient_free, own_logits, torch.device(device))


def _logits_or_nan(served: OnnxGraph, imported: ImportedModel, width: int, rows: Array) -> Array:
    """The served logits, with NaN for a row that the model fails on, as past a table's end."""
    try:
        logits = served.run(imported.tensor(rows))[imported.spec.logits_tensor]
        return logits.reshape(len(rows), width).astype(np.float32, copy=False)
    except runtime_errors() as error:
        if len(rows) <= 1:
            stop_if_out_of_memory(error)
            return np.full((len(rows), width), np.nan, np.float32)
    return np.concatenate(
        [_logits_or_nan(served, imported, width, r) for r in np.array_split(rows, 2)]
    )


def _rows_without_gradients(imported: ImportedModel) -> int:
    """The rows in one pass. The column-wise attack may copy a row for each of its features."""
    if not imported.preprocessing.needs_search:
        return _ROWS_WITHOUT_GRADIENTS
    least, most = _ROWS_BY_COLUMNS
    return max(least, min(most, _VALUES_BY_COLUMNS // imported.sample.shape[1] ** 2))
