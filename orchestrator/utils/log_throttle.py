"""This module keeps a repeated complaint from filling a log."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

RECORDS_PER_PERIOD = 5
PERIOD_S = 60


class LogThrottle(logging.Filter):
    """This filter passes a few records a minute from each line of code. The next to pass says how many did not."""

    def __init__(self) -> None:
        super().__init__()
        self._period_began = 0.0
        self._passed: Counter[tuple[str, int]] = Counter()
        self._dropped: Counter[tuple[str, int]] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        if abs(record.created - self._period_began) >= PERIOD_S:
            self._period_began = record.created
            self._passed.clear()
        source = record.pathname, record.lineno
        if self._passed[source] == RECORDS_PER_PERIOD:
            self._dropped[source] += 1
            return False
        self._passed[source] += 1
        if dropped := self._dropped.pop(source, 0):
            record.msg = f"{record.msg} ({dropped:,} more like this were left out)"
        return True


@contextmanager
def throttled(*loggers: logging.Logger) -> Iterator[None]:
    throttle = LogThrottle()
    for logger in loggers:
        logger.addFilter(throttle)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(throttle)
