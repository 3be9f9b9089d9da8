"""What a report says of proofs and examples."""

from calibration.report.figures import Report

PROMISE = (
    "The promise is a proof: an input is flagged unless no change within eps alters its decision. "
    "So every brittle input is flagged, on any traffic and against any attack. That covers this "
    "model within this threat model, and does not say that an unflagged decision is right."
)
ON_EVASION = (
    "No attack within eps can change an unflagged decision. An input that was crafted before it "
    "arrived goes unflagged if its own decision is robust, so the flag is no detector of those."
)


def on_shares(report: Report) -> str:
    """For a terminal."""
    return " ".join(filter(None, [str(report.proofs or ""), on_means(report)]))


def on_recall(report: Report) -> str:
    proofs = report.proofs
    if proofs is None or proofs.recall_against_any_attack is None:
        return ""
    low, high = proofs.recall_against_any_attack_interval
    return (
        f"On these rows, recall against any attack is at least "
        f"{proofs.recall_against_any_attack:.1%} (95% interval {low:.1%} to {high:.1%}). That "
        "counts each unflagged row that is not proven as a miss."
    )


def on_means(report: Report) -> str:
    verification = report.verification
    if verification is None:
        return ""
    said = []
    if verification.why_no_proofs is not None:
        said.append(f"No row can be proven robust, since {verification.why_no_proofs}.")
    elif report.proofs is None:
        said.append("No proofs were tried; --prove N tries them on N random rows.")
    if (why := verification.why_no_examples) is not None:
        reason = "for the same reason" if why == verification.why_no_proofs else f"since {why}"
        said.append(f"The bundle serves no adversarial examples, {reason}.")
    return " ".join(said)


def on_exact_margins(report: Report) -> str:
    others = report.rows - report.exact_margin_rows
    if not others:
        return "Every margin is exact, by branch and bound on the trees."
    return (
        f"{report.exact_margin_rows:,} margins are exact, by branch and bound on the trees. Its "
        f"budget ran out on the other {others:,}, whose margins are upper bounds."
    )
