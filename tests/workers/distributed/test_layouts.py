import time

import pytest

from kimi_launch.workers.messages import EngineCoreInput, Request, SamplingParams
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.configs import odd_k3, odd_linear
from tests.support.golden import text_cases
from tests.support.reference import Reference
from tests.support.workers.engines import complete, greedy, loaded_rank, settings_for
from tests.support.workers.ranks import running_ranks

pytestmark = pytest.mark.slow

PROMPTS = [[(11 * i + length) % 300 for i in range(length)] for length in (1, 70, 9, 33, 2)]


LAYOUTS = {
    "k3 TEP3": (odd_k3(), ParallelConfig(3, 3)),
    "k3 DEP3": (odd_k3(), ParallelConfig(3, 3, dp_size=3)),
    "k3 TEP6 EP3": (odd_k3(num_shared_experts=0), ParallelConfig(6, 3)),
    "k3 DEP4 EP2": (odd_k3(), ParallelConfig(4, 2, dp_size=4)),
    "k3 DP2xTP3": (odd_k3(), ParallelConfig(6, 3, dp_size=2)),
    "linear TEP3": (odd_linear(), ParallelConfig(3, 3)),
    "linear DEP3 EP1": (odd_linear(), ParallelConfig(3, 1, dp_size=3)),
    # With no latent norm, a routed sum that every rank of a replica added would show at once.
    "linear DP2xTP3": (odd_linear(), ParallelConfig(6, 3, dp_size=2)),
}


@pytest.mark.parametrize(("config", "layout"), LAYOUTS.values(), ids=LAYOUTS)
def test_odd_shapes_in_every_layout(tmp_path, config, layout):
    write_random_checkpoint(config, tmp_path)
    sizes = {"max_num_tokens": 40, "tokens_per_block": 5, "moe_max_num_tokens": 50, "min_sequence_parallel_tokens": 4}
    settings = settings_for(tmp_path, parallel_config=layout, moe_split_projections=layout.tp_size == 3, **sizes)
    sampling = SamplingParams(temperature=1.0, top_k=50, seed=3, presence_penalty=0.5)
    seeded = Request(id=len(PROMPTS), prompt=PROMPTS[2], max_tokens=8, sampling=sampling)
    last = settings.model.vocab_size - 1
    hot = SamplingParams(temperature=60.0, min_p=0.99, logit_bias={last: 100.0})  # a shard's own best is no yardstick
    held = Request(id=seeded.id + 1, prompt=[7], max_tokens=8, min_tokens=6, sampling=hot, stop_ids=frozenset([last]))
    with running_ranks(settings) as ranks:
        *outputs, drawn = ranks.complete([greedy(i, p, 3 + i) for i, p in enumerate(PROMPTS)] + [seeded])
        (delayed,) = ranks.complete([held])  # alone, since a neighbour's top-k would have the logits gathered
    reference = Reference(tmp_path)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        reference.check_greedy(prompt, output.token_ids, [logprobs.chosen for logprobs in output.logprobs])
    on_one_rank = complete(loaded_rank(settings_for(tmp_path)).engine(), [seeded, held])
    assert [drawn.token_ids, delayed.token_ids] == [output.token_ids for output in on_one_rank]
    assert delayed.token_ids[6:] == [last]


def test_a_plan_larger_than_one_frame_reaches_the_followers():
    prompt = [256 + i % 200 for i in range(4000)]
    changes = {"max_num_tokens": 4096, "max_seq_len": 4096}
    with running_ranks(settings_for("mini-linear", parallel_config=ParallelConfig(2, 2), **changes)) as ranks:
        (output,) = ranks.complete([greedy(0, prompt, 2)])
    alone = loaded_rank(settings_for("mini-linear", **changes)).engine()
    assert output.token_ids == complete(alone, [greedy(0, prompt, 2)])[0].token_ids


def test_idle_dep_ranks_wake_whatever_the_order_of_their_mail_and_for_a_reset():
    case = text_cases("mini-linear")["len3"]
    with running_ranks(settings_for("mini-linear", parallel_config=ParallelConfig(2, 2, dp_size=2))) as ranks:
        busy, idle = (channel.commands for channel in ranks.channels)
        assert ranks.complete([greedy(0, case["prompt"])])[0].token_ids == case["greedy"]
        # The idle rank has had both of its wake-up calls, and agreed on an empty step, before the request comes.
        idle.put(EngineCoreInput())
        idle.put(EngineCoreInput())
        time.sleep(0.2)
        busy.put(EngineCoreInput(aborted_ids=[0]))
        time.sleep(0.2)
        busy.put(EngineCoreInput(new_requests=[request := greedy(1, case["prompt"])]))
        assert ranks.collect([request])[0].token_ids == case["greedy"]

        long = text_cases("mini-linear")["len200"]
        for reset, cached in [(False, 0), (False, 192), (True, 0), (False, 192)]:
            if reset:
                ranks.reset_prefix_cache()
            outputs = ranks.complete([greedy(replica, long["prompt"], 2) for replica in range(2)])
            assert [(each.cached_tokens, each.token_ids) for each in outputs] == [(cached, long["greedy"][:2])] * 2
