"""A worker is one rank's process. It connects to its peers, loads its weights, allocates its caches and serves."""

import mmap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kimi_launch.workers.distributed import parallel_state
from kimi_launch.workers.distributed.flashinfer.choice import CollectiveFault, choose_collectives
from kimi_launch.workers.engine.core import EngineCore
from kimi_launch.workers.engine.pipeline import PipelinedEngineCore, PipelineRunner, StageReporter
from kimi_launch.workers.engine.sync import PlanBroadcaster, follow, step_sync_for
from kimi_launch.workers.holder.memory import HeldMemory
from kimi_launch.workers.holder.server import HOST_TIER, HolderClient
from kimi_launch.workers.kv_cache.host_index import HostIndex
from kimi_launch.workers.kv_connector.addresses import KVServerInfo
from kimi_launch.workers.kv_connector.server import KVServer
from kimi_launch.workers.messages import EngineChannel
from kimi_launch.workers.model.build import build_models
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.dspark import DSpark
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.model.loader import load_checkpoint
from kimi_launch.workers.model.loader.held_weights import HeldWeights
from kimi_launch.workers.model.loader.random_weights import fill_randomly
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.runner.cuda_graphs import GraphError
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.model_runner import ModelRunner
from kimi_launch.workers.runner.pending_step import PendingStep
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.runner.step_profiler import StepProfiler
from kimi_launch.workers.scheduler.grammar import MatcherFactory
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.status import GpuReading, ProfileStatus, RankStatus, TrialTransfer
from kimi_launch.workers.startup.fallbacks import ALL_REDUCE, GRAPHS, Fallbacks
from kimi_launch.workers.startup.kernel_choice import KernelSelector
from kimi_launch.workers.startup.profiling import size_pools
from kimi_launch.workers.startup.warm_up import warm_up

_FREEZE_TIMEOUT_S = 1.0


class Worker:
    """The worker owns one rank's device, model and runner.

    Call its stages in order, on all ranks at once. Each call may come from a different thread.
    """

    model: KimiModel  # after `load`
    _fallbacks: Fallbacks  # after `load`
    kv_tensors: KVCacheTensors  # after `allocate`
    _profiler: StepProfiler  # after `start_profile`

    def __init__(
        self,
        settings: EngineSettings,
        index: int,
        device: torch.device,
        cache_dir: Path | None = None,
        holder: HolderClient | None = None,
    ) -> None:
        """`cache_dir` is this node's kernel cache, which keeps a passed self-check and the kernels' times."""
        self.settings = settings.for_rank(index)
        self.device = device
        self._cache_dir = cache_dir
        self.parallel_state = parallel_state.ParallelState(settings.parallel_config, index, device)
        self._beside_torch_bytes = 0  # of the GPU: its context, NCCL and other processes
        self._collective_faults: list[CollectiveFault] = []
        self._held = HeldMemory(holder)
        self._has_holder = holder is not None
        self._dspark: DSpark | None = None
        self._engine: EngineCore[Any] | None = None  # on a leader that serves
        self._runner: ModelRunner | None = None
        self._pipeline: PipelineRunner[PendingStep] | None = None  # on a leader with later stages
        self._status = RankStatus(kernels=settings.kernels.backends())

    def status(self) -> RankStatus:
        """Returns the rank's status. Any thread may call this at any time."""
        collectives, waiting = self.parallel_state.progress()
        awaited_stage = self._pipeline.awaited_stage if self._pipeline else None
        status = replace(
            self._status,
            collectives=collectives,
            waiting=waiting or awaited_stage is not None,
            awaited_stage=awaited_stage,
            memory_bytes=self._memory_bytes(),
            holder_fault=self._held.fault,
        )
        if (runner := self._runner) is None or status.phase == "stopped":
            return status
        return replace(status, phase=runner.phase, steps=runner.steps, images_encoded=runner.images_encoded)

    def open_rendezvous(self, address: str) -> int:
        """Starts the store at which the ranks meet, and returns its port. Only rank 0 calls this."""
        self._store = parallel_state.open_rendezvous(address)
        return self._store.port

    def connect(self, address: str, port: int) -> None:
        self._select_device()
        self._status = replace(self._status, phase="connecting")
        settings, rank = self.settings, self.parallel_state.rank
        self.parallel_state = parallel_state.connect(
            settings.parallel_config, rank, self.device, address, port, settings.symmetric_all_reduce
        )
        self._collective_faults = choose_collectives(settings, self.parallel_state)
        if settings.moe_split_projections is None:  # Dummy ranks have no peers, and must take the same kernels.
            symmetric = self.parallel_state.attn_tp_group.symmetric is not None
            self.settings = replace(settings, moe_split_projections=symmetric)
        contents = self._held.contents.items()
        self._status = replace(
            self._status,
            gpu=self._read_gpu(counting_free=sum(held.nbytes for name, held in contents if name != HOST_TIER)),
            all_reduce=self.parallel_state.attn_tp_group.all_reduce_backend,
            moe_dispatch=self.parallel_state.tp_group.dispatch_backend,
        )

    def try_bandwidth(self) -> float:
        self._select_device()
        return parallel_state.try_bandwidth(self.parallel_state)

    def load(self) -> None:
        self._select_device()
        self._status = replace(self._status, phase="checking")
        ctx = self._choose_kernels()
        self._status = replace(self._status, phase="loading")
        held = HeldWeights(self._held, self.device, self._arrangement(ctx)) if self._has_holder else None
        self.model, _, self._dspark = build_models(ctx, self._fill, held)
        if held:
            held.hand_over()
            self._status = replace(self._status, mapped_weights=held.all_mapped)
        self._status = replace(self._status, gpu=self._read_gpu())

    def allocate(self) -> None:
        self._select_device()
        self._status = replace(self._status, phase="profiling")
        settings, device = self.settings, self.device
        sampler = Sampler(self.model.ctx)
        self.kv_tensors = KVCacheTensors(settings, size_pools(self.model, sampler), device)
        tokens = self.kv_tensors.sizes.pages * settings.tokens_per_block * settings.parallel_config.dcp_size
        self._status = replace(self._status, cache_tokens=tokens, cache_bytes=self.kv_tensors.nbytes)
        runner = ModelRunner(self.model, self.kv_tensors, sampler, self._dspark, self._held_host_tier())
        self._status = replace(self._status, phase="warming up")
        try:
            warm_up(runner)
        except GraphError as error:
            self._fallbacks.take(GRAPHS, "graphs", "eager steps", str(error), way_out="cuda_graph_config=null")
        captured = [graph for graph in runner.graphs() if graph.captured]
        self._status = replace(self._status, graphs=len(captured), kernel_fallbacks=tuple(self._fallbacks.taken))
        self._runner = runner

    @property
    def runner(self) -> ModelRunner:
        assert self._runner is not None, "allocate() comes first"
        return self._runner

    def open_kv_server(self, address: str) -> KVServerInfo:
        """Opens a prefill rank's cache to the decode ranks."""
        self._select_device()
        self._kv_server = KVServer(self.settings, self.kv_tensors.sizes, self.kv_tensors.flat_views(), address)
        return self._kv_server.info

    def connect_kv_source(self, instance: int, start: int, servers: Sequence[KVServerInfo]) -> TrialTransfer:
        """Lets a decode rank load from that start of a prefill instance. It may be serving meanwhile."""
        loader = self.runner.offload_worker.loader
        assert loader is not None, "only a decode rank has a loader"
        return loader.connect(instance, start, servers)

    def take_host_index(self) -> HostIndex | None:
        """Returns a leader's index of the host tier, unless it cannot be trusted. The rank takes no further step."""
        if self._engine is None or not self._engine.freeze(_FREEZE_TIMEOUT_S):
            return None
        return self._engine.scheduler.kv_cache_manager.block_pool.host_index()

    def start_profile(self, num_steps: int, path: Path) -> ProfileStatus:
        """Has the runner record its next steps, and save their trace. The rank may be serving meanwhile."""
        if self.runner.profiler:
            return ProfileStatus(ended=True, failure="its profile before this one has not ended")
        self._profiler = self.runner.profiler = StepProfiler(num_steps, path, self.device)
        return self._profiler.status()

    def poll_profile(self, *, stop: bool) -> ProfileStatus:
        if stop:
            self._profiler.stop_soon()
        return self._profiler.status()

    def engine(self, matchers: MatcherFactory | None = None) -> EngineCore[Any]:
        """Returns an engine core, with a new scheduler. Only a leader has one."""
        state, scheduler = self.parallel_state, Scheduler(self.settings, self.kv_tensors.sizes, matchers)
        plans = PlanBroadcaster(state.attn_tp_cpu_group, state.pp_group)
        step_sync = step_sync_for(state.parallel_config, plans.publish, state.dp_cpu_group)
        if state.pp_group.size == 1:
            return EngineCore(scheduler, self.runner, step_sync)
        self._pipeline = PipelineRunner(self.runner, state.pp_group)
        return PipelinedEngineCore(scheduler, self._pipeline, step_sync)

    def serve(
        self, channel: EngineChannel | None, matchers: MatcherFactory | None = None, host_index: HostIndex | None = None
    ) -> None:
        """Runs until a stop command. A leader has a channel, and its replica's other ranks follow its steps.

        It may be given the `host_index` of the leader before it, if all its ranks have mapped their host tiers.
        """
        self._select_device()
        if channel is None:
            self._follow()
        else:
            engine = self.engine(matchers)
            if host_index:
                engine.scheduler.kv_cache_manager.block_pool.adopt_host_index(host_index)
            self._engine = engine
            engine.serve(channel)
        self._status = replace(self.status(), phase="stopped")
        self.runner.close()
        parallel_state.disconnect()

    def _follow(self) -> None:
        state = self.parallel_state
        plans = PlanBroadcaster(state.attn_tp_cpu_group, state.pp_group)
        if state.attn_tp_cpu_group.rank:
            follow(plans, self.runner)
        else:  # It is its replica's first rank in a later stage.
            reporter = StageReporter(state.pp_group, PendingStep.read, self._select_device)
            follow(plans, self.runner, reporter)
            reporter.close()

    def _choose_kernels(self) -> ModelContext:
        self._fallbacks = Fallbacks(self.settings, self.parallel_state)
        if fault := self.parallel_state.symmetric_fault:
            library = self.parallel_state.attn_tp_group.all_reduce_backend
            self._fallbacks.take(ALL_REDUCE, "symmetric-memory", library, fault, way_out="kernels.all_reduce=nccl")
        for collective_fault in self._collective_faults:
            self._fallbacks.take(*collective_fault)
        selector = KernelSelector(self.settings, self.parallel_state, self._fallbacks, self._cache_dir)
        ctx = selector.select()
        self._status = replace(
            self._status,
            kernels=selector.backends,
            kernel_choices=selector.choices,
            kernel_fallbacks=tuple(self._fallbacks.taken),
            self_check=selector.self_check,
        )
        return ctx

    def _fill(self, weights: Weights, checkpoint: Path | None) -> None:
        self._status = replace(self._status, weights_bytes=self._status.weights_bytes + weights.nbytes)
        if weights.arranged:
            self._note_loaded(weights.nbytes)
            weights = replace(weights, specs={}, tensors={})  # It still joins the other ranks' load, with no needs.
        if checkpoint is None:
            fill_randomly(weights, self._note_loaded)
        elif any(*self.parallel_state.cpu_group.gather_numbers(len(weights.tensors))):
            load_checkpoint(
                weights, checkpoint, len(self.settings.model.layer_types), self._note_loaded, self.parallel_state
            )

    def _arrangement(self, ctx: ModelContext) -> object:
        """Returns all that must be the same for held weights to be of use: their GPU, and their kernels' layouts."""
        if self.device.type == "cuda":
            return str(torch.cuda.get_device_properties(self.device).uuid), ctx.settings.kernels.experts_layout
        return type(ctx.kernels).__name__, ctx.settings.kernels.backends()["experts"]

    def _held_host_tier(self) -> torch.Tensor | None:
        cpu, size = torch.device("cpu"), self.settings.host_cache_size
        if memory := self._held.map(HOST_TIER, cpu):
            self._status = replace(self._status, mapped_host_tier=True)
        elif memory := self._held.create(HOST_TIER, size, cpu):
            self._held.keep(HOST_TIER, memory)
        return memory.bytes_at(0, size) if memory else None

    def _select_device(self) -> None:
        """The current GPU, on which Triton launches, is a setting of each thread."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def _read_gpu(self, counting_free: int = 0) -> GpuReading | None:
        device = self.device
        if device.type != "cuda":
            return None
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        self._beside_torch_bytes = total - free - torch.cuda.memory_reserved(device)
        name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        return GpuReading(name, capability, total, free + counting_free)

    def _memory_bytes(self) -> int:
        """Returns the memory in use without a call to the driver, which may be what hangs."""
        if self.device.type != "cuda":
            return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        return self._beside_torch_bytes + torch.cuda.memory_reserved(self.device) if self._status.gpu else 0

    def _note_loaded(self, nbytes: int) -> None:
        self._status = replace(self._status, loaded_bytes=self._status.loaded_bytes + nbytes)
