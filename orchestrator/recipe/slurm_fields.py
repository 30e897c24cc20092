"""The `slurm` section has these types of values. sbatch parses directives itself, so each must stay one option."""

import re
import shlex
from typing import Annotated

from pydantic import AfterValidator, Field

from kimi_launch.orchestrator.recipe.fields import Text


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("Input should have no line break or other control character")
    return text


def _matching(pattern: str, expected: str) -> AfterValidator:
    def validate(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"Input should be {expected}")
        return text

    return AfterValidator(validate)


def parse_directive(text: str) -> tuple[str, str | None]:
    """Returns the name and value of `--name`, `--name=value` or `--name value`, quoted as in a shell."""
    try:
        words = shlex.split(text.removeprefix("#SBATCH "))
    except ValueError:
        words = []
    if len(words) == 2 and "=" not in words[0] and not words[1].startswith("-"):
        words = ["=".join(words)]
    if len(words) != 1 or not (match := re.fullmatch(r"--([a-z][a-z0-9_-]*)(?:=(.*))?", words[0])):
        raise ValueError("Input should be one long option of sbatch, such as --exclusive or --comment='two words'")
    return match[1], match[2]


def _directive(text: str) -> str:
    parse_directive(text)
    return text


Line = Annotated[Text, Field(min_length=1), AfterValidator(_one_line)]
Name = Annotated[Line, _matching(r"""[^\s"'\\#]+""", "a name without spaces, quotes, backslashes or #")]
TimeLimit = Annotated[
    Line, _matching(r"(?i)([0-9]+-)?[0-9]+(:[0-9]+){0,2}|unlimited|infinite", "a time such as 90, 4:00:00 or 2-12")
]
Directive = Annotated[Line, AfterValidator(_directive)]
Mount = Annotated[Line, _matching(r"[^,:]+(:[^,:]+){0,2}", "one mount, as SOURCE[:TARGET[:FLAGS]]")]
Shell = Annotated[Text, _matching(r"[^\0]*", "free of NUL characters")]
