"""This module gathers the fields of a chat's choice that have an entry for each token."""

import msgspec

from kimi_launch.orchestrator.server.openai.chat.request import ChatFields
from kimi_launch.orchestrator.server.streaming import Json
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import Logprobs


class TokenDetails:
    """These are one choice's `logprobs` and `token_ids`, since they were last taken."""

    def __init__(self, fields: ChatFields, vocabulary: Vocabulary) -> None:
        self._fields = fields
        self._vocabulary = vocabulary
        self._token_ids: list[int] = []
        self._logprobs: list[msgspec.Raw] = []

    def add(self, token: int, scores: Logprobs | None) -> None:
        self._token_ids.append(token)
        if scores:
            self._logprobs.append(self._scores(token, scores))

    def take(self) -> Json:
        details: Json = {"logprobs": None}
        if self._fields.logprobs:
            details["logprobs"] = {"content": self._logprobs, "refusal": None}
        if self._fields.return_token_ids:
            details["token_ids"] = self._token_ids
        self._token_ids, self._logprobs = [], []
        return details

    def _scores(self, token: int, scores: Logprobs) -> msgspec.Raw:
        """Encodes the entry at once, since a long answer would otherwise keep millions of objects until its end."""
        entry = self._score(token, scores.chosen) | {"top_logprobs": [self._score(*each) for each in scores.top]}
        return msgspec.Raw(msgspec.json.encode(entry))

    def _score(self, token: int, logprob: float) -> Json:
        """A control token is given by its id, since no marker may reach a client."""
        if data := self._vocabulary.bytes_of(token, skip_special=True):
            return {"token": self._vocabulary.label(token), "logprob": logprob, "bytes": list(data)}
        return {"token": f"token_id:{token}", "logprob": logprob, "bytes": None}
