"""This module gathers the fields of a chat's choice that have an entry for each token."""

from array import array

from kimi_launch.orchestrator.server.json_pieces import id_array, json_array
from kimi_launch.orchestrator.server.openai.chat.request import ChatFields
from kimi_launch.orchestrator.server.streaming import Json
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import Logprobs, LogprobTable

_TOKENS_AT_ONCE = 32


class TokenDetails:
    """These are one choice's `logprobs` and `token_ids`, since they were last taken. They wait packed."""

    def __init__(self, fields: ChatFields, alternatives: int, vocabulary: Vocabulary) -> None:
        self._fields = fields
        self._vocabulary = vocabulary
        self._token_ids = array("i")
        self._scores = LogprobTable(alternatives)

    def add(self, token_ids: list[int], scores: LogprobTable | None) -> None:
        self._token_ids.fromlist(token_ids)
        if scores:
            self._scores.extend(scores)

    def take(self) -> Json:
        details: Json = {"logprobs": None}
        token_ids, self._token_ids = self._token_ids, array("i")
        if self._fields.logprobs:
            scores, self._scores = self._scores, LogprobTable(self._scores.alternatives)
            content = json_array(
                len(scores), lambda span: list(map(self._entry, token_ids[span], scores.rows(span))), _TOKENS_AT_ONCE
            )
            details["logprobs"] = {"content": content, "refusal": None}
        if self._fields.return_token_ids:
            details["token_ids"] = id_array(token_ids)
        return details

    def _entry(self, token: int, scores: Logprobs) -> Json:
        return self._score(token, scores.chosen) | {"top_logprobs": [self._score(*each) for each in scores.top]}

    def _score(self, token: int, logprob: float) -> Json:
        """A control token is given by its id, since no marker may reach a client."""
        if data := self._vocabulary.bytes_of(token, skip_special=True):
            return {"token": self._vocabulary.label(token), "logprob": logprob, "bytes": list(data)}
        return {"token": f"token_id:{token}", "logprob": logprob, "bytes": None}
