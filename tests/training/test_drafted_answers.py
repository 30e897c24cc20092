"""The shipped drafter, through the engine."""

import random
from dataclasses import replace

import pytest

from kimi_launch.orchestrator.server.openai.chat.conversation import read_conversation
from kimi_launch.orchestrator.server.served import load_served_model
from kimi_launch.workers.messages import Request, SamplingParams
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from tests.support.workers.engines import complete, loaded_rank, settings_for
from training.data.conversations import generate
from training.shape import MODELS, SHIPPED

DRAFTER = MODELS / "nano-k3-dspark"


@pytest.mark.parametrize("temperature", [0.0, 1.0, 2.0])
@pytest.mark.slow
def test_dspark_changes_no_answer(temperature):
    plain = settings_for(SHIPPED, max_num_tokens=200, tokens_per_block=16)
    model, rng, requests = load_served_model(SHIPPED, plain, "nano"), random.Random(1), []
    for index in range(16):
        pieces = model.dialect.render(read_conversation(generate(rng, held_out=True).request))
        prompt, sampling = (
            model.prompt("messages").add(pieces).token_ids,
            SamplingParams(temperature=temperature, seed=index),
        )
        requests.append(Request(id=index, prompt=prompt, max_tokens=60, sampling=sampling, stop_ids=model.end_ids))
    drafter = {"drafter": read_drafter_config(DRAFTER), "drafter_checkpoint": DRAFTER}
    engine = loaded_rank(replace(plain, **drafter, max_draft_len=7, draft_backoff=False)).engine()
    assert complete(engine, requests) == complete(loaded_rank(plain).engine(), requests)
    load = engine.scheduler.stats
    assert load.accepted_tokens > load.verifications
