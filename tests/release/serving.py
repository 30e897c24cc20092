"""What one real deployment shows. Run as a module, it records that in the folder given."""

import json
import sys
from pathlib import Path

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

import kimi_launch
from tests.release.facts import fields, kimi_launch_command, save
from tests.release.offline import attributes
from tests.support.deployments.server import wait_until

CHANGES = ["kv_cache_config.host_cache_size=8MiB", "speculative_config.sliding_window=128", "max_seq_len=1024"]
# The fields whose values programs compare with a word.
WORDS = ("all_reduce", "code", "finish_reason", "kind", "layout", "object", "role", "state", "status", "type")

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
SCORED = {"temperature": 0, "return_token_ids": True}
TEXT = {"prompt": "Hello", "max_tokens": 2}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
WEATHER = {"messages": [{"role": "user", "content": "What is the weather in Paris?"}]}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
GENERATIONS = [
    ("/v1/completions", TEXT | SCORED | {"logprobs": 0, "echo": True}),
    ("/v1/chat/completions", HELLO | SCORED | {"logprobs": True, "top_logprobs": 1}),
    ("/v1/chat/completions", WEATHER | SCORED | {"tools": [{"type": "function", "function": TOOL}]}),
]
AGENT_GENERATIONS = [
    ("/v1/messages", HELLO | {"max_tokens": 200}),
    ("/v1/messages", WEATHER | {"max_tokens": 200, "tools": [{"name": "get_weather", "input_schema": CITY}]}),
    ("/v1/responses", {"input": "Hello"}),
    ("/v1/responses", {"input": WEATHER["messages"], "tools": [{"type": "function", **TOOL}]}),
]
_SAMPLING = """model n max_tokens min_tokens min_p temperature top_p top_k seed presence_penalty frequency_penalty
    repetition_penalty logit_bias stop stop_token_ids ignore_eos stream stream_options return_token_ids cache_salt user
    logprobs"""
_CHAT = """messages max_completion_tokens top_logprobs thinking reasoning_effort chat_template_kwargs tools tool_choice
    parallel_tool_calls response_format"""
REQUEST_FIELDS = [
    ("/v1/completions", TEXT, f"{_SAMPLING} prompt best_of echo image_data skip_special_tokens"),
    ("/v1/chat/completions", HELLO | {"max_tokens": 1}, f"{_SAMPLING} {_CHAT}"),
    (
        "/v1/messages",
        HELLO | {"max_tokens": 1},
        "model messages system max_tokens stop_sequences stream thinking tools tool_choice output_config output_format",
    ),
    (
        "/v1/responses",
        {"input": "Hello", "max_output_tokens": 1},
        "model input instructions max_output_tokens stream reasoning text tools tool_choice parallel_tool_calls",
    ),
    ("/tokenize", HELLO, "messages tools add_generation_prompt return_token_strs"),
    ("/detokenize", {"tokens": [1]}, "tokens"),
]


def reply_facts(name, reply):
    kind = reply.headers["content-type"].partition(";")[0]
    facts = {f"{name} answers": f"{reply.status_code} {kind}"}
    if kind == "application/json":
        facts |= fields(name, reply.json(), WORDS)
    elif kind == "text/event-stream":
        events = [line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data: ")]
        last = events.pop() if events[-1] == "[DONE]" else json.loads(events[-1])["type"]
        parsed = [event for event in map(json.loads, events) if event.get("type") != "ping"]
        facts |= fields(name, parsed, WORDS) | {f"{name} ends": last}
    return {field: about for field, about in facts.items() if ".top_logprobs[]." not in field or "/chat/" in name}


def routes(client):
    facts = {}
    for route, body in GENERATIONS + [(route, body | {"temperature": 0}) for route, body in AGENT_GENERATIONS]:
        for name, request in {f"POST {route}": body, f"POST {route} streamed": body | STREAM}.items():
            for field, about in reply_facts(name, client.post(route, json=request)).items():
                facts[field] = about or facts.get(field)
    for route, body in {
        "/tokenize": HELLO | {"return_token_strs": True},
        "/detokenize": {"tokens": [1]},
        "/v1/messages/count_tokens": HELLO,
        "/reset_prefix_cache": {},
    }.items():
        facts |= reply_facts(f"POST {route}", client.post(route, json=body))
    wait_until(lambda: client.get("/overview").json()["history"])
    for route in ("/", "/health", "/metrics", "/overview", "/status", "/v1/models", "/v1/models/kimi-k3", "/version"):
        facts |= reply_facts(f"GET {route}", client.get(route))
    facts |= reply_facts("an unknown model", client.get("/v1/models/absent"))
    return facts | reply_facts("a bad request", client.post("/v1/completions", json={}))


def request_fields(client):
    """An unknown field is ignored, so only one that is read can be refused for a value of the wrong type."""
    return {
        f"POST {route} {name}": f"a wrong type gets {client.post(route, json=body | {name: [[0.5]]}).status_code}"
        for route, body, names in REQUEST_FIELDS
        for name in names.split()
    }


def metrics(client):
    facts = {}
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            facts[sample.name] = family.type
            for label, value in sample.labels.items():
                facts[f"{sample.name} {label}"] = "a label"
                if label in ("finished_reason", "role", "tier"):
                    facts[f"{sample.name} {label}={value}"] = "a series"
    return facts


def run_folder(deployment):
    folder = deployment.run_dir
    recipe = yaml.safe_load((folder / "recipe.yaml").read_text())
    facts = {file.name: "a file" for file in folder.iterdir()} | fields("recipe.yaml", recipe)
    for name in ("endpoint.json", "preflight.json"):
        facts |= fields(name, json.loads((folder / name).read_text()))
    return facts


def deployment_object(deployment):
    facts = {"launch()": f"a Deployment: {isinstance(deployment, kimi_launch.Deployment)}"}
    recipe = fields("Deployment.recipe", deployment.recipe.model_dump(mode="json"))
    return facts | attributes("Deployment", deployment) | dict.fromkeys(recipe, "an attribute")


def observe(folder):
    """The facts by topic. It leaves a run folder and a `bench` report in `folder`."""
    with (
        kimi_launch.launch("demo_dspark", CHANGES, port=0, run_dir=folder / "run", quiet=True) as deployment,
        httpx.Client(base_url=deployment.url, timeout=300, trust_env=False) as client,
    ):
        topics = {topic.__name__: topic(client) for topic in (routes, request_fields, metrics)}
        topics |= {topic.__name__: topic(deployment) for topic in (run_folder, deployment_object)}
        status, output = kimi_launch_command("status", deployment.url, "--json")
        topics["status_json"] = {"status, healthy": f"exits {status}"} | fields("status", json.loads(output), WORDS)
        sweep = ["--concurrency", "2", "--requests", "2", "--input-tokens", "8", "--output-tokens", "12"]
        assert kimi_launch_command("bench", deployment.url, *sweep, "--output", folder / "bench.json")[0] == 0
    (folder / "bench.png").unlink()
    return topics


if __name__ == "__main__":
    out = Path(sys.argv[1])
    for name, found in observe(out).items():
        save(out, name, found)
