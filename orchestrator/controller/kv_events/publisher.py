"""Each replica's KV events go out over ZeroMQ, which never blocks: it drops what a peer's full queue cannot take."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import zmq
import zmq.asyncio

from kimi_launch.orchestrator.controller.kv_events.ports import binding
from kimi_launch.orchestrator.controller.kv_events.wire import BatchEncoder, encode_cleared
from kimi_launch.orchestrator.recipe.endpoint import Endpoint
from kimi_launch.orchestrator.recipe.schema import KvEvents
from kimi_launch.workers.messages import CacheEvent
from kimi_launch.workers.spec.settings import EngineSettings

_SUBSCRIBER_QUEUE = 100_000  # batches, as in vLLM
_REPLAYS_A_QUEUE = 3  # ZeroMQ learns late of what has left a queue, so one replay needs room to spare
_LONGEST_FRAME_IN = 4096  # bytes; a peer has only a topic or a number to say
_SEQUENCE_BYTES = 8
_END_OF_REPLAY = (b"", b"\xff" * _SEQUENCE_BYTES, b"")


class Publisher:
    """A publisher numbers and sends one replica's batches of events, and replays recent ones on request."""

    def __init__(self, socket: zmq.asyncio.Socket, config: KvEvents, encoder: BatchEncoder, replica: int) -> None:
        self._socket = socket
        self._topic = config.topic.encode()
        self._encoder = encoder
        self._replica = replica
        self._published = 0
        self._max_batches, self._max_bytes = config.buffer_steps if config.replay_endpoint else 0, config.buffer_size
        self._kept: deque[tuple[bytes, bytes, bytes]] = deque()
        self._kept_bytes = 0  # of their payloads

    def publish(self, events: Sequence[CacheEvent]) -> None:
        self._send(self._encoder.encode(events, self._replica, time.time()))

    def publish_cleared(self) -> None:
        """Announces that both tiers of the cache are empty, because it was reset or the ranks have ended."""
        self._send(encode_cleared(self._replica, time.time()))

    def _send(self, payload: bytes) -> None:
        frames = self._topic, self._published.to_bytes(_SEQUENCE_BYTES, "big"), payload
        self._published += 1
        self._kept.append(frames)
        self._kept_bytes += len(payload)
        while len(self._kept) > self._max_batches or self._kept_bytes > self._max_bytes:
            self._kept_bytes -= len(self._kept.popleft()[2])
        self._socket.send_multipart(frames)  # the future that this returns is already done

    async def serve_replays(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            match await socket.recv_multipart():
                case [client, b"", first] if len(first) == _SEQUENCE_BYTES:
                    # Big-endian numbers of one width sort as their bytes do.
                    missed = [frames for frames in self._kept if frames[1] >= first]
                    for frames in (*missed, _END_OF_REPLAY):
                        await socket.send_multipart([client, b"", *frames], copy=False)
                        await asyncio.sleep(0)
            await asyncio.sleep(0)  # a socket that is ready does not yield to the other tasks


@contextmanager
def publishing(config: KvEvents | None, replicas: Sequence[EngineSettings]) -> Iterator[list[Publisher]]:
    """Gives a publisher for each replica, or none if events are off. Raises `LaunchError` if a port is taken.

    It needs a running event loop.
    """
    with ExitStack() as stack:
        yield [_start(config, settings, replica, stack) for replica, settings in enumerate(replicas)] if config else []


def _start(config: KvEvents, settings: EngineSettings, replica: int, stack: ExitStack) -> Publisher:
    socket = stack.enter_context(_socket(zmq.PUB, _SUBSCRIBER_QUEUE))
    endpoint = Endpoint.parse(config.endpoint).shifted(replica)
    if config.bind:
        _bind(socket, "endpoint", endpoint)
    else:
        socket.setsockopt(zmq.IPV6, endpoint.ipv6)
        socket.connect(str(endpoint))
    publisher = Publisher(socket, config, BatchEncoder(settings), replica)
    if config.replay_endpoint:
        replay = stack.enter_context(_socket(zmq.ROUTER, _REPLAYS_A_QUEUE * (config.buffer_steps + 1)))
        _bind(replay, "replay_endpoint", Endpoint.parse(config.replay_endpoint).shifted(replica))
        stack.callback(asyncio.create_task(publisher.serve_replays(replay)).cancel)
    return publisher


def _socket(kind: int, queue: int) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.setsockopt(zmq.SNDHWM, queue)
    socket.setsockopt(zmq.MAXMSGSIZE, _LONGEST_FRAME_IN)
    socket.setsockopt(zmq.LINGER, 0)
    return socket


def _bind(socket: zmq.asyncio.Socket, key: str, endpoint: Endpoint) -> None:
    with binding(key, endpoint) as address:
        socket.setsockopt(zmq.IPV6, address.ipv6)
        try:
            socket.bind(str(address))
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None
