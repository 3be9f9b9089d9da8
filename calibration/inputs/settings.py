"""What the user asked a calibration to promise, and how to measure it."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.bounds.proof import SERVED_NODES
from calibration.margins.threats.norms import NORMS
from guard.bundle.manifest import VERIFIED
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError, quote

SCORERS = ("auto", "logit", "pseudo", "gradient", "cascade", VERIFIED)
_LEAST_BUDGET = 1.25
_MAX_EXAMPLES = 100
_MOST_NODES = 10**9
_EPS_UNTIL_CHOSEN = 1e-6


@dataclass(frozen=True)
class Settings:
    eps: float
    norm: str
    effort: str
    recall: float = 0.95
    confidence: float = 0.95
    scorer: str = "auto"
    seed: int = 0
    features: str = "auto"
    budget: float = 3.0
    report_examples: int = 6
    flag_share: float | None = None  # It chooses eps, once the margins are known.
    max_nodes: int = SERVED_NODES
    prove: int = 0  # Rows of a network.
    only_eps: bool = False
    # The report's two costly checks. None runs them unless `only_eps`.
    adaptive_attack: bool | None = None
    clever: bool | None = None

    def __post_init__(self) -> None:
        if not 0 < self.eps < math.inf:
            raise GuardError(f"--eps is {self.eps:g}; give a positive distance, such as 2/255")
        for flag, share in (("--recall", self.recall), ("--confidence", self.confidence)):
            if not 0 < share < 1:
                raise GuardError(f"{flag} is {share:g}; give a share between 0 and 1, such as 0.95")
        if self.flag_share is not None and not 0 < self.flag_share < 1:
            raise GuardError(
                f"--flag-share is {self.flag_share:g}; give a share between 0 and 1, such as 0.1"
            )
        if self.only_eps and self.flag_share is not None:
            raise GuardError(
                "--flag-share chooses eps from whole margins, which --only-eps does not measure; "
                "give --eps, or leave --only-eps out"
            )
        if self.seed < 0:
            raise GuardError(f"--seed is {self.seed}; give a whole number, 0 or more")
        if not _LEAST_BUDGET <= self.budget < math.inf:
            raise GuardError(
                f"--budget is {self.budget:g}; give a multiple of the plain model's compute, "
                f"{_LEAST_BUDGET:g} or more"
            )
        if not 0 <= self.report_examples <= _MAX_EXAMPLES:
            raise GuardError(
                f"--report-examples is {self.report_examples}; give 0 to {_MAX_EXAMPLES}"
            )
        if not 1 <= self.max_nodes <= _MOST_NODES:
            raise GuardError(f"--max-nodes is {self.max_nodes}; give 1 to {_MOST_NODES:,}")
        if self.prove < 0:
            raise GuardError(f"--prove is {self.prove}; give a number of rows, 0 or more")
        _check_choice("--norm", self.norm, NORMS)
        _check_choice("--effort", self.effort, EFFORTS)
        _check_choice("--scorer", self.scorer, SCORERS)

    def wants(self, check: bool | None) -> bool:
        return not self.only_eps if check is None else check

    def check_eps_within(self, preprocessing: Preprocessing) -> None:
        """An eps that spans the whole input space is in the wrong units."""
        if preprocessing.bounds is None or preprocessing.scale is not None:
            return
        low, high = preprocessing.bounds
        diameter = (high - low) * math.prod(preprocessing.row_shape) ** (1 / NORMS[self.norm].order)
        if self.eps >= diameter:
            raise GuardError(
                f"--eps {self.eps:g} spans all of the bounds [{low:g}, {high:g}]; give it in data "
                f"units, such as {self.eps:g}/255 for that many pixel levels"
            )


def first_eps(eps: float | None, flag_share: float | None) -> float:
    if eps is not None and flag_share is not None:
        raise GuardError("--flag-share chooses eps, so it cannot go with --eps; give only one")
    if eps is None and flag_share is None:
        raise GuardError(
            "--eps is missing; give the size of the changes that matter, such as --eps 2/255, or "
            "the share of traffic that you can review, such as --flag-share 0.1"
        )
    return _EPS_UNTIL_CHOSEN if eps is None else float(eps)


def _check_choice(flag: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise GuardError(f"{flag} is {quote(value)}; give one of {', '.join(choices)}")
