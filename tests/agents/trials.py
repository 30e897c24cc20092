"""What each agent must get through. A trial returns its figures, and raises `AssertionError` if the agent fails."""

import secrets

from tests.agents.clients import ClaudeCode, Codex, Opencode

CONTEXT = 65536
SMALL_CONTEXT = 22_400  # Codex's own prompt fills nearly three quarters
PAGE = 64
RESULT_TOKENS = 27_000  # one fits beside Claude Code's prompt, and two do not


def filler(tokens):
    """The toy's vocabulary has no token that joins these characters."""
    return ("7~" * 39 + "7\n") * (tokens // 80)


def plant(agent, name, tokens=0):
    """Writes a file, and returns the word at its end, which nobody can say without having read it."""
    word = secrets.token_hex(6)
    (agent.project / name).write_text(f"{filler(tokens)}{word}\n")
    return word


def reuse(first, second):
    """The second request must find the first and its answer in the cache, but for two pages."""
    assert second.cached >= first.prompt + first.output - 2 * PAGE, (first, second)
    return (
        f"{first.prompt:,} tokens in and {first.output} out; "
        f"then {second.prompt:,} in, of which {second.cached:,} from the cache"
    )


def run_a_tool(agent):
    word = plant(agent, "note.txt")
    turn = agent.ask("Run: cat note.txt;")
    assert (turn.status, turn.answer, len(turn.usages)) == (0, f"It ends with {word}", 2), turn
    return reuse(*turn.usages)


def resume_a_session(agent):
    """A new process sends the history as the agent had stored it, and a second message of the user's."""
    plant(agent, "first.txt")
    word = plant(agent, "second.txt")
    earlier = agent.ask("Run: cat first.txt;")
    assert earlier.status == 0, earlier
    turn = agent.ask("Run: cat second.txt;", resume=True)
    assert (turn.status, turn.answer, len(turn.usages)) == (0, f"It ends with {word}", 2), turn
    assert turn.usages[0].prompt > earlier.usages[-1].prompt, "it began a new session"
    return reuse(earlier.usages[-1], turn.usages[0])


def load_a_deferred_tool(agent):
    turn = agent.ask("Load: NotebookEdit;")
    assert (turn.status, turn.answer, len(turn.usages)) == (0, "Loaded NotebookEdit", 2), turn
    return reuse(*turn.usages)


def compact_near_the_limit(agent):
    """Codex goes by the server's `usage`. It is told of a context that its first turn nearly fills."""
    agent.resize(SMALL_CONTEXT)
    earlier = agent.ask(filler(SMALL_CONTEXT // 4))
    assert earlier.status == 0, earlier
    turn = agent.ask("Hello", resume=True)
    assert (turn.status, turn.answer) == (0, "Hello"), turn
    assert [each["type"] for each in agent.records()].count("compacted") == 1, turn
    return f"it compacted after a prompt of {earlier.usages[-1].prompt:,} tokens, in a context of {SMALL_CONTEXT:,}"


def compact_after_an_overflow(agent):
    """Claude Code is not told the context's size, so only the server's refusal can make it compact."""
    agent.forget("CLAUDE_CODE_MAX_CONTEXT_TOKENS")
    plant(agent, "first.txt", RESULT_TOKENS)
    word = plant(agent, "second.txt", RESULT_TOKENS)
    turn = agent.ask("Run: cat first.txt;\nRun: cat second.txt;")
    assert (turn.status, turn.answer) == (0, f"It ends with {word}"), turn
    (compaction,) = [each["compact_metadata"] for each in turn.events if each.get("subtype") == "compact_boundary"]
    assert compaction["trigger"] == "auto", compaction
    assert turn.usages[-2].prompt + RESULT_TOKENS > CONTEXT, turn.usages
    return f"prompts of {', '.join(f'{usage.prompt:,}' for usage in turn.usages)} tokens, the last after compacting"


def report_a_full_context(agent):
    words = {ClaudeCode: "Prompt is too long", Codex: "Codex ran out of room in the model's context window"}
    if isinstance(agent, ClaudeCode):
        agent.forget("CLAUDE_CODE_MAX_CONTEXT_TOKENS")
    turn = agent.ask(filler(CONTEXT))
    assert turn.status == 1, turn
    assert turn.answer.startswith(words[type(agent)]), turn
    return f"it says: {turn.answer[:100]}"


TRIALS = [
    (ClaudeCode, run_a_tool),
    (ClaudeCode, resume_a_session),
    (ClaudeCode, load_a_deferred_tool),
    (ClaudeCode, report_a_full_context),
    (ClaudeCode, compact_after_an_overflow),
    (Codex, run_a_tool),
    (Codex, resume_a_session),
    (Codex, report_a_full_context),
    (Codex, compact_near_the_limit),
    (Opencode, run_a_tool),
]
