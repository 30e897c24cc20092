"""This module describes the served model, as OpenAI's and Anthropic's lists of models do."""

from datetime import UTC, datetime

from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.streaming import Json


def model_card(model: ServedModel, created: int, *, anthropic: bool) -> Json:
    card = {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "kimi-launch",
        "max_model_len": model.max_seq_len,
    }
    if not anthropic:
        return card
    return card | {
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": model.max_prompt_tokens,
    }


def model_list(model: ServedModel, created: int, *, anthropic: bool) -> Json:
    paging = {"has_more": False, "first_id": model.name, "last_id": model.name} if anthropic else {}
    return {"object": "list", "data": [model_card(model, created, anthropic=anthropic)], **paging}
