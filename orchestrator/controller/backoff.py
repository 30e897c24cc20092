"""Restarts that achieve nothing come further and further apart, so that a passing fault cannot use them all up."""

_FIRST_S, _FACTOR, _LONGEST_S = 10.0, 3, 300.0
_STEADY_S = 60.0


class RestartBackoff:
    """This object says how long each restart after a fault waits. The first of a series does not wait."""

    def __init__(self) -> None:
        self._next_s = 0.0
        self._serving_since: tuple[float, int] | None = None

    def note_serving(self, now_s: float, served: int) -> None:
        """`served` is the count of requests that the instance has ever brought to their end."""
        self._serving_since = now_s, served

    def wait_after_fault(self, now_s: float, served: int) -> float:
        """Ranks that have ended a request, or have served for a minute, end the series."""
        since, self._serving_since = self._serving_since, None
        if since and (now_s - since[0] >= _STEADY_S or served > since[1]):
            self._next_s = 0.0
        wait_s, self._next_s = self._next_s, min(self._next_s * _FACTOR or _FIRST_S, _LONGEST_S)
        return wait_s
