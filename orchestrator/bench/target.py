"""This module learns what `bench` must know about a server before it loads it."""

from dataclasses import dataclass

from kimi_launch.orchestrator.utils.http_client import RequestRefused, ServerClient, printable
from kimi_launch.workers.spec.errors import LaunchError

_ID_BOUNDS = [1 << bits for bits in range(17, 0, -1)]  # the first lies below K3's special tokens


@dataclass(frozen=True, kw_only=True)
class Target:
    """The target is the server under test, as it describes itself."""

    url: str
    model: str
    max_model_len: int
    layout: str | None
    gpus: int | None  # It is None if `/status` lists no ranks.

    def check_fits(self, input_tokens: int, output_tokens: int) -> None:
        if (total := input_tokens + output_tokens) > self.max_model_len:
            raise LaunchError(
                f"--input-tokens {input_tokens} and --output-tokens {output_tokens} make {total:,} tokens, and the "
                f"server's max_model_len is {self.max_model_len:,}; lower them, or serve with --set max_seq_len={total}"
            )


def describe(server: ServerClient) -> Target:
    match server.get("/v1/models"):
        case {"data": [{"id": str(model), "max_model_len": int(longest)}, *_]}:
            pass
        case _:
            raise LaunchError(f"{server.url} lists no model with a max_model_len; is it the server's address?")
    try:
        status = server.get("/status")
    except RequestRefused as error:
        if error.status != 404:
            raise
        status = {}
    layout, ranks = status.get("layout"), status.get("ranks")
    return Target(
        url=str(server.url),
        model=printable(model),
        max_model_len=longest,
        layout=printable(layout) if isinstance(layout, str) else None,
        gpus=len(ranks) if isinstance(ranks, list) and ranks else None,
    )


def id_bound(server: ServerClient) -> int:
    """Returns the largest power of two within the vocabulary, whose size no route gives.

    Prompts need a wide range of ids, because a few ids would favour a few experts.
    """
    for bound in _ID_BOUNDS:
        try:
            server.post("/v1/completions", {"prompt": [bound - 1], "max_tokens": 1})
        except RequestRefused as error:
            if error.status != 400 or bound == _ID_BOUNDS[-1]:
                raise
        else:
            break
    return bound
