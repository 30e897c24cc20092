import asyncio
from contextlib import closing

import pytest

from kimi_launch.orchestrator.cluster.transport import LeaderMailbox, Switchboard, Ticket
from kimi_launch.workers.messages import Command, Load, Logprobs, Output, Report, Request, Sampling


def connected(test):
    async def run():
        with (
            closing(Switchboard("127.0.0.1", 1)) as switchboard,
            closing(LeaderMailbox(switchboard.tickets[0])) as mailbox,
        ):
            async with asyncio.timeout(30):
                await switchboard.admit()
                await test(switchboard, mailbox)

    def run_to_the_end():
        asyncio.run(run())

    return run_to_the_end


@connected
async def test_messages_arrive_as_they_were_sent(switchboard, mailbox):
    requests = [
        Request(
            id=1,
            prompt=[3, 4],
            max_tokens=2,
            sampling=Sampling(seed=seed, logit_bias={7: -1.5}, logprobs=1),
            stop_ids=frozenset({9}),
        )
        for seed in (-(2**63), 2**64 - 1)
    ]
    assert mailbox.receive(wait=False) == []
    switchboard.send(0, Command(submit=requests, cancel=[5]))
    assert mailbox.receive(wait=True) == [Command(submit=requests, cancel=[5])]
    report = Report([Output(1, [8], [Logprobs(-0.1, [(8, -0.1)])], finish_reason="stop")], Load(running=1))
    mailbox.send(report)
    assert await switchboard.receive() == (0, report)


@pytest.mark.slow
@connected
async def test_a_backlog_neither_blocks_the_sender_nor_loses_anything(switchboard, mailbox):
    count, ballast = 10_000, list(range(1000, 1500))  # more than ZeroMQ's default queues and TCP's hold
    for number in range(count):
        mailbox.send(Report([Output(number, ballast)], Load()))
        switchboard.send(0, Command(cancel=[number, *ballast]))
    assert [(await switchboard.receive())[1].outputs[0].request_id for _ in range(count)] == [*range(count)]
    numbers = []
    while len(numbers) < count:
        numbers += [command.cancel[0] for command in mailbox.receive(wait=True)]
    assert numbers == [*range(count)]


@connected
async def test_a_peer_without_a_ticket_is_not_heard(switchboard, mailbox):
    with closing(LeaderMailbox(Ticket(switchboard.tickets[0].endpoint, b"of another launch"))) as stranger:
        stranger.send(Report([], Load(running=99)))
        await asyncio.sleep(0.2)
        mailbox.send(Report([], Load(running=1)))
        assert await switchboard.receive() == (0, Report([], Load(running=1)))
