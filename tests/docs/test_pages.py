"""What the manual links to, names and quotes is there."""

import json
import re
import tomllib
from functools import cache

import pytest
import yaml

import kimi_launch
from tests.docs.pages import BLOCKS, PAGES, Page, blocks_of
from tests.support.golden import ROOT

FOLDERS = (
    ".ci",
    "benchmarks",
    "docs",
    "kernels",
    "orchestrator",
    "recipes",
    "slurm",
    "src",
    "tests",
    "training",
    "workers",
)
SOURCE_PATH = re.compile(rf"[\w./-]+(\.py|\.sh|\.sbatch|/)|({'|'.join(map(re.escape, FOLDERS))})/[\w./-]+")
MADE_AT_RUN_TIME = ("runs/", "ray-logs/", "profiles/")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def sources():
    return [path for folder in FOLDERS for path in (ROOT / folder, *(ROOT / folder).rglob("*"))]


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.path.parent / name if name else page.path
    return target.exists() and (not anchor or anchor in Page(target).anchors)


@each_page
def test_links_and_anchors_resolve(page):
    assert [link for link in page.links if "://" not in link and not resolves(page, link)] == []


@each_page
def test_named_source_paths_exist(page):
    """A page may leave out the folders that its context gives."""
    words = {word for span in page.code_spans for word in span.split() if SOURCE_PATH.fullmatch(word)}
    named = {f"/{word.rstrip('/')}" for word in words if not word.startswith(MADE_AT_RUN_TIME)}
    paths = [str(path) for path in sources()]
    assert [name for name in named if not any(path.endswith(name) for path in paths)] == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert {str(page.path.relative_to(ROOT)) for page in others} - set(readme.links) == set()


def test_pages_that_the_source_names_exist():
    texts = (path.read_text() for path in sources() if path.suffix == ".py")
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_block_is_in_a_language_that_is_checked():
    checked = ("sh", "console", "python", "yaml", "json", "toml")
    assert [block.where for block in BLOCKS if block.language not in (*checked, "text")] == []


@pytest.mark.parametrize("block", blocks_of("yaml"), ids=lambda block: block.where)
def test_a_yaml_block_reads_and_passes_preflight(block, tmp_path):
    """Most are fragments, so they are laid over a whole recipe."""
    if "scrape_configs" in yaml.safe_load(block.text):  # Prometheus's, not ours
        return
    whole = yaml.safe_load((ROOT / "recipes/tep16_b200.yaml").read_text())
    rest = {key: value for key, value in whole.items() if key not in yaml.safe_load(block.text)}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(rest) + block.text)
    report = kimi_launch.check(tmp_path / "recipe.yaml")
    assert (report.problems, [warning for warning in report.warnings if warning.code == "ignored"]) == ((), [])


@pytest.mark.parametrize("block", blocks_of("json"), ids=lambda block: block.where)
def test_a_json_block_reads(block):
    assert json.loads(block.text)


@pytest.mark.parametrize("block", blocks_of("toml"), ids=lambda block: block.where)
def test_a_toml_block_reads(block):
    assert tomllib.loads(block.text)
