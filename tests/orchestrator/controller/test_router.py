import asyncio

import pytest

from kimi_launch.orchestrator.backend import Unavailable
from kimi_launch.workers.messages import EngineCoreInput, EngineCoreOutputs, RequestOutput, SchedulerStats
from tests.orchestrator.controller.router_bench import Bench, in_a_loop, settle


@in_a_loop
async def test_a_burst_is_spread_evenly_in_one_command_for_each_replica():
    bench = Bench(4)
    _tasks = [bench.ask(request_id) for request_id in range(8)]
    await settle()
    assert bench.given() == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert [len(sent) for sent in bench.sent] == [1] * 4


@in_a_loop
async def test_long_prompts_go_out_over_several_turns_and_can_be_cancelled_meanwhile():
    bench = Bench(2)
    tasks = [bench.ask(request_id, tokens=2**19) for request_id in range(6)]
    await asyncio.sleep(0)
    tasks[5].cancel()
    await settle()
    await settle()
    assert bench.given() == [[0, 2, 4], [1, 3]]
    assert [sum(len(each.new_requests) for each in turn) for turn in zip(*bench.sent, strict=True)] == [1] * 5
    assert not any(command.aborted_ids for sent in bench.sent for command in sent)


@in_a_loop
async def test_every_replica_hears_of_a_submission_and_of_a_cancellation():
    bench = Bench(3)
    task = bench.ask(7)
    await settle()
    task.cancel()
    await settle()
    assert bench.sent[0][1:] == [EngineCoreInput(aborted_ids=[7])]
    assert bench.sent[1] == bench.sent[2] == [EngineCoreInput(), EngineCoreInput()]


@in_a_loop
async def test_the_choices_of_a_long_prompt_go_out_together():
    bench, prompt = Bench(1), [1] * 2**19
    _tasks = [bench.ask(request_id, prompt=prompt) for request_id in range(3)]
    await settle()
    assert [len(command.new_requests) for command in bench.sent[0]] == [3]


@in_a_loop
async def test_a_request_that_has_ended_or_left_is_no_load():
    bench = Bench(3)
    tasks = [bench.ask(request_id, tokens=900) for request_id in range(3)]
    await settle()
    bench.answer(1, 1, token=5, finish="stop")
    tasks[2].cancel()
    await settle()
    tasks += [bench.ask(3, tokens=900), bench.ask(4, tokens=900)]
    await settle()
    assert bench.given() == [[0], [1, 3], [2, 4]]


@in_a_loop
async def test_outputs_reach_their_request_and_a_finished_one_is_not_cancelled():
    bench = Bench(1)
    first, second = bench.ask(0), bench.ask(1)
    await settle()
    bench.answer(0, 1, token=10)
    bench.answer(0, 99, token=0)  # of a request that was cancelled
    bench.answer(0, 0, token=20, finish="stop")
    bench.answer(0, 1, token=11, finish="length")
    assert (await first, await second) == ([20], [10, 11])
    await settle()
    assert len(bench.sent[0]) == 1
    assert bench.router.replicas[0].served == 2
    assert bench.router.instances[0].silence_s() == 0


@in_a_loop
async def test_a_listener_that_has_had_enough_gets_no_more_and_aborts_its_request_once():
    bench = Bench(1)
    task = bench.ask(3)
    await settle()
    for token in (5, 0, 6):
        bench.answer(0, 3, token)
    assert (bench.router.in_flight, await task) == (0, [5, 0])
    await settle()
    assert bench.sent[0][1:] == [EngineCoreInput(aborted_ids=[3])]


@in_a_loop
async def test_a_request_that_ends_before_it_is_sent_never_reaches_a_rank():
    bench = Bench(1)
    task = bench.ask(0)
    await asyncio.sleep(0)
    bench.router.fail_all("rank 1 died")
    with pytest.raises(Unavailable, match="rank 1 died"):
        await task
    assert bench.sent == [[EngineCoreInput()]]
    assert bench.router.instances[0].silence_s() == 0


@in_a_loop
async def test_each_reset_waits_for_its_own_confirmation_from_every_replica():
    bench = Bench(2)
    left, first, second = (asyncio.create_task(bench.router.reset_prefix_cache()) for _ in range(3))
    await settle()
    assert bench.sent == [[EngineCoreInput(reset_prefix_cache=True)] * 3] * 2
    left.cancel()
    for replica in (0, 0, 0, 1):
        bench.confirm_reset(replica)
    await settle()
    assert not first.done()
    bench.confirm_reset(1)
    await first
    assert not second.done()
    await asyncio.sleep(1)
    assert bench.router.instances[0].silence_s() > 0  # so a hung replica is noticed, though it has no requests
    bench.confirm_reset(1)
    await second
    assert bench.router.instances[0].silence_s() == 0


@in_a_loop
async def test_a_reset_fails_with_the_ranks():
    bench = Bench(2)
    reset = asyncio.create_task(bench.router.reset_prefix_cache())
    await settle()
    bench.confirm_reset(0)
    bench.router.fail_all("rank 1 died")
    bench.confirm_reset(1)
    with pytest.raises(Unavailable, match="rank 1 died"):
        await reset


@in_a_loop
async def test_silence_outlasts_a_client_that_gives_up_and_ends_with_a_report():
    bench = Bench(2)
    task = bench.ask(0)
    await asyncio.sleep(0.05)
    task.cancel()
    await settle()
    assert bench.router.instances[0].silence_s() > 0.02
    bench.router.deliver(0, EngineCoreOutputs([], SchedulerStats()))
    assert bench.router.instances[0].silence_s() == 0


@in_a_loop
async def test_a_request_resumes_after_the_tokens_that_it_has_had_and_hears_no_more_of_its_first_attempt():
    bench = Bench(1, instances=2, resume_timeout_s=60)
    task = bench.ask(0)
    await settle()
    bench.answer(0, 0, token=5)
    bench.router.evacuate(0, "rank 0 died", failed=True)
    await settle()
    resumed = bench.last_request(1)
    assert (resumed.prompt, resumed.output_ids) == ([1], [5])
    bench.answer(0, 0, token=9)
    bench.answer(1, resumed.id, token=6, finish="stop")
    assert await task == [5, 6]


@in_a_loop
async def test_a_request_that_two_failed_instances_had_acknowledged_is_failed_and_no_other():
    bench = Bench(1, instances=3, resume_timeout_s=60)
    for instance in (1, 2):
        bench.router.close(instance, "it is starting")
    suspect = bench.ask(0)
    await settle()
    bench.acknowledge(0)
    bystander = bench.ask(1)  # The first instance never hears of it.
    for instance in (0, 1):
        await settle()
        bench.router.open(instance + 1)
        bench.router.evacuate(instance, "rank 0 died", failed=True)
        await settle()
        bench.acknowledge(instance + 1)
    with pytest.raises(Unavailable, match=r"rank 0 died.*two instances that failed"):
        await suspect
    [[request_id]] = bench.given()[2:]
    bench.answer(2, request_id, token=7, finish="stop")
    assert await bystander == [7]


@in_a_loop
async def test_planned_restarts_do_not_count_against_a_request():
    bench = Bench(1, resume_timeout_s=60)
    task = bench.ask(0)
    for _ in range(3):
        await settle()
        bench.acknowledge(0)
        bench.router.evacuate(0, "it is being restarted", failed=False)
        bench.router.note_ended(0)
        bench.router.open(0)
    await settle()
    bench.answer(0, bench.last_request(0).id, token=7, finish="stop")
    assert await task == [7]


@in_a_loop
async def test_each_request_waits_for_an_instance_for_a_bounded_time():
    bench = Bench(1, resume_timeout_s=60)
    early = bench.ask(0)
    await settle()
    bench.router.evacuate(0, "rank 0 died", failed=True)
    bench.router.note_ended(0)
    await asyncio.sleep(59)
    late = bench.ask(1)
    assert not early.done()
    await asyncio.sleep(2)
    with pytest.raises(Unavailable, match=r"60 s \(supervision.resume_timeout_s\): rank 0 died"):
        early.result()
    bench.router.open(0)
    await asyncio.sleep(100)
    bench.answer(0, bench.last_request(0).id, token=7, finish="stop")
    assert (await late, bench.router.in_flight) == ([7], 0)


@in_a_loop
async def test_without_resuming_a_request_fails_with_its_instance_and_none_waits():
    bench = Bench(1)
    task = bench.ask(0)
    await settle()
    bench.router.evacuate(0, "rank 0 died", failed=True)
    for each in (task, bench.ask(1)):
        with pytest.raises(Unavailable, match="rank 0 died"):
            await each


@in_a_loop
async def test_long_answers_resume_over_several_turns():
    bench = Bench(1, instances=2, resume_timeout_s=60)
    bench.router.close(1, "it is starting")
    _tasks = [bench.ask(request_id) for request_id in range(3)]
    await settle()
    outputs = [RequestOutput(request_id, [5] * 2**19) for request_id in range(3)]
    bench.router.deliver(0, EngineCoreOutputs(outputs, SchedulerStats()))
    bench.router.open(1)
    bench.router.evacuate(0, "rank 0 died", failed=True)
    await asyncio.sleep(1)
    assert [len(command.new_requests) for command in bench.sent[1]] == [1, 1, 1]
