"""Prometheus metrics that are worked out when they are asked for, and cost nothing in between."""

from collections.abc import Callable, Iterable, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from streamsgd.errors import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _OnDemand(Collector):
    def __init__(self, metrics: Callable[[], Iterable[Metric]]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics()


def registry_of(metrics: Callable[[], Iterable[Metric]]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_OnDemand(metrics))
    ProcessCollector(registry=registry)
    return registry


def metric(name: str, help: str, value: float | None) -> Metric:
    """A counter if its name ends in _total, else a gauge. An unknown value gives no sample."""
    return labelled(name, help, (), {(): value})


def labelled(
    name: str, help: str, labels: tuple[str, ...], values: Mapping[tuple[object, ...], float | None]
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"streamsgd_{name}", help, labels=labels)
    for key, value in values.items():
        if value is not None:
            family.add_metric([printable(str(part)) for part in key], value)
    return family
