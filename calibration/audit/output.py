"""An audit as words, as JSON and as Prometheus metrics."""

import json
import textwrap
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from calibration.audit.run import Audit
from calibration.audit.tally import Tally
from guard.capture.audits import PREFIX, TIMESTAMP

FORMAT_VERSION = 1


def to_text(audit: Audit) -> str:
    tally = audit.tally
    figures = [
        f"{tally.brittle_rows:,} of {tally.rows:,} rows are brittle at "
        f"{audit.norm.capitalize()} eps {audit.eps:.4g}, by the {audit.effort} attack.",
        "Recall: " + _share(tally.recall, tally.recall_interval),
        "False-positive rate: "
        + _share(tally.false_positive_rate, tally.false_positive_rate_interval),
    ]
    notes = {
        "The attack found no example for {:,} rows, which count as brittle.": audit.not_found_rows,
        "{:,} rows repeat others, and were left out.": audit.repeated_rows,
        "Warning: calibration saw {:,} of these rows, which flatters the flag. Audit others.": (
            audit.calibration_rows
        ),
    }
    figures += [note.format(count) for note, count in notes.items() if count]
    return "\n".join([*figures, "", textwrap.fill(_verdict(tally), 96)])


def to_json(audit: Audit) -> str:
    fields = asdict(audit)
    kind = {"format": "margin-guard-audit", "format_version": FORMAT_VERSION}
    return json.dumps(kind | fields.pop("tally") | fields)


def to_metrics(audit: Audit) -> bytes:
    """Prometheus' text format."""
    registry, tally = CollectorRegistry(), audit.tally
    ours = {"model": audit.model, "calibration_id": audit.calibration_id}
    plain = [
        (TIMESTAMP.removeprefix(PREFIX), "When the audit ended.", audit.timestamp),
        ("failed", "1 if recall is significantly below the promise.", tally.outcome == "failed"),
        ("inconclusive", "1 if too few rows were brittle.", tally.outcome == "inconclusive"),
        ("rows", "Distinct rows that were attacked.", tally.rows),
        ("brittle_rows", "Those that the attack found brittle.", tally.brittle_rows),
        ("promised_recall_ratio", "The recall that calibration promised.", tally.promised_recall),
    ]
    for name, text, value in plain:
        Gauge(PREFIX + name, text, list(ours), registry=registry).labels(**ours).set(value)
    shares = [
        ("recall_ratio", "brittle", tally.recall, tally.recall_interval),
        (
            "false_positive_ratio",
            "other",
            tally.false_positive_rate,
            tally.false_positive_rate_interval,
        ),
    ]
    for name, kind, estimate, (low, high) in shares:
        text = f"The share of {kind} rows that were flagged, with its 95% interval."
        gauge = Gauge(PREFIX + name, text, [*ours, "bound"], registry=registry)
        for bound, share in (("low", low), ("estimate", estimate), ("high", high)):
            if share is not None:
                gauge.labels(**ours, bound=bound).set(share)
    return generate_latest(registry)


def _share(estimate: float | None, interval: tuple[float, float]) -> str:
    if estimate is None:
        return "unknown, with no such rows."
    return "{:.1%} (95% interval {:.1%} to {:.1%}).".format(estimate, *interval)


def _verdict(tally: Tally) -> str:
    promised = f"the promised {100 * tally.promised_recall:g}%"
    if tally.outcome == "failed":
        return (
            f"Failed: the flag missed {tally.missed_rows:,} brittle rows, so recall is "
            f"significantly below {promised}. These rows are unlike the calibration data. If they "
            "are your normal traffic, calibrate on them."
        )
    if tally.outcome == "inconclusive":
        return (
            f"Inconclusive: there are too few rows to tell. Checking {promised} takes "
            f"{tally.brittle_rows_needed:,} brittle ones; audit more data."
        )
    if tally.recall_interval[0] >= tally.promised_recall:
        return f"Passed: recall is significantly above {promised}."
    return f"Passed: recall is not significantly below {promised}."
