"""Choosing the attack for a model, and confirming its examples on the graph that is served.

A table under tolerances beyond plain amounts gets the server's column search. A model with
gradients, true or a surrogate's, gets the minimum-norm attack. One without gets the column-wise
attack on a table with whole numbers, categories or missing values, and otherwise the Cube attack. A
margin is always the distance to an example that flips the model in ONNX Runtime.
"""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from calibration.margins.attacks.best import Rows
from calibration.margins.attacks.bisection import bisect_toward
from calibration.margins.attacks.columnwise import columnwise_attack, without_needless_changes
from calibration.margins.attacks.cube import cube_attack
from calibration.margins.attacks.efforts import Effort
from calibration.margins.attacks.minimum_norm import minimum_norm_attack, refine
from calibration.margins.attacks.square import square_attack
from calibration.margins.attacks.tolerances import margins_under_tolerances
from calibration.margins.criterion import Criterion
from calibration.margins.slopes import rival_slopes
from calibration.margins.threats.columns import Columns
from calibration.margins.threats.norms import Norm
from calibration.margins.threats.space import Space
from calibration.margins.threats.threat_model import ThreatModel
from calibration.models.classifier import Classifier
from calibration.models.devices import exact_on
from guard.tensors import Array
from guard.verification.perturbations import CLEARANCE

# An example that ONNX Runtime does not confirm is pushed this much farther, in turn.
_NUDGES = (0, 1e-4, 1e-3, 1e-2, 1e-1, 1)
# Where logits move in steps, farther need not be better, so there are more tries.
_STEPWISE_NUDGES = (0, 1e-4, 1e-3, *np.geomspace(0.004, 1, 12), *np.geomspace(2, 1e4, 12))
# And there an example must outlast rounding, by which a client's tensor may differ from ours.
_JITTER, _JITTERED_COPIES = 4e-7, 6
# Whole numbers and float16 lose a small step altogether, so it is pushed far, and then drawn back.
_BISECTIONS = 7
_ROUNDING = 0.02  # Of a level.
# Eps is often a whole number of levels, and rounding must not carry a margin of as many past it.
_JUST_BELOW = 1 - 1e-6


def confirmed_margins(
    classifier: Classifier, x: Array, threat: ThreatModel, effort: Effort, seed: int = 0
) -> tuple[Array, Array]:
    """Margins [N], and the adversarial examples [N, features] that they are the distances to.

    Both are NaN for a row where no example was found, or none was confirmed.
    """
    if classifier.preprocessing.has_rules:
        return margins_under_tolerances(classifier, x, threat.norm_name, effort)[:2]
    rows, logits = _rows(classifier, x, threat)
    if _is_by_columns(classifier, threat):
        return _by_columns(classifier, rows, threat, effort, None)
    step = _attack(classifier, rows, logits, threat, effort, seed, None)
    return _confirm(classifier, rows, step, threat.norm)


def searched_margins(
    classifier: Classifier, x: Array, threat: ThreatModel, effort: Effort, seed: int, anchors: Array
) -> tuple[Array, Array, Array]:
    """Margins and examples from the gradient-free search, and which rows have no gradient.

    The search starts from the attack's example, or else from `anchors`: rows of each class. Its
    margin is NaN where it does not beat the attack, and infinite where both could search and
    neither found an example.
    """
    if classifier.preprocessing.has_rules:
        margins, examples, could_search = margins_under_tolerances(
            classifier, x, threat.norm_name, effort
        )
        margins[np.isnan(margins) & could_search] = np.inf
        return margins, examples, np.zeros(len(x), bool)
    others = torch.tensor(anchors)
    rows, logits = _rows(classifier, x, threat)
    theirs = torch.from_numpy(classifier.served_logits(anchors))
    singles = torch.arange(len(x))[:, None]
    has_rival = np.array([bool((rows.criterion[i].lead(theirs) < 0).any()) for i in singles])
    if _is_by_columns(classifier, threat):
        margins, examples = _by_columns(classifier, rows, threat, effort, others)
        margins[np.isnan(margins) & has_rival] = np.inf
        return margins, examples, np.zeros(len(x), bool)
    attacked = _attack(classifier, rows, logits, threat, effort, seed, others)
    steps = attacked
    has_gradient = rival_slopes(classifier, x, threat.norm).any(axis=1)
    if classifier.gradients != "none":
        steps = torch.cat(
            [_search(classifier, rows[i], attacked[i], others, threat.norm) for i in singles]
        )
    margins, examples = _confirm(classifier, rows, steps, threat.norm)

    # An example that was not confirmed leaves its row in doubt.
    found_none = (attacked.isnan().any(1) & steps.isnan().any(1)).numpy()
    margins[found_none & (has_gradient | has_rival)] = np.inf
    flat = np.logical_and(~has_gradient, classifier.gradients != "none")
    return margins, examples, flat


def _search(classifier: Classifier, row: Rows, start: Tensor, others: Tensor, norm: Norm) -> Tensor:
    """Search one row without gradients, for a step shorter than the attack's `start`, or NaN."""
    if start.isfinite().all():
        return square_attack(classifier, row, start, norm)
    start = bisect_toward(classifier, row, others, norm)
    if start.isfinite().all():
        start = refine(classifier, row.to(classifier.device), start.to(classifier.device), norm)
        start = start.cpu()
    shorter = square_attack(classifier, row, start, norm)
    return shorter if shorter.isfinite().all() else start


def _is_by_columns(classifier: Classifier, threat: ThreatModel) -> bool:
    return threat.table is not None and classifier.gradients == "none"


def _by_columns(
    classifier: Classifier, rows: Rows, threat: ThreatModel, effort: Effort, anchors: Tensor | None
) -> tuple[Array, Array]:
    """Margins and examples by the column-wise attack, which asks only the served graph."""
    columns = Columns.of(threat, rows.x.shape[1])
    examples, found = columnwise_attack(classifier, rows, columns, effort.starts, anchors)
    found &= _changes_class(classifier, rows, examples)
    lengths = columns.length(rows.x.double(), examples.double()).float()
    margins = lengths.where(found, torch.nan).numpy()
    nearest = examples.where(found[:, None], torch.nan).numpy()
    if any(column.marker is not None for column in columns.table):
        # The model jumps at one number, which only the served search knows to try.
        theirs, others, _ = margins_under_tolerances(
            classifier, rows.x.numpy(), threat.norm_name, effort
        )
        is_nearer = np.isfinite(theirs) & ~(margins <= theirs)
        margins[is_nearer], nearest[is_nearer] = theirs[is_nearer], others[is_nearer]
    return margins, nearest


def rows_to_attack(
    classifier: Classifier, x: Array, threat: ThreatModel, served: Tensor, logits: Tensor
) -> Rows:
    """Make `Rows` on the CPU. `served` and `logits` are the scores by ONNX Runtime and our copy."""
    point = torch.tensor(x)
    # A probability is rounded too, before it meets a cut-off.
    size = served.abs().amax(1).clamp(min=2 if classifier.rule.cutoffs else 1e-3)
    # A float16 model rounds far more than our float32 copy of it, and that must be cleared too.
    disagreement = (logits.cpu() - served).abs().amax(1)
    clearance = torch.maximum(CLEARANCE * size, 2 * disagreement)
    # Where logits move in steps, a search that aimed at less would stop at a tie.
    clearance.clamp_(min=classifier.quantisation_step / 2)
    space = Space.of(threat)
    criterion = Criterion.of(classifier.rule, served)
    return Rows(point, space.box(point), criterion, clearance, space)


def _rows(classifier: Classifier, x: Array, threat: ThreatModel) -> tuple[Rows, Tensor]:
    """The `Rows` for `x`, with the served decisions, and the logits of our copy of the model."""
    served = torch.from_numpy(classifier.served_logits(x))
    logits = classifier.logits(torch.tensor(x).to(classifier.device))
    return rows_to_attack(classifier, x, threat, served, logits), logits


def _attack(
    classifier: Classifier,
    rows: Rows,
    logits: Tensor,
    threat: ThreatModel,
    effort: Effort,
    seed: int,
    anchors: Tensor | None,
) -> Tensor:
    """The change that the attack finds for each row, on the CPU."""
    if classifier.gradients == "none":
        return cube_attack(classifier, rows, threat.norm, effort.starts, anchors)
    # One turn for the whole attack keeps only one chunk's state in a GPU's memory. With a
    # surrogate, most of each step is the served graph's work on the CPU, which should overlap.
    with exact_on(classifier.device) if classifier.gradients == "exact" else nullcontext():
        step = minimum_norm_attack(
            classifier, rows.to(classifier.device), logits, threat.norm, effort, seed
        )
        return step.cpu()


def _confirm(classifier: Classifier, rows: Rows, step: Tensor, norm: Norm) -> tuple[Array, Array]:
    """Margins and examples from these steps, each lengthened until ONNX Runtime confirms it."""
    examples = torch.full_like(step, torch.nan)
    index = norm.length(step).isfinite().nonzero()[:, 0]
    short = torch.zeros(len(step))  # The share of each step that was too little.
    enough = torch.zeros(len(step))
    for nudge in _STEPWISE_NUDGES if classifier.moves_in_steps else _NUDGES:
        if not len(index):
            break
        candidates, confirmed = _try(classifier, rows[index], step[index] * (1 + nudge))
        examples[index[confirmed]] = candidates[confirmed]
        enough[index] = 1 + nudge
        index = index[~confirmed]
        short[index] = 1 + nudge

    index = examples.isfinite().all(1).nonzero()[:, 0]
    is_coarse = classifier.level is not None or classifier.is_coarse
    for _ in range(_BISECTIONS if is_coarse and len(index) else 0):
        middle = (short + enough) / 2
        candidates, confirmed = _try(classifier, rows[index], step[index] * middle[index, None])
        examples[index[confirmed]] = candidates[confirmed]
        enough[index[confirmed]] = middle[index[confirmed]]
        short[index[~confirmed]] = middle[index[~confirmed]]
    if classifier.gradients == "none" and classifier.preprocessing.is_table:
        examples[index] = without_needless_changes(classifier, rows[index], examples[index])
    change = examples.double() - rows.x.double()
    if classifier.level is not None:
        change = _in_levels(change, classifier.level) * _JUST_BELOW
    return norm.length(rows.space.step_of(change)).numpy().astype(np.float32), examples.numpy()


def _try(classifier: Classifier, rows: Rows, step: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that these steps lead to, as the model can take them, and which are examples."""
    points = rows.space.clip(rows.moved(step))
    if classifier.level is not None:
        change = _in_levels(points - rows.x, classifier.level)
        past = (rows.x + change - rows.space.clip(rows.x + change)).abs()
        level = torch.from_numpy(classifier.level)
        change -= change.sign() * level * (past > _ROUNDING * level)  # A bound between two levels.
        points = rows.space.clip(rows.x + change)
    confirmed = _changes_class(classifier, rows, points)
    rng = np.random.default_rng(0)
    has_edges = classifier.gradients == "stand-in" or classifier.is_coarse
    for _ in range(_JITTERED_COPIES if has_edges else 0):
        jitter = torch.tensor(rng.uniform(-_JITTER, _JITTER, step.shape[1]), dtype=torch.float32)
        confirmed &= _changes_class(classifier, rows, points.addcmul(points, jitter))
    return points, confirmed


def _in_levels(change: Tensor, level: Array) -> Tensor:
    """Round each change to the nearest whole number of levels."""
    return (change / torch.from_numpy(level)).round() * torch.from_numpy(level)


def _changes_class(classifier: Classifier, rows: Rows, points: Tensor) -> Tensor:
    logits = torch.from_numpy(classifier.served_logits(points.numpy()))
    return rows.criterion.lead(logits) < -rows.clearance / 2
