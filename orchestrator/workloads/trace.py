"""This module reads a trace in Mooncake's format, and replays it at its own times, however slowly it is answered."""

import asyncio
import json
import math
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kimi_launch.orchestrator.utils.http_client import printable
from kimi_launch.orchestrator.workloads.run import MAX_TOKENS, Progress, Run, cancel_all, finished, growth
from kimi_launch.orchestrator.workloads.service import Exchange, Service
from kimi_launch.orchestrator.workloads.tokens import BLOCK_TOKENS, Blocks, blocks_in
from kimi_launch.workers.spec.errors import LaunchError

MAX_BYTES = 64 << 20
MAX_LINES = 250_000
MAX_LINE_CHARACTERS = 1 << 20
MAX_DAYS = 31

_GZIP = b"\x1f\x8b"
_NOTED_LATENESS_S = 1.0
_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")


@dataclass(frozen=True, slots=True)
class TraceRequest:
    """A trace request is one line of a trace."""

    at_s: float  # after the first request
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]  # its `hash_ids`, numbered from 0 in the order in which the trace first has them
    reusable_tokens: int  # They lie in whole blocks that an earlier line has had whole.


@dataclass(frozen=True)
class Trace:
    """A trace is a list of requests in order of time. Those of one time keep the file's order."""

    name: str
    requests: list[TraceRequest]

    @property
    def ideal_hit_rate(self) -> float:
        return sum(each.reusable_tokens for each in self.requests) / sum(each.prompt_tokens for each in self.requests)


@dataclass(frozen=True, slots=True)
class _Line:
    number: int
    timestamp: float
    input_length: int
    output_length: int
    hash_ids: list[int]


def read_trace(path: Path | str, first: int | None = None) -> Trace:
    """Returns the file's requests, or only the `first` earliest of them."""
    lines = []
    for number, text in enumerate(_read_lines(Path(path)), 1):
        if text.strip():
            try:
                lines.append(_parse(number, text))
            except ValueError as error:
                raise LaunchError(f"{path}, line {number}: {error}") from None
    if not lines:
        raise LaunchError(f"{path} has no requests; give each a line of JSON with {', '.join(_FIELDS)}")
    lines = sorted(lines, key=lambda line: line.timestamp)[:first]
    if lines[-1].timestamp - lines[0].timestamp > MAX_DAYS * 86_400_000:
        raise LaunchError(
            f"{path}, line {lines[-1].number}: its timestamp is over {MAX_DAYS} days after that of line "
            f"{lines[0].number}; give timestamps in milliseconds, or take fewer lines with --trace-lines"
        )
    return Trace(printable(Path(path).name), _requests(lines))


def _read_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise LaunchError(f"{path} is over the {MAX_BYTES >> 20} MiB that a trace may have; cut it with `head`")
        if data.startswith(_GZIP):
            raise LaunchError(f"{path} is compressed; unpack it with `gunzip`")
        text = data.decode(json.detect_encoding(data), errors="replace")
    except OSError as error:
        raise LaunchError(f"cannot read the trace {path}: {error.strerror}") from None
    # Files that were joined with `cat` each bring their byte order mark.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip()
    if text.count("\n") >= MAX_LINES:
        raise LaunchError(f"{path} has over the {MAX_LINES:,} lines that a trace may have; cut it with `head`")
    return text.split("\n")


def _parse(number: int, text: str) -> _Line:
    if len(text) > MAX_LINE_CHARACTERS:
        raise ValueError(f"it has over the {MAX_LINE_CHARACTERS:,} characters that a line may have; give one request")
    fields = _json_object(text)
    if missing := [name for name in _FIELDS if name not in fields]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    timestamp = _number(fields["timestamp"])
    if timestamp is None or abs(timestamp) >= 2**63:
        raise ValueError(f"timestamp is {_shown(fields['timestamp'])}; give a number of milliseconds")
    input_length = _length(fields, "input_length", 1)
    output_length = _length(fields, "output_length", 0)
    return _Line(number, timestamp, input_length, output_length, _hash_ids(fields["hash_ids"], input_length))


def _json_object(text: str) -> dict[str, Any]:
    cause = ""
    try:
        if isinstance(fields := json.loads(text), dict):
            return fields
    except json.JSONDecodeError as error:
        cause = f" (column {error.colno}: {error.msg.removesuffix(' at')})"
    except (ValueError, RecursionError):
        pass
    advice = ", and `jq -c '.[]'` makes them of a list" if text.lstrip().startswith("[") else ""
    raise ValueError(f"{reprlib.repr(text)} is not a JSON object{cause}; a trace has one on each line{advice}")


def _length(fields: dict[str, Any], name: str, least: int) -> int:
    length = _whole_number(fields[name])
    if length is None or not least <= length <= MAX_TOKENS:
        raise ValueError(f"{name} is {_shown(fields[name])}; give a whole number from {least} to {MAX_TOKENS:,}")
    return length


def _hash_ids(given: object, input_length: int) -> list[int]:
    if not isinstance(given, list):
        raise ValueError(f"hash_ids is {_shown(given)}; give a list of whole numbers")
    if len(given) != blocks_in(input_length):
        raise ValueError(
            f"hash_ids has {len(given):,} ids, and an input_length of {input_length:,} needs "
            f"{blocks_in(input_length):,}: one for each {BLOCK_TOKENS} tokens, and one for any that are left"
        )
    ids = []
    for each in given:
        if (hash_id := each if type(each) is int else _whole_number(each)) is None:
            raise ValueError(f"hash_ids holds {_shown(each)}; give whole numbers")
        ids.append(hash_id)
    return ids


def _number(value: object) -> int | float | None:
    """Returns the finite number that a JSON value holds, quoted or not. A whole one keeps all its digits."""
    if isinstance(value, str):
        for kind in (int, float):
            with suppress(ValueError):
                return _number(kind(value))
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    return None


def _whole_number(value: object) -> int | None:
    number = _number(value)
    return int(number) if number is not None and number == int(number) else None


def _shown(value: object) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool) else reprlib.repr(value)


def _requests(lines: list[_Line]) -> list[TraceRequest]:
    numbers: dict[int, int] = {}
    seen_whole: set[int] = set()
    requests = []
    for line in lines:
        blocks = [numbers.setdefault(hash_id, len(numbers)) for hash_id in line.hash_ids]
        whole = blocks[: line.input_length // BLOCK_TOKENS]
        reusable = BLOCK_TOKENS * sum(block in seen_whole for block in whole)
        seen_whole.update(whole)
        at_s = (line.timestamp - lines[0].timestamp) / 1000
        requests.append(TraceRequest(at_s, line.input_length, line.output_length, blocks, reusable))
    return requests


@dataclass(frozen=True)
class TraceReplay:
    """A replay sends a trace's requests at `pace` times their own rate. It is measured from first to last, cold."""

    trace: Trace
    pace: float = 1.0
    seed: int = 0

    async def run(self, service: Service, progress: Progress) -> Run:
        loop = asyncio.get_running_loop()
        requests = self.trace.requests
        blocks = Blocks(service.id_bound, self.seed)
        exchanges: list[Exchange] = []
        ended = 0
        late_s = 0.0

        async def send(request: TraceRequest, exchange: Exchange) -> None:
            nonlocal ended
            max_tokens = max(1, request.output_tokens)  # The engine ends a prefill by sampling a token.
            if request.prompt_tokens + max_tokens > service.max_seq_len:
                exchange.refused = True
                exchange.error = f"its prompt and answer are longer than max_seq_len, {service.max_seq_len:,} tokens"
            else:
                await service.send(exchange, blocks.join(request.blocks, request.prompt_tokens), max_tokens)
            exchange.ended_s, exchange.output_ids = loop.time(), []
            ended += 1
            progress(ended / len(requests))

        before = await service.counters()
        start_s = loop.time()
        tasks: list[asyncio.Task[None]] = []
        complete = False
        with suppress(asyncio.CancelledError):
            for request in requests:
                due_s = start_s + request.at_s / self.pace
                if due_s > loop.time():
                    await asyncio.sleep(due_s - loop.time())
                late_s = max(late_s, loop.time() - due_s)
                exchanges.append(_exchange(request, loop.time()))
                tasks.append(loop.create_task(send(request, exchanges[-1])))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            complete = True
        end_s = loop.time()
        await cancel_all(tasks)
        run = Run(
            title=f"{len(requests):,} request{'s' * (len(requests) != 1)} of {self.trace.name}"
            + f" at {self.pace:g} times its pace" * (self.pace != 1),
            settings={"trace": self.trace.name, "trace_lines": len(requests), "pace": self.pace, "seed": self.seed},
            exchanges=exchanges,
            start_s=start_s,
            end_s=end_s,
            stopped_s=end_s,
            counters=growth(before, await service.counters()),
            complete=complete,
            notes=list(self._notes(late_s)),
        )
        return finished(run)

    def _notes(self, late_s: float) -> Iterator[str]:
        if empty := sum(request.output_tokens == 0 for request in self.trace.requests):
            yield f"A line with an output_length of 0 asks for one token, and the trace has {empty:,}."
        if late_s > _NOTED_LATENESS_S:
            yield f"The client sent requests up to {late_s:,.1f} s late. Lower --pace, or give it a machine of its own."


def _exchange(request: TraceRequest, sent_s: float) -> Exchange:
    reusable = request.reusable_tokens
    return Exchange(
        request.prompt_tokens, sent_s, reusable_tokens=reusable, new_tokens=request.prompt_tokens - reusable
    )
