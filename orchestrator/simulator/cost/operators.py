"""These functions count one call of an operator from its sizes, for a step's layers and for a table's rows alike."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from kimi_launch.kernels.registry import mla_prefill_plan
from kimi_launch.kernels.registry.fp8_tiling import default_tiling, inputs_a_part
from kimi_launch.kernels.registry.mla_prefill_plan import QUERY_TILE
from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS
from kimi_launch.orchestrator.simulator.cost.rank import Held
from kimi_launch.orchestrator.simulator.cost.work import Work
from kimi_launch.workers.spec.model_config import MlaConfig

FP32 = 4  # bytes
MULTIPROCESSORS = 148  # a B200's, which stand for any GPU's in how a context is split


class Span(NamedTuple):
    """A span is a prefill's chunk of one sequence."""

    tokens: int
    prefix_len: int


def product(rows: int, matrix: Held, value_bytes: int, *, result_bytes: int = 0, adds: bool = False) -> Work:
    """Counts a dense product. With `adds` it also reads its result, and adds to it."""
    outputs, inputs = matrix.shape
    moved = matrix.bytes + rows * (inputs * value_bytes + (1 + adds) * outputs * (result_bytes or value_bytes))
    flops = 2 * rows * outputs * inputs
    if not matrix.fp8:
        return Work("gemm", "gemm", 1, moved, flops)
    tiling = default_tiling(rows, fp32=value_bytes == FP32, ample_shared_memory=True)
    in_parts = inputs_a_part(tiling, rows, outputs, inputs, fp32=value_bytes == FP32) < inputs
    return Work("fp8_linear", "fp8_gemm", 1 + in_parts, moved, flops)


class KdaHeads(NamedTuple):
    """These are a rank's heads of one KDA layer."""

    heads: int
    dim: int
    kernel_size: int
    value_bytes: int

    def decode(self, rows: int, *, projects_decay: bool = False) -> Work:
        moved = rows * (self._row_bytes + 2 * self._slot_bytes) + self._weight_bytes
        if projects_decay:
            moved += (self._width * self.dim - rows * (self._width - self.dim)) * self.value_bytes
        return Work("kda_decode", "kda_decode", 1, moved, self._flops(rows))

    def verify(self, rows: int, runs: int, longest: int) -> Work:
        recorded = 3 * self._width * (self.value_bytes + FP32)
        moved = rows * (self._row_bytes + recorded) + runs * self._slot_bytes + self._weight_bytes
        return Work("kda_verify", "kda_verify", 1, moved, self._flops(rows), serial=longest)

    def replay(self, layers: int, runs: int, rows: int) -> Work:
        return Work(
            "kda_replay", "kda_decode", 1, layers * (2 * runs * self._slot_bytes + rows * 3 * self._width * FP32)
        )

    def short_conv(self, spans: Sequence[Span]) -> Work:
        rows, channels = sum(span.tokens for span in spans), 3 * self._width
        moved = channels * (2 * rows * self.value_bytes + self.kernel_size * FP32) + len(spans) * self._window_bytes
        return Work("short_conv", "elementwise", 2, moved)

    def prefill(self, spans: Sequence[Span]) -> Work:
        rows, states = sum(span.tokens for span in spans), sum(2 if span.prefix_len else 1 for span in spans)
        moved = rows * self._row_bytes + states * self._width * self.dim * FP32
        return Work("kda_prefill", "kda_prefill", 3, moved, self._flops(rows), max(span.tokens for span in spans))

    @property
    def _width(self) -> int:
        return self.heads * self.dim

    @property
    def _row_bytes(self) -> int:
        """Counts a token's query, key, value, decay, gate, output and beta."""
        return (6 * self._width + self.heads) * self.value_bytes

    @property
    def _window_bytes(self) -> int:
        return (self.kernel_size - 1) * 3 * self._width * self.value_bytes

    @property
    def _slot_bytes(self) -> int:
        return self._window_bytes + self._width * self.dim * FP32

    @property
    def _weight_bytes(self) -> int:
        return ((3 * self.kernel_size + 1) * self._width + self.heads + self.dim) * FP32

    def _flops(self, rows: int) -> int:
        return 7 * rows * self._width * self.dim


class MlaHeads(NamedTuple):
    """These are the heads that one call of an MLA kernel sees."""

    heads: int
    mla: MlaConfig
    value_bytes: int
    cached_value_bytes: int

    def decode(self, rows: int, context: float, shared: float = 0) -> Work:
        """`context` adds up the cached rows of each query. Of those, `shared` are read for another query too."""
        widths = self.mla.row_width + self.mla.kv_lora_rank
        moved = rows * self.heads * (widths * self.value_bytes + FP32)
        moved_rows = (context - shared) * self.mla.row_width * self.cached_value_bytes
        return Work("mla_decode", "mla_decode", 2, moved + moved_rows, 2 * context * self.heads * widths)

    def prefill(self, spans: Sequence[Span]) -> Iterator[Work]:
        groups = list(mla_prefill_plan.groups(spans))
        for which, in_latent_space in groups:
            yield from self._in_latent_space(spans[which.start]) if in_latent_space else self._expanded(spans[which])
        if len(groups) > 1:
            joined = sum(span.tokens for span in spans) * self.heads * self.mla.v_head_dim * self.value_bytes
            yield Work("mla_prefill", "elementwise", 1, 0)
            yield Work("mla_prefill_workspace", "elementwise", 0, 2 * joined)
        yield Work("mla_prefill", "gemm", 0, self._kv_up * self.value_bytes)

    def _in_latent_space(self, span: Span) -> Iterator[Work]:
        """Counts the products into the latent space and out of it, and between them the verification of a run."""
        mla, queries = self.mla, span.tokens * self.heads
        yield Work("mla_prefill", "gemm", 2, self.attention([span]).bytes, 2 * span.tokens * self._kv_up)
        rows_bytes = sum(span) * mla.row_width * self.cached_value_bytes
        widths = mla.row_width + mla.kv_lora_rank
        yield Work("mla_prefill", "mla_decode", 2, rows_bytes, 2 * _pairs([span]) * self.heads * widths)
        yield Work("mla_prefill_workspace", "elementwise", 0, 2 * queries * widths * self.value_bytes)

    def _expanded(self, spans: Sequence[Span]) -> Iterator[Work]:
        """Counts the rounds that gather cached rows, expand them to keys and values, attend to those and merge."""
        mla, cached = self.mla, sum(map(sum, spans))
        rounds = merges = serial = part_queries = 0
        for pieces in mla_prefill_plan.rounds(spans, MLA_PREFILL_ROWS):
            first = pieces[0]
            if len(pieces) == 1 and first.position + first.rows <= spans[first.span].prefix_len:
                is_split, longest, queries = _round_of_prefix(spans[first.span].tokens, first.rows, self.heads)
            else:
                is_split, longest, queries = _round(spans, pieces, self.heads)
            rounds, merges, serial = rounds + 1, merges + is_split, serial + longest
            part_queries += queries
        yield Work("mla_prefill", "elementwise", rounds + merges, cached * mla.row_width * self.cached_value_bytes)
        yield Work("mla_prefill", "gemm", rounds, 0, 2 * cached * self._kv_up)
        yield self.attention(spans)._replace(launches=rounds, serial=serial)
        # The workspace is written and read again. After a long prefix it outweighs the inputs many times.
        expanded = cached * (mla.row_width + self._kv_up // mla.kv_lora_rank) * self.value_bytes
        partial = part_queries * self.heads * (mla.v_head_dim + 1) * FP32
        yield Work("mla_prefill_workspace", "elementwise", 0, 2 * (expanded + partial))

    def attention(self, spans: Sequence[Span]) -> Work:
        widths = self.heads * (self.mla.qk_nope_head_dim + self.mla.qk_rope_head_dim + self.mla.v_head_dim)
        moved = sum(span.tokens for span in spans) * widths * self.value_bytes
        return Work("mla_prefill", "mla_prefill", 1, moved, 2 * _pairs(spans) * widths, serial=max(map(sum, spans)))

    @property
    def _kv_up(self) -> int:
        """Counts the values of `kv_b_proj`."""
        return self.heads * (self.mla.qk_nope_head_dim + self.mla.v_head_dim) * self.mla.kv_lora_rank


def _round(spans: Sequence[Span], pieces: Sequence[mla_prefill_plan.Piece], heads: int) -> tuple[bool, int, int]:
    """Returns whether a round is split into parts, the most rows of one program, and the queries of all parts."""
    tiles = list(mla_prefill_plan.tiles(spans, pieces, QUERY_TILE))
    counts = mla_prefill_plan.parts([rows for _, _, rows in tiles], heads, MULTIPROCESSORS)
    longest = max(rows // parts for (_, _, rows), parts in zip(tiles, counts, strict=True))
    queries = sum(
        parts * min(QUERY_TILE, spans[piece.span].tokens - first)
        for (piece, first, _), parts in zip(tiles, counts, strict=True)
        if parts > 1
    )
    return max(counts) > 1, longest, queries


@lru_cache(2**14)
def _round_of_prefix(tokens: int, rows: int, heads: int) -> tuple[bool, int, int]:
    """Every query sees all of a round that lies within its prefix, so a long prefix has many that are alike."""
    return _round([Span(tokens, rows)], [mla_prefill_plan.Piece(0, 0, 0, rows)], heads)


def _pairs(spans: Sequence[Span]) -> int:
    """Counts the pairs of a query and a row that it sees."""
    return sum(tokens * prefix_len + tokens * (tokens + 1) // 2 for tokens, prefix_len in spans)


def mla_prefill_rounds(spans: Sequence[Span]) -> int:
    """Counts the uploads of a call's tables: one for each round, and for each span in the latent space."""
    return sum(
        1 if in_latent_space else -(-sum(map(sum, spans[which])) // MLA_PREFILL_ROWS)
        for which, in_latent_space in mla_prefill_plan.groups(spans)
    )


def route(rows: int, experts: int, top_k: int) -> Work:
    return Work("route", "elementwise", 1, (rows * (experts + 2 * top_k) + experts) * FP32)
