"""Reading a model's decision rule off its head.

Every output that depends on the scores must follow from the rule, or be the scores in other units.
That is tested on real rows and on synthetic logits. If no rule explains the outputs, the run stops,
and the error names the flag that would say what the user acts on.

Besides the highest class, a label may show cut-offs on a probability, an abstention below some
confidence, or a cut-off for each of several labels. A rule that the user states overrides a label
that is only the highest class or the cut at 0.5, but not a rule of the graph's own. Once `--output`
names the scores, other smooth outputs go unchecked, since they decide nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from calibration.graph.analysis import Graph, Tensors
from calibration.graph.head.explaining import Evidence
from calibration.graph.head.logits import Logits, Scores
from calibration.graph.head.options import DecisionOptions
from calibration.graph.head.order_preserving import behind_views
from calibration.graph.head.outputs import (
    SCORES,
    ClassLabels,
    Dependents,
    are_related,
    expose_scores,
    score_outputs,
)
from calibration.graph.head.probing import Runs, probe, tolerance_of
from calibration.memory import stop_if_out_of_memory
from guard.bundle.decision import DecisionRule
from guard.errors import GuardError, quote


@dataclass(frozen=True)
class Head:
    """What was read of a model's head: its scores, its logits and its decision rule."""

    scores: str  # The output that ranks the classes.
    logits: Logits
    classes: int
    rule: DecisionRule
    labels: tuple[str, ...] = ()  # The outputs that follow from the decision.
    class_labels: ClassLabels | None = None
    note: str | None = None  # Where the rule is the graph's own, and not the usual one.


def read_head(runs: Runs, shown: Tensors, stated: DecisionOptions) -> Head:
    """Find the first reading that explains the outputs, or raise `GuardError`.

    `shown` has each output on a few rows.
    """
    numbers = score_outputs(runs.graph, shown)
    errors = []
    if stated.output is None and len(numbers) > 1:
        errors.append(
            GuardError(
                f"the model has the floating-point outputs {quote(numbers)}; "
                "choose the one with the class scores with --output"
            )
        )
    for graph, scores in _candidates(runs.graph, shown, numbers, stated.output):
        try:
            return _read(replace(runs, graph=graph), scores, numbers, stated)
        except GuardError as error:
            stop_if_out_of_memory(error)
            errors.append(error)
    if errors:
        raise errors[0]
    if stated.output is not None:
        choices = numbers or runs.graph.outputs
        raise GuardError(f"--output is {quote(stated.output)}; give one of {quote(choices)}")
    raise GuardError(
        "the model has no floating-point output, nor a class that it picks by scores; export it "
        "with its class scores"
    )


def _candidates(
    graph: Graph, shown: Tensors, numbers: list[str], chosen: str | None
) -> Iterator[tuple[Graph, str]]:
    """Yield graphs with an output to try as the scores.

    The widest and last of the model's own comes first, and then the scores behind a label.
    """
    order = graph.nodes
    if chosen in numbers or chosen == SCORES:
        yield graph, chosen
        return
    if chosen is None and numbers:
        ranks = {n: order.index(node) if (node := graph.producer(n)) else 0 for n in numbers}
        yield graph, max(numbers, key=lambda name: (shown[name].size, ranks[name]))
    for label in graph.outputs:
        is_open = chosen in (None, label) and label not in numbers
        if is_open and expose_scores(copy := graph.copy(), label):
            yield copy, SCORES
            return


def _read(runs: Runs, name: str, numbers: list[str], stated: DecisionOptions) -> Head:
    """Read the head with the output `name` as its scores. `numbers` are all that could be."""
    graph = runs.graph
    others = [each for each in numbers if each != name]
    dependents = Dependents.of(graph, name, others, stated.output)
    if stated.output is not None:  # A number decides nothing, and the user has named the scores.
        dependents = replace(dependents, numbers=[])
    for other in others if stated.output is None else ():
        feeds_them = name == SCORES and name in graph.varying([behind_views(graph, other)])
        if not feeds_them and not are_related(graph, name, other):
            raise GuardError(f"the model's output {quote(other)} may be scores; give --output")
    for output, operator in dependents.unread.items():
        raise _unexplained(output, f"goes through {operator}, in a way that we cannot read")

    scores = Scores(runs, name, stated, dependents)
    errors = []
    for logits, usual in _readings(scores, stated, bool(dependents.labels)):
        try:
            own_logits = _count_logits(scores.shape_of(logits), name, runs.batch)
            own_runs = replace(runs, graph=logits.graph)
            return _explain(own_runs, name, logits, own_logits, usual, dependents, stated)
        except GuardError as error:
            stop_if_out_of_memory(error)
            errors.append(error)
    raise (
        errors[0]
        if errors
        else GuardError(
            f"--multi-label needs a score for each of several labels, but {quote(name)} "
            "chooses one class; leave the flag out"
        )
    )


def _readings(
    scores: Scores, stated: DecisionOptions, has_labels: bool
) -> Iterator[tuple[Logits, DecisionRule]]:
    """Yield each candidate for the logits, with the rule that it has if the user states none."""
    are_labels = stated.multi_label or scores.are_pairs
    for logits in () if are_labels else scores.of_classes():
        yield logits, DecisionRule(link=logits.link)
    for logits in scores.of_labels() if are_labels or (has_labels and not stated.ranks) else ():
        yield logits, DecisionRule((0.5,), multi_label=True, link=logits.link)


def _explain(
    runs: Runs,
    scores: str,
    logits: Logits,
    own_logits: int,
    usual: DecisionRule,
    dependents: Dependents,
    stated: DecisionOptions,
) -> Head:
    """Find the rule that explains the outputs under one candidate for the logits, or raise.

    `usual` is the rule that these logits have if the user states none.
    """
    classes = max(2, own_logits)
    # Sigmoids of their own are not the probabilities of one choice.
    are_apart = stated.min_confidence is not None and logits.link == "sigmoid" and own_logits > 1
    rule = stated.rule(usual, classes, logits.is_probability and not are_apart, scores)
    head = Head(scores, logits, classes, rule)
    if not dependents.labels and not dependents.numbers:
        return head

    probes = probe(runs, logits.tensor, dependents)
    # Made-up votes need not sum to exactly 1, so only a threshold tells on which side they tie.
    exact_ties = len(probes.logits) if dependents.has_thresholds else probes.real
    tolerance = tolerance_of(probes.logits, runs.precision, probes.real)
    evidence = Evidence(probes, tolerance, exact_ties)
    ranked = max((probes.values[name][0].size for name in dependents.rankings), default=1)
    # A stated rule overrides a label that is only the highest class, or the usual cut.
    overridden = [usual] * stated.is_complete + [DecisionRule()] * stated.multi_label

    def counts(name: str) -> bool:
        # A label that was never seen to change follows any rule, and shows none.
        return (evidence.follows(name, rule) and evidence.changes(name)) or not (
            evidence.is_score(name, in_steps=True)
            or any(not evidence.unexplained([name], each) for each in overridden)
            or (stated.top_k and ranked > 1 and evidence.follows_order(name, ranked))
        )

    labels = list(filter(counts, dependents.labels))
    if stated.is_complete:
        unexplained = [name for name in labels if not evidence.follows(name, rule)]
    elif unexplained := evidence.unexplained(labels, rule):
        for own in evidence.suggested(labels, usual):
            if not evidence.unexplained(labels, own):
                note = _note(dependents.labels[unexplained[0]], own)
                head, unexplained = replace(head, rule=own, note=note), []
                break

    for name in unexplained:
        output = dependents.labels[name]
        if ranked > 1 and stated.top_k is None:
            raise GuardError(
                f"the model's output {quote(output)} has its {ranked} highest classes; give "
                f"--top-k 1 if you act on the first, or --top-k {ranked} if on all of them"
            )
        given = "the rule that you state" if stated.is_complete else "any rule that we know"
        raise _unexplained(output, f"differs from what {given} makes of its scores")
    for name in dependents.numbers:
        if not evidence.is_score(name):
            raise GuardError(
                f"the model's output {quote(name)} follows from its scores, but ranks the classes "
                "otherwise; choose the scores that you act on with --output"
            )
    outputs = [name for name in dependents.labels if name in runs.graph.outputs]
    shown = tuple(name for name in outputs if name in labels)
    called = (evidence.class_labels(outputs, each) for each in (usual, head.rule))
    return replace(head, labels=shown, class_labels=next(filter(None, called), None))


def _count_logits(shape: tuple[int, ...], scores: str, rows: int) -> int:
    """The number of logits a row. Raises unless `shape` is that of a classifier's scores."""
    if shape[:1] != (rows,) or 0 in shape:
        raise GuardError(
            f"the model's output {quote(scores)} is not a tensor of shape [rows, ...]; export it "
            "so, or choose another with --output"
        )
    if sum(size > 1 for size in shape[1:]) > 1:
        raise GuardError(
            f"the model's output {quote(scores)} has rows of shape {list(shape[1:])}; "
            "give a classifier, with one score for each class"
        )
    return max(shape[1:], default=1)


def _unexplained(output: str, cause: str) -> GuardError:
    return GuardError(
        f"the model's output {quote(output)} {cause}; state its rule with --cutoff or "
        "--min-confidence, guard the scores right behind it with --output, or give "
        "--drop-output if nobody acts on it"
    )


def _note(output: str, rule: DecisionRule) -> str:
    if rule.min_confidence is not None:
        own = f"abstains up to a probability of {rule.min_confidence:.4g}"
    else:
        own = f"cuts the probability at {', '.join(f'{each:.4g}' for each in rule.cutoffs)}"
    return f"The model's output {quote(output)} {own}, so that is the decision that is guarded."
