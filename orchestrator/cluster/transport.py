"""The controller and each replica's leader exchange requests and outputs over ZeroMQ.

Queues have no limit in either direction, so nothing is dropped and a step never waits for the controller.
"""

from __future__ import annotations

import asyncio
import secrets
from collections import deque
from dataclasses import dataclass

import zmq
import zmq.asyncio

from kimi_launch.orchestrator.cluster.encoding import decode_input, decode_outputs, encode_input, encode_outputs
from kimi_launch.orchestrator.utils.addresses import host_and_port
from kimi_launch.workers.messages import EngineCoreInput, EngineCoreOutputs

_GREETING = b"hello"
_OUTPUTS_AT_ONCE = 2048  # are delivered in one turn of the event loop, in a few milliseconds


@dataclass(frozen=True)
class EngineAddress:
    """A leader connects to the controller with this endpoint and secret.

    They reach the leader through Ray, which has its own authentication.
    """

    endpoint: str
    secret: bytes


class EngineClient:
    """This is the controller's end of the connection, with one socket for the engines of all replicas."""

    def __init__(self, address: str, replicas: int) -> None:
        self._socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        _configure(self._socket, address)
        self._socket.bind(f"tcp://{host_and_port(address, '*')}")
        endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.engine_addresses = [EngineAddress(endpoint, secrets.token_hex(16).encode()) for _ in range(replicas)]
        self._replica_of = {
            engine_address.secret: replica for replica, engine_address in enumerate(self.engine_addresses)
        }
        self._outputs_since_yield = 0
        self._early: deque[tuple[int, bytes]] = deque()  # reports that came before the last greeting

    async def wait_for_engines(self) -> None:
        """Waits for every leader's greeting. ZeroMQ would discard a message to one that it has not met."""
        absent = set(self._replica_of.values())
        while absent:
            replica, payload = await self._next_message()
            if replica in absent:
                absent.remove(replica)
            else:  # A leader that has taken over a host tier announces it at once.
                self._early.append((replica, payload))

    def send(self, replica: int, inputs: EngineCoreInput) -> None:
        # A ROUTER never blocks, so the future that this returns is already done.
        self._socket.send_multipart([self.engine_addresses[replica].secret, encode_input(inputs)])

    async def receive(self) -> tuple[int, EngineCoreOutputs]:
        """Returns a waiting report without yielding, so that a backlog's tokens share writes, but only so many."""
        if self._outputs_since_yield >= _OUTPUTS_AT_ONCE:
            self._outputs_since_yield = 0
            await asyncio.sleep(0)
        replica, payload = self._early.popleft() if self._early else await self._next_message()
        report = decode_outputs(payload)
        self._outputs_since_yield += len(report.outputs)
        return replica, report

    def close(self) -> None:
        self._socket.close()

    async def _next_message(self) -> tuple[int, bytes]:
        while True:
            sender, *frames = await self._socket.recv_multipart()
            if sender in self._replica_of:
                return self._replica_of[sender], frames[0]


class ZmqEngineChannel:
    """This is a leader's end of the connection, and its engine's `EngineChannel`. Only one thread may use it."""

    def __init__(self, engine_address: EngineAddress) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        _configure(self._socket, engine_address.endpoint.removeprefix("tcp://").rpartition(":")[0])
        self._socket.setsockopt(zmq.ROUTING_ID, engine_address.secret)
        self._socket.connect(engine_address.endpoint)
        self._socket.send(_GREETING)

    def receive(self, *, wait: bool) -> list[EngineCoreInput]:
        payloads = [self._socket.recv()] if wait else []
        while self._socket.poll(timeout=0):
            payloads.append(self._socket.recv())
        return list(map(decode_input, payloads))

    def send(self, outputs: EngineCoreOutputs) -> None:
        for payload in encode_outputs(outputs):
            self._socket.send(payload)

    def close(self) -> None:
        self._socket.close()


def _configure(socket: zmq.Socket[bytes] | zmq.asyncio.Socket, address: str) -> None:
    socket.setsockopt(zmq.SNDHWM, 0)
    socket.setsockopt(zmq.RCVHWM, 0)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.IPV6, ":" in address)
