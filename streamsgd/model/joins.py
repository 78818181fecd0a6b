"""What became of the rows and labels of a join, in all partitions together."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from pydantic import BaseModel

from streamsgd.compiled import Ints
from streamsgd.engine.checkpoint import Checkpoint, time_of
from streamsgd.join import state as join
from streamsgd.join.options import spelled_duration

QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99}
_RECENT_SPANS = 48
_FEWEST_LABELS, _MANY_UNMATCHED = 100, 0.02
_MANY_NEAR_THE_END = 0.01  # of the delays, in the last three tenths of the wait


class JoinReport(BaseModel):
    topic: str
    wait_s: float
    rows_waiting: int
    rows_matched: int
    rows_unlabelled: int
    rows_in_holes: int
    rows_without_key: int
    rows_misdated: int
    rows_repeated: int
    share_matched: float | None
    labels_before_rows: int
    labels_unmatched: int
    labels_rejected: int
    recent_share_unmatched: float | None = None  # of the labels, once there are enough to tell
    is_wait_short: bool = False
    delays_s: dict[str, float]
    is_silent: bool
    last_label_time: str | None  # while it is silent
    advice: list[str]


def join_report(checkpoints: Sequence[Checkpoint]) -> JoinReport | None:
    settings, states = checkpoints[0].settings, [c.join for c in checkpoints if c.join]
    if not (settings.labels and states):
        return None
    counts = np.sum([own.outcomes.counts for own in states], axis=0).tolist()
    delays = np.sum([own.outcomes.delays for own in states], axis=0)
    silences = [ms for own in states if (ms := own.waiting.silent_since_ms) is not None]
    # A label can still find its row until all rows within a wait of it are settled.
    settled_ms = min(filter(None, (own.waiting.settled_ms for own in states)), default=None)
    end = (
        math.inf
        if settled_ms is None
        else join.span_of(settled_ms - settings.wait_ms, settings.wait_ms)
    )
    matched, unlabelled = counts[join.MATCHED], counts[join.UNLABELLED]
    report = JoinReport(
        topic=settings.labels,
        wait_s=settings.wait_ms / 1000,
        rows_waiting=sum(own.waiting.rows for own in states),
        rows_matched=matched,
        rows_unlabelled=unlabelled,
        rows_in_holes=counts[join.BLIND],
        rows_without_key=counts[join.KEYLESS],
        rows_misdated=counts[join.EARLY_STAMP] + counts[join.OLD_STAMP],
        rows_repeated=counts[join.REPEATED],
        share_matched=matched / (matched + unlabelled) if matched + unlabelled else None,
        labels_before_rows=counts[join.PRECEDED],
        labels_unmatched=_labels(states, 0, end)[1],
        labels_rejected=sum(own.decisions.audit.rejected for own in states),
        delays_s=_quantiles(delays, settings.wait_ms / 1000),
        is_silent=bool(silences),
        last_label_time=time_of(max(silences, default=0)),
        advice=[],
    )
    spans = [span for own in states for span in own.outcomes.matches.counts if span < end]
    last = max(spans, default=0) + 1
    labels, unmatched = _labels(states, max(last - _RECENT_SPANS, 1), end)
    if labels >= _FEWEST_LABELS:
        report.recent_share_unmatched = unmatched / labels
        are_near_the_end = delays[:2].sum() > _MANY_NEAR_THE_END * delays.sum()
        report.is_wait_short = bool(are_near_the_end and unmatched > _MANY_UNMATCHED * labels)
    report.advice = [*_advice(report)]
    return report


def _labels(states: Sequence[join.JoinState], first: float, end: float) -> tuple[int, int]:
    """How many there were in these spans of time, and how many of them no row took."""
    labels = sum(own.decisions.audit.usable.between(first, end) for own in states)
    return labels, max(labels - sum(own.outcomes.matches.between(first, end) for own in states), 0)


def _quantiles(delays: Ints, wait_s: float) -> dict[str, float]:
    """The bins go down from the wait, by a fourth of a doubling each."""
    if not delays.any():
        return {}
    shares, edges = np.append(0, delays[::-1].cumsum()) / delays.sum(), np.arange(-len(delays), 1)
    return {n: wait_s * 2 ** (np.interp(q, shares, edges) / 4) for n, q in QUANTILES.items()}


def silence(topic: str, last_label_time: str | None) -> str:
    since = f"since {last_label_time}" if last_label_time else "for any row yet"
    return f"No label has come to {topic} {since}, though rows go on. Learning waits for labels."


def first_wait(checkpoints: Sequence[Checkpoint]) -> str | None:
    """Why a model has learned nothing, if that is for want of labels."""
    if not (report := join_report(checkpoints)) or not report.rows_waiting:
        return None
    return (
        f"Nothing is learned yet: {report.rows_waiting:,} rows wait for their labels in "
        f"{report.topic}, for up to {checkpoints[0].settings.wait} each."
    )


def _advice(report: JoinReport) -> Iterator[str]:
    if report.is_silent:
        yield silence(report.topic, report.last_label_time)
    if (unmatched := report.recent_share_unmatched or 0) > _MANY_UNMATCHED:
        lately = f"Lately {unmatched:.0%} of the labels were taken by no row"
        if report.is_wait_short:
            yield (
                f"{lately}, and many others only just came in time, so --wait "
                f"{spelled_duration(round(report.wait_s * 1000))} cuts some off. Begin another "
                "model, with --name and a longer wait."
            )
        else:
            yield f"{lately}: they came twice, far past --wait, or for rows that the topic lacks."
    if report.rows_in_holes:
        yield f"{report.rows_in_holes:,} rows were left out, as no label at all came in their time."
