from pathlib import Path

import pytest

from kimi_launch.orchestrator.recipe import RecipeError, read_recipe
from kimi_launch.orchestrator.recipe.reading import shipped_recipes

CLEAN = """\
# Café cluster
cluster:
  gpu: gb300
tensor_parallel_size: 16
enable_attention_dp: true
max_seq_len: 131072
kv_cache_config:
  free_gpu_memory_fraction: 0.25
  host_cache_size: 34359738368
"""


@pytest.fixture
def read(tmp_path):
    def read(contents, *overrides):
        (tmp_path / "r.yaml").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return read_recipe(tmp_path / "r.yaml", overrides)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("16", '"16"').replace("0.25", "'0.25'").replace("true", '"True"'),
        CLEAN.replace("gb300", "GB300").replace("true", "yes").replace("0.25", "25e-2"),
        CLEAN.replace("34359738368", "32 GiB").replace("131072", "131,072"),
        CLEAN.replace("34359738368", "32gib").replace("131072", "131_072"),
        f"---\n{CLEAN}server:\nkernels: {{}}\nspeculative_config:\nmax_batch_size:\n...\n",
        CLEAN.replace("34359738368", "32,768 MiB").replace("  ", "\u00a0\u00a0") + "speculative_config: {}\n---\n",
        CLEAN.replace("34359738368", "32G"),
        CLEAN.replace("  gpu: gb300", "  <<: {gpu: b200}\n  gpu: gb300"),
    ],
    ids=lambda _: "",
)
def test_as_people_save_it(read, saved):
    recipe = read(saved)
    assert recipe == read(CLEAN)
    assert (recipe.cluster.gpu, recipe.kv_cache_config.host_cache_size) == ("gb300", 32 * 2**30)


def test_text_is_not_guessed_at(read):
    recipe = read("slurm: {time: 12:00:00, account: 0123}\ncluster: {env: {NCCL_IB_DISABLE: 1, MODE: off}}")
    assert (recipe.slurm.time, recipe.slurm.account) == ("12:00:00", "0123")
    assert recipe.cluster.env == {"NCCL_IB_DISABLE": "1", "MODE": "off"}


def test_null_turns_graphs_off(read):
    assert read(CLEAN).cuda_graph_config is not None
    assert read(CLEAN, "cuda_graph_config=null").cuda_graph_config is None


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}x]\n" for i in range(12))


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        (CLEAN.replace("  gpu", "\tgpu"), "line 3: a tab"),
        (CLEAN + "max_seq_len: 8", "line 10: max_seq_len is repeated from line 6"),
        (CLEAN.replace("16", "sixteen"), "line 4: tensor_parallel_size is 'sixteen'; it must be a whole number"),
        (CLEAN.replace("16", "true"), "line 4: tensor_parallel_size"),
        (CLEAN.replace("16", "1,6"), "line 4: tensor_parallel_size"),
        (CLEAN.replace("16", "0"), "line 4: .* greater than or equal to 1"),
        (CLEAN.replace("0.25", "25"), "line 8: kv_cache_config.free_gpu_memory_fraction .* less than or equal to 1"),
        (CLEAN.replace("0.25", ".nan"), "line 8"),
        (CLEAN.replace("gb300", "a100"), "line 3: cluster.gpu is 'a100'; it must be 'h100'"),
        (CLEAN + "server: 8000", "line 10: server is '8000'; it must be a section"),
        (CLEAN + "max_bach_size: 3", r"line 10: unknown key max_bach_size; did you mean max_batch_size\?"),
        (CLEAN + "tokens_per_block: 32", r"did you mean kv_cache_config.tokens_per_block\?"),
        (CLEAN + "  max_num_tokens: 32", "unknown key kv_cache_config.max_num_tokens; did you mean max_num_tokens"),
        (CLEAN + "---\n" + CLEAN, "line 12: a second document"),
        (CLEAN.replace("34359738368", "1,5 GiB"), "line 9: .* it must be a size"),
        (CLEAN.replace("34359738368", "32 GiB x 8"), "line 9: .* it must be a size"),
        (CLEAN + "kv_cache_config.dtype: fp8", "write `kv_cache_config:` with `dtype:` indented below"),
        (CLEAN + "tp_size: 8", "did you mean tensor_parallel_size"),
        (CLEAN + "kv_cache_dtype: fp8", r"did you mean kv_cache_config\.dtype"),
        ("gpus_per_node: 4\ncluster: {gpus_per_node: 8}", "line 1: gpus_per_node is another name for"),
        ('model: "\\U99999999"', "no character"),
        ('model: "~a\\0b"', "line 1: model has a NUL"),
        ("a: [1, 2", "line 1"),
        ("a: \x07", "line 1: control character"),
        ("", "is empty"),
        ("- a", "key: value"),
        (CLEAN + "#" * 10**6, "1 MB"),
        (ALIAS_BOMB, "more than 10,000 values"),
        ("a: &a [*a]", "nested more than 16 deep"),
        ("a: " + "[" * 100_000, "nested more than 16 deep"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_named_with_its_line(read, saved, named):
    with pytest.raises(RecipeError, match=named):
        read(saved)


def test_overrides_reach_into_sections_and_the_last_wins(read):
    recipe = read(CLEAN, "kv_cache_config.max_tokens=9", "server={port: 1}", "server.port=2", "max_seq_len=null")
    assert (recipe.kv_cache_config.max_tokens, recipe.kv_cache_config.free_gpu_memory_fraction) == (9, 0.25)
    assert (recipe.server.port, recipe.max_seq_len) == (2, None)
    assert read_recipe(recipe) == read_recipe(recipe.model_dump(mode="json")) == recipe


@pytest.mark.parametrize(
    "override", ["max_seq_len", "=3", "a..b=1", "max_seq_len=[", "max_seq_len=x", "max_seq_len.a=1"]
)
def test_a_bad_override_is_blamed_in_place_of_the_file(read, override):
    with pytest.raises(RecipeError, match=r"^--set"):
        read(CLEAN, override)


def test_paths_are_relative_to_where_they_are_written(read, tmp_path, monkeypatch):
    (tmp_path / "weights" / "k3").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "weights")
    recipe = read("model: weights/k3\nserver: {api_key_file: key}")
    assert (recipe.model, recipe.server.api_key_file) == (str(tmp_path / "weights/k3"), str(tmp_path / "key"))
    assert read("kernels: {tuning: tuning.json}").kernels.tuning == str(tmp_path / "tuning.json")
    assert read("kernels: {cache_dir: kernels}").kernels.cache_dir == str(tmp_path / "kernels")
    assert read(CLEAN, "kernels.cache_dir=~/kernels").kernels.cache_dir == str(Path.home() / "kernels")
    assert read(CLEAN, "model=k3").model == recipe.model
    assert read("model: someone/k3").model == "someone/k3"


def test_shipped_recipes_go_by_name_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {"demo", "tep16_b200", "dep16_gb300", "tep8_gb300"} <= set(shipped_recipes())
    assert read_recipe("tep16_b200") == read_recipe("recipes/tep16_b200.yaml")
    with pytest.raises(RecipeError, match=r"tep17 does not exist.*tep16_b200"):
        read_recipe("tep17")
