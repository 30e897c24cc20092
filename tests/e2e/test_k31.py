"""Kimi K3.1's golden answers through the real command, real Ray actors and HTTP."""

import pytest

import kimi_launch
from kimi_launch.workers.spec.model_config import read_config
from tests.e2e.test_layouts import cached_tokens
from tests.support.deployments.sabotage import complete
from tests.support.deployments.server import served
from tests.support.drafters import drafter_config, k31_design, write_drafter
from tests.support.golden import MINI_K31, text_cases

pytestmark = pytest.mark.ray

CASES = text_cases("mini-k31")
# Steps of 100 tokens, and a pool that holds `len330` and nothing beside it.
CRAMPED = [
    f"model={MINI_K31}",
    "max_num_tokens=100",
    "max_seq_len=352",
    "kv_cache_config={max_tokens: 352, tokens_per_block: 16, host_cache_size: 64MiB}",
    "min_sequence_parallel_tokens=40",
]
DRAFTS = "speculative_config={{decoding_type: {}, max_draft_len: 3, backoff: false}}"
LAYOUTS = {
    "one rank": ["tensor_parallel_size=1", DRAFTS.format("DSpark, speculative_model: DRAFTER")],
    "TEP4 DCP2": ["tensor_parallel_size=4", "decode_context_parallel_size=2", "cuda_graph_config.enable_padding=true"],
    "DEP2": ["tensor_parallel_size=2", "enable_attention_dp=true"],
    "PP2": ["tensor_parallel_size=1", "pipeline_parallel_size=2", DRAFTS.format("SA")],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cold_then_from_the_host_then_all_at_once(layout, tmp_path):
    drafter = write_drafter(drafter_config(read_config(MINI_K31), **k31_design()), tmp_path / "drafter")
    with served("mini", *CRAMPED, *(each.replace("DRAFTER", str(drafter)) for each in LAYOUTS[layout])) as server:
        assert cached_tokens(server, [CASES["len330"]]) == 0
        fillers = [[token] * 345 for token in range(len(server.status()["replicas"]))]
        complete(server, prompt=fillers, max_tokens=1).raise_for_status()
        assert cached_tokens(server, [CASES["len330"]]) == 320
        assert server.status()["cache"]["host"]["hit_tokens"] == 320
        cached_tokens(server, [case for name, case in CASES.items() if name != "len330"])

        status, report = server.status(), kimi_launch.check(server.run_dir / "recipe.yaml")
        for rank in status["ranks"]:
            predicted = report.stages[rank["stage"]].memory
            assert (rank["weights_bytes"], rank["cache_bytes"]) == (predicted.weights_bytes, predicted.cache_bytes)
        assert bool(status["speculation"]["drafted_tokens"]) == (layout in ("one rank", "PP2"))
