"""A machine's second GPU, made of torch's fake tensors, for a CPU build of torch.

Only the GPU is faked: host tensors are real. Torch refuses an operator whose tensors lie on different devices, and
Triton's launches and the collectives are held to the same rule here. Nothing is computed. Read back, a tensor is all
ones, a number is 0 and a truth is true.

Each operator, launch, collective and copy also tells `stream_order` what it reads and writes, which fails on a race.
"""

import ctypes
import inspect
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.gpu.fake_streams import FIRST_GPU, GPU, Pool, Streams
from tests.support.gpu.kernel_writes import written_parameters
from tests.support.gpu.meta import state_in_fake_world
from tests.support.gpu.step_trace import NCCL_DTYPES
from tests.support.gpu.stream_order import Reach, located
from tests.support.kernel_names import operator_of

__all__ = ["CAPABILITY", "FIRST_GPU", "GPU", "fake_gpu", "fake_mesh"]

CAPABILITY, MEMORY_BYTES, SHARED_BYTES, MULTIPROCESSORS = (9, 0), 2**36, 227 * 1024, 132

aten = torch.ops.aten
_BY_ROWS = aten.index_select, aten.index_copy_  # each takes a tensor, an axis and an index
_BY_INDEX = *_BY_ROWS, aten.index, aten.index_put_, aten.index_add_, aten.index_fill_, aten.gather, aten.scatter_
_UNFILLED = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided


class _Fakes(FakeTensorMode):
    """While one thread runs an operator, fake tensors would tell all threads that they are on `meta`."""

    _thread = threading.local()

    @property
    def in_kernel_invocation(self):
        return getattr(self._thread, "in_kernel", False)

    @in_kernel_invocation.setter
    def in_kernel_invocation(self, value):
        self._thread.in_kernel = value


_FAKES = _Fakes(allow_non_fake_inputs=True)  # one for the process, since kernels cache tensors by device


class FakeGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.streams = Streams()
        self.order, self.waits = self.streams.order, self.streams.waits
        self.launches = Counter()  # by operator
        self.collectives = set()  # each kind, with its group's name
        self.measured_collectives = set()  # those that had run when the free memory was last read
        self.registered = {}  # sizes of host memory, by address
        self._pinned = WeakSet()  # storages
        self._indices = WeakKeyDictionary()  # the values of uploaded lists of integers, by their memory

    @property
    def current(self):
        """This thread's device."""
        return self.streams.thread.device

    @current.setter
    def current(self, device):
        self.streams.thread.device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)

    @property
    def replays(self):
        return self.streams.replays

    @replays.setter
    def replays(self, count):
        self.streams.replays = count

    def touch(self, name, reads=(), writes=(), reach=Reach.WHOLE):
        """Queue an operation that uses these tensors."""
        with self.order.lock:
            accesses = [self.order.access(each, False, reach) for each in reads]
            return self._run(name, accesses + [self.order.access(each, True, reach) for each in writes])

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.prim.device.default:
            return args[0].fake_device
        with self.order.lock:
            return self._dispatch(operator, args, dict(kwargs or {}))

    def _dispatch(self, operator, args, kwargs):
        if operator.overloadpacket in (aten.to, aten.item, aten.is_nonzero, aten.pin_memory):  # whole in inference mode
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        tensors, target = _tensors((args, kwargs)), kwargs.get("device")
        faked = [isinstance(each, FakeTensor) for each in tensors]
        if not any(faked) and (target is None or target.type == "cpu"):
            return self._on_host(operator, args, kwargs)
        assert target is None or target.type == "cpu" or target == GPU, f"{operator} makes a tensor on {target}"
        if operator.namespace == "c10d":
            self._check_collective(operator, args, tensors)
            self.touch(operator, tensors, _tensors(args[0]))  # not being asynchronous, it runs on the current stream
            return operator(*args, **kwargs)
        if operator is aten._local_scalar_dense.default:
            self.touch(operator, tensors)
            self.streams.wait(operator, self.streams.current.clock)
            return True if args[0].dtype == torch.bool else 0
        if operator is aten._to_copy.default and target and target.type == "cpu":
            ones = self._on_host(aten.ones.default, (args[0].shape,), {"dtype": kwargs.get("dtype", args[0].dtype)})
            self._pinned.add(ones.untyped_storage())
            return self._cross(operator, ones, args[0], kwargs.get("non_blocking"))
        if operator is aten._to_copy.default and not faked[0]:
            return self._upload(operator, args[0], kwargs)
        if operator is aten.copy_.default and not all(faked):
            args[1].expand(args[0].shape)
            return self._cross(operator, *args[:2], args[2:] and args[2])
        # Fake tensors let some through, such as the indices of `x[indices]`, for which CUDA would wait.
        for each, fake in zip(tensors, faked, strict=True):
            assert each.device == GPU if fake else not each.dim(), f"{operator} takes a tensor on {each.device}"
        return self._on_device(operator, args, kwargs)

    def _on_device(self, operator, args, kwargs):
        result = operator(*args, **kwargs)
        made, reads, writes = _effects(operator, args, kwargs, result)
        for each in made:
            self._allocate(operator, each)
        if writes:
            accesses = [self.order.access(each, False) for each in reads if isinstance(each, FakeTensor)]
            accesses += [self.order.access(each, True) for each in writes]
            if operator.overloadpacket in _BY_INDEX:
                whole = self.order.access(args[0], operator._schema.is_mutable)
                accesses = [each for each in accesses if each != whole] + self._picked(operator, whole, args)
            self._run(operator, accesses)
        return result

    def _picked(self, operator, whole, args):
        if operator.overloadpacket in _BY_ROWS:
            tensor, axis, index = args[:3]
            values = self._indices.get(self.order.memory(index))
            if values is not None and len(values) == index.numel():
                regions = [whole.region.row(axis % tensor.dim(), row) for row in values]
                return [whole._replace(region=region, reach=Reach.ROW) for region in regions]
        return [whole._replace(reach=Reach.SOME)]

    def _on_host(self, operator, args, kwargs):
        if operator is aten.is_pinned.default:
            return self._is_pinned(args[0])
        pinning = kwargs.pop("pin_memory", False) or operator is aten._pin_memory.default
        with unset_fake_temporarily():
            result = args[0].clone() if operator is aten._pin_memory.default else operator(*args, **kwargs)
        if operator.namespace == "aten":
            _, reads, writes = _effects(operator, args, kwargs, result)
            for tensors, writing in ((reads, False), (writes, True)):
                for each in tensors:
                    self.order.use_on_host(operator, each, writing)
        if pinning:
            self._pinned.add(result.untyped_storage())
        return result

    def _upload(self, operator, host, kwargs):
        self._allocate(operator, result := operator(host, **kwargs))
        self._cross(operator, result, host, kwargs.get("non_blocking"))
        if host.dim() == 1 and host.dtype in (torch.int32, torch.int64):
            with unset_fake_temporarily():
                self._indices[self.order.memory(result)] = host.tolist()
        return result

    def _cross(self, operator, target, source, non_blocking):
        assert not self.streams.current.capturing, f"a graph would capture {operator} with the host"
        uploading = isinstance(target, FakeTensor)
        host = source if uploading else target
        pinned = self._is_pinned(host) and host.is_contiguous()  # torch passes a strided one through pageable memory
        if uploading and non_blocking and not pinned:  # CUDA reads it at once, and may or may not wait for the stream
            self.order.use_on_host(operator, host, writes=False)
            self.touch(operator, writes=[target])
            self.waits.append(str(operator))
        elif non_blocking and pinned:
            self.order.hold(self.touch(operator, [source], [target]), host, is_source=uploading)
        else:
            self.touch(operator, [source], [target])
            self.streams.wait(operator, self.streams.current.clock)
        return target

    def _is_pinned(self, host):
        ranges = [(storage.data_ptr(), storage.nbytes()) for storage in self._pinned] + list(self.registered.items())
        inside = any(0 <= host.data_ptr() - start < size for start, size in ranges)
        return inside or host.untyped_storage() in self._pinned

    def _allocate(self, operator, tensor):
        stream = self.streams.current
        self.order.allocate(located(operator), stream, tensor, stream.capturing)

    def _run(self, name, accesses):
        for access in accesses:
            if access.writes:
                self._indices.pop(access.memory, None)
        return self.streams.run(located(name), accesses)

    def _check_collective(self, operator, args, tensors):
        group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
        self.collectives.add((operator.overloadpacket.__name__.strip("_"), group.group_name))
        for each in tensors:
            assert each.device == GPU, f"{operator} takes a tensor on {each.device}"
            assert each.is_contiguous(), f"{operator} takes a strided tensor"
            assert each.dtype in NCCL_DTYPES, f"NCCL has no {each.dtype}"

    def _launcher(self, kernel, grid):
        def launch(*args, **kwargs):
            name = kernel.fn.__name__
            self.launches[operator_of(kernel.fn.__code__.co_filename)] += 1
            assert self.current == GPU, f"{name} is launched on {self.current}"
            for each in _tensors((args, kwargs)):
                assert each.device == GPU, f"{name} takes a tensor on {each.device}"
            arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            written = [arguments.get(each) for each in written_parameters(kernel.fn)]
            self.touch(name, _tensors(arguments), _tensors(written), Reach.SOME)

        return launch

    def _tensor_methods(self):
        """Those that reach no operator."""

        def reading(name):
            def method(tensor, *args, **kwargs):
                self.order.use_on_host(name, tensor, writes=False)
                return real(tensor, *args, **kwargs)

            real = getattr(torch.Tensor, name)
            return method

        return {
            "tolist": reading("tolist"),
            "numpy": reading("numpy"),
            "record_stream": lambda tensor, stream: self.order.memory(tensor).recorded.add(stream),
        }

    @contextmanager
    def _on_gpu(self, device):
        before, self.current = self.current, device
        try:
            yield
        finally:
            self.current = before

    def _cuda_functions(self):
        def asks(answer=None):
            def function(device=None):
                self.streams.check_device(device)
                return answer

            return function

        def register(address, size, flags):
            self.registered[address] = size
            return 0

        def read_memory(device):
            self.measured_collectives = set(self.collectives)
            return asks((MEMORY_BYTES // 2, MEMORY_BYTES))(device)

        streams = self.streams
        return {
            "set_device": lambda device: setattr(self, "current", device),
            "current_device": lambda: self.current.index,
            "device": self._on_gpu,
            "synchronize": streams.synchronize,
            "empty_cache": lambda: None,
            "mem_get_info": read_memory,
            "memory_reserved": asks(0),
            "max_memory_reserved": asks(0),
            "reset_peak_memory_stats": asks(),
            "get_device_name": asks("a fake GPU"),
            "get_device_capability": asks(CAPABILITY),
            "get_device_properties": asks(SimpleNamespace(multi_processor_count=MULTIPROCESSORS)),
            "cudart": lambda: SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=self.registered.pop),
            "current_stream": lambda device=None: asks(streams.current)(device),
            "default_stream": asks(streams.default),
            "set_stream": streams.set_stream,
            "stream": streams.on_stream,
            "graph_pool_handle": Pool,
            "graph": streams.capture,
            "is_current_stream_capturing": lambda: bool(streams.current.capturing),
        }


class _HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def _tensors(values):
    """This runs several times for each operator, and `tree_leaves` is slower."""
    if isinstance(values, dict | list | tuple):
        return [each for value in (values.values() if isinstance(values, dict) else values) for each in _tensors(value)]
    return [values] if isinstance(values, torch.Tensor) else []


def _effects(operator, args, kwargs, result):
    """The tensors that an operator has made, read and written. A view does none of this."""
    given = _tensors((args, kwargs))
    storages = {each.untyped_storage() for each in given}
    made = [each for each in _tensors(result) if each.untyped_storage() not in storages]
    if operator.overloadpacket in _UNFILLED or torch.Tag.inplace_view in operator.tags:
        return made, [], []
    changed = []
    if (schema := operator._schema).is_mutable:
        values = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        changed = _tensors([values.get(each.name) for each in schema.arguments if each.is_write])
    is_view = _tensors(result) and not (made or changed)
    return (
        made,
        [] if is_view else [each for each in given if not any(each is other for other in changed)],
        made + changed,
    )


def _with_signature_of(real, fake):
    signature = inspect.signature(real)

    def function(*args, **kwargs):
        signature.bind(*args, **kwargs)
        return fake(*args, **kwargs)

    return function


@contextmanager
def _device_guard():
    """Indexing and copies switch devices, and a CPU build has no switch for CUDA. That of `meta` does nothing."""
    library = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    cuda, meta = 1, 14  # of c10::DeviceType
    guards = (ctypes.c_void_p * (1 + meta)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    usual, guards[cuda] = guards[cuda], guards[meta]
    try:
        yield
    finally:
        guards[cuda] = usual


def _in_new_threads(*modes):
    """Torch's modes belong to the thread that enters them."""
    start = threading.Thread.start

    def start_in_modes(thread):
        run = thread.run

        def run_in_modes():
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                run()

        thread.run = run_in_modes
        start(thread)

    return patch.object(threading.Thread, "start", start_in_modes)


@contextmanager
def fake_gpu():
    from triton.runtime.jit import KernelInterface  # late: the first import fixes whether Triton interprets

    gpu, driver = FakeGpu(), Mock()
    driver.active.utils.get_device_properties = {GPU.index: {"max_shared_mem": SHARED_BYTES}}.get
    functions = {name: _with_signature_of(getattr(torch.cuda, name), f) for name, f in gpu._cuda_functions().items()}
    with (
        patch.multiple(torch.cuda, **functions, **gpu.streams.classes),
        patch.multiple(torch.Tensor, **gpu._tensor_methods()),
        patch.object(torch, "Generator", _HostGenerator),
        patch("triton.runtime.driver", driver),
        patch.object(KernelInterface, "__getitem__", lambda kernel, grid: gpu._launcher(kernel, grid)),
        _device_guard(),
        _FAKES,
        gpu,
        _in_new_threads(_FAKES, gpu),
    ):
        yield gpu
    gpu.order.learn(gpu.streams.everything())
    if gpu.order.races:
        raise gpu.order.races[0]


@contextmanager
def fake_mesh(layout, rank):
    """On the host, the other ranks say whatever this one does."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.world_size)
    try:
        yield state_in_fake_world(layout, rank, GPU)
    finally:
        dist.destroy_process_group()
