"""This module exports readings as Ray's application metrics, which the driver's node serves at its metrics port."""

from collections.abc import Sequence
from itertools import pairwise, zip_longest

from ray.util.metrics import Counter, Gauge, Histogram

from kimi_launch.orchestrator.monitoring.metrics import Reading
from kimi_launch.orchestrator.monitoring.traffic import BOUNDS

# Ray keeps only each observation's bucket, so a value from inside it is as good as the real one.
_INSIDE_BUCKETS = [(low + high) / 2 for low, high in pairwise((0.0, *BOUNDS, 2 * BOUNDS[-1]))]


class RayExporter:
    """The exporter gives Ray what has changed since the last call, since Ray takes increments and observations."""

    def __init__(self) -> None:
        self._instruments: dict[str, Counter | Gauge | Histogram] = {}
        self._exported: dict[tuple[str, ...], Reading] = {}

    def __call__(self, readings: Sequence[Reading]) -> None:
        for reading in readings:
            if reading.name not in self._instruments:
                self._instruments[reading.name] = _instrument(reading)
            instrument = self._instruments[reading.name]
            series = (reading.name, *reading.labels.values())
            before = self._exported.get(series)
            self._exported[series] = reading
            if isinstance(instrument, Gauge):
                instrument.set(reading.value, reading.labels)  # even if unchanged, or Ray forgets it
            elif isinstance(instrument, Counter):
                if (increase := reading.value - (before.value if before else 0)) > 0:
                    instrument.inc(increase, reading.labels)
            else:
                instrument.set_default_tags(reading.labels)
                counts = zip_longest(reading.counts, before.counts if before else (), fillvalue=0)
                for value, (count, earlier) in zip(_INSIDE_BUCKETS, counts, strict=True):
                    for _ in range(count - earlier):
                        instrument.observe(value)


def _instrument(reading: Reading) -> Counter | Gauge | Histogram:
    name, tags = reading.name.replace(":", "_"), tuple(reading.labels)  # Ray allows no colon
    if reading.kind == "histogram":
        return Histogram(name, reading.meaning, list(BOUNDS), tags)
    return Counter(name, reading.meaning, tags) if reading.kind == "counter" else Gauge(name, reading.meaning, tags)
