"""This module writes a report as text, for one screen."""

import math
import textwrap
from collections.abc import Iterator
from itertools import zip_longest

from kimi_launch.orchestrator.config.hardware import size_text
from kimi_launch.orchestrator.config.resolve import dcp_suffix
from kimi_launch.orchestrator.preflight.report import (
    Attention,
    Capacity,
    HostMemory,
    Item,
    Memory,
    Report,
    SideReport,
    as_flags,
)
from kimi_launch.orchestrator.utils.text import counted

WIDTH, HEIGHT = 80, 24
BAR_CELLS = 44
REMEDIES_SHOWN = 3


def describe(report: Report) -> list[str]:
    """Returns the report's lines. A refusal that would not fit drops the memory's items, then the warnings' texts.

    With two sides, whose remedies are long, it then keeps only the first remedy of each problem.
    """
    forms = [(True, True, REMEDIES_SHOWN), (False, True, REMEDIES_SHOWN), (False, False, REMEDIES_SHOWN)]
    for items, warnings, remedies in [*forms, (False, False, 1)] if report.sides else forms:
        lines = list(_lines(report, items=items, warnings=warnings, remedies=remedies))
        if report.ok or sum(math.ceil(len(line) / WIDTH) for line in lines) <= HEIGHT:
            break
    return lines


def _lines(report: Report, *, items: bool, warnings: bool, remedies: int) -> Iterator[str]:
    hardware = "CPU ranks" if report.gpu == "cpu" else f"x {report.gpu}"
    whole = report.layout + dcp_suffix(report.decode_context_parallel_size) * (" + " not in report.layout)
    layout = counted(report.instances, "instance") if report.sides else whole  # Each side has a line.
    yield f"{report.model}: {layout} on {report.ranks} {hardware}, {counted(report.nodes, 'node')}"
    as_asked = all(problem.code != "partition" for problem in report.problems)  # else the figures are another's
    if as_asked and (memory := report.memory):
        yield from (_side(side, is_shown=side.memory == memory) for side in report.sides)
        if len(report.stages) > 1:
            yield _stages(report)
        yield f"a rank  {_bar(memory)} {size_text(memory.steady_bytes)} of {size_text(memory.capacity_bytes)}"
        if report.ok or (items and any(problem.code == "memory" for problem in report.problems)):
            yield from _items(memory)
    if report.ok and report.host_memory and report.capacity and report.attention:
        yield from _outlook(report.host_memory, report.capacity, report.attention, "decode " * bool(report.sides))
    if report.ok and report.lossy:
        yield f"lossy   {', '.join(report.lossy)}"
    if warnings:
        for warning in report.warnings:
            text, found, flags = warning.message.partition("\n  --set ")
            yield from _wrapped(f"warning: {text}")
            yield from _continued(found.lstrip() + flags) if found else ()
    elif report.warnings:
        yield from _wrapped(f"warning: see --json for {', '.join(warning.code for warning in report.warnings)}")
    yield from refusal(report, remedies) if report.problems else ["ok: this recipe can work"]


def refusal(report: Report, most_remedies: int = REMEDIES_SHOWN) -> Iterator[str]:
    for problem in report.problems:
        first, *details = problem.message.splitlines()
        yield from _wrapped(f"refused: {first}")
        for detail in details:
            yield from _wrapped(f"  {detail.strip()}")
        lossy = [remedy for remedy in problem.remedies if remedy.lossy][:1]
        exact = [remedy for remedy in problem.remedies if not remedy.lossy][: REMEDIES_SHOWN - len(lossy)]
        shown = (exact + lossy)[:most_remedies]
        remedies = [(as_flags(remedy.set), remedy.text) for remedy in shown]
        width = max((len(flags) for flags, _ in remedies if len(flags) <= WIDTH // 2), default=0)
        first_word = "either" if len(remedies) > 1 else "use"
        for index, (flags, text) in enumerate(remedies):
            word = first_word if index == 0 else "or"
            line = f"  {word:<7} {flags:<{width}}   {text}"
            # Flags stay on one line, however long, so that they can be copied.
            yield from [line] if len(line) <= WIDTH else [f"  {word:<7} {flags}", *_indented(text)]
    if len(report.problems) > 1 and report.fix:
        yield f"to fix everything: {as_flags(report.fix)}"


def _indented(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=" " * 12, subsequent_indent=" " * 12)


def _side(side: SideReport, *, is_shown: bool) -> str:
    rank, cache = size_text(side.memory.steady_bytes), f"{side.capacity.kv_tokens:,} tokens a replica"
    layout = side.layout + dcp_suffix(side.decode_context_parallel_size)
    return f"{side.role:<8}{side.instances} x {layout}: {rank} a rank{' (below)' * is_shown}, {cache}"


def _stages(report: Report) -> str:
    sizes = [stage.layers for stage in report.stages]
    listed = " + ".join(map(str, sizes))
    layers = listed if len(listed) <= WIDTH // 3 else f"{len(sizes)}, of up to {max(sizes)}"
    return f"stages  {layers} layers; the fullest, shown here, is stage {report.fullest_stage}"


def _outlook(host: HostMemory, capacity: Capacity, attention: Attention, role: str) -> Iterator[str]:
    yield f"a node  ~{size_text(host.needed_bytes)} of {size_text(host.capacity_bytes)} ({host.capacity_source})"
    sequences = f"{capacity.sequences_at_max_len:,} x max_seq_len ({capacity.max_seq_len:,})"
    yield f"cache   {capacity.kv_tokens:,} tokens a {role}replica: {sequences}"
    yield f"        {capacity.checkpoint_slots:,} state snapshots, of which a conversation needs one"
    if attention.index_topk:
        yield f"MLA     {attention.heads} heads, over the {attention.index_topk:,} positions that the indexer chooses"
    else:
        yield f"MLA     {attention.heads} heads on {attention.mla_decode}"


def _items(memory: Memory) -> Iterator[str]:
    cells = [_cell(item) for item in (*memory.items, Item("(peak while loading)", memory.load_peak_bytes, False, ""))]
    rows = math.ceil(len(cells) / 2)
    for left, right in zip_longest(cells[:rows], cells[rows:], fillvalue=""):
        yield f"        {left}   {right}".rstrip()
    yield "        # weights  + working  = cache  | limit  ~ allowance (sources in --json)"


def _cell(item: Item) -> str:
    return f"{item.name:<23}{('' if item.exact else '~') + size_text(item.bytes):>11}"


def _bar(memory: Memory) -> str:
    scale = BAR_CELLS / max(memory.capacity_bytes, memory.steady_bytes)
    ends = (memory.weights_bytes, memory.steady_bytes - memory.cache_bytes, memory.steady_bytes)
    bar = ""
    for end, mark in zip(ends, "#+=", strict=True):
        bar = bar.ljust(round(end * scale), mark)
    bar, limit = bar.ljust(BAR_CELLS, "."), int(memory.capacity_bytes * scale + 1e-6)
    return f"{bar[:limit]}|{bar[limit:]}"


def _continued(flags: str) -> list[str]:
    """Breaks a line of flags as a shell would have it, so that it can still be copied."""
    lines = textwrap.wrap(flags.replace("--set ", "--set="), WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return " \\\n".join(f"  {line.replace('--set=', '--set ')}" for line in lines).splitlines()


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
