"""The supervisor counts restarts and failed steps over a window of time."""

import time
from collections import deque


class RollingCounter:
    """This counts events, both within the last `window_s` seconds (`count`) and since the start (`total`)."""

    def __init__(self, window_s: float) -> None:
        self.total = 0
        self._window_s = window_s
        self._times: deque[float] = deque()

    def add(self) -> None:
        self.total += 1
        self._times.append(time.monotonic())

    @property
    def count(self) -> int:
        while self._times and self._times[0] < time.monotonic() - self._window_s:
            self._times.popleft()
        return len(self._times)
