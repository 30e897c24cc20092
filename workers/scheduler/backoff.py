"""Drafting backs off where it does not pay: for a batch size by the clock, and for a request by its acceptance.

All is counted in tokens. A verification's cost is what plain decoding would have made in the extra time.
"""

from dataclasses import dataclass

FIRST_CREDIT = 1.5  # two or three failures' worth
FIRST_COOLDOWN, LONGEST_COOLDOWN = 4, 256  # steps
LOSING_BATCH_COOLDOWN = 16  # before a new request's first try, at a batch size where drafting loses
REMEASURE_STEPS = 256  # A plain step's time changes as the contexts grow.


@dataclass(slots=True)
class BatchSpecStats:
    """This class keeps running means of what a verification yields and costs, for batches of about one size."""

    mean_accepted: float  # drafts in a verification
    verify_cost: float = 0.5
    num_cost_samples: int = 0
    plain_s: float | None = None  # the time of a step without drafts
    num_plain_steps: int = 0
    steps_since_plain: int = 0

    @property
    def needs_plain_step(self) -> bool:
        """Asks for two plain steps at first, since the first may compile kernels, and for one now and then."""
        return self.num_plain_steps < 2 or self.steps_since_plain >= REMEASURE_STEPS

    def note_plain(self, seconds: float) -> None:
        # Interruptions only ever lengthen a step, so a long one counts for little.
        last = min(self.plain_s or seconds, 1.2 * seconds)
        self.plain_s = (last + min(seconds, 1.2 * last)) / 2
        self.num_plain_steps += 1
        self.steps_since_plain = 0

    def note_accepted(self, mean_accepted: float) -> None:
        self.mean_accepted += (mean_accepted - self.mean_accepted) / 8

    def note_drafted(self, seconds: float, num_requests: int, num_verified: int) -> None:
        self.steps_since_plain += 1
        if self.plain_s:
            cost = max(seconds / self.plain_s - 1, 0.0) * num_requests / num_verified
            capped = min(cost, 3 * self.verify_cost + 2)
            self.num_cost_samples += 1  # The first samples count for more, so that a ruinous cost is soon known.
            self.verify_cost += (capped - self.verify_cost) / min(self.num_cost_samples, 8)


@dataclass(slots=True)
class RequestSpecStats:
    """This keeps one request's net gain from drafting, and pauses its drafts for ever longer while it loses."""

    credit: float = FIRST_CREDIT
    resumes_at: int = 0  # the step at which its cooldown ends
    next_cooldown: int = FIRST_COOLDOWN

    def note_gain(self, gain: float, step: int, max_credit: float) -> None:
        self.credit = min(self.credit + gain, max_credit)
        if self.credit < 0:
            self.start_cooldown(step, self.next_cooldown)
            self.next_cooldown = min(4 * self.next_cooldown, LONGEST_COOLDOWN)
        elif self.credit >= FIRST_CREDIT:
            self.next_cooldown = FIRST_COOLDOWN

    def start_cooldown(self, step: int, length: int) -> None:
        """Pauses until a multiple of `length`, so that paused requests try again together and share the cost."""
        self.credit, self.resumes_at = 0.0, ((step + length // 2) // length + 1) * length
