import asyncio
from contextlib import closing

import pytest

from kimi_launch.orchestrator.cluster.transport import EngineAddress, EngineClient, ZmqEngineChannel
from kimi_launch.workers.messages import (
    EngineCoreInput,
    EngineCoreOutputs,
    Logprobs,
    LogprobTable,
    Request,
    RequestOutput,
    SamplingParams,
    SchedulerStats,
)


def connected(test):
    async def run():
        with (
            closing(EngineClient("127.0.0.1", 1)) as engine_client,
            closing(ZmqEngineChannel(engine_client.engine_addresses[0])) as channel,
        ):
            async with asyncio.timeout(30):
                await engine_client.wait_for_engines()
                await test(engine_client, channel)

    def run_to_the_end():
        asyncio.run(run())

    return run_to_the_end


@connected
async def test_messages_arrive_as_they_were_sent(engine_client, channel):
    requests = [
        Request(
            id=1,
            prompt=[3, 4],
            max_tokens=2,
            sampling=SamplingParams(seed=seed, logit_bias={7: -1.5}, logprobs=1),
            stop_ids=frozenset({9}),
        )
        for seed in (-(2**63), 2**64 - 1)
    ]
    assert channel.receive(wait=False) == []
    engine_client.send(0, EngineCoreInput(new_requests=requests, aborted_ids=[5]))
    assert channel.receive(wait=True) == [EngineCoreInput(new_requests=requests, aborted_ids=[5])]
    table = LogprobTable(1)
    table.append(Logprobs(-0.5, [(7, -0.25)]))
    report = EngineCoreOutputs([RequestOutput(1, [8], table, table, finish_reason="stop")], SchedulerStats(running=1))
    channel.send(report)
    assert await engine_client.receive() == (0, report)


@connected
async def test_a_backlog_of_outputs_lets_other_tasks_run(engine_client, channel):
    report = EngineCoreOutputs([RequestOutput(each, [8]) for each in range(1000)], SchedulerStats())
    for _ in range(10):
        channel.send(report)
    await asyncio.sleep(0.2)
    other = asyncio.create_task(asyncio.sleep(0))
    for _ in range(10):
        await engine_client.receive()
    assert other.done()


@pytest.mark.slow
@connected
async def test_a_backlog_neither_blocks_the_sender_nor_loses_anything(engine_client, channel):
    count, ballast = 10_000, list(range(1000, 1500))  # more than ZeroMQ's default queues and TCP's hold
    for number in range(count):
        channel.send(EngineCoreOutputs([RequestOutput(number, ballast)], SchedulerStats()))
        engine_client.send(0, EngineCoreInput(aborted_ids=[number, *ballast]))
    assert [(await engine_client.receive())[1].outputs[0].request_id for _ in range(count)] == [*range(count)]
    numbers = []
    while len(numbers) < count:
        numbers += [command.aborted_ids[0] for command in channel.receive(wait=True)]
    assert numbers == [*range(count)]


@connected
async def test_a_peer_without_a_ticket_is_not_heard(engine_client, channel):
    with closing(
        ZmqEngineChannel(EngineAddress(engine_client.engine_addresses[0].endpoint, b"of another launch"))
    ) as stranger:
        stranger.send(EngineCoreOutputs([], SchedulerStats(running=99)))
        await asyncio.sleep(0.2)
        channel.send(EngineCoreOutputs([], SchedulerStats(running=1)))
        assert await engine_client.receive() == (0, EngineCoreOutputs([], SchedulerStats(running=1)))
