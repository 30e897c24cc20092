"""Deployments in which a rank meets a fault on request; saboteur/sitecustomize.py is the rank's side."""

import json
import os

from tests.support.deployments.server import launched
from tests.support.golden import ROOT, text_cases

PHASES = ["prefill", "decode", "transfer"]
CASE = text_cases("mini-k3")["len200"]
GOLDEN = {"prompt": CASE["prompt"], "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


def sabotaged(orders, *settings, arguments=(), wrapper=(), resuming=False):
    """Unless it is `resuming`, a fault fails the requests, whose errors name it."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests/support/saboteur"), os.getenv("PYTHONPATH")]))
    recipe = [
        f"cluster.env={{PYTHONPATH: '{path}', SABOTAGE: {orders}}}",
        "max_seq_len=320",
        "max_num_tokens=64",
        "kv_cache_config={max_tokens: 320, tokens_per_block: 16, host_cache_size: 64MiB}",
        *settings,
        f"supervision.resume_requests={resuming}",
    ]
    return launched("mini", *arguments, *(word for setting in recipe for word in ("--set", setting)), wrapper=wrapper)


def complete(server, **fields):
    return server.client.post("/v1/completions", json=GOLDEN | fields, timeout=120)


def assert_golden(server, **fields):
    """Returns the tokens that were cached."""
    reply = complete(server, **fields).raise_for_status().json()
    assert reply["choices"][0]["token_ids"][:4] == CASE["greedy"][:4]
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def arm(server, orders, fault, phase, rank=-1):
    """Returns the salt of the request that will meet the fault. By default the last rank has it."""
    salt = f"{fault} in {phase} on {rank}"
    if phase == "transfer":
        assert_golden(server, cache_salt=salt)
        complete(server, prompt=[1] * 300, cache_salt=salt).raise_for_status()  # pushes it to the host
    give_order(orders, fault, phase, rank)
    return salt


def give_order(orders, fault, phase, rank=-1, passes=0):
    draft = orders.with_suffix(".tmp")
    draft.write_text(json.dumps([fault, phase, rank, passes]))
    draft.rename(orders)
