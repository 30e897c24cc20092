"""The controller's HTTP server runs with this backend and this model when it is measured without Ray or ranks."""

import asyncio
from dataclasses import replace
from functools import cache
from typing import Any

from kimi_launch.orchestrator.backend import Abort, OutputListener, Unavailable
from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.k3.dialect import K3Dialect
from kimi_launch.orchestrator.cluster.transport import EngineClient
from kimi_launch.orchestrator.controller.routing.policy import RoutingPolicy
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.server.served import ServedModel, load_served_model
from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import Request

VOCAB_SIZE, MAX_SEQ_LEN = 163_840, 2**20


class Relay:
    """This backend is the part of the supervisor that a token passes."""

    def __init__(self, engine_client: EngineClient, policy: RoutingPolicy | None = None) -> None:
        self._engine_client = engine_client
        self._router = Router(engine_client.send, policy)

    async def run(self) -> None:
        await self._engine_client.wait_for_engines()
        while True:
            replica, report = await self._engine_client.receive()
            self._router.deliver(replica, report)

    def submit(self, request: Request, listener: OutputListener) -> Abort:
        return self._router.submit(request, listener)

    def unhealthy_reason(self) -> None:
        return None

    async def status(self) -> dict[str, Any]:
        await asyncio.Event().wait()  # There are no ranks to ask.
        raise Unavailable


@cache
def served_model(max_queued: int) -> ServedModel:
    """Returns the demo's model, with K3's limits and its vocabulary filled up to K3's size."""
    plan = prepare(require_feasible(read_recipe("demo"))[0])
    model = load_served_model(plan.model_folder, plan.settings, "nano-k3", max_queued=max_queued)
    known, special = model.vocabulary.ordinary, list(model.vocabulary.special_ids)
    ordinary = [*known, *(b" %x" % token for token in range(len(known), VOCAB_SIZE - len(special)))]
    vocabulary = Vocabulary(ordinary, special)
    tokenizer = Tokenizer(vocabulary)
    dialect = K3Dialect(vocabulary, Grammars(vocabulary, tokenizer, VOCAB_SIZE, model.end_ids), has_medium_effort=False)
    limits = {"vocab_size": VOCAB_SIZE, "max_seq_len": MAX_SEQ_LEN, "max_prompt_tokens": MAX_SEQ_LEN}
    return replace(model, vocabulary=vocabulary, tokenizer=tokenizer, dialect=dialect, **limits)
