"""This module splits shell text into commands and words. It runs nothing, and never reads the real environment.

`shlex` would not do, since it forgets which words were quoted, and so which variables to expand. Text that was pasted
from a web page is also not always valid shell.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from kimi_launch.orchestrator.convert.notes import Notes
from kimi_launch.orchestrator.recipe import RecipeError
from kimi_launch.orchestrator.recipe.document import MAX_BYTES

MAX_WORDS = 20_000
UNKNOWN = "\ue000"  # stands in a word wherever only running the script would give the text
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)

_TYPOGRAPHY = str.maketrans("\u00a0\u2010\u2011\u2212\u2018\u2019\u201c\u201d", " ---''\"\"", "\u200b\ufeff")
_EXPANSION = r"\$\{(?:[^{}\n]|\{[^{}\n]*\})*+\}|\$\((?:[^()]|\([^()]*\))*+\)|\$\w+|\$[@*?!#$]|`[^`]*`"
_PLACEHOLDER = r"<[^\s<>]+>|<[A-Za-z]+(?:[ ][A-Za-z]+)+>|\{\{\w+\}\}"  # as a guide writes what its reader must fill in
_PIECE = re.compile(
    rf"""(?P<unknown>{_PLACEHOLDER})|'(?P<single>[^']*)'|"(?P<double>(?:\\.|{_EXPANSION}|[^"\\])*+)"
    |(?P<expansion>{_EXPANSION})|\\(?P<escaped>.)|(?P<plain>[^\s'"\\$`;&|()<>{{]+|[${{])""",
    re.DOTALL | re.VERBOSE,
)
_BETWEEN_WORDS = re.compile(
    rf"""(?P<space>[^\S\n]+|\\[^\S\n]*(?:\#[^\n]*)?(?:\n|\Z)|\\[ ])|(?P<comment>\#[^\n]*)
    |<<-?[ ]*['"\\]?(?P<heredoc>\w+)['"]?|(?P<redirect>(?!{_PLACEHOLDER})[\d&]?[<>]+&?)|(?P<end>&&|\|\||[\n;&|()])""",
    re.VERBOSE,
)
_IN_DOUBLE_QUOTES = re.compile(rf'\\([$`"\\\n])|({_EXPANSION})')
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\])?(?::?([-=?])(.*))?\}", re.DOTALL)
_OPENERS, _CLOSERS = ("if", "case", "for", "while", "until"), ("fi", "esac", "done")
_KEYWORDS = ("if", "then", "else", "elif", "do", "{", "}", "!", "$", *_CLOSERS)
_DECLARERS = ("export", "local", "readonly", "declare")
_SPLIT = "\ue001"  # parts the words of an array, or of a variable that is not in quotes


@dataclass
class Command:
    """This is one simple command, with its variables expanded."""

    words: list[str]
    exported: dict[str, str]
    comment: str  # the last one above it
    stdin: str = ""  # a here-document


@dataclass
class Shell:
    """A shell reads scripts, and remembers the variables that they assign."""

    notes: Notes
    variables: dict[str, str] = field(default_factory=dict)
    exported: dict[str, str] = field(default_factory=dict)
    _blocks: list[str] = field(default_factory=list)
    _words_read: int = 0
    _expanded: int = 0  # characters

    def commands(self, text: str) -> list[Command]:
        found: list[Command] = []
        text = re.sub(r"\r\n?", "\n", text).translate(_TYPOGRAPHY)
        text = re.sub(r"(?<!\S)[\u2013\u2014](?=\w)", "--", text)
        text = re.sub(r"(?m)^>>? +(?=--?[A-Za-z])", " ", text)  # a terminal's prompt for a continued line
        text = re.sub(r" [`^] *\n(?=[ \t]*--?[A-Za-z])", " \\\\\n", text)  # PowerShell's and cmd's continued lines
        for words, comment, stdin, is_conditional in self._statements(text):
            self._follow_blocks(words)
            if words and words[0].startswith("-") and found:  # A comment or a lost backslash has cut a command.
                found[-1].words += words
            elif words and (words[0] in _DECLARERS or all(map(ASSIGNMENT.fullmatch, words))):
                self._declare(words, is_conditional=is_conditional or bool(self._blocks))
            elif words and words[0] not in _OPENERS:
                found.append(Command(words, dict(self.exported), comment, stdin))
        return found

    def _follow_blocks(self, words: list[str]) -> None:
        """Takes the keywords off the start of `words`, and keeps count of the blocks that they open and close."""
        while words:
            if words[0] in _OPENERS:
                self._blocks.append(words[0])
                if words[0] not in ("if", "case"):
                    self.notes.remark("a loop is read once; if it starts several servers, set `instances`")
            elif words[0] in _CLOSERS and self._blocks:
                self._blocks.pop()
            if words[0] not in _KEYWORDS:
                return
            del words[0]

    def _declare(self, words: list[str], *, is_conditional: bool) -> None:
        for word in words:
            name = word
            if match := ASSIGNMENT.fullmatch(word):
                name, appends, value = match.groups()
                before = self.variables.get(name)
                if is_conditional and appends:
                    value = f"{before or ''}{_SPLIT}{UNKNOWN}{name}"
                elif is_conditional and before not in (None, value):
                    value = UNKNOWN + name
                elif appends:
                    value = (before or "") + value
                self._count_expansion(value)
                self.variables[name] = value
            if name in self.variables and (words[0] == "export" or name in self.exported):
                self.exported[name] = self.variables[name]

    def _statements(self, text: str) -> Iterator[tuple[list[str], str, str, bool]]:
        """Yields each statement's words, comment and here-document, and whether it follows `&&` or `||`."""
        words: list[str] = []
        at, comment, heredoc, ended_by, is_target, in_array = 0, "", "", "", False, False
        while at < len(text):
            self._count_word()
            gap = _BETWEEN_WORDS.match(text, at)
            if gap is None:
                word, at = self._word(text, at)
                if in_array:
                    words[-1] += _SPLIT + word
                elif ASSIGNMENT.fullmatch(word):
                    words.append(word)
                elif not is_target:
                    words += filter(None, word.split(_SPLIT))
                is_target = False
                continue
            at, heredoc = gap.end(), gap["heredoc"] or heredoc
            is_target = is_target or bool(gap["redirect"])
            if gap["comment"] and not words:
                comment = gap["comment"]
                if comment.startswith("#SBATCH"):
                    self.notes.leave_out(["#SBATCH lines"], "the `slurm` section takes a job's options")
            elif in_array or (gap["end"] == "(" and words and words[-1].endswith("=")):
                in_array = gap["end"] != ")"
            elif gap["end"]:
                stdin = ""
                if heredoc and gap["end"] == "\n":
                    last = re.compile(rf"(?m)^[ \t]*{heredoc}$|\Z").search(text, at)
                    assert last is not None
                    stdin, at, heredoc = text[at : last.start()], last.end(), ""
                yield words, comment, stdin, ended_by in ("&&", "||")
                words, ended_by, is_target = [], gap["end"], False
        yield words, comment, "", ended_by in ("&&", "||")

    def _word(self, text: str, start: int) -> tuple[str, int]:
        """Returns the word that starts here, and where it ends."""
        parts, at = [], start
        is_assignment = re.compile(r"[A-Za-z_]\w*\+?=").match(text, start)
        while (piece := _PIECE.match(text, at)) and not (piece["escaped"] == "\n" and text[at + 2 : at + 3] in " \t-"):
            self._count_word()
            at = piece.end()
            if piece["expansion"]:
                value = self._expand(piece["expansion"])
                parts.append(value if is_assignment else re.sub(r"\s+", _SPLIT, value))
            elif piece["double"]:
                parts.append(self._expand_within(piece["double"]))
            elif piece["unknown"]:
                parts.append(UNKNOWN + piece["unknown"].strip("<>{}"))
            else:
                parts.append(piece["single"] or piece["plain"] or (piece["escaped"] or "").strip("\n"))
        if at == start:
            line = text.count("\n", 0, at) + 1
            raise RecipeError(f"line {line}: this {text[at]} is never closed; paste the whole command")
        return "".join(parts), at

    def _expand_within(self, text: str) -> str:
        return _IN_DOUBLE_QUOTES.sub(lambda part: self._expand(part[2]) if part[2] else part[1].strip("\n"), text)

    def _expand(self, expansion: str) -> str:
        self._count_word()
        if not (match := _VARIABLE.fullmatch(expansion)):
            return UNKNOWN + (expansion[1] if len(expansion) == 2 else "(...)")
        name = match[1] or match[2]
        value = self.variables.get(name)
        if not value and match[3] in ("-", "="):
            value = self._expand_within(match[4]).strip("\"'")
        self._count_expansion(value or "")
        return UNKNOWN + name if value is None else value

    def _count_word(self) -> None:
        self._words_read += 1
        if self._words_read > MAX_WORDS:
            raise RecipeError(f"the text has over {MAX_WORDS:,} words and separators; give only the servers' commands")

    def _count_expansion(self, value: str) -> None:
        self._expanded += len(value)
        self._words_read += value.count(" ") + value.count(_SPLIT)
        if self._expanded > MAX_BYTES:
            raise RecipeError("the variables expand to over 1 MB; give only the servers' commands")
