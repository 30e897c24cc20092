"""On a deployment's PYTHONPATH: the toy cannot code, so a grammar of one sentence decides what it says.

It runs each `Run: COMMAND` line of the user's in turn, with the agent's shell tool, and then quotes the last result.
For a `Load: TOOL` line it has Claude Code search for that tool, and then says which tools were declared on the way.
The engine still reads the whole prompt, and samples and caches every token.
"""

import re
import sys
from pathlib import Path

SHELLS = {"Bash": "command", "exec_command": "cmd", "bash": "command"}  # each agent's tool, and its argument


def text_of(message):
    return "".join(part for part in message.content if isinstance(part, str))


def orders(verb, messages):
    return [found for each in messages if each.role == "user" for found in re.findall(f"{verb}: (.+);", text_of(each))]


def next_turn(conversation):
    """Returns the fields of the assistant's next message."""
    messages = conversation.messages
    asked, sought = orders("Run", messages), orders("Load", messages)
    made = [call for each in messages for call in each.tool_calls]
    results = [text_of(each) for each in messages if each.role == "tool"]
    shell = next((tool.name for tool in conversation.tools if tool.name in SHELLS), None)
    if "<summary>" in text_of(messages[-1]):
        return {"content": ["<summary>Files were read.</summary>"]}
    if sought and not made:
        return {"tool_calls": [ToolCall(None, "ToolSearch", {"query": f"select:{sought[0]}"})]}
    if sought:
        return {"content": [f"Loaded {', '.join(tool.name for each in messages for tool in each.tools)}"]}
    if shell and len(made) < len(asked):
        return {"tool_calls": [ToolCall(None, shell, {SHELLS[shell]: asked[len(made)]})]}
    return {"content": [f"It ends with {results[-1].split()[-1]}" if results else "Hello"]}


def forced(dialect, conversation):
    own_constraint(dialect, conversation)  # a request that this refuses must still be refused
    grammars = dialect._grammars
    message = Message(role="assistant", reasoning="One step at a time.", **next_turn(conversation))
    ids = []
    for piece in render_turn(message, thinking=conversation.effort is not None):
        ids += [grammars.special_ids[piece.value]] if isinstance(piece, Control) else grammars.tokenizer.encode(piece)
    return grammars.constraint(Rules("forced"), " ".join(map(token, ids)))


exec((Path(__file__).parents[2] / "support/lean_ray/sitecustomize.py").read_text(), {})  # this file hides that one
if "kimi_launch.orchestrator.controller.main" in sys.orig_argv:
    from kimi_launch.orchestrator.chat.conversation import Message, ToolCall
    from kimi_launch.orchestrator.chat.grammars.lark import Rules, token
    from kimi_launch.orchestrator.chat.k3.dialect import K3Dialect
    from kimi_launch.orchestrator.chat.k3.prompt import render_turn
    from kimi_launch.orchestrator.chat.markup import Control

    own_constraint, K3Dialect.constraint = K3Dialect.constraint, forced
