from typing import NamedTuple

import pytest
import yaml

from kimi_launch.orchestrator.config.resolve import layout_name
from kimi_launch.orchestrator.convert.conversion import convert
from kimi_launch.orchestrator.recipe import read_recipe


class Converted(NamedTuple):
    keys: dict
    notes: str  # on one line
    layout: str


@pytest.fixture
def converted(tmp_path, monkeypatch):
    """Converts a file with this text, and checks that the output reads as the same recipe."""
    monkeypatch.chdir(tmp_path)

    def converted(saved, **options):
        (tmp_path / "input").write_bytes(saved.encode() if isinstance(saved, str) else saved)
        result = convert(["input"], **options)
        (tmp_path / "output.yaml").write_text(result.text)
        assert layout_name(read_recipe("output.yaml")) == layout_name(result.recipe)
        notes = " ".join(" ".join(result.notes).split())
        return Converted(yaml.safe_load(result.text), notes, layout_name(result.recipe))

    return converted
