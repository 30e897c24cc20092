"""Memory profiling sizes the KV cache from a step that runs before the cache exists."""

import math

import numpy as np
import torch
from torch import Tensor

from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.messages import Pixels, SamplingParams
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ForwardBatch, ImageRows
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.runner.image_encoder import ImageEncoder
from kimi_launch.workers.runner.sampling.logprobs import score
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.activations import (
    attention_workspace_bytes,
    graph_bytes,
    image_step_bytes,
    step_bytes,
)
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.memory.sizing import (
    SCORED_ROWS,
    PoolSizes,
    cpu_pool_sizes,
    gpu_pool_sizes,
    image_rows,
    kv_connector_bytes,
    page_table_bytes,
    pool_bytes,
    rollback_bytes,
    staging_bytes,
)
from kimi_launch.workers.step import ImagePart, NewRequestData, Prefill

CPU_PROFILE_TOKENS = 16  # nothing is measured on a CPU, where the step only shows that the model runs
_TRIAL_VALUES = (2**8, 2**13, 2**18, 2**23)  # NCCL picks its algorithm by a message's size
_COSTLIEST = SamplingParams(temperature=1.0, top_p=0.9, presence_penalty=1.0)


def size_pools(model: KimiModel, sampler: Sampler) -> PoolSizes:
    """Returns the numbers of pages and state snapshots that every rank has room for."""
    settings, parallel_state = model.ctx.settings, model.ctx.parallel_state
    if parallel_state.device.type == "cpu":
        profiling_step(model, sampler, min(CPU_PROFILE_TOKENS, settings.max_num_tokens))
        sizes = cpu_pool_sizes(settings)
    else:
        free, measured = _measure_step(model, sampler)
        # Preflight's allowance stands if it covers the measurement, which lacks the attention kernels' share.
        allowance = step_bytes(settings, settings.max_num_tokens) + image_step_bytes(settings)
        step = allowance if measured <= allowance else measured + attention_workspace_bytes(settings)
        sizes = gpu_pool_sizes(
            settings,
            free - page_table_bytes(settings) - rollback_bytes(settings),
            step + graph_bytes(settings) + staging_bytes(settings) + kv_connector_bytes(settings),
        )
    counts, snapshots = parallel_state.cpu_group.gather_numbers(*sizes)
    fewest, needed = min(counts), settings.rank_pages_for(settings.max_seq_len)
    if fewest < needed:
        raise LaunchError(
            f"rank {counts.index(fewest)} has no room for {settings.max_batch_size} KDA states and one sequence of "
            f"{settings.max_seq_len:,} tokens ({pool_bytes(settings, PoolSizes(needed)) / 2**30:.1f} GiB); lower "
            "max_seq_len, max_batch_size or max_num_tokens, or raise kv_cache_config.free_gpu_memory_fraction"
        )
    return PoolSizes(fewest, min(snapshots))


@torch.inference_mode()
def profiling_step(model: KimiModel, sampler: Sampler, tokens: int) -> None:
    """Runs a step of `tokens` with no cache metadata, the largest image and logits, and the costliest sampling."""
    settings, parallel_state = model.ctx.settings, model.ctx.parallel_state
    token_ids = torch.arange(tokens, device=parallel_state.device) % settings.model.vocab_size
    images = _black_image(model, 1 if parallel_state.device.type == "cpu" else image_rows(settings), tokens)
    model.stage_input(tokens).zero_()
    across_dp = (tokens,) * parallel_state.parallel_config.dp_size
    hidden_states, _ = model(ForwardBatch(token_ids=token_ids, images=images, num_tokens_across_dp=across_dp))
    if not model.stage.is_last:
        return
    score(sampler.vocab_shard, model.lm_head.logits(hidden_states[:SCORED_ROWS]), token_ids[:SCORED_ROWS], 1)
    logits = model.lm_head.logits(hidden_states[: settings.max_batch_size * (1 + settings.max_draft_len)])
    sampler.add_request(NewRequestData(RESERVED, _COSTLIEST, [], []))
    sampler.sample(logits, np.full(len(logits), RESERVED), np.arange(len(logits)))


def _black_image(model: KimiModel, image_tokens: int, step_tokens: int) -> ImageRows | None:
    if (vision := model.ctx.config.vision) is None or model.tower is None:
        return None
    down = math.isqrt(image_tokens)
    across = image_tokens // down
    width, height = across * vision.token_side, down * vision.token_side
    part = ImagePart(0, min(across * down, step_tokens), 0, (Pixels(bytes(3 * width * height), width, height), 0))
    return ImageEncoder(model).rows([Prefill(RESERVED, 0, [], False, [], images=(part,))], first_row=0)


def _measure_step(model: KimiModel, sampler: Sampler) -> tuple[int, int]:
    """Returns the GPU's free bytes, and those that the largest step borrows from them."""
    device = model.ctx.parallel_state.device
    _enter_other_collectives(model.ctx)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    profiling_step(model, sampler, model.ctx.settings.max_num_tokens)
    torch.cuda.synchronize(device)
    peak = torch.cuda.max_memory_reserved(device)
    torch.cuda.empty_cache()
    # Read after the step, so that the buffers which NCCL and cuBLAS make on first use are gone from it.
    free, _ = torch.cuda.mem_get_info(device)
    return free, peak - torch.cuda.memory_reserved(device)


def _enter_other_collectives(ctx: ModelContext) -> None:
    """Runs the collectives of smaller steps and of the caches. NCCL allocates for each at its first use."""
    settings, parallel_state = ctx.settings, ctx.parallel_state
    attn_tp_group, dcp_group, pp_group = parallel_state.attn_tp_group, parallel_state.dcp_group, parallel_state.pp_group
    gathering = [attn_tp_group, dcp_group]
    if settings.host_cache_size:
        gathering.append(parallel_state.kv_replica_group)
    for values in _TRIAL_VALUES:
        rows = torch.zeros(attn_tp_group.size, -(-values // attn_tp_group.size), device=parallel_state.device)
        attn_tp_group.all_reduce(rows)
        for group in gathering:
            group.all_gather(rows[0])
        dcp_group.all_to_all(rows[: dcp_group.size], [1] * dcp_group.size, [1] * dcp_group.size)
        dcp_group.broadcast(rows)
        if settings.is_sequence_parallel(settings.max_num_tokens):
            attn_tp_group.reduce_scatter_rows(rows, [1] * attn_tp_group.size)
        if settings.parallel_config.dp_size > 1:
            _enter_dispatch(parallel_state.tp_group, rows.flatten())
        if not settings.stage.is_first:
            pp_group.receive_tensor(rows)
        if not settings.stage.is_last:
            pp_group.send_tensor(rows, max_pending=1)
    pp_group.wait_for_sends()


def _enter_dispatch(tp_group: Group, values: Tensor) -> None:
    for sizes in ([1] * tp_group.size, [2] + [1] * (tp_group.size - 1)):  # Uneven sizes take other collectives.
        own = values.new_zeros(sizes[tp_group.rank], -(-len(values) // tp_group.size))
        tp_group.reduce_scatter_rows(tp_group.all_gather_rows(own, sizes), sizes)
