"""This module writes the grammar of a Kimi-Linear turn.

A turn is text, perhaps a section of calls with JSON arguments, then an end token.
"""

from kimi_launch.orchestrator.chat.conversation import Conversation
from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.grammars.lark import Rules, UnsupportedError, literal, token
from kimi_launch.orchestrator.chat.grammars.requirements import AnswerRequirements, blaming
from kimi_launch.workers.messages import Constraint

_MARKERS = (
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)


def kimi_linear_constraint(conversation: Conversation, grammars: Grammars) -> Constraint | None:
    """Returns None if the answer is free. Raises `InvalidRequest`."""
    requirements = AnswerRequirements(conversation, grammars)
    if not requirements.json and not requirements.on_calls:
        return None
    with blaming(requirements.param):
        if not grammars.end_ids:
            raise UnsupportedError("this model has no end token")
        missing = [name for name in _MARKERS if name not in grammars.special_ids]
        if missing and requirements.on_calls:
            raise UnsupportedError(f"this model cannot write tool calls, for it has no token {missing[0]}")
        rules, ends = Rules("turn"), sorted(grammars.end_ids)
        body, prefix = requirements.json_body(rules) if requirements.json else ("", [])
        if missing or not requirements.tools:
            return grammars.constraint(rules, f"{body} {token(*ends)}", prefix=prefix)
        markers = [grammars.special_ids[name] for name in _MARKERS]
        calls, free_until = _calls(requirements, rules, markers), []
        if requirements.must_call:
            answer = f"{body} {calls}" if prefix else calls
        elif requirements.json:
            answer = f"({body} {calls}? | {calls})"
        else:
            answer, free_until = f"{calls}?", [markers[0], *ends]
        return grammars.constraint(rules, f"{answer} {token(*ends)}", free_until=free_until, prefix=prefix)


def _calls(requirements: AnswerRequirements, rules: Rules, markers: list[int]) -> str:
    section, call, arguments, call_end, section_end = map(token, markers)
    bodies = requirements.arguments(
        rules, lambda own, schema, _: own.json(schema.standalone(schema.root, {"type": "object"}))
    )
    heads = [(literal(f"functions.{name}:"), body) for name, body in bodies]
    # Models go on counting from the conversation's earlier calls, so the number is theirs to choose.
    calls = " | ".join(f"{head} /0|[1-9][0-9]{{0,5}}/ {arguments} {body}" for head, body in heads)
    one = rules.rule(f"{call} {rules.rule(calls)} {call_end}")
    return rules.rule(f"{section} {one}{'' if requirements.one_call else '+'} {section_end}")
