"""The one view of a model that attacks, CLEVER and proofs need.

Proofs use only its methods on arrays, so torch is imported by the methods on tensors alone.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

from calibration.graph.model import ImportedModel
from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.decision import DecisionRule
from guard.bundle.preprocessing import Preprocessing
from guard.detection.verdicts import as_logits
from guard.errors import GuardError
from guard.tensors import Array

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from calibration.models.engines import Engine

Device: TypeAlias = "torch.device | str"


@dataclass(frozen=True)
class Served:
    """The graph that is served, as a function from its own tensor to logits, on one thread."""

    graph: OnnxGraph
    imported: ImportedModel

    def __call__(self, batch: Array) -> Array:
        return as_logits(self.graph.run(batch)[self.imported.spec.logits_tensor])


class ServedEngine:
    """An engine that gives the served graph's own logits, with a surrogate's gradients or none.

    In a quantised model, one rounding the other way changes all that follows it. So no copy gives
    such a model's logits, and only the gradients come from one (BPDA: Athalye et al., arXiv
    1802.00420).
    """

    def __init__(self, served: Callable[[Array], Array], surrogate: Engine | None) -> None:
        self._served, self._surrogate = served, surrogate

    def logits(self, x: Tensor) -> Tensor:
        import torch

        return torch.from_numpy(self._served(x.cpu().numpy())).to(x.device)

    def gradient(
        self, x: Tensor, weights: Tensor, sharpness: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if self._surrogate is None:
            return self.logits(x), x.new_zeros(x.shape)
        return self.logits(x), self._surrogate.gradient(x, weights, sharpness)[1]

    def relu_inputs(self, x: Tensor) -> list[Tensor]:
        return [] if self._surrogate is None else self._surrogate.relu_inputs(x)


@dataclass
class Classifier:
    """A model under attack. `x` is [N, features] in data units; logits are the rule's scores."""

    engine: Engine
    model_logits: Callable[[Array], Array]  # From the graph that is served, before the rule.
    served: Served
    preprocessing: Preprocessing
    classes: int
    rule: DecisionRule
    single_logit: bool  # The model's one logit z stands for the pair (0, z).
    rows_per_pass: int
    device: Device
    # "stand-in" means a surrogate's gradients. report.json stores these values.
    gradients: Literal["exact", "stand-in", "none"]
    quantisation_step: float = 0  # The step in which a quantised model's logits move.
    is_smooth: bool = True  # Its logits do not jump, as those of trees do.
    is_coarse: bool = False  # It computes in float16 somewhere, or rounds its scores to ties.
    level: Array | None = None  # Where it takes whole numbers: one of them in data units.
    has_black_boxes: bool = False  # Parts of its copy in torch run in ONNX Runtime.
    nondifferentiable: tuple[str, ...] = ()  # The operators without a useful derivative.
    # It is of ImageNet's size, so checks on the CPU that are otherwise cheap outlast the attack.
    is_large: bool = False

    @property
    def moves_in_steps(self) -> bool:
        """Whether its logits may move in steps, so that a longer change need not do more."""
        return self.gradients != "exact" or self.is_coarse or self.level is not None

    def served_logits(self, x: Array) -> Array:
        """The rule's scores by the served graph, which judges every example."""
        return self.rule.scores(self.model_logits(x))

    def logits(self, x: Tensor) -> Tensor:
        (logits,) = self._in_passes(lambda rows: (self.engine.logits(x[rows]),), len(x))
        return self.scores(logits)

    def gradient(
        self, x: Tensor, weights: Tensor, sharpness: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of their weighted sum, with zero where it is not finite.

        The gradient is with respect to a step in units of the features' scales.
        """
        if not self.rule.kind.scores_are_logits:
            weights = weights @ self._affine[0].T
        if self.single_logit:
            weights = weights[:, 1:].contiguous()

        def one_pass(rows: slice) -> tuple[Tensor, Tensor]:
            softening = None if sharpness is None else sharpness[rows]
            return self.engine.gradient(x[rows], weights[rows], softening)

        logits, gradient = self._in_passes(one_pass, len(x))
        if not gradient.sum().isfinite():
            gradient = gradient.nan_to_num(0, 0, 0)
        scale = self._scale
        return self.scores(logits), gradient if scale is None else gradient * scale

    def relu_shifts(self, x: Tensor, moved: Tensor) -> Tensor:
        """[N, relus]: by how much each Relu's inputs differ between `x` and `moved`, on average."""
        import torch

        def one_pass(rows: slice) -> tuple[Tensor]:
            pairs = zip(*(self.engine.relu_inputs(v[rows]) for v in (x, moved)), strict=True)
            shifts = [(a - b).abs_().reshape(len(a), -1).mean(1, keepdim=True) for a, b in pairs]
            return (torch.cat([x[rows, :0], *shifts], 1),)

        return self._in_passes(one_pass, len(x))[0]

    def as_logits(self, own: Tensor) -> Tensor:
        """Convert the engine's own logits to [N, classes]."""
        from torch.nn import functional

        return functional.pad(own, (1, 0)) if self.single_logit else own

    def scores(self, logits: Tensor) -> Tensor:
        """The rule's scores, from the engine's own logits."""
        logits = self.as_logits(logits)
        if self.rule.kind.scores_are_logits:
            return logits
        matrix, offset = self._affine
        return logits @ matrix + offset

    @cached_property
    def _affine(self) -> list[Tensor]:
        import torch

        return [torch.from_numpy(each).to(self.device) for each in self.rule.affine(self.classes)]

    @cached_property
    def _scale(self) -> Tensor | None:
        import torch

        scale = self.preprocessing.scale
        return None if scale is None else torch.tensor(scale, dtype=torch.float32).to(self.device)

    def _in_passes(
        self, one_pass: Callable[[slice], tuple[Tensor, ...]], rows: int
    ) -> tuple[Tensor, ...]:
        """Run `one_pass` over slices of the rows, and halve the slices if the GPU runs out."""
        import torch

        while True:
            size = self.rows_per_pass
            try:
                parts = [one_pass(slice(start, start + size)) for start in range(0, rows, size)]
                return (
                    parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))
                )
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise GuardError(
                        "one row's gradient does not fit in the GPU's free memory; "
                        "free some, or give --device cpu"
                    ) from error
                self.rows_per_pass = size // 2
