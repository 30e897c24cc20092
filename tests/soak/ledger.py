"""What the soak's threads have seen."""

import sys
import threading
import traceback
from collections import Counter
from contextlib import contextmanager

from tests.soak.judge import Fault

_FAULTS_SHOWN = 20


class Ledger:
    def __init__(self):
        self.counts, self.faults, self.outages, self.divergences = Counter(), [], [], set()
        self.restarts = Counter()  # that were caused, by instance
        self._lock = threading.Lock()

    def count(self, name, amount=1):
        with self._lock:
            self.counts[name] += amount

    def fault(self, text):
        self.faults.append(text)
        if len(self.faults) <= _FAULTS_SHOWN:
            print(f"FAULT {text}", file=sys.stderr, flush=True)

    @contextmanager
    def watching(self, what):
        """Anything that goes wrong inside is a fault, a reply that cannot be read included, and the soak goes on."""
        try:
            yield
        except Fault as fault:
            self.fault(f"{what}: {fault}")
        except Exception:
            self.fault(f"{what}: {traceback.format_exc()}")
