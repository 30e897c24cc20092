"""A timeout measures how long others have been silent, so the time for which its keeper was paused must not count."""

import asyncio
import time

_LONGEST_GAP_S = 0.5
_TICK_S = _LONGEST_GAP_S / 2


class AwakeClock:
    """This clock leaves out the time for which its reader was stopped or blocked. Read it four times a second."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._absent_s = 0.0

    def now(self) -> float:
        now = time.monotonic()
        if (excess_s := now - self._read_at - _LONGEST_GAP_S) > 0:
            self._absent_s += excess_s
        self._read_at = now
        return now - self._absent_s


class AwakeLoop(asyncio.SelectorEventLoop):
    """This event loop runs on an `AwakeClock`, and so does each of its timers and timeouts."""

    def __init__(self) -> None:
        self._clock = AwakeClock()
        super().__init__()
        self._tick()

    def time(self) -> float:
        return self._clock.now()

    def _tick(self) -> None:
        """Keeps an idle wait from looking like a pause."""
        self.call_later(_TICK_S, self._tick)


def loop_time() -> float:
    return asyncio.get_running_loop().time()
