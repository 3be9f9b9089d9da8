"""A first adversarial example without gradients: the boundary on the way to another class's row.

Decision-based attacks start so, as HopSkipJump does (Chen et al., arXiv 1904.02144).
"""

import torch
from torch import Tensor

from calibration.margins.attacks.best import Best, Rows
from calibration.margins.threats.norms import Norm
from calibration.models.classifier import Classifier

_PATHS = 4  # The shortest of those that end in another class.
_BISECTIONS = 10


def bisect_toward(classifier: Classifier, row: Rows, anchors: Tensor, norm: Norm) -> Tensor:
    """A class-changing step [1, features] for one row, on the CPU, or else NaN.

    Each path leads toward one of the `anchors` [N, features], as far as the threat model allows.
    """
    best = Best(row, norm)

    def changes_class(steps: Tensor) -> Tensor:
        logits = torch.from_numpy(classifier.served_logits(row.moved(steps).numpy()))
        index = torch.zeros(len(steps), dtype=torch.int64)
        return best.offer(index, steps, norm.length(steps), logits)

    paths = row.box.clip_(row.space.step_of(anchors - row.x))
    paths = paths[changes_class(paths)]
    paths = paths[norm.length(paths).argsort(stable=True)[:_PATHS]]
    inside = torch.zeros(len(paths), 1)
    outside = torch.ones(len(paths), 1)
    for _ in range(_BISECTIONS if len(paths) else 0):
        middle = (inside + outside) / 2
        changed = changes_class(paths * middle)[:, None]
        inside = torch.where(changed, inside, middle)
        outside = torch.where(changed, middle, outside)
    return best.steps()
