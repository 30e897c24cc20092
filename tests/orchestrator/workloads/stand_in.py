"""A service whose times are known in advance, and a way to run a workload against it on a simulated clock."""

import asyncio
import json
from collections import Counter
from typing import NamedTuple

from kimi_launch.orchestrator.simulator.clock import run_simulated
from kimi_launch.orchestrator.workloads.run import Interrupted


class Sent(NamedTuple):
    at_s: float
    prompt: list[int]
    max_tokens: int
    session: str | None
    answer: list[int]


class StandIn:
    """`wait_s` and `refuse` take the time and the request's number. Answers use ids that no made-up prompt has."""

    id_bound = 1000

    def __init__(self, max_seq_len=1 << 20, wait_s=lambda *_: 1.0, gap_s=0.125, refuse=lambda *_: False):
        self.max_seq_len, self.wait_s, self.gap_s, self.refuse = max_seq_len, wait_s, gap_s, refuse
        self.sent, self.in_flight, self.token_times = [], 0, []

    async def send(self, exchange, prompt, max_tokens, session=None):
        loop, number, answer = asyncio.get_running_loop(), len(self.sent), []
        self.sent.append(Sent(loop.time(), prompt, max_tokens, session, answer))
        if self.refuse(loop.time(), number):
            exchange.refused, exchange.error = True, "the queue is full"
            return
        self.in_flight += 1
        try:
            await asyncio.sleep(self.wait_s(loop.time(), number))
            while len(answer) < max_tokens:
                await asyncio.sleep(self.gap_s if answer else 0)
                self.token_times.append(loop.time())
                answer.append(self.id_bound + len(self.token_times))
                exchange.add_chunk(loop.time(), answer[-1:])
        finally:
            self.in_flight -= 1

    async def counters(self):
        return Counter(output_tokens=len(self.token_times), preemptions=3)


def run(workload, service, progress=lambda _: None, interrupt_s=None):
    async def main():
        if interrupt_s is not None:
            asyncio.get_running_loop().call_at(interrupt_s, asyncio.current_task().cancel)
        try:
            result = await workload.run(service, progress)
        except Interrupted as interrupted:
            assert interrupt_s is not None
            return interrupted.run
        assert interrupt_s is None
        return result

    return run_simulated(main())


def line(timestamp, input_length, output_length, hash_ids):
    return {"timestamp": timestamp, "input_length": input_length, "output_length": output_length, "hash_ids": hash_ids}


def as_text(lines):
    return "".join(json.dumps(each) + "\n" for each in lines)
