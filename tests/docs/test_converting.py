"""The tables of docs/converting.md agree with the code."""

import re

import pytest
import yaml

from kimi_launch.orchestrator.convert.conversion import convert
from kimi_launch.orchestrator.convert.options import spelled
from kimi_launch.orchestrator.recipe.foreign_flags import ENGINE_NAMES, FLAGS
from tests.support.golden import ROOT

PAGE = (ROOT / "docs/converting.md").read_text()


def rows_under(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [line for line in section.splitlines() if line.startswith("|")][2:]


def option_rows():
    for flag in FLAGS:
        names = [f"`{spelled(names[0])}`" if (names := flag.names(engine)) else "" for engine in ENGINE_NAMES]
        yield re.sub(" +", " ", f"| `{flag.key}` | {' | '.join(names)} | {flag.caveat} |")


def test_the_table_of_options_is_the_codes():
    assert rows_under("The options") == list(option_rows())


@pytest.mark.parametrize("row", rows_under("How ranks are counted"), ids=lambda row: row.split("|")[1].strip())
def test_the_flags_of_a_layout_give_its_recipe(row):
    _, vllm, sglang, recipe = (cell.strip(" `") for cell in row.strip("|").split("|"))
    if vllm == "Two servers":
        vllm = "-tp 8 -ep; vllm serve -tp 8 -ep"
    for line in (f"vllm serve {vllm}", f"sglang serve {sglang}"):
        assert yaml.safe_load(convert([line]).text) == yaml.safe_load(f"{{{recipe}}}")
