"""A client knows the answer of an undisturbed run, and checks every output and every failure against the rules."""

from kimi_launch.orchestrator.backend import Unavailable
from tests.chaos.draws import MAX_SEQ_LEN
from tests.chaos.ranks import now
from tests.support.workers.pretend_rank import next_token


def undisturbed(request):
    text = list(request.prompt)
    while len(text) < min(len(request.prompt) + request.max_tokens, MAX_SEQ_LEN):
        text.append(next_token(text))
        if text[-1] in request.stop_ids:
            break
    return text[len(request.prompt) :]


class Client:
    def __init__(self, fleet, request, enough):
        """It wants no more once it has `enough` tokens, as at a stop string."""
        self.fleet, self.request, self.enough, self.expected = fleet, request, enough, undisturbed(request)
        self.token_ids, self.scores, self.submitted_at = [], [], now()
        self.num_evacuations = 0  # of any instance
        self.num_failures = 0  # of instances whose ranks had read it
        fleet.clients[request.id] = self
        fleet.seen["requests"] += 1
        self.abort = fleet.router.submit(request, self)

    def add(self, output):
        assert self.request.id in self.fleet.clients, "an output after the end"
        assert not (self.token_ids and (output.cached_tokens or output.prompt_logprobs)), "a second first output"
        assert output.cached_tokens < len(self.request.prompt)
        self.scores += output.prompt_logprobs.chosen() if output.prompt_logprobs else []
        self.token_ids += output.token_ids
        assert self.token_ids == self.expected[: len(self.token_ids)], "a wrong, lost or doubled token"
        self.fleet.seen["tokens checked"] += len(output.token_ids)
        if self.token_ids or output.finish_reason:
            assert self.scores == list(range(1, len(self.request.prompt) * self.request.score_prompt)), "wrong scores"
        if output.finish_reason:
            assert self.token_ids == self.expected, "an early end"
            stopped = self.token_ids and self.token_ids[-1] in self.request.stop_ids
            assert output.finish_reason == ("stop" if stopped else "length")
            self.fleet.texts.append([*self.request.prompt, *self.token_ids])
            self.end("answered")
        elif len(self.token_ids) >= self.enough:
            self.end("cancelled")
        return self.request.id in self.fleet.clients

    def fail(self, error):
        assert isinstance(error, Unavailable)
        fleet, timeout_s = self.fleet, self.fleet.deployment.resume_timeout_s
        none_serves = not any(link.takes_requests for link in fleet.router.instances)
        if timeout_s is None:
            assert self.num_evacuations or none_serves, f"lost: {error}"
            self.end("failed with resuming off")
        elif "two instances" in str(error):
            assert self.num_failures >= 2, f"lost: {error}"
            self.end("failed after two failed instances")
        else:
            assert none_serves, f"lost: {error}"
            assert now() - max(self.submitted_at, fleet.opened_at) > timeout_s - 1e-6, f"lost: {error}"
            self.end("failed after the bounded wait")

    def cancel(self):
        self.abort()
        self.end("cancelled")

    def end(self, how):
        assert self.fleet.clients.pop(self.request.id, None), "a second end"
        self.fleet.seen[f"requests {how}"] += 1
