"""This module finds the servers that shell text would start, inside whatever wraps their commands."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kimi_launch.orchestrator.convert.engines import engine_of, translate
from kimi_launch.orchestrator.convert.files import read_text, read_yaml
from kimi_launch.orchestrator.convert.notes import Notes
from kimi_launch.orchestrator.convert.options import Options
from kimi_launch.orchestrator.convert.server import Server
from kimi_launch.orchestrator.convert.shell import ASSIGNMENT, UNKNOWN, Command, Shell
from kimi_launch.orchestrator.recipe import RecipeError
from kimi_launch.orchestrator.recipe.foreign_flags import Engine

MAX_NESTING = 4  # of commands in quotes, as after `bash -c` or `ssh`
MAX_COMMANDS = 256

_PROGRAMS: dict[tuple[str, str], Engine] = {
    ("vllm", "serve"): "vllm",
    ("vllm.entrypoints.cli.main", "serve"): "vllm",
    ("-m", "vllm.entrypoints.openai.api_server"): "vllm",
    ("-m", "vllm.entrypoints.api_server"): "vllm",
    ("-m", "dynamo.vllm"): "vllm",
    ("sglang", "serve"): "sglang",
    ("-m", "sglang.launch_server"): "sglang",
    ("-m", "sglang_router.launch_server"): "sglang",
    ("-m", "dynamo.sglang"): "sglang",
}
_MENTION = re.compile("|".join(rf"{re.escape(first)}\s+{re.escape(second)}" for first, second in _PROGRAMS))
_ONLY_MENTION = ("echo", "printf", "grep", "pgrep", "pkill")
_VLLM_IMAGE = re.compile(r"([\w.:-]+/)*vllm[-_]openai[\w.:@-]*")  # whose entry point is `vllm serve`


def servers_in(text: str, folder: Path, notes: Notes, engine: Engine | None) -> list[Server]:
    """Returns a server for each command that starts one. A `--config` file is looked for here, and then in `folder`."""
    servers: list[Server] = []
    for command in _unwrapped(Shell(notes), text, 0):
        if not (found := _server_command(command.words, engine)):
            program = command.words[:3] if command.words[1:2] == ["-m"] else [os.path.basename(command.words[0])]
            notes.leave_out([" ".join(program).replace(UNKNOWN, "$")], "other commands than a server's")
            continue
        if len(servers) == MAX_COMMANDS:
            raise RecipeError(f"there are over {MAX_COMMANDS} servers' commands; give one of each kind")
        options, wrapper = Options(found[0], notes), command.words[: found[1]]
        options.read_words(command.words[found[1] :])
        if config := options.text("config"):
            path = config if os.path.exists(config) else str(folder / config)
            options.read_mapping(read_yaml(read_text(path), path, notes))
        options.read_env(command.exported | _variables(wrapper, notes))
        servers.append(translate(options))
        if servers[-1].role is None:
            _take_role_from_comment(servers[-1], command.comment.lower(), notes)
    return servers


def _unwrapped(shell: Shell, text: str, depth: int) -> Iterator[Command]:
    """Yields the text's commands. One that carries a server's command in quotes or on stdin gives way to that."""
    if depth > MAX_NESTING:
        raise RecipeError(f"commands are nested more than {MAX_NESTING} deep; give the server's own command")
    for command in shell.commands(text):
        scripts = [word for word in (*command.words, command.stdin) if _MENTION.search(word)]
        if command.words[0] in _ONLY_MENTION:
            continue
        if not scripts:
            yield command
        for script in scripts:
            outer = _variables([word for word in command.words if word not in scripts], shell.notes)
            shell.variables |= outer
            for inner in _unwrapped(shell, script, depth + 1):
                yield Command(inner.words, outer | inner.exported, inner.comment or command.comment)


def _server_command(words: Sequence[str], engine: Engine | None) -> tuple[Engine, int] | None:
    """Returns the engine that these words start, and the index of its first argument."""
    for index in range(1, len(words)):
        if found := _PROGRAMS.get((os.path.basename(words[index - 1]), words[index])):
            return found, index + 1
    for index, word in enumerate(words):
        if len(word) < 256 and _VLLM_IMAGE.fullmatch(word) and "run" in words[:index] and words[index - 1] != "--name":
            return "vllm", index + 1 + (list(words[index + 1 : index + 2]) == ["serve"])
    if words[0].startswith("-"):
        return engine or engine_of(word for word in words if word.startswith("-")), 0
    return None


def _variables(wrapper: Sequence[str], notes: Notes) -> dict[str, str]:
    """Returns the variables that are set before a server's program, as by the shell, `env` or `docker run -e`."""
    if programs := [word for word in wrapper if os.path.basename(word) in ("docker", "podman", "srun", "apptainer")]:
        notes.leave_out((f"{word}'s own options" for word in programs), "paths must be those outside any container")
    matches = (ASSIGNMENT.fullmatch(word.removeprefix("--env=")) for word in wrapper)
    return {match[1]: match[3] for match in matches if match and match[1].isupper()}


def _take_role_from_comment(server: Server, comment: str, notes: Notes) -> None:
    """vLLM's two sides may have the same options, and then only a comment tells them apart."""
    if ("prefill" in comment) != ("decode" in comment):
        server.role = "prefill" if "prefill" in comment else "decode"
        notes.remark(f"a server with kv_role kv_both is on the {server.role} side, as the comment above it says")
