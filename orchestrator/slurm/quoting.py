"""These functions quote text for a job script's two readers: bash, and sbatch with its own rules."""

import os
import re
import shlex
from collections.abc import Iterable


def shell_word(text: str) -> str:
    """Quotes `text` on one line, since sbatch takes a line that starts with #PBS for a directive even in quotes."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(map(_escaped, text)) + "'"


def _escaped(character: str) -> str:
    if character.isprintable() and character not in "\\'":
        return character
    return "\\n" if character == "\n" else "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))


def shell_words(words: Iterable[str]) -> str:
    return " ".join(map(shell_word, words))


def directive_line(name: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH --{name}"
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"
