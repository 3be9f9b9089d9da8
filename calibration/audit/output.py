"""An audit as text, as an HTML page, as JSON and as Prometheus metrics."""

import json
import textwrap
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from calibration.audit.run import Audit
from calibration.audit.tally import MAX_LEFT_OUT_RATIO
from calibration.plurals import count_of
from calibration.report import segments
from calibration.report.gates import gate_text
from calibration.report.templates import TEMPLATES
from calibration.stats.evaluation import share_interval
from calibration.stats.segments import Interval, with_segments_last
from guard.bundle.manifest import VERIFIED
from guard.capture.audit_metrics import PREFIX
from guard.metrics import AUDIT_METRICS

FORMAT_VERSION = 1


def to_text(audit: Audit) -> str:
    """The audit's summary for a terminal."""
    closing = [*_conclusions(audit), *(f"Gate {gate_text(gate)}." for gate in audit.gates)]
    paragraphs = (textwrap.fill(text, 96) for text in closing)
    return "\n\n".join(["\n".join(_figures(audit)), *segments.summary(audit), *paragraphs])


def to_page(audit: Audit) -> str:
    """The audit as one self-contained HTML page, which holds no row of the data."""
    return TEMPLATES.get_template("audit.html").render(
        audit=audit,
        created=datetime.fromtimestamp(audit.timestamp, UTC).isoformat(),
        sentences=[" ".join(_figures(audit)), *_conclusions(audit)],
    )


def _figures(audit: Audit) -> list[str]:
    tally = audit.by_input
    attack = f"the {audit.effort} attack" if audit.triage is None else "the attack described below"
    attack = attack if audit.method == "attack" else audit.method
    figures = [
        f"{tally.brittle_rows:,} of {count_of(tally.rows, 'row is', 'rows are')} brittle at "
        f"{audit.norm.capitalize()} eps {audit.eps:.4g}, by {attack}.",
        "Recall: " + _share(tally.recall, tally.recall_interval),
        "False-positive rate: "
        + _share(tally.false_positive_rate, tally.false_positive_rate_interval),
    ]
    if audit.repeated_rows:
        requests = audit.by_request
        repeats = count_of(audit.repeated_rows, "row repeats another", "rows repeat others")
        figures += [
            f"Those count each input once, and {repeats}.",
            "Recall by request: " + _share(requests.recall, requests.recall_interval),
            "False-positive rate by request: "
            + _share(requests.false_positive_rate, requests.false_positive_rate_interval),
        ]
    if audit.not_found_rows:
        rows = count_of(audit.not_found_rows, "row, which counts", "rows, which count")
        figures.append(f"No attack could search around {rows} as brittle.")
    for count, one, many, what in (
        (audit.uncovered_rows, "row is", "rows are", "uncovered"),
        (audit.unreadable_rows, "row is", "rows are", "damaged or of an earlier shape"),
        (audit.calibration_rows, "row matches", "rows match", "those that calibration used"),
    ):
        if count:
            were = "was" if count == 1 else "were"
            figures.append(f"{count_of(count, one, many)} {what}, and {were} left out.")
    return figures


def _conclusions(audit: Audit) -> list[str]:
    paragraphs = [*([] if audit.proofs is None else [str(audit.proofs)]), _verdict(audit)]
    if audit.triage is not None:
        paragraphs.insert(0, f"{audit.triage} --full skips none.")
    return paragraphs


def to_json(audit: Audit) -> str:
    """The output of `guard audit --json`, in the format `margin-guard-audit`, version 1.

    The keys are the fields of `Audit`, except that those of `verdict` and `by_input` stand at the
    top level. `gates` is absent without a gate, and the keys of `BySegment` without --segments.
    """
    fields = with_segments_last(asdict(audit))
    if not audit.gates:
        del fields["gates"]
    kind = {"format": "margin-guard-audit", "format_version": FORMAT_VERSION}
    return json.dumps(kind | fields.pop("verdict") | fields.pop("by_input") | fields)


def to_metrics(audit: Audit) -> bytes:
    """The audit's metrics in Prometheus' text format, for --metrics-file.

    A server exports the `.prom` files that lie directly in its --capture folder. Elsewhere,
    node_exporter's textfile collector or a Pushgateway can take the file.
    """
    registry = CollectorRegistry()
    declared = {each.name: each for each in AUDIT_METRICS}

    def gauge(name: str) -> Gauge:
        metric = declared[PREFIX + name]
        return Gauge(metric.name, metric.meaning, metric.labels, registry=registry)

    verdict, tally, requests = audit.verdict, audit.by_input, audit.by_request
    ours = {"model": audit.model, "calibration_id": audit.calibration_id}
    plain = {
        "timestamp_seconds": audit.timestamp,
        "failed": verdict.outcome == "failed",
        "inconclusive": verdict.outcome == "inconclusive",
        "promise_shown": verdict.promise_shown,
        "uncovered_rows": audit.uncovered_rows,
        "rows": tally.rows,
        "brittle_rows": tally.brittle_rows,
        "promised_recall_ratio": verdict.promised_recall,
    }
    if (proofs := audit.proofs) is not None:
        plain["confirmed_ratio"] = proofs.confirmed_ratio
        plain["proven_ratio"] = proofs.proven_ratio
        plain["undecided_ratio"] = proofs.undecided_ratio
    for name, value in plain.items():
        gauge(name).labels(**ours).set(value)
    for name, estimate, interval in (
        ("recall_ratio", tally.recall, tally.recall_interval),
        ("request_recall_ratio", requests.recall, requests.recall_interval),
        ("false_positive_ratio", tally.false_positive_rate, tally.false_positive_rate_interval),
    ):
        _set_share(gauge(name), ours, estimate, interval)
    if audit.segments:
        _add_segments(audit, gauge, ours)
    return generate_latest(registry)


def _add_segments(audit: Audit, gauge: Callable[[str], Gauge], ours: dict[str, str]) -> None:
    gaps = gauge("segment_gap_ratio")
    flagged, recall = gauge("segment_flagged_ratio"), gauge("segment_recall_ratio")
    for column, gap in audit.segment_gaps.items():
        if gap is not None:
            _set_share(gaps, ours | {"column": column}, gap.gap, gap.interval)
        for name, each in audit.segments[column].items():
            labels = ours | {"column": column, "segment": name}
            _set_share(flagged, labels, each.flagged_ratio, each.flagged_ratio_interval)
            _set_share(recall, labels, each.recall, each.recall_interval)


def _set_share(
    gauge: Gauge, labels: dict[str, str], estimate: float | None, interval: Interval | None
) -> None:
    """Set a share and both ends of its interval, which the label `bound` tells apart."""
    low, high = interval or (None, None)
    for bound, share in (("low", low), ("estimate", estimate), ("high", high)):
        if share is not None:
            gauge.labels(**labels, bound=bound).set(share)


def _share(estimate: float | None, interval: tuple[float, float]) -> str:
    if estimate is None:
        return "unknown, with no such rows."
    return "{:.1%} (95% interval {:.1%} to {:.1%}).".format(estimate, *interval)


def _verdict(audit: Audit) -> str:
    verdict = audit.verdict
    promised = f"the promised {100 * verdict.promised_recall:g}%"
    remedy = "If these rows are your normal traffic, calibrate on them."
    match verdict.cause:
        case "proof":
            flipped = count_of(audit.by_input.missed_rows, "row that was", "rows that were")
            return (
                f"Failed: the attack flipped {flipped} served "
                "as proven. The proofs' assumptions do not hold for this model, or margin-guard "
                "has a fault; calibrate with --scorer pseudo, and report it."
            )
        case "recall":
            missed = count_of(audit.by_input.missed_rows, "brittle row")
            return (
                f"Failed: the flag missed {missed}, so recall "
                f"is significantly below {promised}. {remedy}"
            )
        case "recall_by_request":
            missed = count_of(audit.by_request.missed_rows, "brittle request")
            return (
                f"Failed: the flag missed {missed}, so "
                f"recall by request is significantly below {promised}. {remedy}"
            )
        case "uncovered":
            return (
                f"Failed: significantly more than {MAX_LEFT_OUT_RATIO:.0%} of the rows are "
                "uncovered, so the promise says nothing of much of this traffic. The server's "
                "guard_uncovered_predictions_total has the reasons."
            )
        case "gate":
            return "Failed: a gate did not pass. Nothing here refutes the promise itself."
        case "left_out":
            return (
                f"Inconclusive: over {MAX_LEFT_OUT_RATIO:.0%} of the rows were left out, so the "
                "rest need not stand for the traffic. Audit again on newer rows."
            )
        case "too_few_rows":
            return (
                f"Inconclusive: there are too few rows to tell. Checking {promised} takes "
                f"{verdict.brittle_rows_needed:,} brittle ones; audit more data that calibration "
                "did not use."
            )
        case "calibration_unknown":
            return (
                "Inconclusive: the bundle's record of its calibration rows is missing, so these "
                "may be the rows that set its threshold. Audit the whole folder that "
                "`guard calibrate -o` wrote."
            )
        case "gradient_masking":
            return (
                "Inconclusive: a gradient-free search often beat the attack, so this model's "
                "gradients mislead, and the brittle rows that the flag misses may have gone unseen."
            )
    if audit.scorer == VERIFIED:
        return _on_proven_pass(audit)
    if verdict.promise_shown:
        return f"Passed, and the promise is shown: recall is significantly above {promised}."
    return (
        f"Passed, but the promise is only not refuted: recall is not significantly below "
        f"{promised}, nor significantly above it. More rows would narrow the interval."
    )


def _on_proven_pass(audit: Audit) -> str:
    """The pass of a verified scorer. Proofs need no sample, but the uncovered share does."""
    said = "Passed: every unflagged row is proven robust, and no attack contradicts a proof."
    sampled = audit.by_request.rows + audit.uncovered_rows + audit.unreadable_rows
    if (most := share_interval(audit.uncovered_rows, sampled)[1]) <= MAX_LEFT_OUT_RATIO:
        return said
    return (
        f"{said} But that is a check of only {count_of(audit.by_input.rows)}, and up to {most:.1%} "
        "of such traffic may be uncovered. Audit more rows to learn about the traffic."
    )
