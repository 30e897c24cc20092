"""Drafting through the real command, real Ray actors and HTTP."""

import pytest

from tests.e2e.test_golden_serving import LAYOUTS, check_at_once
from tests.support.chats import WEATHER
from tests.support.deployments.server import served
from tests.support.golden import text_cases

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("layout", ["TEP4", "DEP4"])
def test_the_suffix_automaton_keeps_the_golden_answers(layout):
    drafting = "speculative_config={decoding_type: SA, max_draft_len: 3, backoff: false}"
    with served("mini", *LAYOUTS[layout], drafting) as server:
        check_at_once(server, list(text_cases("mini-k3").values()))
        assert server.status()["speculation"]["drafted_tokens"] > 0


def test_dspark_answers_calls_tools_and_follows_a_grammar():
    def ask(content, **fields):
        request = {"messages": [{"role": "user", "content": content}], "temperature": 0, **fields}
        return server.client.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]

    with served("demo_dspark", "decode_context_parallel_size=2", "kv_cache_config.dtype=fp8") as server:
        assert ask("Repeat: the river is cold")["content"] == "the river is cold"
        (call,) = ask("What is the weather in Paris?", tools=[WEATHER], tool_choice="required")["tool_calls"]
        assert call["function"] == {"name": "get_weather", "arguments": '{"city": "Paris"}'}
        status = server.status()
        assert 0 < status["speculation"]["accepted_tokens"] <= status["speculation"]["drafted_tokens"]
        assert [group["role"] for group in status["cache"]["groups"]] == ["target", "draft", "target"]
        assert all(rank["weights_bytes"] == rank["predicted_weights_bytes"] for rank in status["ranks"])
