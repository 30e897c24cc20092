"""A subscriber that knows only the published events predicts what a real server takes from its cache."""

import random
from collections import Counter

import msgspec
import pytest
import zmq

from tests.support.deployments.ports import free_ports, tcp
from tests.support.deployments.server import served

pytestmark = pytest.mark.ray

TOPIC = "kv@pod-0@mini-k3"
REPLICAS = 2
CRAMPED = [
    "enable_attention_dp=true",
    "max_batch_size=2",
    "max_seq_len=256",
    "kv_cache_config={max_tokens: 384, tokens_per_block: 16, host_cache_size: 2MiB}",
]


class Index:
    """As a router keeps it: blocks go by their own contents, and the server's hashes are only for links."""

    def __init__(self):
        self.held = {}  # (kind, medium, the server's hash) -> (salt, every token up to the block's end)
        self.block_size = None
        self.seen = Counter()

    def apply(self, payload):
        for event in msgspec.msgpack.decode(payload)[1]:
            self.seen[event["type"], event["medium"]] += 1
            kind = ["mla_attention", "mamba"][event["group_idx"]]
            if event["type"] == "BlockStored":
                assert event["kv_cache_spec_kind"] == kind
                self._store(kind, event)
            else:
                for block in event["block_hashes"]:
                    del self.held[kind, event["medium"], block]

    def predict(self, prompt, salt):
        held = {(kind, content) for (kind, _, _), content in self.held.items()}
        hit = 0
        for end in range(self.block_size, len(prompt), self.block_size) if held else ():
            content = salt, tuple(prompt[:end])
            if ("mla_attention", content) not in held:
                break
            if ("mamba", content) in held:
                hit = end
        return hit

    def _store(self, kind, event):
        size = self.block_size = event["block_size"]
        assert len(event["token_ids"]) == size * len(event["block_hashes"])
        if (parent := event["parent_block_hash"]) is None:
            (salt,), tokens = event["extra_keys"][0] or [None], ()
        else:
            salt, tokens = self.held.get(("mla_attention", "GPU", parent)) or self.held["mla_attention", "CPU", parent]
        for number, block in enumerate(event["block_hashes"]):
            tokens += tuple(event["token_ids"][number * size : (number + 1) * size])
            assert (kind, event["medium"], block) not in self.held
            self.held[kind, event["medium"], block] = salt, tokens


class Follower:
    """One replica's subscriber."""

    def __init__(self, context, port, replay_port):
        self.index, self.heard = Index(), 0
        self._live, self._replay = context.socket(zmq.SUB), context.socket(zmq.DEALER)
        self._live.subscribe(TOPIC)
        self._live.connect(tcp(port))
        self._replay.connect(tcp(replay_port))

    def listen(self):
        """Take in all that has been published. The replay only tells how much that is."""
        for _ in self._missed():
            self._apply(*self._live.recv_multipart())

    def catch_up(self):
        for frames in self._missed():
            self._apply(*frames)

    def _missed(self):
        self._replay.send_multipart([b"", self.heard.to_bytes(8, "big")])
        return [frames[1:] for frames in iter(self._replay.recv_multipart, [b"", b"", b"\xff" * 8, b""])]

    def _apply(self, topic, number, payload):
        assert (topic.decode(), int.from_bytes(number, "big")) == (TOPIC, self.heard)
        self.heard += 1
        self.index.apply(payload)


@pytest.fixture
def context():
    context = zmq.Context()
    context.rcvtimeo = 60_000
    yield context
    context.destroy(linger=0)


def ask(server, prompt, salt, max_tokens):
    """The answer, its cached tokens, and the replica that gave it."""
    before = [replica["served"] for replica in server.status()["replicas"]]
    fields = {"prompt": prompt, "cache_salt": salt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    reply = server.client.post("/v1/completions", json=fields | {"return_token_ids": True}).raise_for_status().json()
    (replica,) = (each["replica"] for each in server.status()["replicas"] if each["served"] > before[each["replica"]])
    return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"], replica


def next_prompt(rng, history):
    """A new prompt, or an earlier one: repeated, continued past its answer, branched from, or under another salt."""
    fresh = [rng.randrange(256) for _ in range(rng.randrange(20, 120))]
    if len(history) < 4:
        return fresh, rng.choice([None, "a"])
    prompt, salt, answer = rng.choice(history)
    return rng.choice(
        [
            (fresh, salt),
            (prompt, salt),
            (prompt, salt),
            ((prompt + answer + fresh)[:200], salt),
            (prompt[: len(prompt) // 2] + fresh, salt),
            (prompt, rng.choice([None, "a", "b"])),
        ]
    )


def test_a_subscriber_predicts_the_cached_tokens_and_the_replica(context):
    port, rng = free_ports(2 * REPLICAS), random.Random(0)
    events = f"kv_events={{endpoint: '{tcp(port)}', replay_endpoint: '{tcp(port + REPLICAS)}', topic: '{TOPIC}'}}"

    def follow():
        return [Follower(context, port + replica, port + REPLICAS + replica) for replica in range(REPLICAS)]

    followers, history, hits, evicted = follow(), [], Counter(), 0
    with served("mini", *CRAMPED, events) as server:
        for number in range(60):
            prompt, salt = next_prompt(rng, history)
            for follower in followers:
                follower.listen()
            predicted = [follower.index.predict(prompt, salt) for follower in followers]
            answer, cached, replica = ask(server, prompt, salt, max_tokens=6)
            assert cached == predicted[replica] == max(predicted), f"request {number}"
            hits[replica] += cached
            evicted += (prompt, salt, answer) in history and cached < len(prompt) - 16
            history.append((prompt, salt, answer))

        ask(server, [1], None, max_tokens=8)  # shorter than a page, and long enough for the last transfers to end
        for follower, late in zip(followers, follow(), strict=True):
            follower.listen()
            late.catch_up()
            assert late.index.held == follower.index.held
            assert len(follower.index.seen) == 4  # stored and removed, in both tiers
        cache = server.status()["cache"]

    device, host = cache["device"], cache["host"]
    assert all([hits[0], hits[1], evicted, device["hit_tokens"], host["hit_tokens"]])
    assert device["hit_tokens"] + host["hit_tokens"] == hits.total()
    assert device["used_bytes"] > device["running_bytes"] == 0
    assert 0 < host["used_bytes"] <= REPLICAS * 2 * 2**20
    assert cache["groups"][0] == {"kind": "mla_attention", "role": "target", "block_size": follower.index.block_size}
