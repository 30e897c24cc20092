"""This module writes readings in Prometheus's text format."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from kimi_launch.orchestrator.monitoring.metrics import Reading
from kimi_launch.orchestrator.monitoring.traffic import BOUNDS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Readings(Collector):
    def __init__(self, readings: Sequence[Reading]) -> None:
        self._readings = readings

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for reading in self._readings:
            name, labels = reading.name, reading.labels
            if name not in families:
                families[name] = Metric(name, reading.meaning, reading.kind)
            family = families[name]
            if reading.kind == "histogram":
                for bound, count in zip([*map(str, BOUNDS), "+Inf"], accumulate(reading.counts), strict=True):
                    family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
                family.add_sample(f"{name}_count", labels, sum(reading.counts))
                family.add_sample(f"{name}_sum", labels, reading.value)
            else:
                family.add_sample(f"{name}_total" if reading.kind == "counter" else name, labels, reading.value)
        return families.values()


def prometheus_text(readings: Sequence[Reading]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Readings(readings))
    return generate_latest(registry)
