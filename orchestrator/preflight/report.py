"""What preflight finds."""

from dataclasses import dataclass

from kimi_launch.workers.spec.errors import LaunchError


@dataclass(frozen=True)
class Finding:
    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Report:
    layout: str
    ranks: int
    nodes: int
    gpu: str
    problems: tuple[Finding, ...]
    warnings: tuple[Finding, ...]

    def raise_if_refused(self) -> None:
        if self.problems:
            raise LaunchError("\n".join(problem.message for problem in self.problems))
