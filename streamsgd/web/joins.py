"""A join in the metrics, and how rows that wait for labels are told from lag."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.join.joiner import now_ms
from streamsgd.model.joins import QUANTILES, JoinReport
from streamsgd.web.metrics import labelled

_ENDING_MS = 10_000  # the clock takes some seconds to declare a wait over


def lag_of(checkpoint: Checkpoint, offsets_behind: int) -> int:
    """Those that are past their wait, taking them to have come evenly since the first of them."""
    if not (checkpoint.join and (waiting := checkpoint.join.waiting).settled_ms):
        return offsets_behind
    age_ms = now_ms() - waiting.settled_ms
    overdue_ms = age_ms - checkpoint.settings.wait_ms - _ENDING_MS
    if overdue_ms <= 0 or waiting.silent_since_ms is not None:
        return 0
    return round(offsets_behind * overdue_ms / age_ms)


def join_metrics(
    prefix: str, by: tuple[str, ...], joins: Mapping[tuple[object, ...], JoinReport]
) -> Iterator[Metric]:
    """What can be told of single partitions as well as of a whole model."""
    for name, field, help in (
        ("rows_waiting", "rows_waiting", "Rows that wait for a label, and those behind them."),
        ("rows_matched_total", "rows_matched", "Rows that got a label."),
        ("rows_unlabelled_total", "rows_unlabelled", "Rows that waited in vain."),
        ("share_matched", "share_matched", "The share of the settled rows that got a label."),
        ("labels_rejected_total", "labels_rejected", "Labels that can't be used."),
        ("labels_silent", "is_silent", "Whether the labels have stopped, though rows go on."),
    ):
        yield labelled(prefix + name, help, by, {k: getattr(j, field) for k, j in joins.items()})
    yield labelled(
        f"{prefix}label_delay_seconds", "From a row to its label.", (*by, "quantile"),
        {(*k, QUANTILES[n]): s for k, j in joins.items() for n, s in j.delays_s.items()},
    )  # fmt: skip
