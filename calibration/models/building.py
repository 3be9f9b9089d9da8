"""Giving a model gradients, and checking them against ONNX Runtime and each other."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx
import torch
from torch import Tensor

from calibration.models.backward.graph import Differentiator
from calibration.models.backward.tape import NoRuleError
from calibration.models.batching import agree
from calibration.models.classifier import Classifier, Recipe
from calibration.models.devices import values_per_pass
from calibration.models.engines import Engine, OnnxEngine, ServedEngine, TorchEngine
from calibration.models.interpreter import CPU, Interpreter, has_gradients
from calibration.models.operators import STEPWISE
from guard.backends.onnx_runtime import OnnxGraph
from guard.detection.verdicts import as_logits
from guard.errors import GuardError, one_line
from guard.tensors import Array

log = logging.getLogger(__name__)

_JUMPING = ("TreeEnsemble", "TopK", "Sign", "Round", "Binarizer")
_MAX_ROWS_PER_PASS = 1024
_ROWS_WITHOUT_GRADIENTS = 64  # Each is tried in many places at once.
_ROWS_BY_COLUMNS = (4, 256)
_VALUES_BY_COLUMNS = 1 << 23
# Of the logits' size. It is wide, since some processors saturate sums of 8-bit products.
_STAND_IN_TOLERANCE = 0.5
# The backward graphs hold the weights several times, and large layers run as fast in torch.
_MAX_BYTES_FOR_ONNX_ENGINE = 32 << 20


def build_classifier(recipe: Recipe, device: torch.device = CPU) -> Classifier:
    """Rebuild the model in torch, and hold it to ONNX Runtime's logits on the sample."""
    spec = recipe.spec
    served = OnnxGraph(recipe.model.SerializeToString(), fixed_batch=spec.fixed_batch, threads=1)

    def own_logits(rows: Array) -> Array:
        logits = served.run(recipe.tensor(rows))[spec.logits_tensor]
        return logits.reshape(len(rows), -1).astype(np.float32, copy=False)

    expected = own_logits(recipe.sample)
    classifier = Classifier(
        ServedEngine(own_logits, None),
        lambda rows: as_logits(own_logits(rows)),
        recipe.preprocessing,
        spec.classes,
        spec.decision,
        single_logit=expected.shape[1] == 1,
        rows_per_pass=_rows_without_gradients(recipe),
        device=CPU,
        gradients="none",
        is_smooth=not any(node.op_type.startswith(_JUMPING) for node in recipe.model.graph.node),
    )
    needs_search = recipe.preprocessing.needs_search or spec.input_map.typed
    if needs_search or not has_gradients(recipe.model.graph, spec.logits_tensor):
        return classifier

    shape, own_batch = recipe.preprocessing.row_shape, spec.fixed_batch or 1
    try:
        graph = Interpreter(recipe.model, spec.input.name, spec.logits_tensor, device)
        values = graph.run(torch.zeros(own_batch, *shape, device=device))
        computed = sum(v.numel() for name, v in values.items() if name not in graph.constants)
        del values
        engine = TorchEngine(graph, recipe.preprocessing, spec.fixed_batch, device)
        sample = torch.tensor(recipe.sample, device=device)
        logits = torch.cat([engine.logits(row) for row in sample.split(1)])
        rows = min(_MAX_ROWS_PER_PASS, max(1, values_per_pass(device) * own_batch // computed))
        engine.gradient(sample[: min(2, rows)], torch.ones_like(logits[: min(2, rows)]), None)
    except (RuntimeError, ValueError, TypeError, LookupError) as error:
        raise GuardError(
            f"the model cannot be differentiated ({one_line(error)}); "
            "export it again, with a free batch size and opset 13 or later"
        ) from error

    actual, classifier = (
        logits.cpu().numpy(),
        replace(classifier, rows_per_pass=rows, device=device),
    )
    stepwise = any(step.op_type in STEPWISE for step in graph.steps)
    if stepwise and _resemble(actual, expected):
        stand_in, grain = ServedEngine(own_logits, engine), _grain(recipe, own_logits)
        return replace(classifier, engine=stand_in, gradients="stand-in", grain=grain)
    if not agree(actual, expected, spec.input.datatype):
        raise GuardError(
            "the differentiable copy of the model disagrees with ONNX Runtime (logits differ by "
            f"{np.abs(actual - expected).max():.3g}); export it in float32 and eval mode"
        )
    faster = _onnx_engine(recipe, engine) if device == CPU else None
    return replace(classifier, engine=faster or engine, gradients="exact")


def _rows_without_gradients(recipe: Recipe) -> int:
    """The search by columns takes many small steps, and may copy a row for each feature."""
    if not recipe.preprocessing.needs_search:
        return _ROWS_WITHOUT_GRADIENTS
    least, most = _ROWS_BY_COLUMNS
    return max(least, min(most, _VALUES_BY_COLUMNS // recipe.sample.shape[1] ** 2))


def _resemble(actual: Array, expected: Array) -> bool:
    error, size = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    return bool(error <= _STAND_IN_TOLERANCE * size)


def _grain(recipe: Recipe, logits: Callable[[Array], Array]) -> float:
    """The least difference between two logits, on noisy copies of the sample."""
    rows = np.tile(recipe.sample, (4, 1))
    noise = np.random.default_rng(0).normal(1, 0.1, rows.shape).astype(np.float32)
    found = logits(rows * noise)
    gaps = np.diff(np.unique(found))
    gaps = gaps[gaps > 1e-5 * np.abs(found).max()]
    # Logits that are not on a grid hardly ever repeat, or have the same gap twice.
    on_a_grid = len(gaps) > 1 and np.isclose(gaps, gaps.min(), rtol=1e-2).sum() > 2
    return float(gaps.min()) if on_a_grid else 0.0


def _onnx_engine(recipe: Recipe, reference: TorchEngine) -> OnnxEngine | None:
    """The faster engine, if it can be built and gives autograd's gradients."""
    spec = recipe.spec
    plain = spec.fixed_batch is None and spec.input.datatype == "FP32"
    if not plain or recipe.model.ByteSize() > _MAX_BYTES_FOR_ONNX_ENGINE:
        return None
    try:
        writer = Differentiator(
            recipe.model, spec.input.name, spec.logits_tensor, recipe.preprocessing
        )
        engine = OnnxEngine(writer, spec.logits_tensor, reference.relus)
        x, weights = _trial(recipe, reference)
        for sharpness in (None, torch.ones(len(x), len(reference.relus))):
            _check_same(*(e.gradient(x, weights, sharpness)[1] for e in (engine, reference)))
    except Exception as error:  # Those of onnx and ONNX Runtime share no base class.
        log.info("Gradients come from torch, since there is no backward graph: %s", one_line(error))
        return None
    return engine


def backward_graph(recipe: Recipe, classifier: Classifier) -> onnx.ModelProto:
    """`Differentiator.gradient`, checked against the classifier. Raises `NoRuleError`."""
    spec = recipe.spec
    x, weights = _trial(recipe, classifier.engine)
    try:
        graph = Differentiator(
            recipe.model,
            spec.input.name,
            spec.logits_tensor,
            recipe.preprocessing,
            spec.fixed_batch,
        ).gradient()
        outputs = OnnxGraph(graph, fixed_batch=spec.fixed_batch).run(x.numpy(), weights.numpy())
        _, gradient = map(torch.from_numpy, outputs.values())
        _check_same(gradient, classifier.engine.gradient(x, weights, None)[1])
    except NoRuleError as error:
        raise NoRuleError(f"there is no derivative for {error}") from error
    except Exception as error:  # Those of onnx and ONNX Runtime share no base class.
        raise NoRuleError(one_line(error)) from error
    return onnx.load_model_from_string(graph)


def _trial(recipe: Recipe, engine: Engine) -> tuple[Tensor, Tensor]:
    """Rows and weights on which to compare gradients."""
    # Noise moves the sample off ties, such as a flat background, where two gradients are right.
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 0.01 * (float(np.ptp(recipe.sample)) or 1), recipe.sample.shape)
    x = torch.tensor(recipe.sample + noise, dtype=torch.float32)
    return x, torch.tensor(rng.normal(size=engine.logits(x).shape), dtype=torch.float32)


def _check_same(ours: Tensor, theirs: Tensor) -> None:
    # Rounding flips the odd Relu: one of millions in every row, or one of a few in the odd row.
    close = (ours - theirs).norm(dim=1) <= 0.05 * theirs.norm(dim=1)
    if close.sum() < len(close) - 1:
        raise ValueError("its gradients differ from autograd's")
