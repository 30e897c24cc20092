"""Four real ranks load at once, as one node and as two."""

import errno
import gc
import mmap
import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from kimi_launch.workers.distributed.parallel_state import connect, open_rendezvous
from kimi_launch.workers.model.loader import load_checkpoint, loader, node, plan
from kimi_launch.workers.model.loader.random_weights import fill_randomly, write_random_checkpoint
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.configs import golden_config, layer_pattern
from tests.support.workers.engines import settings_for
from tests.support.workers.ranks import DEADLINE_S

pytestmark = pytest.mark.slow

CPU, RANKS = torch.device("cpu"), 4
TEP4, DEP4, SPLIT_EXPERTS = ParallelConfig(4, 4), ParallelConfig(4, 4, dp_size=4), ParallelConfig(4, 2)

_joined = {}  # in a rank's process


def join(rank, port):
    torch.set_num_threads(1)
    _joined["parallel_state"] = connect(TEP4, rank, CPU, "127.0.0.1", port)


def load(settings, ranks_per_node, fault):
    """Returns the spans that this rank read, or the error that it raised."""
    parallel_state, spans, real_preadv, real_open = _joined["parallel_state"], [], os.preadv, os.open

    def preadv(descriptor, buffers, offset):
        if isinstance(fault, Exception) and parallel_state.rank == 1 and len(spans) >= 3:
            raise fault
        count = real_preadv(descriptor, buffers, offset)
        spans.append((offset, offset + count))
        return count

    def open_file(path, *arguments, **options):
        if fault == "no sharing" and parallel_state.rank == 1:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *arguments, **options)

    weights, expected = (Weights.allocate(settings, parallel_state.rank, CPU) for _ in range(2))
    with (
        patch.multiple(os, preadv=preadv, open=open_file),
        patch.object(loader, "load_block_bytes", lambda _: 2 * mmap.PAGESIZE),
        patch.object(plan, "MAX_GAP_BYTES", mmap.PAGESIZE),
        patch.object(node, "_machine_id", lambda: parallel_state.rank // ranks_per_node),
    ):
        try:
            load_checkpoint(
                weights, settings.checkpoint, len(settings.model.layer_types), lambda _: None, parallel_state
            )
        except (LaunchError, MemoryError) as error:
            return repr(error)
    fill_randomly(expected, lambda _: None)
    assert all(
        torch.equal(t.view(torch.uint8), expected[name].view(torch.uint8)) for name, t in weights.tensors.items()
    )
    return spans


def holds_staging_memory():
    gc.collect()
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return "kimi-launch-staging" in Path("/proc/self/maps").read_text() + " ".join(links)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    linear = golden_config("mini-k3")["text_config"]["linear_attn_config"]
    write_random_checkpoint(
        golden_config("mini-k3", **layer_pattern("km", **linear)), folder := tmp_path_factory.mktemp("model")
    )
    return folder


@pytest.fixture(scope="module")
def on_all_ranks():
    store, context = open_rendezvous("127.0.0.1"), multiprocessing.get_context("forkserver")
    pools = [ProcessPoolExecutor(1, context, join, (rank, store.port)) for rank in range(RANKS)]
    processes = [pool.submit(os.getpid) for pool in pools]

    def run(function, *arguments):
        return [call.result(DEADLINE_S) for call in [pool.submit(function, *arguments) for pool in pools]]

    pids = [process.result(DEADLINE_S) for process in processes]
    yield run
    for child in multiprocessing.active_children():
        if child.pid in pids:
            child.kill()


def bytes_read(spans_of_ranks):
    """Asserts that no byte was read twice."""
    spans = sorted(span for spans in spans_of_ranks for span in spans)
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))
    return sum(end - start for start, end in spans)


@pytest.mark.parametrize(
    ("layout", "fp8_weights"), [(TEP4, False), (TEP4, True), (DEP4, False), (SPLIT_EXPERTS, False)]
)
def test_a_node_reads_each_byte_once_and_only_for_its_own_ranks(on_all_ranks, folder, layout, fp8_weights):
    settings = settings_for(folder, parallel_config=layout, fp8_weights=fp8_weights)
    one_node, two_nodes = on_all_ranks(load, settings, 4, None), on_all_ranks(load, settings, 2, None)
    assert all(one_node)
    assert max(bytes_read(two_nodes[:2]), bytes_read(two_nodes[2:])) < bytes_read(one_node)
    assert bytes_read(one_node) <= (folder / "model.safetensors").stat().st_size
    assert not any(on_all_ranks(holds_staging_memory))


def test_a_rank_that_cannot_share_memory_reads_for_itself(on_all_ranks, folder):
    spans = on_all_ranks(load, settings_for(folder, parallel_config=TEP4), 4, "no sharing")
    together = bytes_read([spans[0], *spans[2:]])
    assert together / 4 < bytes_read([spans[1]]) < together


def test_a_read_error_on_one_rank_is_raised_by_all_of_its_node(on_all_ranks, folder):
    outcomes = on_all_ranks(
        load, settings_for(folder, parallel_config=TEP4), 2, OSError(errno.ESTALE, "Stale file handle")
    )
    assert outcomes[0] == outcomes[1]
    assert f"node {socket.gethostname()}, shard {folder}/model.safetensors cannot be read: Stale file" in outcomes[0]
    assert bytes_read(outcomes[2:])


def test_any_other_failure_reaches_the_peers_too(on_all_ranks, folder):
    outcomes = on_all_ranks(load, settings_for(folder, parallel_config=TEP4), 4, MemoryError("planted"))
    assert outcomes[1] == "MemoryError('planted')"
    assert all("raised MemoryError('planted')" in outcomes[rank] for rank in (0, 2, 3))
