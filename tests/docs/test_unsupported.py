"""docs/unsupported.md names everything that the product's own tables refuse."""

import re
from importlib import import_module

import pytest

from kimi_launch.orchestrator.recipe.tensorrt_llm import LACKING
from kimi_launch.orchestrator.server.fields import UNSUPPORTED
from tests.support.golden import ROOT

PAGE = (ROOT / "docs/unsupported.md").read_text()


def names_in(text):
    return {word for span in re.findall(r"`([^`]+)`", text) for word in re.findall(r"\w+", span)}


def refused_on(route):
    rows = (line.split("|") for line in PAGE.splitlines() if line.startswith("|"))
    return names_in(" ".join(cells[2] for cells in rows if route in cells[1]))


def test_the_fields_that_no_route_takes():
    assert refused_on(" All ") == UNSUPPORTED.keys()


@pytest.mark.parametrize(
    ("route", "package"),
    [
        ("Completions", "openai.completions"),
        ("Chat completions", "openai.chat"),
        ("Messages", "anthropic"),
        ("Responses", "openai.responses"),
    ],
)
def test_the_fields_that_one_route_refuses(route, package):
    refused = import_module(f"kimi_launch.orchestrator.server.{package}.request")._UNSUPPORTED
    assert refused.keys() - refused_on(route) == set()


def test_the_keys_of_features_that_we_lack():
    assert {path[-1] for path in LACKING} - names_in(PAGE.split("## Other engines' features")[1]) == set()
