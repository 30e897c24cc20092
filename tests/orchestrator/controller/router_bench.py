"""A router whose replicas are played by the test, against a simulated clock."""

import asyncio

from kimi_launch.orchestrator.controller.routing.policy import routing_policy_for
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.simulator.clock import run_simulated
from kimi_launch.workers.messages import EngineCoreOutputs, Request, RequestOutput, SchedulerStats
from tests.orchestrator.cluster.settings import dep_settings


class Listener:
    """Gathers an answer's tokens, and wants none after a 0."""

    def __init__(self):
        self.tokens, self.answer = [], asyncio.get_running_loop().create_future()
        self.fail = self.answer.set_exception

    def add(self, output):
        self.tokens += output.token_ids
        if output.finish_reason or 0 in self.tokens:
            self.answer.set_result(self.tokens)
        return not self.answer.done()


class Bench:
    """A router, and the commands that each replica has had from it."""

    def __init__(self, replicas, instances=1, policy=None, **options):
        policy = policy or routing_policy_for(dep_settings(replicas), 2**20, instances)
        self.router = Router(lambda replica, command: self.sent[replica].append(command), policy, **options)
        self.sent = [[] for _ in self.router.replicas]

    def ask(self, request_id, tokens=1, prompt=None):
        async def collect():
            request = Request(id=request_id, prompt=prompt or [1] * tokens, max_tokens=4)
            listener = Listener()
            abort = self.router.submit(request, listener)
            try:
                return await listener.answer
            finally:
                abort()

        return asyncio.create_task(collect())

    def answer(self, replica, request_id, token, finish=None):
        self.router.deliver(
            replica, EngineCoreOutputs([RequestOutput(request_id, [token], finish_reason=finish)], SchedulerStats())
        )

    def confirm_reset(self, replica):
        self.router.deliver(replica, EngineCoreOutputs([], SchedulerStats(), prefix_cache_reset=True))

    def acknowledge(self, replica):
        self.router.deliver(replica, EngineCoreOutputs([], SchedulerStats(), num_inputs=len(self.sent[replica])))

    def last_request(self, replica):
        return [request for command in self.sent[replica] for request in command.new_requests][-1]

    def given(self):
        return [[request.id for command in sent for request in command.new_requests] for sent in self.sent]


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def in_a_loop(test):
    return lambda: run_simulated(test())
