"""Follows the KV events as a router would, and requires that they tell one consistent story."""

from collections import Counter, defaultdict

import msgspec
import zmq

from tests.soak.judge import Fault
from tests.support.deployments.ports import tcp

ANNOUNCED_AGAIN = "host blocks announced again after a restart"


class Subscriber:
    def __init__(self, ledger):
        self._ledger = ledger
        self._heard, self._held = Counter(), defaultdict(set)  # by replica
        self.times_cleared = Counter()  # likewise
        self._just_cleared = {}  # what a replica held, until it next stores a block on its device

    def follow(self, replicas, port, replay_port, stop):
        with zmq.Context() as context, context.socket(zmq.SUB) as socket:
            socket.linger = 0
            socket.subscribe(b"")
            for replica in range(replicas):
                socket.connect(tcp(port + replica))
            while not stop.is_set():
                if socket.poll(200):
                    with self._ledger.watching("KV events"):
                        number, events, replica = _batch(socket.recv_multipart())
                        if not self._heard[replica]:  # only what came before the subscription may be missed
                            for batch in _replay(context, replay_port + replica)[:number]:
                                self.apply(*batch)
                        self.apply(number, events, replica)

    def apply(self, number, events, replica):
        due, self._heard[replica], held = self._heard[replica], number + 1, self._held[replica]
        if number != due:
            raise Fault(f"replica {replica} sent batch {number} in place of {due}")
        for event in events:
            self._ledger.count(f"events: {event['type']}")
            blocks = {(event["group_idx"], event["medium"], block) for block in event.get("block_hashes", [])}
            if event["type"] == "AllBlocksCleared":
                self.times_cleared[replica] += 1
                self._just_cleared[replica] = held.copy()
                held.clear()
            elif held & blocks if event["type"] == "BlockStored" else blocks - held:
                raise Fault(f"replica {replica} stored a block twice, or removed one that it lacked: {event}")
            elif event["medium"] == "GPU":
                self._just_cleared.pop(replica, None)
            elif event["type"] == "BlockStored" and (again := blocks & self._just_cleared.get(replica, set())):
                self._ledger.count(ANNOUNCED_AGAIN, len(again))
            held ^= blocks


def _replay(context, port):
    with context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(tcp(port))
        socket.send_multipart([b"", bytes(8)])
        return [_batch(frames) for frames in iter(socket.recv_multipart, [b"", b"", b"\xff" * 8, b""])]


def _batch(frames):
    *_, number, payload = frames
    _, events, replica = msgspec.msgpack.decode(payload)
    return int.from_bytes(number, "big"), events, replica
