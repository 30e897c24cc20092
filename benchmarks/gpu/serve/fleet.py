"""These checks try a fleet's use of the GPU: weights that outlive their rank, and a cache that moves between ranks."""

import os
import select
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.queues import Queue

import torch

from benchmarks.gpu.serve.golden import MODEL, golden_settings, judge, requests_for
from benchmarks.gpu.serve.processes import Finding
from benchmarks.gpu.serve.ranks import LOOPBACK, ScriptedChannel, serve, start
from kimi_launch.workers.holder.server import Holder, HolderClient
from kimi_launch.workers.messages import EngineCoreOutputs, KVSource, KVTransferParams
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.worker import Worker
from tests.support.golden import text_cases

CASES = ("len17", "len200", "len700")


def load_and_exit(device: torch.device, to_loader: "Queue[HolderClient]", to_heir: "Queue[int]") -> Iterator[Finding]:
    """This is the rank whose weights the other one takes over."""
    to_heir.put(os.getpid())
    settings = replace(golden_settings(ParallelConfig(1, 1), device), self_check=False)
    Worker(settings, 0, device, holder=to_loader.get()).load()
    yield Finding("a first rank loaded the weights")


def check_restart(device: torch.device, to_loader: "Queue[HolderClient]", to_heir: "Queue[int]") -> Iterator[Finding]:
    """Holds the weights until the rank that loaded them has gone, and then serves with them."""
    holder, first_rank = Holder(), os.pidfd_open(to_heir.get())
    to_loader.put(holder.client)
    select.select([first_rank], [], [])
    settings = replace(golden_settings(ParallelConfig(1, 1), device), host_cache_size=2**24)
    rank, cases = Worker(settings, 0, device, holder=holder.client), [text_cases(MODEL)[name] for name in CASES]
    channel = yield from serve(rank, [requests_for(cases)])
    if not (status := rank.status()).mapped_weights:
        yield Finding(f"the second rank did not map the weights: {status.holder_fault}", "failed")
    yield from judge(cases, channel)


def check_handover(device: torch.device) -> Iterator[Finding]:
    """A prefill rank and a decode rank take turns in this process, which relays the offers as a controller would."""
    settings, cases = golden_settings(ParallelConfig(1, 1), device), [text_cases(MODEL)[name] for name in CASES]
    prefill, decode = (Worker(replace(settings, role=role), 0, device) for role in ("prefill", "decode"))
    yield from start(prefill)
    yield from start(decode)
    trial = decode.connect_kv_source(0, 0, [prefill.open_kv_server(LOOPBACK)])
    yield Finding(f"a trial transfer ran at {trial.bytes_per_s / 1e9:.2f} GB/s, over {trial.transport}")
    exporter, importer, channel = prefill.engine(), decode.engine(), ScriptedChannel([])
    for request in requests_for(cases):
        for engine, source in ((exporter, None), (importer, KVSource(0, 0, 0))):
            params = KVTransferParams(len(request.prompt) - 1, source)
            engine.scheduler.add_request(replace(request, kv_transfer_params=params))
    while importer.scheduler.has_requests:
        exporter.step()
        for offer in exporter.scheduler.kv_connector.take_news()[0]:
            importer.scheduler.kv_connector.note_offer(offer)
        channel.send(EngineCoreOutputs(importer.step(), importer.scheduler.stats))
    if channel.load.imported_tokens != sum(len(case["prompt"]) - 1 for case in cases):
        yield Finding(f"only {channel.load.imported_tokens} tokens were handed over", "failed")
    yield from judge(cases, channel)
