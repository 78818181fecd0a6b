"""The metrics of `serve`: its requests, and the merged model that answers them."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Histogram, generate_latest
from prometheus_client.core import Metric

from streamsgd.model.joins import JoinReport
from streamsgd.model.verdict import VerdictName
from streamsgd.web.feed import Feed
from streamsgd.web.joins import join_metrics
from streamsgd.web.metrics import labelled, metric, registry_of
from streamsgd.web.served import Served

_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5)
_STATUSES = (200, 400, 413, 422, 503)  # there from the start, so that a rate sees the first


class ServingMetrics:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._requests = Counter(dict.fromkeys(_STATUSES, 0))
        self._rows = 0
        self._registry = registry_of(self._collect)
        self._durations = Histogram(
            "streamsgd_predict_duration_seconds",
            "Time to answer POST /predict.",
            buckets=_BUCKETS_S,
            registry=self._registry,
        )

    def count(self, status: int, rows: int, duration_s: float) -> None:
        self._requests[status] += 1
        self._rows += rows
        self._durations.observe(duration_s)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def _collect(self) -> Iterator[Metric]:
        feed, served = self._feed, self._feed.served
        yield labelled(
            "predict_requests_total", "Requests to POST /predict.", ("status",),
            {(status,): count for status, count in self._requests.items()},
        )  # fmt: skip
        yield metric("predictions_total", "Rows predicted.", self._rows)
        yield metric("kafka_reachable", "Whether Kafka answers.", feed.kafka_reachable)
        yield metric("model_loaded", "Whether there is a model to serve.", served is not None)
        yield labelled(
            "model_lag_offsets", "Offsets that the served model has yet to cover.", ("partition",),
            {(partition,): lag for partition, lag in feed.lag.items()},
        )  # fmt: skip
        if served:
            yield from _of_model(served)
        if feed.join:
            yield from _of_join(feed.join)


def _of_join(join: JoinReport) -> Iterator[Metric]:
    yield from join_metrics("model_", (), {(): join})
    for name, help in {
        "labels_unmatched": "Labels that came too late, twice or for no row.",
        "recent_share_unmatched": "Their share of the labels of the last 24 waits.",
    }.items():
        yield metric(f"model_{name}", help, getattr(join, name))
    yield metric("model_wait_too_short", "Whether --wait cuts off many labels.", join.is_wait_short)


def _of_model(served: Served) -> Iterator[Metric]:
    report, facts = served.report, ("target", "loss", "optimizer")
    yield labelled("model_info", "What is served.", facts, {tuple(report[f] for f in facts): 1})
    yield labelled(
        "model_verdict", "1 for the verdict that holds.", ("verdict",),
        {(name,): name == report["verdict"] for name in get_args(VerdictName)},
    )  # fmt: skip
    yield metric("model_age_seconds", "Since the model was last written.", served.age_s)
    for name, help in {
        "rows_learned": "Rows in the model. A rollback lowers it.",
        "epochs": "Epochs finished.",
        "drift": "The largest change of theta in the last epoch.",
        "epsilon": "The drift that counts as converged.",
        "rolling_cost": "The mean cost of the latest rows.",
        "changes": "Changes in the data that made the model forget.",
    }.items():
        yield metric(f"model_{name}", help, report[name])
    for name, help in {
        "recent_score": "Of predictions made before learning, over about the last 10,000 rows.",
        "recent_baseline_score": "Of predicting without features, over the same rows.",
        "score": "Of predictions made before learning.",
        "baseline_score": "Of predicting without features.",
    }.items():
        scores = report[f"{name}s"].items()
        yield labelled(f"model_{name}", help, ("score",), {(s,): value for s, value in scores})
