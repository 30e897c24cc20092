"""The router hands a long prompt from a prefill replica to its decode replica, and relays what they tell each other.

The prefill replica is told to free a request's memory only once nothing that is read from it can still be used: the
decode replica has confirmed the end of its import, or never had the request, or its ranks have ended.
"""

import asyncio
from dataclasses import replace

from kimi_launch.orchestrator.controller.routing.policy import RoutingPolicy
from kimi_launch.orchestrator.controller.routing.replica import Handover, Replica
from kimi_launch.workers.messages import EngineCoreOutputs, KVSource, KVTransferParams, Request, SamplingParams


class Handovers:
    """This object decides which prompts the prefill side takes, and follows each until its memory is released."""

    def __init__(self, policy: RoutingPolicy, replicas: list[Replica], min_remote_tokens: int) -> None:
        """`policy` and `replicas` are the prefill side's."""
        self.num_succeeded = self.num_failed = 0
        self._policy, self._replicas, self._min_remote_tokens = policy, replicas, min_remote_tokens

    def begin(self, request: Request, decode: Replica) -> Replica | None:
        """Sends the request to a prefill replica and returns that, or None if it is to be prefilled in place."""
        candidates = [
            each.place
            for each in self._replicas
            if each.instance.takes_requests and each.instance.index in decode.instance.sources
        ]
        if not (candidates and decode.policy and (num_tokens := self._remote_tokens(request, decode))):
            return None
        export = replace(  # It samples nothing.
            request,
            sampling=SamplingParams(choice=request.sampling.choice),
            stop_ids=frozenset(),
            constraint=None,
            kv_transfer_params=KVTransferParams(num_tokens),
        )
        prefill = self._replicas[self._policy.choose(export, asyncio.get_running_loop().time(), candidates)]
        instance = prefill.instance
        source = KVSource(instance.index, instance.start, instance.replicas.index(prefill))
        handover = Handover(prefill, decode, replace(request, kv_transfer_params=KVTransferParams(num_tokens, source)))
        prefill.exports[request.id] = decode.imports[request.id] = handover
        decode.policy.note_prefilled_elsewhere(decode.place, request.id)
        prefill.add(export)
        return prefill

    def relay(self, replica: Replica, report: EngineCoreOutputs) -> None:
        for offer in report.kv_offers:
            if (handover := replica.exports.get(offer.request_id)) and offer.request_id in handover.decode.requests:
                if handover.unsent:
                    handover.decode.add(handover.unsent)
                    handover.unsent = None
                handover.decode.unsent.kv_offers.append(offer)
                handover.decode.instance.flush_soon()
        for request_id, succeeded in report.ended_imports.items():
            if handover := replica.imports.get(request_id):
                if succeeded:
                    handover.prefill.served += 1
                    self.num_succeeded += 1
                elif succeeded is not None and request_id in replica.requests:
                    self.num_failed += 1
                self.release(replica, request_id)

    def release(self, decode: Replica, request_id: int) -> None:
        """Ends an import of that replica, and has its source free it."""
        prefill = decode.imports.pop(request_id).prefill
        if request_id not in decode.requests:
            decode.carried_by.pop(request_id, None)
        if prefill.exports.pop(request_id, None):
            prefill.abort(request_id)
            prefill.note_ended(request_id)

    def note_restart(self, replica: Replica) -> None:
        for request_id in list(replica.imports):
            self.release(replica, request_id)
        while replica.exports:
            replica.note_ended(replica.exports.popitem()[0])

    def _remote_tokens(self, request: Request, decode: Replica) -> int:
        """Returns how many of the request's tokens the prefill side is to compute, which may be none.

        If it can, it stops at a page boundary. The decode replica can then keep the state for the next turn.
        """
        assert decode.policy is not None
        length = len(request.prompt) + len(request.output_ids)
        cached = decode.policy.cached_tokens(decode.place, request)
        if request.score_prompt or length - cached < self._min_remote_tokens:  # An export reports no scores.
            return 0
        boundary = (length - 1) - (length - 1) % decode.policy.settings.tokens_per_block
        if boundary - cached >= self._min_remote_tokens:
            return boundary
        return length - 1 if length - 1 > cached else 0
