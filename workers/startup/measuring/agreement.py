"""All ranks end with the same times, whatever their nodes' caches hold and whichever of them fails to measure."""

import logging
from collections.abc import Callable

from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.spec.errors import LaunchError, error_summary
from kimi_launch.workers.startup.measuring.choice import median_times
from kimi_launch.workers.startup.measuring.record import TimesRecord
from kimi_launch.workers.startup.measuring.times import Times

logger = logging.getLogger(__name__)


def agreed_times(cpu_group: Group, record: TimesRecord | None, measure: Callable[[], Times]) -> Times:
    """Returns the cached times if every rank has the same. Otherwise all measure, and all keep the result."""
    first, *others = cpu_group.gather_objects(record.read() if record else None)
    if first is not None and all(each == first for each in others):
        logger.info("these kernels were timed at an earlier start")
        return first
    times = median_times(_measured_by_all(cpu_group, measure))
    if record:
        record.write(times)
    return times


def _measured_by_all(cpu_group: Group, measure: Callable[[], Times]) -> list[Times]:
    outcome: Times | str
    try:
        outcome = measure()
    except Exception as error:  # its peers wait for this rank's outcome, whatever that is
        logger.exception("the kernels could not be timed")
        outcome = error_summary(error)
    outcomes = cpu_group.gather_objects(outcome)
    if faults := {rank: each for rank, each in enumerate(outcomes) if isinstance(each, str)}:
        raise LaunchError(
            f"the kernels could not be timed on ranks {list(faults)}: {next(iter(faults.values()))}\n"
            "  see whether another process holds that GPU's memory, or leave nothing to choose with "
            "--set kernels.backend=triton"
        )
    return [each for each in outcomes if not isinstance(each, str)]
