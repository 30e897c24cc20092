"""Planted kernels that state their own times, so that no test of the choice among them depends on a clock."""

from functools import partial

from kimi_launch.workers.spec import kernel_candidates
from kimi_launch.workers.startup import kernel_choice
from kimi_launch.workers.startup.stopwatch import Stopwatch


def offer(monkeypatch, **offered):
    monkeypatch.setattr(kernel_candidates, "fitting_flashinfer", lambda _, operator: offered.get(operator, []))


class Race:
    """Kernels that do torch's work and say how long that took, with the stopwatch that believes them."""

    def __init__(self, monkeypatch):
        self.calls, self.timings, self._seconds = [], [], None
        for method in ("device_seconds", "queued_seconds"):
            monkeypatch.setattr(Stopwatch, method, partial(self.time, method))
        offer(monkeypatch, experts=["w4a16"])
        monkeypatch.setattr(kernel_choice, "missing_for", lambda *_: None)

    def kernel(self, name, seconds):
        def variant(honest, **arguments):
            tokens = len(next(iter(arguments.values())))
            self.calls.append((name, tokens))
            self._seconds = partial(seconds, tokens, arguments)
            return honest(**arguments)

        return variant

    def time(self, method, work):
        work()
        self.timings.append(method)
        return self._seconds()

    def experts(self):
        """Ours is the faster from 16 tokens."""
        return {
            "w4a16": self.kernel("w4a16", lambda tokens, _: 1e-6 if tokens < 16 else 9e-6),
            "triton": self.kernel("triton", lambda *_: 3e-6),
        }
