"""Telling what a model's scores are from their values, where its graph does not say."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from calibration.graph.head.outputs import LOGITS, expose_log, expose_probabilities
from calibration.graph.importing import OnnxFile
from calibration.graph.ops.registry import attributes_of
from calibration.graph.to_torch.interpreter import is_classical
from guard.bundle.decision import Link
from guard.errors import GuardError, quote
from guard.tensors import Array

_ROUNDING = 1e-4
_HALF_ROUNDING = 1e-2
_FAR = (3, 1000)  # Times a row's own size.
_LINKS: dict[str, Link] = {
    "softmax": "softmax",
    "log_softmax": "softmax",
    "sigmoid": "sigmoid",
    "sigmoid_pair": "sigmoid",
    "probability": "votes",
    "pair": "votes",
}


def shows_labels(file: OnnxFile, outputs: Mapping[str, Array]) -> bool:
    """Whether the graph itself decides on several labels a row."""
    scores = outputs[file.scores_output]
    if _are_pairs(scores):
        return True
    return not _sum_to_one(scores) and any(
        output.dtype.kind in "iub"
        and output.shape == scores.shape
        and output.shape[1:] > (1,)
        and np.isin(output, (0, 1)).all()
        and (output.sum(axis=1) != 1).any()
        for output in outputs.values()
    )


def stays_a_share(scores_of: Callable[[Array], Array], sample: Array) -> bool:
    """Whether the scores lie in [0, 1] on the sample, and far from it. A logit would not."""
    if not _are_shares(scores_of(sample)):
        return False
    rng = np.random.default_rng(0)
    size = np.abs(np.nan_to_num(sample)).max(axis=0) + 1
    for factor in _FAR:
        noise = factor * size * rng.uniform(-1, 1, (4, *sample.shape))
        for far in (*noise, *-noise):
            with (
                contextlib.suppress(Exception),
                np.errstate(all="ignore"),
            ):  # It may refuse such rows.
                if not _are_shares(scores_of(far.astype(sample.dtype))):
                    return False
    return True


def behind_probabilities(
    file: OnnxFile, scores: Array, multi_label: bool, is_share: Callable[[], bool]
) -> OnnxFile | None:
    """The file with its logits exposed, if these scores are probabilities that hide them."""
    graph = file.proto.graph
    if multi_label:
        _check_labels(file, scores)
    if file.activation != "none":
        return None
    # A forest's votes are often 0 or 1, and tie with a cut-off, so they serve as logits themselves.
    is_smooth = not is_classical(graph, file.scores_output) or any(
        node.op_type in ("Sigmoid", "Softmax")
        or attributes_of(node).get("post_transform", "NONE") != "NONE"
        for node in graph.node
    )
    pairs = _are_pairs(scores)
    single = scores.size == len(scores)
    if pairs or ((single or (multi_label and is_smooth)) and is_share()):
        activation = expose_probabilities(graph, file.scores_output, pairs, is_smooth)
        return replace(file, activation=activation, logits_tensor=LOGITS)
    if not multi_label and not single and is_smooth and _sum_to_one(scores):
        expose_log(graph, file.scores_output)
        return replace(file, activation="softmax", logits_tensor=LOGITS)
    return None


def link_of(file: OnnxFile, scores: Array, multi_label: bool, is_share: Callable[[], bool]) -> Link:
    if file.activation == "pair" and not multi_label:
        return "none"  # A linear score, beside its complement.
    if file.activation != "none":
        return _LINKS.get(file.activation, "none")
    if multi_label:
        return "votes" if is_share() else "sigmoid"
    if _sum_to_one(scores):
        return "votes"
    # A network's bare scores are logits. Those of an SVM or the like are on no known scale.
    return "softmax" if file.class_labels is None else "none"


def _check_labels(file: OnnxFile, scores: Array) -> None:
    of_one_choice = file.activation not in ("none", "sigmoid", "sigmoid_pair", "pair")
    is_one_pair = file.activation == "sigmoid_pair" and not _are_pairs(scores)
    if of_one_choice or is_one_pair or scores.size == len(scores):
        raise GuardError(
            f"--multi-label needs a score for each of several labels, but "
            f"{quote(file.scores_output)} chooses one class; leave the flag out"
        )


def _are_pairs(scores: Array) -> bool:
    """[rows, labels, 2], each being 1 - p and p."""
    fits = scores.ndim == 3 and scores.shape[1] > 1 and scores.shape[2] == 2
    return fits and _sum_to_one(scores.reshape(-1, 2))


def _are_shares(scores: Array) -> bool:
    return not np.any((scores < -_ROUNDING) | (scores > 1 + _ROUNDING))


def _sum_to_one(scores: Array) -> bool:
    shares = scores.reshape(len(scores), -1).astype(np.float32)
    tolerance = _HALF_ROUNDING if scores.dtype == np.float16 else _ROUNDING
    if shares.shape[1] < 2 or shares.min() < 0:
        return False
    return np.allclose(shares.sum(axis=1), 1, rtol=0, atol=tolerance)
