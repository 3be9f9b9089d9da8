"""The options in which the user states a model's decision, and the rule that they make."""

from dataclasses import dataclass, replace

from guard.bundle.decision import DecisionRule
from guard.errors import GuardError, quote


@dataclass(frozen=True)
class DecisionOptions:
    """The values of the flags of the same names. What is left out is read off the graph."""

    output: str | None = None
    cutoffs: tuple[float, ...] = ()
    multi_label: bool = False
    top_k: int | None = None
    min_confidence: float | None = None
    score_type: str | None = None
    drop_output: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        given = {
            "--top-k": self.top_k,
            "--min-confidence": self.min_confidence,
            "--multi-label": self.multi_label,
            "--cutoff": self.cutoffs,
        }
        flags = list(filter(given.get, given))
        if self.ranks and flags[1:]:
            raise GuardError(
                f"{flags[0]} cannot go with {flags[1]}; give only one, and if the other is "
                "inherited from a bundle, give the model's own file without --like"
            )

    @property
    def ranks(self) -> bool:
        """Whether the user says that the classes compete."""
        return self.top_k is not None or self.min_confidence is not None

    @property
    def is_complete(self) -> bool:
        """Whether no part of the rule is left for the graph to tell."""
        return self.ranks or bool(self.cutoffs)

    def rule(
        self, usual: DecisionRule, classes: int, has_probabilities: bool, scores: str
    ) -> DecisionRule:
        """The `usual` rule with the user's options applied. Raises if they do not fit the model.

        `scores` is the output's name, for errors. A cut-off or a confidence needs probabilities: a
        network's bare scores count as logits, but an SVM's are on no known scale.
        """
        if self.ranks and usual.multi_label:
            raise GuardError(
                "--top-k and --min-confidence rank classes, but this model gives several labels "
                "a row; leave them out"
            )
        if self.top_k is not None and self.top_k >= classes:
            raise GuardError(
                f"--top-k is {self.top_k}, but the model has {classes:,} classes, so that "
                f"decision could never change; give {classes - 1:,} or less"
            )
        cutoffs = self.cutoffs if usual.multi_label else tuple(sorted(set(self.cutoffs)))
        if usual.multi_label and len(cutoffs) not in (0, 1, classes):
            raise GuardError(
                f"--cutoff has {len(cutoffs)} values for {classes} labels; give one for all, "
                "or one for each"
            )
        if cutoffs and classes > 2 and not usual.multi_label:
            raise GuardError(
                f"--cutoff is for the probability of class 1, but the model ranks {classes:,} "
                "classes; leave it out, or give --multi-label if each is a label of its own"
            )
        if (cutoffs or self.min_confidence) and (usual.link == "none" or not has_probabilities):
            raise GuardError(
                f"{'--cutoff' if cutoffs else '--min-confidence'} is for a probability, and the "
                f"model's output {quote(scores)} is none; export the model with its probabilities"
            )
        return replace(
            usual,
            cutoffs=cutoffs or usual.cutoffs,
            top_k=self.top_k or 1,
            min_confidence=self.min_confidence,
        )
