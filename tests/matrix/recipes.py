"""Recipes that pair any setting with any other, including pairs that preflight must refuse."""

from itertools import pairwise
from random import Random

from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.workers.spec.model_config import read_config
from tests.support.drafters import drafter_config, k31_design, write_drafter

REPLACEABLE = [operator for operator in OPERATORS if operator != "mla_decode"]
# These decide the answers or the cache's contents, or belong to the whole deployment.
_SAME_ON_BOTH_SIDES = {"model", "cluster", "fp8_weights", "enable_chunked_prefill", "speculative_config", "kernels"}


def random_recipe(chance, ranks, stages, folder, *, backend, longest, drafts=True):
    """For the model in `folder`, with `ranks` in each stage. A drafter is written beside it."""
    between, either = chance.randint, lambda *options: chance.choice(options)
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    dep, page, batch = chance.random() < 0.4, either(1, 2, 3, 4, 5, 8, 16), either(1, 2, 3, 5, 8)
    replicas = either(None, chance.choice(divisors), min(divisors[1:], default=1)) if dep else None
    neighbours = ranks // (replicas or ranks) if dep else ranks
    context = chance.choice([size for size in divisors if neighbours % size == 0 or chance.random() < 0.1])
    model = read_config(folder)
    layers = len(model.layer_types)
    ends = [0, *sorted(chance.sample(range(1, layers), stages - 1)), layers]
    listed = {"enable_padding": True, "batch_sizes": [between(1, 8), 3], "prefill_tokens": [2 + longest % 13, 20]}
    graphs = either(None, {}, {"enable_padding": True}, listed)
    return {
        "model": str(folder),
        "cluster": {"gpu": "cpu"},
        "dtype": "float32",
        "tensor_parallel_size": ranks,
        "moe_expert_parallel_size": either(ranks, chance.choice(divisors)),
        "pipeline_parallel_size": stages,
        "pp_partition": either(None, *[[stop - start for start, stop in pairwise(ends)]] * 3),
        "enable_attention_dp": dep,
        "attention_dp_size": replicas,
        "min_sequence_parallel_tokens": either(1, between(2, 20), 1024),
        "decode_context_parallel_size": context,
        "fp8_weights": chance.random() < 0.15,
        # A rounding that goes the other way could change an indexer's choice, unknown to the judge.
        "fp8_activations": longest % 5 < 2 and model.moe.mxfp4 and not model.dsa,
        "max_batch_size": batch,
        "max_num_tokens": either(between(1, 8), between(9, 40), 256) if backend != "triton" else between(12, 40),
        "max_seq_len": longest,
        "enable_chunked_prefill": chance.random() < 0.85,
        "disable_overlap_scheduler": chance.random() < 0.3,
        "max_mixed_prefill_tokens": Random(longest).choice([1, 5, 2048]),
        "max_prefill_wait_steps": longest % 4,
        "cuda_graph_config": graphs,
        "moe_config": {"max_num_tokens": either(between(4, 30), None), "split_projections": longest % 3 > 0},
        "kv_cache_config": {
            "dtype": "fp8" if chance.random() < 0.15 else "auto",
            "tokens_per_block": page,
            "max_tokens": either(longest + between(0, 2 * page), 3 * longest // 2, 20 * longest),
            "enable_block_reuse": chance.random() < 0.8,
            "host_cache_size": either(0, f"{between(60, 600)}KiB", "8MiB"),
            "mamba_state_config": {"periodic_snapshot_interval": either(0, between(1, 40), 32768)},
        },
        "speculative_config": _speculation(
            chance, ranks, folder, either(None, None, "SA", "DSpark") if drafts else None
        ),
        "kernels": {
            "backend": backend,
            "self_check": chance.random() < 0.1,
            # As after fallbacks. It is drawn apart, so that the other draws of a seed do not depend on it.
            "torch_operators": Random(longest).sample(REPLACEABLE, 5 if longest % 2 else 0),
        },
    }


def random_disaggregation(chance, recipe, folder):
    """`recipe` becomes the decode side, and the prefill side draws its own layout, steps and pools."""
    decode_ranks, layers = recipe["tensor_parallel_size"], len(read_config(folder).layer_types)
    ranks = chance.choice([size for size in range(1, decode_ranks + 1) if decode_ranks % size == 0])
    stages = min(chance.choice([1, 2, 3]), layers, 4 // ranks)
    drawn = random_recipe(chance, ranks, stages, folder, backend="torch", longest=recipe["max_seq_len"], drafts=False)
    prefill = {key: value for key, value in drawn.items() if key not in _SAME_ON_BOTH_SIDES}
    prefill["kv_cache_config"] |= {key: recipe["kv_cache_config"][key] for key in ("dtype", "tokens_per_block")}
    return {
        "prefill": prefill,
        "min_remote_tokens": chance.choice([1, 1, chance.randint(2, 12)]),
        "transport": chance.choice(["auto", "torch"]),
    }


def _speculation(chance, ranks, folder, kind):
    if kind is None:
        return None
    common = {"decoding_type": kind, "max_draft_len": chance.randint(1, 7), "backoff": chance.random() < 0.3}
    if kind == "SA":
        return common | {"max_matching_ngram_size": chance.choice([None, 1, 2])}
    config = drafter_config(
        model := read_config(folder),
        **(k31_design() if model.dsa else {})
        | {
            "num_attention_heads": ranks * chance.randint(1, 2),
            "num_hidden_layers": chance.randint(1, 2),
            "enable_confidence_head": chance.random() < 0.3,
        },
    )
    return common | {
        "speculative_model": str(write_drafter(config, folder.with_name("drafter"))),
        "sliding_window": chance.choice([None, chance.randint(1, 30)]),
        "taps": chance.choice(["prefix", "mixture"]),
    }
