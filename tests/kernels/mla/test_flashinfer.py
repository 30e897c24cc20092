"""FlashInfer's MLA kernels. `pretended` runs its Python code alone; `real` needs it installed, on Blackwell."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.dsa.attention import trtllm_gen_impl as sparse_impl
from kimi_launch.kernels.dsa.types import Selection
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.mla.decode import cake_impl, cute_dsl_impl, flashinfer_call, torch_impl
from kimi_launch.kernels.mla.decode.flashinfer_guards import clear_empty_sequences, hide_stale_rows
from kimi_launch.kernels.mla.prefill import trtllm_gen_impl as prefill_impl
from kimi_launch.kernels.registry.attention_kernels import ATTENTION_KERNELS, MLA_DECODE_KERNELS, MlaDecodeShape
from kimi_launch.kernels.registry.candidate import BLACKWELL, OLDEST_FLASHINFER
from kimi_launch.kernels.registry.flashinfer_install import missing_for
from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.kernels.suite import load_kernels
from tests.kernels.compile_k3 import compile_launches, empty
from tests.kernels.mla.test_mla import check_prefill
from tests.kernels.tensors import DEVICE, assert_matches, assert_unchanged, ints, paged, randn
from tests.support.gpu.flashinfer import pretended_flashinfer, wheel
from tests.support.gpu.flashinfer_mla import mla_decode_kernels, mla_prefill_kernel
from tests.support.gpu.triton_trace import recorded_launches

BF16 = torch.bfloat16
BACKENDS = ("trtllm-gen", "cute-dsl")
SCALE = 2 * 576**-0.5


def forget_first_calls():
    cute_dsl_impl._compile_variants.cache_clear()
    cake_impl._compile_variants.cache_clear()
    flashinfer_call._takes.cache_clear()


def decoder(backend):
    return load_kernels(dict.fromkeys(OPERATORS, "triton") | {"mla_decode": backend}, DEVICE).mla_decode


def call(heads, lengths, tokens_per_block=64, fp8=False, row_scale=None, latent=512, dtype=BF16):
    """Arguments with NaN in every row that no sequence holds, and a strided query."""
    pages, table = paged([randn(length, latent + 64, dtype=dtype) for length in lengths], tokens_per_block)
    query = randn(heads, len(lengths), latent + 64, dtype=dtype).transpose(0, 1)
    if fp8:
        pages, query = pages.to(FP8), query.to(FP8).to(dtype)  # a query that loses nothing in FP8
    row_scale = row_scale and torch.tensor([row_scale], device=DEVICE)
    return query, pages, table, ints([0, *lengths])[1:], latent, SCALE, row_scale


def assert_as_torch(result, arguments):
    (out, lse), (expected, expected_lse) = result, torch_impl.mla_decode(*arguments)
    filled = arguments[3] > 0
    assert (out.dtype, lse.dtype) == (expected.dtype, torch.float32)
    for index in range(len(out)):
        assert_matches(out[index], expected[index], BF16)
    torch.testing.assert_close(lse[filled], expected_lse[filled], rtol=0, atol=0.02)
    assert (lse[~filled] == -torch.inf).all()


def check_ragged_prefill(monkeypatch, row_scale):
    """The first span takes three rounds and the last one. The second is Triton's."""
    monkeypatch.setattr(prefill_impl, "MIN_QUERY_HEADS", 2 * 10)
    monkeypatch.setattr(prefill_impl, "ROUND_ROWS", 48)
    spans, widths = PrefillMetadata((20, 9, 10), (85, 3, 0), DEVICE), {"nope": 128, "rope": 64, "value": 128}
    kernels = SimpleNamespace(mla_prefill=prefill_impl.mla_prefill)
    check_prefill(kernels, BF16, spans, heads=2, tokens_per_block=16, row_scale=row_scale, **widths)


class Contract:
    @pytest.mark.parametrize(
        ("backend", "heads", "tokens_per_block", "fp8", "row_scale"),
        [
            ("cute-dsl", 6, 64, False, None),
            ("cute-dsl", 96, 16, False, None),
            ("trtllm-gen", 6, 64, False, None),
            ("trtllm-gen", 48, 32, True, 0.3),
            ("trtllm-gen", 28, 64, True, None),
            ("cake", 96, 64, True, 0.3),
        ],
    )
    def test_equals_torch(self, load, backend, heads, tokens_per_block, fp8, row_scale):
        arguments = call(heads, (300, 0, 64, 1), tokens_per_block, fp8, row_scale)
        assert_as_torch(load(backend)(*arguments), arguments)

    @pytest.mark.parametrize(
        ("backend", "heads", "row_scale"), [("cute-dsl", 2, None), ("trtllm-gen", 6, 0.3), ("cake", 2, 0.3)]
    )
    def test_folded_runs_equal_torch(self, load, backend, heads, row_scale):
        """Under DCP a run's lengths may stand still, or begin at 0. The longest run takes an empty one's place too."""
        lengths = [(0, 0, 1), range(574, 579), (1,), (33,)]
        _, pages, table, _, *rest = call(heads, [each[-1] for each in lengths], 64, bool(row_scale), row_scale)
        of_row, seq_lens = zip(*((at, length) for at, each in enumerate(lengths) for length in each), strict=True)
        runs = VerifyMetadata(ints([[1, 2, 0, 0], [0, 3, 8, 8], [3, 5, 0, 0]]), tokens=9, longest=12)
        query = randn(heads, len(seq_lens), 576).to(FP8).to(BF16).transpose(0, 1)
        arguments = query, pages, table[list(of_row)], ints(seq_lens), *rest, runs
        assert_as_torch(load(backend)(*arguments), arguments)

    @pytest.mark.parametrize(("heads", "row_scale"), [(6, None), (96, 0.3)])
    def test_sparse_mla_equals_torch(self, load, heads, row_scale):
        """Row 0 is NaN, and a selection names it past its counts."""
        load("trtllm-gen")
        query, pages, table, _, *rest = call(heads, (200, 1, 1), 64, bool(row_scale), row_scale)
        counts, positions = ints([132, 0, 5]), torch.randperm(200, device=DEVICE)[:132]
        rows = (table[0, positions // 64] * 64 + positions % 64).int() * (ints(range(132)) < counts[:, None])
        result = sparse_impl.sparse_mla(query, pages, Selection(rows, counts), *rest)
        assert_as_torch(result, (query, pages.flatten(0, 1)[:, None], rows, counts, *rest))

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_a_verified_run_keeps_its_later_rows(self, load, backend):
        query, pages, table, _, *rest = call(6, (66,))
        pages[table[0, 1], 5] = torch.inf
        before, table = pages.clone(), table.expand(4, -1).contiguous()
        arguments = randn(4, *query.shape[1:], dtype=BF16), pages, table, ints([63, 64, 65, 66]), *rest

        result = load(backend)(*arguments)

        assert_as_torch(result, (arguments[0], before, *arguments[2:]))
        before[table[0, 1], 2:] = 0
        assert_unchanged(pages, before)

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_a_sequences_own_nan_stays_and_stays_its_own(self, load, backend):
        query, pages, table, *rest = call(6, (9, 0, 9))
        pages[table[0, 0], 8, 0], table[1] = torch.nan, table[0]
        out, _ = load(backend)(query, pages, table, *rest)
        assert out.isnan().flatten(1).any(dim=1).tolist() == [True, False, False]


@pytest.fixture(scope="class")
def package(tmp_path_factory):
    forget_first_calls()
    with pretended_flashinfer(tmp_path_factory.mktemp("flashinfer"), mla_decode_kernels, mla_prefill_kernel) as record:
        yield record
    forget_first_calls()


@pytest.mark.triton
@pytest.mark.slow
class TestPretended(Contract):
    @pytest.fixture
    def unguarded(self, monkeypatch):
        """For tests of many calls, each of whose sequences would cost the interpreter milliseconds."""

        def widen(pages, table, lengths):
            return table[:, :1].repeat(1, 64), lengths.clone()

        monkeypatch.setattr(flashinfer_call, "hide_stale_rows", widen)
        monkeypatch.setattr(flashinfer_call, "clear_empty_sequences", lambda *_: None)
        monkeypatch.setattr("tests.support.gpu.flashinfer_mla._attend", lambda *_: None)

    @pytest.fixture
    def load(self, package, monkeypatch):
        for module in (cute_dsl_impl, cake_impl):
            monkeypatch.setattr(module, "_compile_variants", lambda *_: None)
        package.launches.clear()
        yield decoder
        assert len(package.launches) == 1

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_the_table_sends_nothing_that_flashinfer_rejects(self, package, unguarded, backend):
        kernel = MLA_DECODE_KERNELS[backend]
        for heads in (1, 6, 64, 65, 96, 127, 128):
            for tokens_per_block in (16, 32, 48, 64, 128, 256):
                query, pages, table, lengths, *_ = call(heads, (1,), tokens_per_block)
                try:
                    table = table[:, :1].repeat(1, 64)
                    flashinfer_call.attend(
                        backend, query.contiguous(), pages, table, lengths.clone(), 512, score_scale=1.0, longest=64
                    )
                    rejected = False
                except ValueError:
                    rejected = True
                misfit = kernel.misfit(MlaDecodeShape(heads, 512, 64, tokens_per_block, "bfloat16", fp8=False))
                assert rejected == bool(misfit), (heads, tokens_per_block)

    def test_cute_dsl_compiles_nothing_after_its_first_call(self, package, unguarded):
        query, pages, table, lengths, *rest = call(12, (1,))
        package.variants.clear()
        decoder("cute-dsl")(query, pages, table, lengths, *rest)
        compiled = len(package.variants)
        for size in (*range(1, 80), 256):
            wide = table[:, :1].repeat(size, 1 + 7 * size)
            cute_dsl_impl.mla_decode(query.repeat(size, 1, 1), pages, wide, lengths.repeat(size), *rest)
        assert len(package.variants) == compiled > 1

    @pytest.mark.parametrize("heads", [6, 96])
    def test_cake_compiles_nothing_after_its_first_call(self, package, unguarded, heads):
        query, pages, table, lengths, *rest = call(heads, (1,), fp8=True, row_scale=0.3)
        package.variants.clear()
        decoder("cake")(query, pages, table, lengths, *rest)
        compiled = len(package.variants)
        for size in (2, 3, 5, 11, 40, 74, 75, 150):
            wide = table[:, :1].expand(size, 7 * size)
            cake_impl.mla_decode(query.expand(size, -1, -1), pages, wide, lengths.repeat(size), *rest)
        assert len(package.variants) == compiled > 2

    def test_a_run_is_read_once_by_all_the_places_of_its_graph(self, load, monkeypatch):
        read = []
        monkeypatch.setattr("tests.support.gpu.flashinfer_mla._attend", lambda *given: read.extend(given[3].tolist()))
        query, pages, table, _, *rest = call(1, (1,))
        runs = VerifyMetadata(ints([[1, 0, 0, 0], [0, 4, 4, 4], [4, 0, 0, 0]]), tokens=4, longest=4)
        pages.zero_()
        load("cute-dsl")(query.repeat(4, 1, 1), pages, table[:, :1].repeat(4, 64), ints(range(4000, 4004)), *rest, runs)
        assert read == [1024, 1024, 1024, 928]

    @pytest.mark.parametrize("row_scale", [None, 0.3])
    def test_prefill_takes_the_long_spans_in_rounds(self, package, row_scale, monkeypatch):
        package.launches.clear()
        check_ragged_prefill(monkeypatch, row_scale)
        assert package.launches == ["ragged"] * 4

    def test_trtllm_gen_has_workspace_for_a_large_batch(self, package, unguarded):
        query, pages, table, lengths, *rest = call(48, (1,))
        package.launches.clear()
        decoder("trtllm-gen")(query.repeat(512, 1, 1), pages, table.repeat(512, 1), lengths.repeat(512), *rest)
        assert package.launches == ["trtllm-gen"]

    def test_an_fp8_query_saturates(self, load):
        query, *rest = call(6, (9,), fp8=True, row_scale=0.01)
        query[0, 0, 0] = 1000
        assert_as_torch(load("trtllm-gen")(query, *rest), (query.clamp(max=448), *rest))

    def test_the_check_of_an_install_finds_what_it_imports(self, package, monkeypatch):
        monkeypatch.setattr("importlib.metadata.version", lambda _: import_module("flashinfer.version").__version__)
        kernels = *ATTENTION_KERNELS["mla_decode"], *ATTENTION_KERNELS["mla_prefill"]
        assert {missing_for(kernel, (10, 0)) for kernel in kernels} == {None}


@pytest.mark.slow
@pytest.mark.skipif(
    DEVICE.type != "cuda" or torch.cuda.get_device_capability() not in BLACKWELL, reason="needs a Blackwell GPU"
)
class TestReal(Contract):
    @pytest.fixture
    def load(self):
        def installed(backend):
            if missing := missing_for(MLA_DECODE_KERNELS[backend], torch.cuda.get_device_capability()):
                pytest.skip(missing)
            return decoder(backend)

        return installed

    @pytest.mark.parametrize("row_scale", [None, 0.3])
    def test_prefill_equals_the_reference(self, row_scale, monkeypatch):
        if missing := missing_for(*ATTENTION_KERNELS["mla_prefill"], torch.cuda.get_device_capability()):
            pytest.skip(missing)
        check_ragged_prefill(monkeypatch, row_scale)

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_a_graph_follows_its_lengths(self, load, backend):
        decode, arguments = load(backend), call(6, (20000, 700, 65))
        decode(*arguments)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = decode(*arguments)
        for lengths in ((20000, 700, 65), (130, 0, 1)):
            arguments[3].copy_(ints(lengths))
            graph.replay()
            assert_as_torch(result, arguments)


@pytest.mark.parametrize(
    ("backend", "changes", "reason"),
    [
        ("cute-dsl", {"latent": 32}, "rows of 512 + 64, not 32 + 64"),
        ("cute-dsl", {"dtype": torch.float32}, "bfloat16, not float32"),
        ("cute-dsl", {"heads": 224}, "up to 128 heads, not 224"),
        ("cute-dsl", {"fp8": True, "row_scale": 0.3}, "cannot apply FP8 scales"),
        ("cake", {}, "takes only an FP8 cache"),
        ("trtllm-gen", {"heads": 112}, "rejects 65 to 127 heads"),
        ("trtllm-gen", {"tokens_per_block": 16}, "pages of 32 or 64 tokens, not 16"),
    ],
)
def test_other_shapes_go_to_triton_and_say_so_once(backend, changes, reason, caplog, monkeypatch):
    forget_first_calls()
    arguments = call(**{"heads": 2, "lengths": (9,)} | changes)
    monkeypatch.setattr("kimi_launch.kernels.mla.decode.triton_impl.mla_decode", torch_impl.mla_decode)  # quicker
    for _ in range(2):
        assert_as_torch(decoder(backend)(*arguments), arguments)
    (message,) = caplog.messages
    assert reason in message


def test_a_table_wider_than_one_pass_is_made_safe():
    pages, table = randn(1, 16, 576, dtype=BF16).expand(1200, -1, -1), ints([range(1200), range(1200)])
    safe_table, lengths = hide_stale_rows(pages, table, ints([1100 * 16 + 1, 0]))
    assert safe_table.tolist() == [[min(entry, 1100) for entry in range(1216)], [0] * 1216]
    assert lengths.tolist() == [1100 * 16 + 1, 1]


def test_the_wheel_is_the_oldest_release_that_we_accept():
    oldest = ".".join(map(str, OLDEST_FLASHINFER))
    assert Version(wheel().name.split("-")[1]).base_version == oldest
    assert f"flashinfer-python>={oldest}," in (Path(__file__).parents[3] / "pyproject.toml").read_text()


def compile_guards():
    with recorded_launches() as launches:
        for sequences in (1, 16, 61):
            lengths, table = empty(torch.int32, sequences), empty(torch.int32, sequences, 3 * sequences)
            for dtype in (BF16, FP8):
                hide_stale_rows(empty(dtype, 65536, 64, 576), table, lengths)
            clear_empty_sequences(empty(BF16, sequences, 6, 512), empty(torch.float32, sequences, 6), lengths)
    print(json.dumps([report for capability in (100, 103) for report in compile_launches(launches, capability)]))


@pytest.mark.triton
@pytest.mark.slow
def test_the_guards_compile_once_for_each_kind_of_page():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    script = "from tests.kernels.mla.test_flashinfer import compile_guards; compile_guards()"
    reports = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
    assert [report["stack_bytes"] for report in reports] == [0] * 6
