"""The real agents, each set up with the very lines that docs/agents.md shows."""

import json
import os
import re
import shlex
import subprocess
from typing import NamedTuple

from tests.docs.pages import Page
from tests.support.golden import ROOT

SHOWN_ADDRESS, SHOWN_CONTEXT = "127.0.0.1:8000", "131072"
TIMEOUT_S = 900


class Usage(NamedTuple):
    """One request's, as the agent had it from the server."""

    prompt: int
    cached: int
    output: int


class Turn(NamedTuple):
    status: int
    answer: str  # or the error that the agent showed
    usages: list[Usage]
    events: list[dict]
    stderr: str


class Agent:
    """Has a home folder of its own, and nothing of the caller's environment but the PATH."""

    name = program = None
    settings = None  # the language of the page's block, and the file that it goes in

    def __init__(self, programs, home, *, url, key, context):
        self.home, self.project = home, home / "project"
        self._path = f"{programs}{os.pathsep}{os.environ['PATH']}"
        self.project.mkdir(parents=True)
        (self.project / "KEY_FILE").write_text(key)
        address = url.removeprefix("http://")
        blocks = [
            (block.language, block.text.replace(SHOWN_ADDRESS, address).replace(SHOWN_CONTEXT, str(context)))
            for block in Page(ROOT / "docs/agents.md").blocks
        ]
        (self._lines,) = [text.strip() for language, text in blocks if text.split()[-1] == self.program]
        if self.settings:
            wanted, name = self.settings
            (home / name).parent.mkdir(parents=True)
            (text,) = [text for language, text in blocks if language == wanted]
            (home / name).write_text(text)

    def forget(self, variable):
        """Leaves out the page's line that sets this."""
        kept = [line for line in self._lines.splitlines() if not line.startswith(f"export {variable}=")]
        assert len(kept) == self._lines.count("\n"), f"the page does not set {variable} on a line of its own"
        self._lines = "\n".join(kept)

    def run(self, *arguments, **environment):
        return subprocess.run(
            ["bash", "-c", f'{self._lines} "$@"', "bash", *arguments],
            cwd=self.project,
            env={"HOME": str(self.home), "PATH": self._path, **environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )

    def version(self):
        return next(word for word in shlex.split(self.run("--version").stdout) if word[0].isdigit())


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


class ClaudeCode(Agent):
    name, program = "Claude Code", "claude"

    def ask(self, prompt, *, resume=False):
        options = ["--output-format", "stream-json", "--verbose", "--include-partial-messages"]
        options += ["--continue"] if resume else []
        done = self.run("-p", prompt, *options, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1")
        events, usages = json_lines(done.stdout), []
        for event in (each["event"] for each in events if each["type"] == "stream_event"):
            if event["type"] == "message_start":
                usage = event["message"]["usage"]
            elif event["type"] == "message_delta":
                usage = usage | event["usage"]
                cached = usage["cache_read_input_tokens"]
                usages.append(Usage(usage["input_tokens"] + cached, cached, usage["output_tokens"]))
        answer = "".join(each["result"] for each in events if each["type"] == "result")
        return Turn(done.returncode, answer, usages, events, done.stderr)


class Codex(Agent):
    name, program, settings = "Codex", "codex", ("toml", ".codex/config.toml")

    def resize(self, context):
        file = self.home / self.settings[1]
        file.write_text(re.sub(r"(?<=model_context_window = )\d+", str(context), file.read_text()))

    def records(self):
        """Returns its record of the thread."""
        return [each for file in self.home.rglob("rollout-*") for each in json_lines(file.read_text())]

    def ask(self, prompt, *, resume=False):
        options = ["--json", "--skip-git-repo-check", "-c", "analytics.enabled=false", "-c", "features.plugins=false"]
        earlier = len(self.records())
        done = self.run("exec", *options, *(["resume", "--last"] if resume else []), prompt)
        events = json_lines(done.stdout)
        answers = [each["item"]["text"] for each in events if each.get("item", {}).get("type") == "agent_message"]
        errors = [each["error"]["message"] for each in events if each["type"] == "turn.failed"]
        # Its output has only the turn's sum. Its record has each request's.
        records = [each["payload"] for each in self.records()[earlier:]]
        reports = [each["info"] for each in records if each.get("type") == "token_count"]
        counts = [each["last_token_usage"] for each in reports if each]  # none after a refusal
        usages = [Usage(each["input_tokens"], each["cached_input_tokens"], each["output_tokens"]) for each in counts]
        return Turn(done.returncode, "".join(answers + errors), usages, events, done.stderr)


class Opencode(Agent):
    name, program, settings = "opencode", "opencode", ("json", ".config/opencode/opencode.json")

    def ask(self, prompt):
        done = self.run("run", "--format", "json", prompt, OPENCODE_DISABLE_MODELS_FETCH="1")
        events = json_lines(done.stdout)
        counts = [each["part"]["tokens"] for each in events if each["type"] == "step_finish"]
        usages = [
            Usage(each["input"] + each["cache"]["read"], each["cache"]["read"], each["output"] + each["reasoning"])
            for each in counts
        ]
        answer = "".join(each["part"]["text"] for each in events if each["type"] == "text")
        return Turn(done.returncode, answer, usages, events, done.stderr)
