"""Each rank runs in a Ray actor, which imports torch only once its environment is complete."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import ray

from kimi_launch.orchestrator.cluster.placement import ActorLocation, LocalPlacement
from kimi_launch.orchestrator.cluster.slurm_allocation import node_name
from kimi_launch.orchestrator.cluster.transport import EngineAddress, ZmqEngineChannel
from kimi_launch.orchestrator.config.node_requirements import NodeRequirements
from kimi_launch.orchestrator.node import rank_env
from kimi_launch.orchestrator.node.activity import Activity, Signs
from kimi_launch.orchestrator.node.fingerprints import Fingerprints, take_fingerprints
from kimi_launch.orchestrator.node.kernel_cache.flashinfer_cache import record_checksums
from kimi_launch.orchestrator.node.kernel_cache.opening import KernelCache
from kimi_launch.orchestrator.node.needs.survey import NodeSurvey, survey_node
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.orchestrator.utils import processes
from kimi_launch.workers.holder.server import HolderClient
from kimi_launch.workers.kv_cache.host_index import HostIndex
from kimi_launch.workers.kv_connector.addresses import KVServerInfo
from kimi_launch.workers.scheduler.grammar import MatcherFactory
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.status import ProfileStatus, RankStatus, TrialTransfer

if TYPE_CHECKING:
    from kimi_launch.workers.worker import Worker

logger = logging.getLogger(__name__)

# The methods of these groups may be called while the rank serves. The others share a thread, and so run in order.
CONCURRENCY_GROUPS = {"status": 1, "kv": 1}


class RankActor:
    """This Ray actor wraps one rank's `Worker`. The controller's `EngineGroup` calls it through each phase."""

    _worker: Worker
    _matchers: MatcherFactory | None = None
    _flashinfer_folder: Path | None = None  # set only on the rank that looks after it for the node

    def __init__(self, settings: EngineSettings, index: int, log: Path, name: str) -> None:
        """`index` is its rank within its instance."""
        self._settings = settings
        self._index = index
        self._name = name
        self._address: str = ray.util.get_node_ip_address()
        self._activity = Activity()
        logging.getLogger("kimi_launch").addHandler(self._activity)
        _copy_output_to(log)
        processes.let_session_trace()
        logger.info("%r is process %d", self, os.getpid())

    def __repr__(self) -> str:
        """Returns the name that Ray's dashboard shows."""
        parallel_config = self._settings.parallel_config
        role = "leader" if parallel_config.is_leader(self._index) else "follower"
        if parallel_config.pp_size > 1:
            role = f"stage {parallel_config.coordinates(self._index).pp_rank}, {role}"
        return f"{self._name} ({role}) on {self._address}"

    def locate(self) -> ActorLocation:
        gpus = ray.get_gpu_ids()
        node_id, started_at = ray.get_runtime_context().get_node_id(), psutil.Process().create_time()
        return ActorLocation(self._address, os.getpid(), str(gpus[0]) if gpus else None, node_id, started_at)

    def survey_node(self, requirements: NodeRequirements) -> NodeSurvey:
        """Checks the node; one rank of each node is asked. Ray has started this process with `cluster.env`."""
        with _logged("checking the node"):
            return survey_node(f"{node_name()} ({self._address})", requirements, Path(tempfile.gettempdir()))

    def build(
        self,
        local_placement: LocalPlacement,
        cluster_env: Mapping[str, str],
        cache: KernelCache,
        holder: HolderClient | None,
    ) -> None:
        with _logged("starting"):
            os.environ.update(rank_env.rank_environment(local_placement, self._address, os.environ, cluster_env))
            os.environ.update(cache.environment)
            logger.info("the kernel cache is %s", cache.folder)
            self._flashinfer_folder = cache.flashinfer_folder if local_placement.local_rank == 0 else None
            if local_placement.gpus:
                rank_env.allow_locked_memory()
                cores = rank_env.bind_near(local_placement)
                logger.info("cores near the GPU: %s", sorted(cores) or "too few are known, so the rank is not bound")
            with rank_env.importing_for_good():
                import torch

                from kimi_launch.workers.worker import Worker

            device = torch.device("cuda", local_placement.local_rank) if local_placement.gpus else torch.device("cpu")
            logger.info("device %s, %d threads", device, torch.get_num_threads())
            self._worker = Worker(self._settings, self._index, device, cache.folder, holder)

    def check_files(self, paths: list[Path]) -> Fingerprints:
        with _logged("checking the weights' files"):
            return take_fingerprints(paths)

    def open_rendezvous(self) -> int:
        return self._worker.open_rendezvous(self._address)

    def connect(self, address: str, port: int) -> None:
        with _logged("connecting"):
            self._worker.connect(address, port)

    def try_bandwidth(self) -> float:
        with _logged("trying an all-reduce"):
            return self._worker.try_bandwidth()

    def learn_vocabulary(self, vocabulary: Vocabulary, end_ids: frozenset[int]) -> None:
        """Gives a leader the server's own vocabulary, since the server writes the grammars that it must follow."""
        from kimi_launch.orchestrator.chat.grammars.engine import Grammars
        from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer

        self._matchers = Grammars(vocabulary, Tokenizer(vocabulary), self._settings.model.vocab_size, end_ids).matcher

    def load(self) -> None:
        with _logged("loading"):
            self._worker.load()

    def allocate(self) -> None:
        with _logged("allocating"):
            self._worker.allocate()
            if self._flashinfer_folder:
                record_checksums(self._flashinfer_folder)

    def open_kv_server(self) -> KVServerInfo:
        with _logged("opening its cache to the decode side"):
            return self._worker.open_kv_server(self._address)

    @ray.method(concurrency_group="kv")
    def connect_kv_source(self, instance: int, start: int, servers: list[KVServerInfo]) -> TrialTransfer:
        with _logged(f"trying a transfer from instance {instance}"):
            return self._worker.connect_kv_source(instance, start, servers)

    @ray.method(concurrency_group="status")
    def take_host_index(self) -> HostIndex | None:
        return self._worker.take_host_index()

    @ray.method(concurrency_group="status")
    def start_profile(self, num_steps: int, path: Path) -> ProfileStatus:
        return self._worker.start_profile(num_steps, path)

    @ray.method(concurrency_group="status", enable_task_events=False)
    def poll_profile(self, stop: bool) -> ProfileStatus:
        return self._worker.poll_profile(stop=stop)

    def serve(self, engine_address: EngineAddress | None, host_index: HostIndex | None) -> None:
        with _logged("serving"):
            if engine_address is None:
                self._worker.serve(None)
            else:
                with closing(ZmqEngineChannel(engine_address)) as channel:
                    self._worker.serve(channel, self._matchers, host_index)

    # This is polled, and Ray's GCS would keep about 3 KiB for each call.
    @ray.method(concurrency_group="status", enable_task_events=False)
    def status(self) -> tuple[RankStatus | None, Signs]:
        """There is no status until `build` is done."""
        status = self._worker.status() if hasattr(self, "_worker") else None
        return status, self._activity.signs()

    @ray.method(concurrency_group="status")
    def stacks(self) -> str:
        names, frames = {thread.ident: thread.name for thread in threading.enumerate()}, sys._current_frames()
        del frames[threading.get_ident()]
        return "\n".join(
            f"Thread {names.get(i, i)}\n{''.join(traceback.format_stack(top))}" for i, top in frames.items()
        )


def _copy_output_to(log: Path) -> None:
    """Sends all output, NCCL's included, to `log` as well as to both tabs of Ray's dashboard.

    Being another process, `tee` also gets the last output of a crash. It carries on without the file
    on a node that cannot see the run folder.
    """
    tee = subprocess.Popen(["tee", "-a", str(log), "/dev/stderr"], stdin=subprocess.PIPE)
    assert tee.stdin is not None
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
        os.dup2(tee.stdin.fileno(), stream.fileno())
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")


@contextmanager
def _logged(phase: str) -> Iterator[None]:
    logger.info(phase)
    try:
        yield
    except Exception:
        logger.exception("failed while %s", phase)
        raise
