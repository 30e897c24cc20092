"""Drafting through the real command, real Ray actors and HTTP."""

import pytest

from tests.support.chats import WEATHER
from tests.support.deployments.server import served

pytestmark = pytest.mark.ray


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
