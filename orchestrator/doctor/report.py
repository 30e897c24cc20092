"""The doctor's findings are written as a file for a bug report, and as lines for a terminal."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from kimi_launch.workers.spec.status import KernelChoice

FORMAT_VERSION = 1

_SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_SHORTEST_SECRET = 8  # shorter values, such as `1` or `token`, are switches


@dataclass(frozen=True, kw_only=True)
class Check:
    """A check is the result of trying one operator, or the CUDA graphs, on one device."""

    name: str  # an operator, `graphs`, or a stage that failed
    status: Literal["ok", "failed", "skipped"]
    device: str = ""
    backend: str = ""
    detail: str = ""
    shapes: str = ""
    way_out: str = ""  # a pair for `--set`

    def lines(self) -> Iterator[str]:
        status = "FAILED" if self.status == "failed" else self.status
        detail = self.detail.replace("\n", "\n" + " " * 8)
        if self.device or self.backend:
            yield f"{status:<8}{self.device:<8}{self.name:<18}{self.backend:<11} {detail}"
        else:
            yield f"{status:<8}{self.name}: {detail}"
        if self.status == "failed" and self.shapes:
            yield f"        with {self.shapes}"
        if self.way_out:
            yield f"        avoid it with --set {self.way_out}"


@dataclass(frozen=True, kw_only=True)
class NeedCheck:
    """This says whether the machine meets one need of a node, such as a driver or a compiler."""

    name: str
    met: bool
    required: bool  # by this recipe on this machine
    found: str
    remedy: str | None

    def lines(self) -> Iterator[str]:
        if self.met:
            yield f"ok      {self.name}: {self.found}"
        elif self.required:
            yield f"FAILED  {self.name}: {self.found}"
            yield f"        {self.remedy}"
        else:
            yield f"unmet   {self.name}: {self.found}"
            yield f"        only Triton on a GPU needs this; there, {self.remedy}"


@dataclass
class DoctorReport:
    """This is all that the doctor found. Its fields are the keys of the JSON report, and so are public."""

    versions: dict[str, str | None]
    machine: dict[str, Any]
    environment: dict[str, str]
    gpus: list[dict[str, Any]] = field(default_factory=list)
    subject: dict[str, Any] = field(default_factory=dict)  # the settings at which the kernels were tried
    warnings: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    needs: list[NeedCheck] = field(default_factory=list)  # one that is required and unmet also fails the check `node`
    kernel_choices: dict[str, list[KernelChoice]] = field(default_factory=dict)  # by device

    @property
    def ok(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    def tally(self) -> str:
        statuses = [check.status for check in self.checks]
        return f"{statuses.count('ok')} passed, {statuses.count('failed')} failed, {statuses.count('skipped')} skipped"

    def to_json(self) -> str:
        return json.dumps(_scrubbed({"format_version": FORMAT_VERSION, "ok": self.ok, **asdict(self)}), indent=2)


def _scrubbed(value: Any) -> Any:
    """The doctor collects no secret, but a library's error may quote one, or the user's home folder."""
    if isinstance(value, dict):
        return {key: _scrubbed(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed(part) for part in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if _SECRET_NAME.search(name) and len(secret) >= _SHORTEST_SECRET:
            value = value.replace(secret, "<hidden>")
    return value.replace(f"{Path('~').expanduser()}/", "~/")
