"""One seed's model, recipe and traffic, through preflight and onto real ranks."""

import random
from collections import Counter, namedtuple
from dataclasses import replace
from pprint import pformat

from kimi_launch import check
from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.spec.model_config import parse_config
from tests.matrix.fleet import running_fleet
from tests.matrix.judge import Judge
from tests.matrix.miniatures import random_config
from tests.matrix.recipes import random_disaggregation, random_recipe
from tests.matrix.traffic import Traffic
from tests.support.formats import in_random_format
from tests.support.reference import Reference
from tests.support.workers.ranks import running_ranks

TRITON_EVERY = 10  # its interpreter takes seconds a step, so those trials are few and short
FLEET_EVERY = 3  # these have a prefill side too
MOST_RANKS = 8  # of an instance

Served = namedtuple("Served", "settings layout requests outputs load")
Handed = namedtuple("Handed", "settings prefill decode fleet")  # with both sides' layouts
FEATURES = {
    "one rank": lambda trial: trial.layout.world_size == 1,
    "TEP": lambda trial: trial.layout.attn_tp_size == trial.layout.tp_size > 1,
    "DEP": lambda trial: trial.layout.dp_size == trial.layout.tp_size > 1,
    "DP x TP": lambda trial: 1 < trial.layout.dp_size < trial.layout.tp_size,
    "by token": lambda trial: trial.settings.is_sequence_parallel(min(trial.settings.max_num_tokens, 20)),
    "stages with replicas": lambda trial: trial.layout.pp_size > 1 and trial.layout.dp_size > 1,
    "stages with DCP": lambda trial: trial.layout.pp_size > 1 and trial.layout.dcp_size > 1,
    "stages with host hits": lambda trial: trial.layout.pp_size > 1 and trial.load.host_hit_tokens,
    "stages with drafts accepted": lambda trial: trial.layout.pp_size > 1 and trial.load.accepted_tokens,
    "a boundary at a block's edge": lambda trial: 0 in _places_in_blocks(trial.settings),
    "a boundary inside a block": lambda trial: any(_places_in_blocks(trial.settings)),
    "a stage with no MLA": lambda trial: _a_stage_lacks(trial.settings, "mla"),
    "a stage with no KDA": lambda trial: _a_stage_lacks(trial.settings, "kda"),
    "DCP": lambda trial: trial.layout.dcp_size > 1,
    "split experts": lambda trial: trial.layout.moe_tp_size > 1,
    "padding": lambda trial: trial.settings.cuda_graph_batch_sizes,
    "overlap": lambda trial: not trial.settings.disable_overlap_scheduler,
    "priorities": lambda trial: any(request.priority for request in trial.requests),
    "Triton": lambda trial: trial.settings.kernels.backend == "triton",
    "FP8 cache": lambda trial: trial.settings.fp8_cache,
    "FP8 weights": lambda trial: trial.settings.fp8_weights,
    "FP8 activations": lambda trial: trial.settings.fp8_activations,
    "split projections": lambda trial: trial.settings.splits_projections(1, symmetric=False),
    "prefill graphs' padding": lambda trial: trial.settings.cuda_graph_prefill_tokens,
    "sparse attention": lambda trial: trial.settings.model.dsa,
    "sparse attention under DCP": lambda trial: trial.settings.model.dsa and trial.layout.dcp_size > 1,
    "sparse attention with drafts accepted": lambda trial: trial.settings.model.dsa and trial.load.accepted_tokens,
    "NVFP4 experts": lambda trial: trial.settings.model.moe.expert_format.name == "nvfp4",
    "FP8 in the checkpoint": lambda trial: trial.settings.model.projection_formats,
    "images": lambda trial: any(request.images for request in trial.requests),
    "chunks": lambda trial: any(len(request.prompt) > trial.settings.max_num_tokens for request in trial.requests),
    "min_p": lambda trial: any(each.sampling.min_p and each.sampling.temperature for each in trial.requests),
    "min_tokens": lambda trial: any(each.min_tokens and each.stop_ids for each in trial.requests),
    "preemptions": lambda trial: trial.load.preemptions,
    "device hits": lambda trial: trial.load.device_hit_tokens,
    "hits inside an answer": lambda trial: trial.outputs[-1].cached_tokens > len(trial.requests[-2].prompt),
    "host hits": lambda trial: trial.load.host_hit_tokens,
    "SA's drafts accepted": lambda trial: trial.load.accepted_tokens and not trial.settings.drafter,
    "DSpark's drafts accepted": lambda trial: trial.load.accepted_tokens and trial.settings.drafter,
    "DSpark with overlap": lambda trial: (
        trial.load.accepted_tokens and trial.settings.drafter and not trial.settings.disable_overlap_scheduler
    ),
}
# These count only in a trial in which a handover succeeded.
FLEET_FEATURES = {
    "handovers over NIXL": lambda trial: trial.fleet.transport == "NIXL",
    "handovers over torch.distributed": lambda trial: trial.fleet.transport == "torch.distributed",
    "handovers between other stages": lambda trial: trial.prefill.pp_size != trial.decode.pp_size,
    "handovers that share out heads anew": lambda trial: trial.prefill.attn_tp_size != trial.decode.attn_tp_size,
    "handovers that share out pages anew": lambda trial: trial.prefill.dcp_size != trial.decode.dcp_size,
    "handovers with replicas": lambda trial: trial.prefill.dp_size > 1 or trial.decode.dp_size > 1,
    "handovers with DSpark": lambda trial: trial.settings.drafter,
    "handovers with sparse attention": lambda trial: trial.settings.model.dsa,
    "resuming inside an answer": lambda trial: trial.fleet.resumed_inside_answers,
    "resuming by a handover": lambda trial: trial.fleet.resumed_by_handovers,
}


def _places_in_blocks(settings):
    size = settings.model.attn_res_block_size
    return [each.stage.layers.start % size for each in settings.for_each_stage()[1:]] if size else []


def _a_stage_lacks(settings, kind):
    return any(kind not in each.stage.layer_types for each in settings.for_each_stage())


def run_trial(seed, scratch, backend="torch"):
    """Raises unless every answer is right. Returns a count of what it exercised. Some seeds use Triton instead."""
    chance, folder, triton = random.Random(seed), scratch / "model", seed % TRITON_EVERY == TRITON_EVERY - 1
    ranks = chance.choice([1, 2] if triton else [1, 1, 2, 2, 2, 3, 4, 4])
    config = random_config(chance, ranks, most_layers=2 if triton else 5)
    config = in_random_format(random.Random(-seed), config)
    write_random_checkpoint(config, folder)
    longest = chance.randint(20, 30) if triton else chance.randint(24, 110)
    most_stages = min(len(parse_config(config).layer_types), MOST_RANKS // ranks)
    stages = min(chance.choice([1, 1, 2, 2, 3]), most_stages)
    drawn = random_recipe(chance, ranks, stages, folder, backend="triton" if triton else backend, longest=longest)
    apart = random.Random(f"fleet {seed}")  # so that the other draws of a seed do not depend on these
    if seed % FLEET_EVERY == FLEET_EVERY - 1 and not triton:
        drawn["disaggregation"] = random_disaggregation(apart, drawn, folder)
    try:
        report = check(drawn)
        assert report.ok or report.fix is not None, "refused with no way out"
        deployment = prepare(require_feasible(read_recipe(drawn, values=report.fix))[0])
        settings = deployment.settings
        if settings.fp8_cache or settings.fp8_activations:  # their small differences must not flip a router's choice
            write_random_checkpoint(config, folder, calm=True)
        traffic = Traffic(chance, settings, most_new_tokens=5 if triton else 24)
        with running_fleet(deployment, apart) if deployment.prefill_settings else running_ranks(settings) as ranks:
            answered = _serve(ranks, traffic, waves=(2, 1) if triton else (4, 4, 4))
            load, statuses = ranks.load, ranks.take_statuses()
        reference = Reference(
            folder,
            fp8_cache=settings.fp8_cache,
            fp8_weights=settings.fp8_weights,
            fp8_activations=settings.fp8_activations,
        )
        tally = _exercised(settings, answered, load) + Counter({"refused, and run with the fix": not report.ok})
        if deployment.prefill_settings:
            tally += _exercised_by_a_fleet(deployment, ranks)
        tally["Numba with tapes"] += all("numba" in each.kernels.values() and each.graphs > 0 for each in statuses)
        for request, output in answered:
            try:
                tally += Judge(folder, reference, settings).check(request, output)
            except AssertionError as error:
                error.add_note(f"{request}\n{output}")
                raise
    except Exception as error:
        error.add_note(f"{pformat(drawn)}\n{parse_config(config)}\nTo repeat: python -m tests.matrix {seed} {seed + 1}")
        raise
    return tally


def _serve(ranks, traffic, waves):
    answered, chance = [], traffic.chance
    for size in waves:
        *requests, dropped = traffic.wave(size + 1, answered)
        requests = [replace(each, priority=-(each.id % 3 == 0)) for each in requests]
        replicas = {request.id: chance.choice([0, request.id]) for request in [*requests, dropped]}
        ranks.submit([dropped, *requests], lambda request, replicas=replicas: replicas[request.id])
        answered += zip(requests, ranks.collect(requests, cancel_once_begun=dropped.id), strict=True)
    for number in range(len(waves)):
        request = traffic.turn(answered[-1] if number else None)
        answered.append((request, *ranks.complete([request], replica_of=lambda _: 0)))
    return answered


def _exercised(settings, answered, load):
    trial = Served(settings, settings.parallel_config, *zip(*answered, strict=True), load)
    counts = {name: int(bool(shows(trial))) for name, shows in FEATURES.items()}
    return Counter({"trials": 1, "answers": len(answered)} | counts)


def _exercised_by_a_fleet(deployment, fleet):
    settings, handovers = deployment.settings, fleet.router.handovers
    trial = Handed(settings, deployment.prefill_settings.parallel_config, settings.parallel_config, fleet)
    counts = {name: int(bool(handovers.num_succeeded and shows(trial))) for name, shows in FLEET_FEATURES.items()}
    counts |= {"handovers": handovers.num_succeeded, "handovers given up": handovers.num_failed}
    return Counter({"trials with a prefill side": 1, "requests resumed": fleet.router.num_resumed} | counts)
