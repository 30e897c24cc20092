"""A faulty kernel through the real command, real Ray actors and HTTP."""

import pytest

from tests.support.deployments.server import served
from tests.support.golden import ROOT


@pytest.mark.ray
@pytest.mark.triton
def test_a_wrong_result_in_only_the_largest_expert_tile_is_replaced_on_all_ranks():
    recipe = [
        "dtype=bfloat16",
        "kernels.backend=triton",
        "max_num_tokens=512",
        "max_seq_len=512",
        f"cluster.env={{PYTHONPATH: '{ROOT}/tests/support/bad_tile:{ROOT}'}}",
    ]
    with served("demo", *recipe) as server:
        status = server.status()
        (fallback,) = status["kernel_fallbacks"]
        assert (fallback["operator"], status["kernels"]["experts"]) == ("experts", "triton")
        assert "rows=128" in fallback["failed"]
        assert "rows=64" in fallback["replacement"]
        assert "differs from torch's" in fallback["reason"]
        assert "256 to 1,023 tokens" in fallback["cost"]
        assert "experts falls back from triton (rows=128" in server.stderr
        for rank in range(2):
            assert "experts falls back" in (server.run_dir / f"rank-{rank}.log").read_text()

        turns = [("user", "Repeat: the river is cold"), ("assistant", "the river is cold")] * 7
        messages = [{"role": role, "content": text} for role, text in [*turns, turns[0]]]
        request = {"messages": messages, "temperature": 0, "chat_template_kwargs": {"thinking": False}}
        reply = server.client.post("/v1/chat/completions", json=request).raise_for_status().json()
        assert reply["usage"]["prompt_tokens"] >= 256, "too few for the largest tile"
        assert reply["choices"][0]["message"]["content"] == "the river is cold"
