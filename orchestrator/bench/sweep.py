"""This module warms a server up, then loads it at one concurrency after another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from rich.console import Console
from rich.progress import track

from kimi_launch.orchestrator.bench.figures import Level, summarise
from kimi_launch.orchestrator.bench.report import BenchReport
from kimi_launch.orchestrator.bench.target import id_bound
from kimi_launch.orchestrator.bench.users import ask, run_users
from kimi_launch.orchestrator.bench.workload import Workload
from kimi_launch.orchestrator.utils.http_client import ServerClient
from kimi_launch.workers.spec.errors import LaunchError

REQUESTS_A_USER = 4
WARM_UP_TOKENS = 16


def sweep(
    connect: Callable[[], ServerClient], report: BenchReport, concurrencies: Sequence[int], requests: int | None
) -> Iterator[Level]:
    console = Console(stderr=True, highlight=False)
    console.print("warming up")
    workload = _warm_up(connect, report)
    numbers = range(1)  # the warm-up's
    for users in concurrencies:
        numbers = range(numbers.stop, numbers.stop + max(users, requests or REQUESTS_A_USER * users))
        label = f"concurrency {users}: {len(numbers)} requests"
        exchanges = run_users(connect, workload, numbers, users)
        if console.is_terminal:
            ended = list(track(exchanges, label, total=len(numbers), console=console))
        else:  # a job's log, where a bar would show only once it is full
            console.print(label)
            ended = list(exchanges)
        yield summarise(ended, users, report.server.gpus)


def _warm_up(connect: Callable[[], ServerClient], report: BenchReport) -> Workload:
    with closing(connect()) as server:
        workload = Workload(
            input_tokens=report.input_tokens,
            output_tokens=report.output_tokens,
            id_bound=id_bound(server),
            seed=report.seed,
        )
        exchange = ask(server, workload.request(0) | {"max_tokens": min(WARM_UP_TOKENS, report.output_tokens)})
    if exchange.error:
        raise LaunchError(f"the warm-up request failed: {exchange.error}")
    return workload
