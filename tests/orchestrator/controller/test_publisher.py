import asyncio
import json
import socket

import msgspec
import pytest
import zmq
import zmq.asyncio

from kimi_launch.orchestrator.controller.kv_events import publisher
from kimi_launch.orchestrator.controller.kv_events.publisher import publishing
from kimi_launch.orchestrator.controller.kv_events.wire import BatchEncoder, BlockStored
from kimi_launch.orchestrator.recipe.schema import KvEvents
from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.messages import CacheEvent, Image
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.errors import LaunchError
from tests.orchestrator.cluster.settings import BLOCK, dep_settings
from tests.support.deployments.ports import free_ports, tcp
from tests.support.golden import FIXTURES, K3_SHAPES

FIXTURE = json.loads((FIXTURES / "kv_events.json").read_text())
BATCHES = {batch["name"]: batch for batch in FIXTURE["batches"]}
FRAMES = FIXTURE["zmq"]
TEXT, SALTED = FIXTURE["block_hashes"]["chains"]


def stored(chain, first, end, kind="mla_attention"):
    """What the engine reports for these blocks of a fixture's chain."""
    hashes = [block["event_hash"] for block in chain["blocks"]]
    extras = BlockHasher(BLOCK, chain.get("cache_salt"), [Image(**each) for each in chain.get("images", [])]).extras
    return CacheEvent(
        stored=True,
        kind=kind,
        medium="GPU",
        hashes=hashes[first:end],
        parent=hashes[first - 1] if first else None,
        token_ids=chain["token_ids"][first * BLOCK : end * BLOCK],
        extras=[extras.get(block, []) for block in range(first, end)],
    )


def removed(block, medium):
    return CacheEvent(stored=False, kind="mla_attention", medium=medium, hashes=[TEXT["blocks"][block]["event_hash"]])


ROOT = [stored(TEXT, 0, 2)]


@pytest.mark.parametrize(
    ("name", "events"),
    [
        ("stored_root", ROOT),
        ("stored_image_and_salt", [stored(SALTED, 0, 3)]),
        ("removed", [removed(2, "GPU"), removed(0, "CPU")]),
    ],
)
def test_a_batch_has_vllms_bytes(name, events):
    unix_time, _, replica = BATCHES[name]["batch"]
    assert BatchEncoder(dep_settings(1)).encode(events, replica, unix_time).hex() == BATCHES[name]["msgpack_hex"]


def test_a_checkpoint_has_vllms_bytes_and_the_draft_group_is_left_out():
    events, expected = [stored(TEXT, 2, 3), stored(TEXT, 2, 3, "mamba")], BATCHES["stored_child_three_groups"]
    ours = BatchEncoder(dep_settings(1)).encode(events, 0, expected["batch"][0])
    assert ours[11:-1].hex() in expected["msgpack_hex"]  # between the list's header and the rank
    assert msgspec.msgpack.decode(ours)[1] == expected["batch"][1][:2]
    drafting = dep_settings(1, drafter=read_drafter_config(K3_SHAPES.with_name("kimi-k3-dspark-shapes")))
    _, announced, _ = msgspec.msgpack.decode(BatchEncoder(drafting).encode(events, 0, 0.0))
    assert [(each["group_idx"], each["kv_cache_spec_kind"]) for each in announced] == [
        (0, "mla_attention"),
        (2, "mamba"),
    ]


@pytest.mark.parametrize("name", ["stored_host", "stored_every_field"])
def test_optional_fields_have_vllms_order(name):
    event = msgspec.convert(BATCHES[name]["batch"][1][0], BlockStored)
    assert msgspec.msgpack.encode(event).hex() in BATCHES[name]["msgpack_hex"]


@pytest.fixture
def peer():
    """Makes sockets that give up after a while."""
    context = zmq.asyncio.Context()

    def make(kind, port, *, bind=False, **options):
        made = context.socket(kind)
        for name, value in {"rcvtimeo": 20_000, **options}.items():
            setattr(made, name, value)
        (made.bind if bind else made.connect)(tcp(port))
        return made

    yield make
    context.destroy(linger=0)


async def first_heard(subscriber, source):
    """A subscription takes a moment to arrive, and what is published before it is lost."""
    for _ in range(1000):
        source.publish(ROOT)
        if await subscriber.poll(20):
            return await subscriber.recv_multipart()
    raise TimeoutError


async def replay(dealer, first):
    await dealer.send_multipart([b"", first.to_bytes(8, "big")])
    replies = [await dealer.recv_multipart()]
    while replies[-1][-1]:
        replies.append(await dealer.recv_multipart())
    return replies


def sequence_numbers(replies):
    return [int.from_bytes(frames[2], "big") for frames in replies[:-1]]


def config_at(port, replicas=1, **keys):
    return KvEvents(**{"endpoint": tcp(port), "replay_endpoint": tcp(port + replicas)} | keys)


def test_published_and_replayed_frames_are_vllms(peer, monkeypatch):
    monkeypatch.setattr(publisher.time, "time", lambda: BATCHES["stored_root"]["batch"][0])
    topic, zero, payload = map(bytes.fromhex, FRAMES["published"][0])
    port = free_ports(2)

    async def run():
        with publishing(config_at(port, topic=FRAMES["topic"]), [dep_settings(1)]) as (source,):
            source.publish(ROOT)
            source.publish(ROOT)
            dealer = peer(zmq.DEALER, port + 1)
            second, end = ([bytes.fromhex(frame) for frame in frames] for frames in FRAMES["replay_replies"])
            assert await replay(dealer, 0) == [[b"", topic, zero, payload], [*second[:3], payload], end]
            assert await replay(dealer, 1) == [[*second[:3], payload], end]
            assert await replay(dealer, 2) == [end]
            live = await first_heard(peer(zmq.SUB, port, subscribe=topic), source)
            assert (live[0], live[2]) == (topic, payload)
            assert [b"", *live] in await replay(dealer, 2)

    asyncio.run(run())


@pytest.mark.parametrize("bind", [True, False])
def test_each_replica_adds_its_number_to_both_ports(peer, bind):
    port = free_ports(4)

    async def run():
        subscribers = [peer(zmq.SUB, port + replica, bind=not bind, subscribe=b"") for replica in range(2)]
        with publishing(config_at(port, 2, bind=bind), [dep_settings(2)] * 2) as sources:
            for replica, source in enumerate(sources):
                *_, payload = await first_heard(subscribers[replica], source)
                kept, *_ = await replay(peer(zmq.DEALER, port + 2 + replica), 0)
                assert msgspec.msgpack.decode(payload)[2] == msgspec.msgpack.decode(kept[3])[2] == replica
                assert kept[2] == bytes(8)

    asyncio.run(run())


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "kept"), [({}, 10_000), ({"buffer_steps": 1}, 1), ({"buffer_steps": 7}, 7)])
def test_peers_that_never_read_or_talk_nonsense_cost_the_others_nothing(peer, keys, kept):
    port, extra = free_ports(2), 50

    async def run():
        with publishing(config_at(port, **keys), [dep_settings(1)]) as (source,):
            deaf = peer(zmq.SUB, port, subscribe=b"", rcvhwm=1, rcvbuf=1024)
            await first_heard(deaf, source)
            for _ in range(kept + extra):
                source.publish(ROOT)
            deaf_dealer, dealer = peer(zmq.DEALER, port + 1, rcvhwm=1, rcvbuf=1024), peer(zmq.DEALER, port + 1)
            await deaf_dealer.send_multipart([b"", bytes(8)])
            for nonsense in ([b""], [b"", b""], [b"", b"1"], [bytes(8)], [b"x", bytes(8)], [b"", bytes(8), b""]):
                await dealer.send_multipart(nonsense)
            numbers = sequence_numbers(await replay(dealer, 0))
            assert numbers[0] > extra
            assert numbers == list(range(numbers[0], numbers[0] + kept))
            assert sequence_numbers(await replay(dealer, numbers[-1])) == numbers[-1:]

    asyncio.run(run())


@pytest.mark.parametrize(("room", "numbers"), [(0.5, []), (1, [9]), (3.5, [7, 8, 9])])
def test_the_replay_buffer_keeps_only_the_latest_batches_that_fit_its_size(peer, room, numbers):
    port, size = free_ports(2), len(BatchEncoder(dep_settings(1)).encode(ROOT, 0, 0.5))

    async def run():
        with publishing(config_at(port, buffer_size=int(room * size)), [dep_settings(1)]) as (source,):
            for _ in range(10):
                source.publish(ROOT)
            assert sequence_numbers(await replay(peer(zmq.DEALER, port + 1), 0)) == numbers

    asyncio.run(run())


def test_a_port_that_was_taken_during_start_up_is_named():
    port = free_ports(4)

    async def run():
        with publishing(config_at(port, 2, endpoint=f"tcp://localhost:{port}"), [dep_settings(2)] * 2):
            pass

    message = f"^port {port + 3} on 127.0.0.1 is already in use; change kv_events.replay_endpoint$"
    with socket.create_server(("127.0.0.1", port + 3)), pytest.raises(LaunchError, match=message):
        asyncio.run(run())
