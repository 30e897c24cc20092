"""With `slurm.requeue`, Slurm signals a job near its time limit, and the job drains and goes back to the queue."""

import math
import re
import signal
from collections.abc import Sequence

from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.workers.spec.errors import LaunchError

STOP_MARGIN_S = 90  # after the drain, for the ranks to exit and for Slurm to answer
_DEFAULT_NOTICE_S = 60  # sbatch's, for a --signal without a time
_MAX_NOTICE_S = 65535
_EARLY_S = 60  # Slurm may send the signal this much sooner than it was asked to


def signal_option(recipe: Recipe) -> str:
    return f"B:USR1@{math.ceil(recipe.supervision.drain_timeout_s) + STOP_MARGIN_S}"


def notice_s(option: str | None) -> int | None:
    """Returns how long before the time limit this value of `--signal` starts a drain, or None if it starts none."""
    match = re.fullmatch(rf"R?BR?:(?:(?:SIG)?USR1|{signal.SIGUSR1:d})(?:@([0-9]{{1,9}}))?", option or "", re.IGNORECASE)
    return int(match[1] or _DEFAULT_NOTICE_S) if match else None


def time_limit_s(text: str | None) -> float:
    """Reads a time limit as sbatch does. One that is absent, unlimited or zero is infinite."""
    if not (match := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text or "")):
        return math.inf
    days, parts = match[1], [float(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return float(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False)) or math.inf


def require_requeueable(recipe: Recipe, options: dict[str, str | None], command: Sequence[str]) -> None:
    """Refuses a job that has `slurm.requeue`, but could never do so or would never finish."""
    drain_s, notice = recipe.supervision.drain_timeout_s, notice_s(options["signal"])
    if command:
        fault = "would start the command after `--` afresh in every run; drop one of the two"
    elif "no-requeue" in options:
        fault = "cannot go with the directive --no-requeue; drop one of the two"
    elif notice is None:
        fault = f"needs --signal={signal_option(recipe)} or its like, not {options['signal']!r}; drop that directive"
    elif not drain_s < notice <= _MAX_NOTICE_S:
        fault = (
            f"needs its signal more than supervision.drain_timeout_s ({drain_s:g} s) and at most {_MAX_NOTICE_S} s "
            f"before the time limit, not {notice} s; shorten the drain, or change the directive --signal"
        )
    elif time_limit_s(options.get("time")) <= notice + _EARLY_S:
        fault = (
            f"may start to drain {notice + _EARLY_S} s before the time limit, which leaves nothing of "
            f"{options['time']}; ask for a longer --time"
        )
    else:
        return
    raise LaunchError(f"slurm.requeue {fault}")
