"""Giving a model gradients, and checking them against ONNX Runtime and each other.

The graph is rebuilt in torch. Its gradients count as exact only if that copy gives ONNX Runtime's
logits on sample rows. A model with steps, branches or operators that we cannot differentiate gets a
smooth surrogate's gradients. A surrogate with black boxes is kept only if steps along its gradients
move the real logits about as far as random steps do, or farther. On the CPU, a small float32 model
also gets its backward pass as an ONNX graph, which is faster, if that gives torch's gradients.
"""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from calibration.graph.analysis import operator_errors
from calibration.graph.lower import unknown_operators
from calibration.graph.model import ImportedModel
from calibration.graph.precision import agree, precision_of
from calibration.graph.to_backward.graph import Differentiator
from calibration.graph.to_backward.tape import NoRuleError
from calibration.graph.to_torch.interpreter import CPU, Interpreter
from calibration.graph.to_torch.surrogate import Surrogate, find_surrogate, may_hide_slopes
from calibration.memory import stop_if_out_of_memory
from calibration.models.classifier import Classifier, ServedEngine
from calibration.models.devices import values_per_pass
from calibration.models.engines import Engine, OnnxEngine, TorchEngine
from guard.backends.heap import trim_heap
from guard.backends.onnx_runtime import OnnxGraph
from guard.errors import one_line
from guard.tensors import Array

log = logging.getLogger(__name__)

_MAX_ROWS_PER_PASS = 1024
# Of the logits' size. It is wide, since some processors saturate sums of 8-bit products.
_SURROGATE_TOLERANCE = 0.5
_ROWS_FOR_BLACK_BOXES = 4
_ALIGNMENT_SHARES = (0.01, 0.03, 0.1)  # Of each feature's range in the sample.
_LEAST_ALIGNMENT = 0.6  # Where one feature decides all, the best gradient has an alignment of 1.
_CLEARLY_BETTER = 1.1
# The backward graphs hold the weights several times, and large layers run as fast in torch.
_MAX_BYTES_FOR_ONNX_ENGINE = 32 << 20


def with_gradients(
    imported: ImportedModel,
    gradient_free: Classifier,
    own_logits: Callable[[Array], Array],
    device: torch.device,
) -> Classifier:
    """Add true gradients to `gradient_free` where they are of use, or else a surrogate's, or none.

    `own_logits` gives the served graph's logits [N, outputs] for rows in data units.
    """
    plain = _with_torch_copy(imported, gradient_free, own_logits, device, has_black_boxes=False)
    if plain is not None and not may_hide_slopes(imported.core):
        return _with_faster_engine(imported, plain)
    surrogate = _with_torch_copy(imported, gradient_free, own_logits, device, has_black_boxes=True)
    plain_alignment, other_alignment = (
        _alignment(imported, own_logits, each) for each in (plain, surrogate)
    )
    if plain is not None and plain_alignment >= max(
        _LEAST_ALIGNMENT, other_alignment / _CLEARLY_BETTER
    ):
        return _with_faster_engine(imported, plain)
    if surrogate is not None and other_alignment >= _LEAST_ALIGNMENT:
        return surrogate
    nondifferentiable = (
        surrogate.nondifferentiable
        if surrogate
        else tuple(sorted(unknown_operators(imported.core)))
    )
    return replace(gradient_free, nondifferentiable=nondifferentiable)


def torch_engine(
    imported: ImportedModel, has_black_boxes: bool, device: torch.device = CPU
) -> tuple[TorchEngine, Surrogate]:
    """The graph in torch: as it is, or with black boxes for what we cannot differentiate."""
    spec = imported.spec
    copy = Surrogate()
    if has_black_boxes:
        size = spec.fixed_batch or _ROWS_FOR_BLACK_BOXES
        batch = np.resize(imported.tensor(imported.sample), (size, *spec.input.row_shape))
        copy = find_surrogate(imported.core, (batch, batch if spec.fixed_batch else batch[1:]))
    graph = Interpreter(imported.core, device, copy.steps)
    return TorchEngine(graph, imported.preprocessing, spec.fixed_batch, device), copy


def _with_torch_copy(
    imported: ImportedModel,
    gradient_free: Classifier,
    own_logits: Callable[[Array], Array],
    device: torch.device,
    has_black_boxes: bool,
) -> Classifier | None:
    """A classifier on a torch copy, or None unless that gives ONNX Runtime's sample logits."""
    spec = imported.spec
    own_batch = spec.fixed_batch or 1
    sample = torch.tensor(imported.sample, device=device)
    try:
        engine, copy = torch_engine(imported, has_black_boxes, device)
        computed = engine.values_computed(own_batch)
        rows = min(_MAX_ROWS_PER_PASS, max(1, values_per_pass(device) * own_batch // computed))
        logits = torch.cat([engine.logits(row) for row in sample.split(1)])
        engine.gradient(sample[: min(2, rows)], torch.ones_like(logits[: min(2, rows)]), None)
    except operator_errors() as error:
        stop_if_out_of_memory(error)
        log.info("The model has no such copy in torch: %s", one_line(repr(error)))
        return None

    actual, expected = logits.cpu().numpy(), own_logits(imported.sample)
    branches = imported.core.branching()
    classifier = replace(
        gradient_free,
        rows_per_pass=rows,
        is_large=values_per_pass(CPU) * own_batch < 2 * computed,
        device=device,
        has_black_boxes=has_black_boxes,
        nondifferentiable=tuple(sorted(copy.estimated | branches)),
        is_smooth=gradient_free.is_smooth and not copy.jumps and not branches,
    )
    if classifier.nondifferentiable or engine.is_stepwise:
        quantisation_step = (
            _quantisation_step(imported, own_logits) if engine.is_stepwise or copy.jumps else 0
        )
        served = ServedEngine(own_logits, engine)
        classifier = replace(
            classifier, engine=served, gradients="stand-in", quantisation_step=quantisation_step
        )
        return classifier if _resemble(actual, expected) else None
    is_true = agree(actual, expected, precision_of(imported.graph))
    return replace(classifier, engine=engine, gradients="exact") if is_true else None


def _alignment(
    imported: ImportedModel, own_logits: Callable[[Array], Array], classifier: Classifier | None
) -> float:
    """How far steps along its gradients' signs move the real logits, over random steps."""
    if classifier is None:
        return 0
    x = torch.tensor(imported.sample, device=classifier.device)
    rng = np.random.default_rng(0)
    weights = rng.normal(size=own_logits(imported.sample).shape).astype(np.float32)
    parts = zip(x.split(1), torch.tensor(weights).to(x.device).split(1), strict=True)
    gradient = torch.cat([classifier.engine.gradient(*part, None)[1] for part in parts])
    spread = np.ptp(imported.sample, axis=0)
    low, high = imported.preprocessing.limits()

    def rise(signs: Array, share: float) -> Array:
        above, below = (
            own_logits((imported.sample + side * share * spread * signs).clip(low, high))
            for side in (1, -1)
        )
        rises: Array = np.nan_to_num(((above - below) * weights).sum(axis=1) / share)
        return rises

    signs = gradient.nan_to_num().sign().cpu().numpy()
    noise = rng.choice(np.array([-1, 1], np.float32), (len(_ALIGNMENT_SHARES), *signs.shape))
    ours = sum(rise(signs, share).sum() for share in _ALIGNMENT_SHARES)
    chance = sum(np.abs(rise(*pair)).sum() for pair in zip(noise, _ALIGNMENT_SHARES, strict=True))
    return float(ours / chance) if chance else math.inf if ours > 0 else 0


def _with_faster_engine(imported: ImportedModel, classifier: Classifier) -> Classifier:
    if isinstance(classifier.engine, TorchEngine) and classifier.device == CPU:
        return replace(
            classifier, engine=_onnx_engine(imported, classifier.engine) or classifier.engine
        )
    return classifier


def _resemble(actual: Array, expected: Array) -> bool:
    error, size = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    return bool(error <= _SURROGATE_TOLERANCE * size)


def _quantisation_step(imported: ImportedModel, logits: Callable[[Array], Array]) -> float:
    """The least difference between two logits, on noisy copies of the sample."""
    rows = np.tile(imported.sample, (4, 1))
    noise = np.random.default_rng(0).normal(1, 0.1, rows.shape).astype(np.float32)
    found = np.nan_to_num(logits(rows * noise))
    gaps = np.diff(np.unique(found))
    gaps = gaps[gaps > 1e-5 * np.abs(found).max()]
    # Logits that are not on a grid hardly ever repeat, or have the same gap twice.
    on_a_grid = len(gaps) > 1 and np.isclose(gaps, gaps.min(), rtol=1e-2).sum() > 2
    return float(gaps.min()) if on_a_grid else 0.0


def _onnx_engine(imported: ImportedModel, reference: TorchEngine) -> OnnxEngine | None:
    """The faster engine, if it can be built and gives autograd's gradients."""
    spec = imported.spec
    plain = spec.fixed_batch is None and spec.input.datatype == "FP32"
    if not plain or imported.proto.ByteSize() > _MAX_BYTES_FOR_ONNX_ENGINE:
        return None
    not_written: tuple[type[Exception], ...] = (NoRuleError, *operator_errors())
    try:
        writer = Differentiator(imported.core, imported.preprocessing)
        engine = OnnxEngine(writer, spec.logits_tensor, reference.relus)
        x, weights = _trial(imported, reference)
        for sharpness in (None, torch.ones(len(x), len(reference.relus))):
            _check_same(*(e.gradient(x, weights, sharpness)[1] for e in (engine, reference)))
    except not_written as error:
        stop_if_out_of_memory(error)
        log.info("Gradients come from torch, since there is no backward graph: %s", one_line(error))
        return None
    return engine


def backward_graph(imported: ImportedModel, classifier: Classifier) -> bytes:
    """The backward pass as ONNX, checked against the classifier. Raises `NoRuleError`."""
    spec = imported.spec
    x, weights = _trial(imported, classifier.engine)
    size = classifier.rows_per_pass
    passes = list(zip(x.split(size), weights.split(size), strict=True))
    trim_heap()
    try:
        graph = Differentiator(imported.core, imported.preprocessing, spec.fixed_batch).gradient()
        trim_heap()
        ours = _gradients(OnnxGraph(graph, fixed_batch=spec.fixed_batch), passes)
        trim_heap()  # The session is gone before autograd takes its own memory.
        _check_same(ours, torch.cat([classifier.engine.gradient(*p, None)[1] for p in passes]))
    except (NoRuleError, NotImplementedError) as error:
        raise NoRuleError(f"there is no rule for {error}") from error
    except operator_errors() as error:
        stop_if_out_of_memory(error)
        raise NoRuleError(one_line(error)) from error
    trim_heap()
    return graph


def _gradients(backward: OnnxGraph, passes: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    outputs = (backward.run(rows.numpy(), weights.numpy()).values() for rows, weights in passes)
    return torch.cat([torch.from_numpy(gradient) for _, gradient in outputs])


def _trial(imported: ImportedModel, engine: Engine) -> tuple[Tensor, Tensor]:
    """Rows and weights on which to compare gradients."""
    # Noise moves the sample off ties, such as a flat background, where two gradients are right.
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 0.01 * (float(np.ptp(imported.sample)) or 1), imported.sample.shape)
    x = torch.tensor(imported.sample + noise, dtype=torch.float32)
    return x, torch.tensor(
        rng.normal(size=(len(x), engine.logits(x[:1]).shape[1])), dtype=torch.float32
    )


def _check_same(ours: Tensor, theirs: Tensor) -> None:
    # Rounding flips the odd Relu: one of millions in every row, or one of a few in the odd row.
    close = (ours - theirs).norm(dim=1) <= 0.05 * theirs.norm(dim=1)
    if close.sum() < len(close) - 1:
        raise ValueError("its gradients differ from autograd's")
