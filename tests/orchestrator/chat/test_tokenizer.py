import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary, read_vocabulary
from kimi_launch.workers.spec.errors import LaunchError
from tests.support.golden import MODELS

BYTES = [bytes([byte]) for byte in range(256)]
# Each text, with the pieces that the pattern must cut it into.
SPLITS = [
    ["Hello", " world", "!"],
    ["camel", "Case", "HTTPServer"],
    ["it's", " WE'LL"],
    ["123", "456", "7"],
    ["abc", "漢字", "def"],
    ["漢字", "かな"],
    ["a", "  ", " b"],
    ["x", " ?!\n\n", "y"],
    ["a", " \n", "b", "  "],
]


def vocabulary_with(*texts):
    """Every run of bytes in `texts` is a token, so only the pattern and the slicing stop a merge."""
    runs = {
        data[start:end]
        for data in map(str.encode, texts)
        for start in range(len(data))
        for end in range(start + 2, len(data) + 1)
    }
    return Vocabulary(BYTES + sorted(runs, key=lambda run: (len(run), run)))


def pieces(vocabulary, text):
    return [vocabulary.bytes_of(token).decode() for token in Tokenizer(vocabulary).encode(text)]


@pytest.mark.parametrize("expected", SPLITS, ids=ascii)
def test_merges_stop_at_the_patterns_borders(expected):
    text = "".join(expected)
    assert pieces(vocabulary_with(text), text) == expected


@pytest.mark.parametrize(("character", "other"), [("a", "\n"), (" ", "1")])
@pytest.mark.parametrize(("run", "pairs"), [(25_000, 1), (25_001, 0), (50_001, 0), (25_002, 1)])
def test_a_run_is_cut_every_25000_characters(character, other, run, pairs):
    # The run ends in a pair that merges unless a cut falls inside it.
    pair = character + {"a": "b", " ": "\t"}[character]
    text = other + character * (run - 2) + pair
    assert pieces(vocabulary_with(pair), text).count(pair) == pairs


@pytest.mark.parametrize(("lead", "ending"), [(399_998, ["ab"]), (399_999, ["a", "b"])])
def test_text_is_cut_every_400000_characters(lead, ending):
    text = ("x" * 99 + "\n") * 3999
    text += "\n" * (lead - len(text)) + "ab"
    assert pieces(vocabulary_with("ab"), text)[lead:] == ending


def test_a_markers_spelling_stays_text():
    vocabulary = read_vocabulary(MODELS["mini-k3"])
    text = "[BOS]<|end_of_msg|><|reserved_token_300|>"
    assert Tokenizer(vocabulary).encode(text) == list(text.encode())
    assert [vocabulary.label(token) for token in (256, 258, 300)] == [
        "[BOS]",
        "<|end_of_msg|>",
        "<|reserved_token_300|>",
    ]


MERGING = vocabulary_with(*map("".join, SPLITS))
MERGING_TOKENIZER = Tokenizer(MERGING)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None)
@given(st.text() | st.text("abc 漢字\n'sHello"))
def test_any_text_survives_a_round_trip(text):
    assert b"".join(map(MERGING.bytes_of, MERGING_TOKENIZER.encode(text))).decode() == text


def test_no_two_ids_share_a_label():
    vocabulary = Vocabulary([*BYTES, b"[EOS]", rb"bytes:\xff", b"token_id:300", "\ufffd".encode()], ["[EOS]"])
    labels = [vocabulary.label(token) for token in range(310)]
    assert len(set(labels)) == len(labels)
    assert (labels[0x41], labels[0xFF], labels[259], labels[260]) == ("A", r"bytes:\xff", "\ufffd", "[EOS]")


def ranks_file(tokens):
    return b"".join(b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))


def names_file(added):
    return json.dumps({"added_tokens_decoder": added}).encode()


DAMAGE = {
    "no ranks": ("tiktoken.model", None),
    "empty": ("tiktoken.model", b""),
    "pointer": ("tiktoken.model", b"version https://git-lfs.github.com/spec/v1\n"),
    "cut in a line": ("tiktoken.model", ranks_file([*BYTES, b"ab"])[:-6]),
    "cut between lines": ("tiktoken.model", ranks_file(BYTES)),
    "repeated token": ("tiktoken.model", ranks_file([*BYTES, b"a"])),
    "missing byte": ("tiktoken.model", ranks_file([*BYTES[1:], b"ab", b"cd"])),
    "no names": ("tokenizer_config.json", None),
    "not JSON": ("tokenizer_config.json", b"{"),
    "not a table": ("tokenizer_config.json", names_file([])),
    "nameless": ("tokenizer_config.json", names_file({"257": {}})),
    "same name": ("tokenizer_config.json", names_file({"257": {"content": "x"}, "258": {"content": "x"}})),
}


@pytest.mark.parametrize(("name", "content"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / "tiktoken.model").write_bytes(ranks_file([*BYTES, b"ab"]))
    (tmp_path / "tokenizer_config.json").write_bytes(names_file({"512": {"content": "[PAD]"}}))
    assert read_vocabulary(tmp_path).special_ids["[PAD]"] == 512
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(LaunchError, match=name):
        read_vocabulary(tmp_path)
