"""The commands and Python examples of the manual work. ways.py lists those that are not run in full."""

import re
import shlex

import pytest

from tests.docs.desk import Desk
from tests.docs.pages import COMMANDS, Page, blocks_of, commands_in
from tests.docs.ways import PYTHON, SCRIPTS, WAYS, in_full, shows, way_of
from tests.support.golden import ROOT


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    with Desk(tmp_path_factory.mktemp("desk")) as desk:
        yield desk


def parse_only(desk, lines, status=0):
    return desk.shell(shlex.join(["python", "tests/docs/parse_only.py", *lines]), status=status, cwd=ROOT)


def test_every_command_has_a_way_to_be_run():
    assert [command for command in COMMANDS if way_of(command) is None] == [], "add a line to tests/docs/ways.py"
    assert [way.pattern for way in WAYS if way not in map(way_of, COMMANDS)] == [], "no page shows these any more"
    assert all(way_of(command).run is in_full for command in COMMANDS if command.output is not None)
    assert all(way.run or way.why_not_in_full for way in WAYS)


def test_commands_are_found_however_they_are_shown(tmp_path):
    text = "Run\n\n    a 1  # indented\n\n```\nb \\\n2\n```\n\n- item\n\n  ```console\n  $ c\n  out\n  ```\n"
    (tmp_path / "page.md").write_text(text)
    found = [command[1:] for block in Page(tmp_path / "page.md").blocks for command in commands_in(block)]
    assert found == [("a 1", None), ("b 2", None), ("c", "out\n")]


def test_shown_output_may_leave_out_only_what_it_marks():
    assert shows("a\n...\nd\n", "a\nb\nc\nd\n")
    assert not shows("a\nd\n", "a\nb\nd\n")
    assert not shows("a\n...\nd\n", "a\nb\nd\ne\n")


@pytest.mark.ray
@pytest.mark.parametrize(
    "command",
    [command for command in COMMANDS if (way := way_of(command)) and way.run],
    ids=lambda command: f"{command.where} {command.line[:50]}",
)
def test_a_command_works(desk, command):
    way_of(command).run(desk, command)


@pytest.mark.ray
@pytest.mark.parametrize("block", blocks_of("python"), ids=lambda block: block.where)
def test_a_python_example_works(desk, block):
    (desk.folder / "example.py").write_text(desk.addressed(block.text))
    desk.shell("python example.py")


@pytest.mark.slow
def test_scripts_take_the_arguments_shown(desk):
    lines = [re.sub(f"^{PYTHON}", "", command.line) for command in COMMANDS if way_of(command) is SCRIPTS]
    # The last line must fail, which shows that a wrong flag is noticed.
    output = parse_only(desk, [*lines, "benchmarks/host_time.py --no-such-flag"], status=2)
    assert set(lines) <= set(output.splitlines()), output
    assert "unrecognized arguments: --no-such-flag" in output
