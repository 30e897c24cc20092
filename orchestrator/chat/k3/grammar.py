"""This module writes the grammar of a K3 turn, to match what `prompt.render_turn` writes."""

from kimi_launch.orchestrator.chat.conversation import Conversation
from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.grammars.lark import ANY_TEXT, Rules, literal
from kimi_launch.orchestrator.chat.grammars.requirements import AnswerRequirements, blaming
from kimi_launch.orchestrator.chat.grammars.thinking_budget import ThinkingBudget
from kimi_launch.orchestrator.chat.k3.argument_grammar import ArgumentGrammar
from kimi_launch.orchestrator.chat.k3.tags import Tags, tag_text
from kimi_launch.workers.messages import Constraint

MAX_CALLS = 128  # in one answer


def k3_constraint(conversation: Conversation, grammars: Grammars) -> Constraint | None:
    """Returns None if the answer is free. Raises `InvalidRequest`."""
    requirements = AnswerRequirements(conversation, grammars)
    budget = _thinking_budget(conversation, grammars)
    if not requirements.json and not requirements.on_calls:
        return None if budget is None else grammars.budget_constraint(budget)
    with blaming(requirements.param):
        rules, tags, opened = Rules("turn"), Tags(grammars), conversation.opened
        body, prefix = requirements.json_body(rules) if requirements.json else (ANY_TEXT, [])
        free = opened == "think"
        if requirements.must_call:
            body = body if prefix else ""  # a model that may talk first need never get to the call
        elif opened == "response" and not requirements.json:
            body, free = "", True
        closed = tags.closing("response")
        answer = f"{body} {closed}"
        if requirements.tools:
            calls = _calls(requirements, rules, tags)
            answer += f" {calls}" if requirements.must_call else f" {calls}?"
            if requirements.json and not requirements.must_call:
                answer = f"({answer} | {closed} {calls})"
        start = f"{_lead(conversation, tags)} {answer} {tags.closing('message')} {tags.end}"
        free_until = [tags.close_id] if free else []
        return grammars.constraint(rules, start, free_until=free_until, prefix=prefix, budget=budget)


def _thinking_budget(conversation: Conversation, grammars: Grammars) -> ThinkingBudget | None:
    if conversation.thinking_budget is None or not conversation.effort or conversation.opened == "response":
        return None
    with blaming("thinking"):
        opening, closing, separator = tag_ids = Tags(grammars).tag_ids
    encode = grammars.tokenizer.encode
    ending = [closing, *encode("think"), separator, opening, *encode("response"), separator]
    return ThinkingBudget(conversation.thinking_budget, conversation.opened == "think", tag_ids, ending)


def _lead(conversation: Conversation, tags: Tags) -> str:
    """Returns the grammar up to the response's body."""
    if conversation.opened == "response":
        return ""
    if conversation.opened == "think":
        return f"{tags.closing('think')} {tags.opening('response')}"
    think = f"({tags.opening('think')} {ANY_TEXT} {tags.closing('think')})?" if conversation.effort else ""
    return f"{think} {tags.opening('response')}"


def _calls(requirements: AnswerRequirements, rules: Rules, tags: Tags) -> str:
    bodies = requirements.arguments(
        rules, lambda own, schema, budget: ArgumentGrammar(own, schema, tags, budget).body()
    )
    heads = [(literal(tag_text("call", tool=name, index="").removesuffix('"')), body) for name, body in bodies]
    # Each of these rules carries the call's index as its state.
    index, which, run = (rules.fresh_name() for _ in range(3))
    most = 1 if requirements.one_call else MAX_CALLS
    endings = {number: literal(f'{number}"') for number in range(1, most + 1)}
    rules.stateful(index, [f"{ending} %if eq(_, {number})" for number, ending in endings.items()])
    rules.stateful(which, [f"{head} {index}::_ {tags.sep} {body}" for head, body in heads])
    call = f"{tags.open} {which}::_ {tags.closing('call')}"
    rules.stateful(run, [call, f"{call} {run}::incr(_) %if lt(_, {most})"])
    return rules.rule(f"{tags.opening('tools')} {run}::0x1 {tags.closing('tools')}")
