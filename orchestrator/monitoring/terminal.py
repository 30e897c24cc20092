"""This module draws the body of `GET /overview` for a terminal."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kimi_launch.orchestrator.utils.http_client import printable
from kimi_launch.workers.spec.status import KernelFallback

_STATE_STYLES = {"serving": "green"} | dict.fromkeys(("starting", "draining", "restarting", "stopping"), "yellow")
_LEVELS = "▁▂▃▄▅▆▇█"
_PLOTTED_POINTS = 30
# Each row has a key of the history's points, its label, and the factor and unit with which it is shown.
_PLOTS = (
    ("generated_per_s", "generated", 1, "tokens/s"),
    ("prompt_per_s", "prompt", 1, "tokens/s"),
    ("first_token_s", "to first token", 1000, "ms"),
    ("per_token_s", "between tokens", 1000, "ms"),
    ("running", "running", 1, "sequences"),
    ("waiting", "waiting", 1, "sequences"),
    ("device_hits_per_s", "device hits", 1, "tokens/s"),
    ("host_hits_per_s", "host hits", 1, "tokens/s"),
)


def draw(overview: dict[str, Any]) -> RenderableType:
    is_fleet = len(overview.get("instances", [])) > 1  # an older server has no such key
    instances: list[RenderableType] = [_instances(overview), ""] if is_fleet else []
    ranks, plots = _ranks(overview["ranks"]), _plots(overview["history"])
    return Group(_heading(overview), "", *instances, ranks, "", plots, "", _sums(overview))


def _heading(overview: dict[str, Any]) -> Text:
    state, unhealthy_reason = overview["state"], overview["trouble"]
    style = "red" if unhealthy_reason and state == "serving" else _STATE_STYLES.get(state, "red")
    minutes, seconds = divmod(int(overview["uptime_s"]), 60)
    summary = f"{overview['layout']}, up {minutes // 60}:{minutes % 60:02}:{seconds:02}"
    heading = Text("  ").join([_text(overview["model"], "bold"), _text(state, style), _text(summary)])
    lines = [heading, _text(unhealthy_reason, "red")] if unhealthy_reason else [heading]
    fallbacks = overview.get("kernel_fallbacks", [])  # an older server has no such key
    return Text("\n").join([*lines, *(_text(KernelFallback(**fallback), "yellow") for fallback in fallbacks)])


def _instances(overview: dict[str, Any]) -> Group:
    table, troubles = Table("instance", "role", "layout", "state", box=None, pad_edge=False), []
    for heading in ("running", "waiting", "served", "restarts"):
        table.add_column(heading, justify="right")
    for instance in overview["instances"]:
        index, state = instance["instance"], instance["state"]
        replicas = [replica for replica in overview["replicas"] if replica["instance"] == index]
        load = (sum(replica[key] for replica in replicas) for key in ("running", "waiting"))
        counts = (f"{count:,}" for count in (*load, instance["served"], instance["restarts"]))
        names = map(_text, (index, instance["role"], instance["layout"]))
        table.add_row(*names, _text(state, _STATE_STYLES.get(state, "red")), *counts)
        if instance["trouble"]:
            troubles.append(_text(f"instance {index}: {instance['trouble']}", "red"))
    return Group(table, *troubles)


def _ranks(ranks: list[dict[str, Any]]) -> Table:
    groups = [
        key for key in ("instance", "stage") if any(rank.get(key) for rank in ranks)
    ]  # an older server has neither
    keys = ("rank", *groups, "role", "phase")
    table = Table("node", *keys, box=None, pad_edge=False)
    for heading in ("steps", "memory", "predicted"):
        table.add_column(heading, justify="right")
    for node in dict.fromkeys(rank["node"] for rank in ranks):
        for rank in (rank for rank in ranks if rank["node"] == node):
            names = (node or "-", *(rank[key] for key in keys), f"{rank['steps']:,}")
            table.add_row(*map(_text, names), _size(rank["memory_bytes"]), _size(rank["predicted_memory_bytes"]))
    return table


def _plots(history: list[dict[str, Any]]) -> Table:
    table = Table.grid(padding=(0, 1))
    for justify in ("left", "right", "left", "left"):
        table.add_column(justify=justify)
    for key, label, factor, unit in _PLOTS:
        values = [point[key] for point in history[-_PLOTTED_POINTS:]]
        latest = f"{values[-1] * factor:,.1f}".removesuffix(".0") if values and values[-1] is not None else "-"
        table.add_row(label, latest, unit, Text(_sparkline(values), "blue"))
    return table


def _sparkline(values: list[float | None]) -> str:
    most = max(filter(None, values), default=1)
    return "".join(" " if value is None else _LEVELS[round(value / most * (len(_LEVELS) - 1))] for value in values)


def _sums(overview: dict[str, Any]) -> Table:
    totals, drafting = overview["totals"], overview["speculation"]
    preemptions = sum(replica["preemptions"] for replica in overview["replicas"])
    rows = {
        "finished": ", ".join(f"{count:,} {reason}" for reason, count in totals["finished"].items()),
        **_failed_requests(totals),
        "tokens": "{generated_tokens:,} generated, {prompt_tokens:,} in prompts, {cached_tokens:,} cached".format(
            **totals
        ),
        "device cache": _tier(overview["cache"]["device"]),
        "host cache": _tier(overview["cache"]["host"]),
        "drafts": f"{drafting['accepted_tokens']:,} of {drafting['drafted_tokens']:,} tokens accepted",
        "preemptions": f"{preemptions:,}",
        "restarts": f"{overview['restarts']:,}",
        **_moved_requests(overview),
        "non-finite": f"{overview['non_finite_failures']:,}",
        "Ray dashboard": overview["dashboard_url"] or "none",
    }
    table = Table.grid(padding=(0, 2))
    for label, value in rows.items():
        table.add_row(label, _text(value))
    return table


def _failed_requests(totals: dict[str, Any]) -> dict[str, str]:
    if (failed := totals.get("failed_requests")) is None:  # an older server
        return {}
    return {"failed requests": ", ".join(f"{count:,} with {status}" for status, count in failed.items()) or "0"}


def _moved_requests(overview: dict[str, Any]) -> dict[str, str]:
    if "instances" not in overview:  # an older server
        return {}
    rows = {"resumed": "{resumed_requests:,}, and {paused_requests:,} paused now"}
    if any(instance["role"] == "prefill" for instance in overview["instances"]):
        rows["handed over"] = "{handed_over_requests:,}, and {failed_handovers:,} failed; {transferred_tokens:,} tokens"
    return {label: row.format(**overview) for label, row in rows.items()}


def _tier(tier: dict[str, int]) -> str:
    if not tier["capacity_bytes"]:
        return "none"
    return f"{_size(tier['used_bytes'])} of {_size(tier['capacity_bytes'])}, {tier['hit_tokens']:,} tokens hit"


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _text(value: object, style: str = "") -> Text:
    """Shows the server's words with neither Rich's markup nor a terminal's escapes in force."""
    return Text(printable(str(value)), style)
