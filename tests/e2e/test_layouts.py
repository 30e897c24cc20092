"""Pipeline stages and attention DP x TP through the real command, real Ray actors and HTTP.

Each layout has one deployment, and its tests run in order.
"""

import signal

import pytest
from rich.console import Console

import kimi_launch
from kimi_launch.orchestrator.monitoring.terminal import draw
from tests.support.deployments.sabotage import arm, assert_golden, complete, sabotaged
from tests.support.deployments.server import wait_until
from tests.support.golden import LAYOUTS, LOGIT_TOLERANCE, text_cases
from tests.support.images import FOLDER, TWO_IMAGES, data_url

pytestmark = pytest.mark.ray

CASES = text_cases("mini-k3")
IMAGES = [data_url((FOLDER / name).read_bytes()) for name in TWO_IMAGES["images"]]
# Of mini-k3's nine layers, the fourth and the last two are MLA, and a residual block has four.
SETTINGS = {
    "PP3": [
        "pp_partition=3,4,2",
        "supervision={step_timeout_s: 5, max_restarts: 6}",
    ],  # two stages lack a kind of layer
    "TEP2xPP2": ["pp_partition=4,5", "decode_context_parallel_size=2"],
    "DP2xTP2": ["decode_context_parallel_size=2"],
}
BY_TOKEN = "min_sequence_parallel_tokens=16"


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    return tmp_path_factory.mktemp("sabotage") / "orders"


@pytest.fixture(scope="module")
def layout(request):
    return request.param


@pytest.fixture(scope="module")
def server(layout, orders):
    with sabotaged(orders, *LAYOUTS[layout], *SETTINGS[layout], BY_TOKEN) as launch:
        yield launch.wait_ready()
        assert launch.finish(signal.SIGTERM) == 0, launch.logs()


each_layout = pytest.mark.parametrize("layout", SETTINGS, indirect=True)


def cached_tokens(server, cases, **fields):
    """Asks for the cases at once, and holds each answer to the golden one."""
    prompts = [case["prompt"] for case in cases]
    reply = complete(server, prompt=prompts, max_tokens=16, logprobs=0, **fields).raise_for_status().json()
    for choice, case in zip(reply["choices"], cases, strict=True):
        assert choice["token_ids"] == case["greedy"], case["name"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(case["logprobs"], abs=LOGIT_TOLERANCE)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@each_layout
def test_text_and_images_cold_then_from_the_device_then_from_the_host(server):
    def ask():
        return [cached_tokens(server, [CASES["len200"]]), cached_tokens(server, [TWO_IMAGES], image_data=IMAGES)]

    assert [ask(), ask()] == [[0, 0], [192, 48]]
    fillers = [[token] * 310 for token in range(len(server.status()["replicas"]))]  # each fills a replica's pages
    complete(server, prompt=fillers, max_tokens=1).raise_for_status()
    assert ask() == [192, 48]
    cache = server.status()["cache"]
    assert (cache["device"]["hit_tokens"], cache["host"]["hit_tokens"]) == (240, 240)
    assert 0 < cache["host"]["used_bytes"] <= cache["host"]["capacity_bytes"]


@each_layout
def test_many_at_once(server):
    assert not cached_tokens(server, [case for case in CASES.values() if len(case["prompt"]) < 64], cache_salt="many")


@each_layout
def test_every_stage_holds_the_predicted_bytes(server, layout):
    status, report = server.status(), kimi_launch.check(server.run_dir / "recipe.yaml")
    assert (status["layout"], len(status["ranks"])) == (layout, report.ranks)
    for rank in status["ranks"]:
        assert rank["stage"] == rank["rank"] * len(report.stages) // report.ranks
        predicted = report.stages[rank["stage"]].memory
        assert rank["weights_bytes"] == rank["predicted_weights_bytes"] == predicted.weights_bytes
        assert rank["cache_bytes"] == rank["predicted_cache_bytes"] == predicted.cache_bytes
        assert rank["cache_tokens"] == report.capacity.kv_tokens
    leaders = [rank for rank in status["ranks"] if rank["role"] == "leader"]
    assert [rank["stage"] for rank in leaders] == [0] * len(status["replicas"])
    assert status["cache"]["device"]["capacity_bytes"] == sum(rank["cache_bytes"] for rank in leaders)
    assert "predicted:" not in server.stderr
    assert "not the predicted" not in server.stderr

    console = Console(record=True, width=120)
    console.print(draw(server.client.get("/overview").json()))
    assert ("stage" in console.export_text()) == (len(report.stages) > 1)


@pytest.mark.parametrize("layout", ["PP3"], indirect=True)
@pytest.mark.parametrize(
    ("stage", "fault", "phase"),
    [
        *((0, "die", "decode"), (1, "die", "prefill"), (2, "die", "decode")),
        *((0, "freeze", "prefill"), (1, "hang", "decode"), (2, "hang", "prefill")),
    ],
)
def test_a_fault_in_any_stage_is_named(server, orders, stage, fault, phase):
    wait_until(lambda: server.client.get("/health").status_code == 200, 180)  # after the fault before this one
    assert_golden(server)
    pid = server.status()["ranks"][stage]["pid"]
    reply = complete(server, cache_salt=arm(server, orders, fault, phase, rank=stage))
    finding = {"die": "died", "freeze": "does not answer", "hang": f"is behind, in phase {phase}"}[fault]
    assert reply.status_code == 503
    assert f"rank {stage} of stage {stage} (pid {pid} on 127.0.0.1) {finding}" in reply.text
    assert reply.text.count("of stage") == 1
