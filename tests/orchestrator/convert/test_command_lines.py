"""Command lines and scripts, as people paste them."""

import io
import random
from contextlib import suppress

import pytest

from kimi_launch.orchestrator.cli import main
from kimi_launch.orchestrator.convert.conversion import convert
from kimi_launch.orchestrator.recipe import RecipeError

K3 = "moonshotai/Kimi-K3"
FLAGS = f"{K3} -tp 8 -ep --max-model-len 4096"
PLAIN = {"model": K3, "tensor_parallel_size": 8, "max_seq_len": 4096}
PASTED = [
    f"vllm serve {FLAGS}",
    f"$ /opt/venv/bin/vllm serve {K3} \\\n  --tensor-parallel-size=8 \\ \n"
    "  --enable_expert_parallel \\\n  --max-model-len 4K",
    f"vllm serve {K3} \\ -tp 8 \\ -ep \\ --max-model-len 4_096",
    f"```bash\n# it's fast\nvllm serve {K3} \\\n  -tp 8 \\ # ranks\n  # -pp 2 \\\n"
    "  -ep --max-model-len 4096 # why\n```",
    f"vllm serve {K3}\\\n  -tp 8\\\n--enable-expert-parallel\u00a0\u2014max-model-len \u201c4096\u201d",
    f"vllm serve --trust-remote-code {K3} -tp 2 --tensor-parallel 8 -ep --max-model-len 4.096k",
    f"A=1 nohup python3 -u -m vllm.entrypoints.openai.api_server --model {FLAGS} >log 2>&1 &",
    f"docker run --gpus all -e HF_TOKEN=hunter2 vllm/vllm-openai:kimi-k3 --model {FLAGS} --api-key hunter2",
    f"docker run --entrypoint vllm vllm/vllm-openai:latest serve {FLAGS} --hf-token hunter2",
    f"srun -N 2 bash -c 'cd /; exec vllm serve {FLAGS} | tee log'",
    f"ssh node <<EOF\nvllm serve {FLAGS}\nEOF\ncat <<'END'\nit's up\nEND\n",
    f'#!/bin/bash\nset -eu\nM="{K3}"\nTP=${{TP:-8}}\nMORE="-ep --max-model-len 4096"\necho "vllm serve $M"\n'
    'vllm serve "$M" -tp ${TP} $MORE --port $(cat "port file") "$@"',
    f'ARGS=(\n  {K3} -tp 8  # ranks\n)\nARGS+=(-ep --max-model-len 4096)\nvllm serve "${{ARGS[@]}}"',
    f"vllm serve {FLAGS}\nvllm bench serve --model other/model --max-model-len 1",
    f"python -m sglang.launch_server --model {K3} --tp 8 --ep-size 8 --context-len 4Ki --dist-init-addr <ip>:2000",
    f"NCCL_X={{{{NIC}}}} vllm serve --host <your node> --port {{{{PORT}}}} --model {FLAGS}",
    f"```yaml\nmodel-path: {K3}\ntp: 8\nep: 8\ncontext-length: 4096\nport:\n```",
    f"--model-path {K3} --tp-size 8 --moe-a2a-backend deepep --context-length 4096",
    f"model: {K3}\ntensor-parallel-size: 8\nenable-expert-parallel: true\nmax_model_len: 4K",
    f'{{\n "model-path": "{K3}", "tp-size": 8, "ep-size": 8, "context-length": 4096}}',
]


@pytest.mark.parametrize("text", PASTED)
def test_every_way_to_write_it_gives_one_recipe(converted, text):
    result = converted(text)
    assert result.keys == PLAIN
    assert "hunter2" not in result.notes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", [PASTED[1], PASTED[10], PASTED[-2]])
def test_a_file_from_windows_gives_the_same(converted, text, encoding):
    assert converted(text.replace("\n", "\r\n").encode(encoding)) == converted(text)


@pytest.mark.parametrize("gap", [" \\\n> ", " `\r\n>> ", " `\r\n  ", " ^\r\n  "])
@pytest.mark.parametrize("hyphen", "-\u2010\u2011\u2212")
def test_flags_that_were_copied_from_a_terminal_or_a_page_are_kept(converted, gap, hyphen):
    flags = gap.join(["-tp 8", "-ep", "--max-model-len 4096"]).replace("-", hyphen)
    assert converted(f"vllm serve {K3}{gap}{flags}").keys == PLAIN


def test_what_only_a_run_would_give_is_named_as_it_was_written(converted):
    notes = converted(f'vllm serve {FLAGS} "$@" $(cat flags) --speculative-config "$DRAFTS"').notes
    assert "left out: $@, $(...), --speculative-config (only running" in notes


def test_a_certificate_without_a_key_file_holds_its_key(converted):
    tls = converted(f"vllm serve {FLAGS} --ssl-certfile /both.pem").keys["server"]["tls"]
    assert tls == {"cert_file": "/both.pem", "key_file": "/both.pem"}


def test_connectors_that_are_no_list_are_left_out(converted):
    flag = "--kv-transfer-config.kv_connector"
    result = converted(f"vllm serve {FLAGS} {flag} MultiConnector {flag}_extra_config.connectors")
    assert (result.keys, "extra_config.connectors" in result.notes) == (PLAIN, True)


def cache(**keys):
    return {"kv_cache_config": keys}


def drafting(kind, drafts, **keys):
    return {"speculative_config": {"decoding_type": kind, "max_draft_len": drafts, **keys}}


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("vllm serve --max-model-len 128k", {"max_seq_len": 128_000}),
        ("vllm serve --max-model-len 1M", {"max_seq_len": 2**20}),
        ("sglang serve --context-length 1M", {"max_seq_len": 10**6}),
        ("vllm serve --max-model-len -1 --dtype half --kv-cache-dtype nvfp4 -q fp8", {}),
        ("vllm serve --no-enable-prefix-caching", cache(enable_block_reuse=False)),
        ("sglang serve --disable-radix-cache --page-size 32", cache(enable_block_reuse=False, tokens_per_block=32)),
        ("sglang serve --kv-cache-dtype fp8_e4m3", cache(dtype="fp8")),
        ("sglang serve --enable-hierarchical-cache --hicache-size 100", cache(host_cache_size="100GB")),
        ("sglang serve --hicache-size 100", {}),
        ("sglang serve --chunked-prefill-size -1", {"enable_chunked_prefill": False}),
        ("vllm serve --no-async-scheduling", {"disable_overlap_scheduler": True}),
        ("vllm serve --enforce-eager --max-cudagraph-capture-size 8", {"cuda_graph_config": None}),
        ("sglang serve --cuda-graph-bs-decode 1 2 8", {"cuda_graph_config": {"batch_sizes": [1, 2, 8]}}),
        (
            """vllm serve -sc '{"method":"dspark","num_speculative_tokens":3}' -cc.cudagraph_capture_sizes=[4,8]""",
            drafting("DSpark", 3) | {"cuda_graph_config": {"batch_sizes": [1, 2]}},
        ),
        ('K=2; vllm serve -sc "{\\"method\\": \\"ngram\\", \\"num_speculative_tokens\\": $K}"', drafting("SA", 2)),
        ("vllm serve --spec-model a/b-dspark --spec-tokens 4", drafting("DSpark", 4, speculative_model="a/b-dspark")),
        ("sglang serve --speculative-algorithm DSPARK --speculative-num-draft-tokens 8", drafting("DSpark", 7)),
        ("sglang serve --speculative-algorithm EAGLE --speculative-num-draft-tokens 4", {}),
        ("vllm serve --ssl-certfile /c --ssl-keyfile /k", {"server": {"tls": {"cert_file": "/c", "key_file": "/k"}}}),
        ("vllm serve --served-model-name a b", {"server": {"served_model_name": "a", "model_aliases": ["b"]}}),
        ("""vllm serve --allowed-origins '["*"]'""", {"server": {"cors_origins": ["*"]}}),
        (
            "export NCCL_A=1; NCCL_B=2; NCCL_C=$X NCCL_D=4 vllm serve",
            {"cluster": {"env": {"NCCL_A": "1", "NCCL_D": "4"}}},
        ),
        (
            """sglang serve --kv-events-config '{"publisher": "zmq", "endpoint": "tcp://hub:5"}'""",
            {"kv_events": {"endpoint": "tcp://hub:5", "bind": False}},
        ),
    ],
)
def test_an_option_keeps_its_meaning(converted, line, keys):
    assert converted(line).keys == {"tensor_parallel_size": 1} | keys


def test_limits_become_those_of_a_replica_or_a_rank(converted):
    keys = converted(
        "sglang serve --tp 16 --attn-dp-size 4 --max-running-requests 128 --chunked-prefill-size 8192"
    ).keys
    assert (keys["max_batch_size"], keys["max_num_tokens"]) == (32, 2048)
    keys = converted(
        "VLLM_PP_LAYER_PARTITION=47,46 vllm serve -tp 4 -dp 2 -pp 2 --max-num-seqs 9 --kv-offloading-size 64"
    ).keys
    assert (keys["max_batch_size"], keys["pp_partition"]) == (9, [47, 46])
    assert keys["kv_cache_config"] == {"host_cache_size": "8GiB"}


def test_whatever_is_left_out_is_named(converted):
    line = (
        "VLLM_X=1 vllm serve $MODEL -O3 --no-such-thing --new-flag 3 --port $PORT --spec-method eagle3 --seed 1 $MORE"
    )
    notes = converted(f"ray start\n{line} --gpu-memory-utilization 0.9 -cc.mode=3").notes
    for name in [
        "ray",
        "VLLM_X",
        "--model",
        "-O3",
        "--no-such-thing",
        "--new-flag",
        "--port",
        "eagle3",
        "$MORE",
        "--compilation-config.mode",
    ]:
        assert name in notes
    assert "--gpu-memory-utilization (it is a share of the whole GPU" in notes


def test_flags_outrank_their_config_file(converted, tmp_path):
    (tmp_path / "k3.yaml").write_text(f"model: {K3}\ntensor_parallel_size: 2\nmax-model-len: 4096")
    assert converted("vllm serve --config k3.yaml -tp 8 -ep").keys == PLAIN


def test_nodes_copies_and_sides_are_joined(converted):
    node = "sglang serve --tp 16 --nnodes 2 --node-rank {} --port {}\n".format
    assert converted(node(0, 1) + node(1, 1)).layout == converted(node("$RANK", 1)).layout == "TEP16"
    copies = converted(node(0, 1) + node(1, 1) + node(0, 2) + node(1, 2))
    assert (copies.layout, copies.keys["cluster"], "server" in copies.keys) == ("2 x TEP16", {"nodes": 4}, False)
    assert converted("vllm serve -dp 16 -ep\nvllm serve -dp 16 -ep --data-parallel-start-rank 8").layout == "DEP16"
    side = "sglang serve --context-length 4096 --disaggregation-transfer-backend nixl --disaggregation-mode"
    assert converted(f"{side} prefill --pp 8\n" + f"{side} decode --tp 8 --ep 8\n" * 2).keys == {
        "max_seq_len": 4096,
        "disaggregation": {
            "prefill": {"tensor_parallel_size": 1, "pipeline_parallel_size": 8},
            "decode": {"instances": 2, "tensor_parallel_size": 8},
            "transport": "nixl",
        },
    }
    assert "serves alone" in converted(f"{side} decode").notes


@pytest.mark.parametrize("roles", [("kv_producer", "kv_consumer"), ("kv_both", "kv_both")])
def test_vllms_sides_are_told_by_role_or_by_comment(converted, roles):
    serve = """vllm serve -ep --kv-transfer-config '{{"kv_connector": "NixlConnector", "kv_role": "{}"}}'""".format
    text = f"# Decode\n{serve(roles[1])} -dp 16\n# Prefill\n{serve(roles[0])} -tp 8"
    assert converted(text).layout == "TEP8 prefill + DEP16 decode"


def test_dynamos_mode_outranks_the_connectors_role(converted):
    serve = "python -m dynamo.vllm -ep --disaggregation-mode {} --kv-transfer-config.kv_role kv_both".format
    assert converted(f"{serve('prefill')} -tp 8\n{serve('decode')} -dp 16").layout == "TEP8 prefill + DEP16 decode"


def test_the_engine_is_asked_for_only_where_it_matters(converted):
    text = "tensor-parallel-size: 8\ndata-parallel-size: 2"
    with pytest.raises(RecipeError, match="pass --engine"):
        converted(text)
    assert [converted(text, engine=name).layout for name in ("vllm", "sglang")] == ["DP2xTP8", "2 x TEP8"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("vllm serve -tp $TP", r"--tensor-parallel-size depends on \$TP"),
        ("TP=8\nif [ $BIG ]; then TP=16; fi\nvllm serve -tp $TP", r"depends on \$TP"),
        ("vllm serve -tp eight", "must be a whole number"),
        ("vllm serve -tp 0", "at least 1"),
        ("vllm serve -tp", "needs one value"),
        ("vllm serve -tp 4096", "no valid recipe"),
        ("vllm serve -pcp 2", "parallel axis that is not supported"),
        ("vllm serve -tp 8\nvllm serve -tp 16", "differ in tensor_parallel_size"),
        ("sglang serve --disaggregation-mode prefill\nsglang serve", "not all of these servers"),
        ("vllm serve --kv-transfer-config.kv_connector NixlConnector\n" * 2, "not all of these servers"),
        ("\nvllm serve -sc '{", "line 2: this ' is never closed"),
        ("""vllm serve -sc '{"method": '""", "--speculative-config, line 1"),
        ("vllm serve --config absent.yaml", "cannot read"),
        ("ls -l", "starts no server"),
        ("", "starts no server"),
        ("cluster: {gpu: b200}\ntensor_parallel_size: 16", "a recipe already"),
        ("services: {vllm: {}}", "Compose or Kubernetes"),
        ("#" * 10**6 + "\n", "1 MB"),
        ("vllm serve " + "x " * 20_000, "over 20,000 words"),
        ("A=xxxxxxxx\n" + "A=$A$A$A$A\n" * 40, "expand to over 1 MB"),
        ("A='$A vllm serve x'; " + "".join(f"sh <<E{n}\n" for n in range(6)) + "vllm serve x", "nested more than 4"),
        ("vllm serve\n" * 257, "over 256"),
        ("vllm serve -sc '" + "[" * 1000 + "'", "nested more than 16"),
    ],
    ids=lambda value: value[:30],
)
def test_a_refusal_gives_its_reason(converted, text, reason):
    with pytest.raises(RecipeError, match=reason):
        converted(text)


def test_nothing_is_run_or_taken_from_the_environment(converted, tmp_path, monkeypatch):
    monkeypatch.setenv("LENGTH", "4096")
    result = converted("touch a; vllm serve --port $(touch b) --host `touch c` --max-model-len $LENGTH --a\x1bx > d")
    assert result.keys == {"tensor_parallel_size": 1}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["input", "output.yaml"]
    assert result.notes.isprintable()


def test_damaged_text_is_converted_or_refused():
    chance = random.Random(0)
    pieces = [*"'\"`\\$(){}[]<>#;&|=-.:, \n", "<<", " -sc ", " -cc.", "A=(", "if ", " --served-model-name ", "\0"]
    for _ in range(400):
        text = chance.choice(PASTED[:-2])
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(pieces) + text[at + chance.randint(0, 3) :]
        with suppress(RecipeError):
            assert "tensor_parallel_size" in convert([text]).text


@pytest.fixture
def run(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main(words)
        return stop.value.code, *capsys.readouterr()

    return run


def test_the_command_takes_words_a_line_or_stdin(run, monkeypatch):
    line = f"vllm serve {FLAGS} -dph"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(line.encode())))
    status, out, err = run("convert", line)
    assert run("convert", "-") == run("convert", *line.split()) == (status, out, err)
    assert (status, out.splitlines()[0]) == (0, f"model: {K3}")
    assert "pass --gpu" in err
    assert run("convert", "absent.yaml")[:2] == (2, "")


@pytest.mark.parametrize(("gpu", "status", "verdict"), [("b300", 0, "ok: preflight accepts"), ("h100", 1, "refused: ")])
def test_the_verdict_is_that_of_check(run, tmp_path, gpu, status, verdict):
    _, out, err = run("convert", "vllm", "serve", *FLAGS.split(), "--gpu", gpu)
    (tmp_path / "k3.yaml").write_text(out)
    assert verdict in err
    assert run("check", str(tmp_path / "k3.yaml"))[0] == status
