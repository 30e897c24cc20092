"""The streams, events and graphs of `torch.cuda`, for the fake GPU. Work ends only when the host has waited for it."""

import threading
from collections import Counter, defaultdict
from contextlib import contextmanager

import torch

from tests.support.gpu.stream_order import Access, Memory, Order, Region, located

GPU, FIRST_GPU = torch.device("cuda:1"), torch.device("cuda:0")
VAIN_QUERIES = 1  # how often unfinished work is reported as such, before it ends


class _Thread(threading.local):
    device, stream = FIRST_GPU, None


class Streams:
    """One GPU's."""

    def __init__(self):
        self.order = Order()
        self.thread = _Thread()
        self.waits = []  # each operator with which the host would have waited for the GPU
        self.replays = 0
        self.all = []
        self.classes = {kind.__name__: type(kind.__name__, (kind,), {"streams": self}) for kind in _KINDS}
        self.default = self.classes["Stream"](GPU)

    @property
    def current(self):
        return self.thread.stream or self.default

    def check_device(self, device):
        device = self.thread.device if device is None else device
        assert device in (GPU, GPU.index), f"torch.cuda is asked about {device}"

    def run(self, name, accesses):
        """Queue an operation on the current stream, or add it to the graph that is being captured there."""
        with self.order.lock:
            if graph := self.current.capturing:
                graph.add(name, self.current, accesses)
                return None
            for access in accesses:
                if (maker := access.memory.graph) and (last := maker.pool.replayed) is not maker:
                    since = f"{last} has been replayed in its pool" if last else "no graph has been replayed"
                    self.order.fail(f"{name} {access.verb} a tensor of {maker}, but {since}")
            return self.order.enqueue(name, self.current, accesses)

    def wait(self, name, clock):
        assert not self.current.capturing, f"a graph cannot capture {name}"
        self.waits.append(str(name))
        self.order.learn(clock)

    def synchronize(self, device=None):
        self.check_device(device)
        self.wait("synchronize", self.everything())

    def everything(self):
        return Counter({stream: stream.clock[stream] for stream in self.all})

    def set_stream(self, stream):
        self.thread.device, self.thread.stream = GPU, stream

    @contextmanager
    def on_stream(self, stream):
        before = self.thread.device, self.thread.stream
        if stream is not None:
            self.set_stream(stream)
        try:
            yield
        finally:
            self.thread.device, self.thread.stream = before

    @contextmanager
    def capture(self, cuda_graph, pool=None, stream=None, **options):
        self.synchronize()  # as torch does
        stream = stream or self.classes["Stream"]()
        cuda_graph.pool, stream.capturing = pool or Pool(), cuda_graph
        cuda_graph.pool.graphs += 1
        cuda_graph.number = cuda_graph.pool.graphs
        try:
            with self.on_stream(stream):
                yield
            cuda_graph.check_joined(stream)
        finally:
            for each in (stream, *cuda_graph.branches):
                each.capturing = None


class Stream:
    streams: Streams

    def __init__(self, device=None, priority=0):
        self.streams.check_device(device)
        self.device, self.clock, self.capturing = GPU, Counter(), None
        self._number, self._polled = len(self.streams.all), None
        self.streams.all.append(self)

    def __repr__(self):
        return f"stream {self._number}" if self._number else "the default stream"

    def __enter__(self):
        self._entered = self.streams.on_stream(self)
        self._entered.__enter__()
        return self

    def __exit__(self, *error):
        self._entered.__exit__(*error)

    def record_event(self, event=None):
        event = event or self.streams.classes["Event"]()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.streams.wait("a stream", self.record_event().clock)

    def query(self):
        if self._polled is None or self._polled.clock != self.clock:
            self._polled = self.record_event()
        return self._polled.query()


class Event:
    """One that has never been recorded counts as done."""

    streams: Streams

    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self.clock, self._queries, self._timed = Counter(), 0, enable_timing
        self._graph = None  # in whose capture it was recorded

    def record(self, stream=None):
        if stream is None:
            self.streams.check_device(None)
        stream = stream or self.streams.current
        with self.streams.order.lock:
            self._graph = stream.capturing
            self.clock, self._queries = (self._graph.branches[stream] if self._graph else stream).clock.copy(), 0

    def wait(self, stream=None):
        if stream is None:
            self.streams.check_device(None)
        stream = stream or self.streams.current
        assert stream.capturing in (None, self._graph), "a capture cannot wait for work outside it"
        with self.streams.order.lock:
            stream.capturing = self._graph  # Waiting for a capture's event joins the capture.
            (self._graph.branches[stream] if self._graph else stream).clock |= self.clock

    def synchronize(self):
        self.streams.wait("an event", self.clock)

    def elapsed_time(self, end):
        assert all(event._timed and self.streams.order.is_known(event.clock) for event in (self, end))
        return 1.0

    def query(self):
        with self.streams.order.lock:
            self._queries += 1
            if self._queries > VAIN_QUERIES:
                self.streams.order.learn(self.clock)
            return self.streams.order.is_known(self.clock)


class Pool:
    """Any replay is taken to write all of it, so a graph's tensors hold only until another graph is replayed."""

    def __init__(self):
        self.everything = Access(Memory(), Region(0, (1,), (1,)), writes=True)
        self.graphs, self.replayed = 0, None


class Branch:
    """One stream's part of a capture."""

    def __init__(self):
        self.clock = Counter()

    def __repr__(self):
        return "a branch of the graph"


class CUDAGraph:
    streams: Streams

    def __init__(self, keep_graph=False):
        self.accesses = {}  # each with its operation's name
        self.pool, self.number = None, 0
        self.branches, self._memories = defaultdict(Branch), defaultdict(Memory)

    def __repr__(self):
        return f"graph {self.number}"

    def add(self, name, stream, accesses):
        """Its branches may race with each other, whatever ran before the capture."""
        self.accesses |= dict.fromkeys(accesses, name)
        within = [access._replace(memory=self._memories[access.memory]) for access in accesses]
        self.streams.order.enqueue(name, self.branches[stream], within)

    def check_joined(self, origin):
        seen = self.branches[origin].clock
        assert all(seen[each] == each.clock[each] for each in self.branches.values()), "a stream was not joined"

    def replay(self):
        order, name = self.streams.order, located(f"the replay of {self}")
        with order.lock:
            for access, operation in self.accesses.items():
                if access.memory.freed and not access.memory.graph:
                    order.fail(f"{name} runs {operation}, which {access.verb} a tensor that has been freed")
            kept = [access for access in self.accesses if not (access.memory.graph and access.memory.freed)]
            self.streams.replays += 1
            self.pool.replayed = self
            self.streams.run(name, [self.pool.everything, *kept])


_KINDS = Stream, Event, CUDAGraph
