"""Gates: limits on the figures of a calibration, an audit or a comparison.

A gate compares the measured figure with its limit, with no allowance for sampling error. A figure
that is undefined fails. So does one that rests on margins that cannot be trusted, as where the
model masks its gradients.
"""

from collections.abc import Collection, Mapping

from guard.bundle.gates import Gate, gate_flag
from guard.errors import GuardError, quote

SEGMENT_GAP = "max_segment_gap"
# Each gate's figure in words. A gate's name is its flag, and says whether it is a max or a min.
AUDIT_GATES = {SEGMENT_GAP: "the widest gap between two segments' flagged shares"}
GATES = {
    "max_false_positive_rate": "the false-positive rate",
    "max_flagged_ratio": "the flagged share",
    "max_brittle_ratio": "the brittle share",
    "min_tau": "Kendall's tau",
    "min_robust_accuracy": "robust accuracy",
    **AUDIT_GATES,
}
COMPARISON_GATES = {
    "max_changed_ratio": "the share of changed predictions",
    "max_newly_brittle_ratio": "the share that became brittle",
    "max_brittle_increase": "the rise in the brittle share",
    "max_flagged_increase": "the rise in the flagged share",
    "max_accuracy_drop": "the fall in accuracy",
    "max_robust_accuracy_drop": "the fall in robust accuracy",
    **AUDIT_GATES,
}
_FIGURES = GATES | COMPARISON_GATES
# The gates whose figures do not rest on measured margins.
_WITHOUT_MARGINS = {
    "max_flagged_ratio",
    "max_changed_ratio",
    "max_flagged_increase",
    "max_accuracy_drop",
    SEGMENT_GAP,
}
MASKED = "a gradient-free search often beat the attack, so margins may be far too large"


def gate_text(gate: Gate) -> str:
    """A gate's outcome as a clause, with its flag, its limit and the measured value."""
    value = "undefined" if gate.value is None else f"{gate.value:.4g}"
    outcome = "passed" if gate.passed else "failed"
    but = "" if gate.why_unreliable is None else f", but {gate.why_unreliable}"
    if gate.name == SEGMENT_GAP and gate.value is None:
        but = ", since a column has no two segments that are large enough to compare"
    return f"{gate_flag(gate.name)} {gate.limit:g} {outcome}: {_FIGURES[gate.name]} is {value}{but}"


def check_limits(
    limits: Mapping[str, float],
    known: Collection[str] = GATES,
    *,
    has_labels: bool,
    has_segments: bool,
) -> None:
    """Refuse a gate that is not `known`, has a limit out of range, or lacks what it measures."""
    for name, limit in limits.items():
        if name not in known:
            raise GuardError(f"there is no gate {quote(name)}; give one of {', '.join(known)}")
        if not 0 <= limit <= 1:
            raise GuardError(
                f"{gate_flag(name)} is {limit:g}; give a number from 0 to 1, such as 0.05"
            )
        if "accuracy" in name and not has_labels:
            raise GuardError(f"{gate_flag(name)} needs labels; give data that has them")
        if name == SEGMENT_GAP and not has_segments:
            raise GuardError(f"{gate_flag(name)} needs segments; name their column with --segments")


def run_gates(
    limits: Mapping[str, float], figures: Mapping[str, float | None], why_unreliable: str | None
) -> list[Gate]:
    """Check each of the `limits` against the figure of the same name.

    With `why_unreliable`, every gate that rests on margins fails, whatever its figure.
    """

    def gate(name: str, limit: float, value: float | None) -> Gate:
        if why_unreliable is not None and name not in _WITHOUT_MARGINS:
            return Gate(name, limit, value, False, why_unreliable)
        upper = name.startswith("max")
        passed = value is not None and (value <= limit if upper else value >= limit)
        return Gate(name, limit, value, passed)

    return [gate(name, float(limits[name]), figures[name]) for name in figures if name in limits]
