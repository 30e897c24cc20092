"""Whether drafting pays: for a batch size, by the clock, and for a request, by what it has accepted.

All is counted in tokens. A verification's price is what plain decoding would have made in the extra time.
"""

from dataclasses import dataclass

FIRST_CREDIT = 1.5  # two or three failures' worth
FIRST_REST, LONGEST_REST = 4, 256  # steps
LOSING_BATCH_REST = 16  # before a new request's first try
REMEASURE_STEPS = 256  # a plain step's time changes with the contexts


@dataclass(slots=True)
class BatchSpecStats:
    """Running means for batches of about one size."""

    gain: float  # drafts accepted in a verification
    price: float = 0.5
    priced_steps: int = 0
    plain_s: float | None = None
    plain_steps: int = 0
    steps_since_plain: int = 0

    @property
    def needs_plain_step(self) -> bool:
        return self.plain_steps < 2 or self.steps_since_plain >= REMEASURE_STEPS  # the first may compile kernels

    def note_plain(self, seconds: float) -> None:
        # Interruptions only ever lengthen a step, so a long one counts for little.
        last = min(self.plain_s or seconds, 1.2 * seconds)
        self.plain_s = (last + min(seconds, 1.2 * last)) / 2
        self.plain_steps, self.steps_since_plain = self.plain_steps + 1, 0

    def note_drafted(self, seconds: float, sequences: int, verified: int, accepted: int) -> None:
        self.steps_since_plain += 1
        self.gain += (accepted / verified - self.gain) / 8
        if self.plain_s:
            price = max(seconds / self.plain_s - 1, 0.0) * sequences / verified
            self.priced_steps += 1  # the first count for more, so that a ruinous price is soon known
            self.price += (min(price, 3 * self.price + 2) - self.price) / min(self.priced_steps, 8)


@dataclass(slots=True)
class RequestSpecStats:
    """One request's."""

    credit: float = FIRST_CREDIT
    resumes_at: int = 0  # a step
    next_rest: int = FIRST_REST

    def settle(self, profit: float, step: int, most_credit: float) -> None:
        self.credit = min(self.credit + profit, most_credit)
        if self.credit < 0:
            self.rest(step, self.next_rest)
            self.next_rest = min(4 * self.next_rest, LONGEST_REST)
        elif self.credit >= FIRST_CREDIT:
            self.next_rest = FIRST_REST

    def rest(self, step: int, steps: int) -> None:
        """Until a multiple of `steps`, so that resting requests try again together and share the cost."""
        self.credit, self.resumes_at = 0.0, ((step + steps // 2) // steps + 1) * steps
