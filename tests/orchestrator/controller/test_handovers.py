"""Which prompts the prefill side takes, and when it is told to free them. Replica 0 prefills, and 1 decodes."""

from dataclasses import replace

from kimi_launch.orchestrator.controller.routing.policy import RoutingPolicy
from kimi_launch.workers.messages import NOT_FINITE_ERROR, EngineCoreOutputs, KVOffer, RequestOutput, SchedulerStats
from tests.orchestrator.cluster.settings import BLOCK, dep_settings
from tests.orchestrator.controller.router_bench import Bench, in_a_loop, settle

LONG = [1] * (3 * BLOCK + 2)


class Sides(Bench):
    def __init__(self, **options):
        prefill, decode = (RoutingPolicy(replace(dep_settings(1), role=role), 2**20) for role in ("prefill", "decode"))
        super().__init__(1, policy=decode, prefill_policy=prefill, min_remote_tokens=2 * BLOCK, **options)
        self.router.instances[1].sources.add(0)

    async def report(self, replica, outputs=(), **news):
        await settle()
        self.router.deliver(replica, EngineCoreOutputs(list(outputs), SchedulerStats(), **news))
        await settle()

    async def offer(self, request_id):
        await self.report(0, kv_offers=[KVOffer(request_id, [1, 2, 3], 1, 0)])

    def aborted(self):
        return [[each for command in sent for each in command.aborted_ids] for sent in self.sent]


@in_a_loop
async def test_a_long_prompt_is_handed_over_at_a_page_boundary_and_a_short_one_stays():
    sides = Sides()
    tasks = [sides.ask(0, prompt=LONG), sides.ask(1, prompt=[2] * (2 * BLOCK - 1))]
    await settle()
    assert sides.given() == [[0], [1]]
    await sides.offer(0)
    assert (sides.given(), sides.last_request(1).kv_transfer_params.num_tokens) == ([[0], [1, 0]], 3 * BLOCK)
    await sides.report(1, [RequestOutput(0, [7], finish_reason="stop")], ended_imports={0: True})
    assert (await tasks[0], sides.aborted()) == ([7], [[0], []])


@in_a_loop
async def test_a_cancellation_frees_the_prefill_side_only_once_the_import_has_ended():
    sides = Sides()
    task = sides.ask(0, prompt=LONG)
    await sides.offer(0)
    task.cancel()
    await settle()
    assert sides.aborted() == [[], [0]]
    await sides.report(1, ended_imports={0: False})
    assert (sides.aborted(), sides.router.handovers.num_failed) == ([[0], [0]], 0)


@in_a_loop
async def test_the_decode_side_prefills_when_the_prefill_side_fails_even_without_resuming():
    sides = Sides()
    task = sides.ask(0, prompt=LONG)
    await settle()
    sides.router.evacuate(0, "rank 0 died", failed=True)
    await settle()
    request = sides.last_request(1)
    assert request.kv_transfer_params is None
    sides.answer(1, request.id, token=7, finish="stop")
    assert await task == [7]


@in_a_loop
async def test_logits_that_are_not_finite_reset_the_cache_that_the_prefix_came_from():
    sides = Sides()
    task = sides.ask(0, prompt=LONG)
    await sides.offer(0)
    failure = RequestOutput(0, [], finish_reason="error", error=NOT_FINITE_ERROR)
    await sides.report(1, [failure], ended_imports={0: True})
    await task
    assert [sum(command.reset_prefix_cache for command in sent) for sent in sides.sent] == [1, 0]
