import pytest

from kimi_launch import check
from kimi_launch.orchestrator.recipe import RecipeError
from tests.support.deployments.ports import tcp

DEP4 = {"model": "mini-k3", "cluster": {"gpu": "cpu"}, "tensor_parallel_size": 4, "enable_attention_dp": True}


@pytest.mark.parametrize(
    ("keys", "cause", "remedy"),
    [
        ({"max_layers": 3}, "the model is hybrid", {"max_layers": 4}),
        (
            {"kv_cache_config": {"enable_block_reuse": False}},
            "enable_block_reuse is off",
            {"kv_cache_config.enable_block_reuse": True},
        ),
        ({"kv_events": {"endpoint": tcp(65533)}}, "port 65536, past 65535", {"kv_events.endpoint": tcp(5557)}),
        (
            {"kv_events": {"replay_endpoint": tcp(65535)}},
            "replay_endpoint would reach port 65538",
            {"kv_events.replay_endpoint": tcp(5561)},
        ),
        (
            {"kv_events": {"replay_endpoint": "tcp://*:5560"}},
            "would both take port 5560",
            {"kv_events.replay_endpoint": "tcp://*:5561"},
        ),
        ({"server": {"port": 5559}}, "server.port would both take port 5559", {"kv_events.endpoint": tcp(5560)}),
    ],
)
def test_events_that_cannot_be_published_are_refused_with_a_way_to_keep_them(keys, cause, remedy):
    (problem,) = check(DEP4 | {"kv_events": {}} | keys).problems
    assert (problem.code, [each.set for each in problem.remedies]) == ("unsupported", [remedy, {"kv_events": None}])
    assert cause in problem.message


@pytest.mark.parametrize(
    "events",
    [
        {"endpoint": tcp(65532), "replay_endpoint": tcp(65528)},
        {"endpoint": tcp(5557), "replay_endpoint": tcp(5557), "bind": False},
        {"endpoint": "tcp://[::1]:5557", "replay_endpoint": tcp(5558)},
    ],
)
def test_ports_that_only_come_close_are_accepted(events):
    assert check(DEP4 | {"kv_events": events}).ok


@pytest.mark.parametrize("key", ["endpoint", "replay_endpoint"])
@pytest.mark.parametrize(
    "text", ["", 5557, "127.0.0.1:5557", "tcp://127.0.0.1", "tcp://:1", "tcp://*:*", "ipc://events", tcp(0), tcp(65536)]
)
def test_a_malformed_endpoint_is_a_recipe_error(key, text):
    with pytest.raises(RecipeError, match=f"kv_events.{key} is .*; it must be tcp://HOST:PORT"):
        check(DEP4 | {"kv_events": {key: text}})


def test_a_wildcard_cannot_be_connected_to():
    with pytest.raises(RecipeError, match="must name a host to connect to"):
        check(DEP4 | {"kv_events": {"endpoint": "tcp://*:5557", "bind": False}})
