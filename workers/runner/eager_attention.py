"""MLA's attention runs eagerly in the breaks of a prefill graph, between buffers that keep their addresses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from kimi_launch.workers.model.forward_batch import LayerArrays, MLAGraphBreak, MLAMetadata
from kimi_launch.workers.model.weights import torch_dtype
from kimi_launch.workers.runner.cuda_graphs import graph_break
from kimi_launch.workers.spec.graph_sizes import prefill_graph_rows
from kimi_launch.workers.spec.memory.sparse_attention import indexer_input_width
from kimi_launch.workers.spec.settings import EngineSettings


class EagerAttention:
    """This object holds those buffers, which all layers and graphs share, and the metadata of the step that runs."""

    def __init__(self, settings: EngineSettings, arrays: LayerArrays, device: torch.device) -> None:
        mla, rows = settings.model.mla, max(prefill_graph_rows(settings), default=0)
        heads, dtype = settings.parallel_config.own_heads(mla.num_attention_heads), torch_dtype(settings.dtype)
        self._query = torch.zeros(rows, heads, mla.qk_nope_head_dim + mla.qk_rope_head_dim, dtype=dtype, device=device)
        self._gate, self._heads = (self._query.new_zeros(rows, heads * mla.v_head_dim) for _ in range(2))
        self._indexer_inputs = self._query.new_zeros(rows, indexer_input_width(settings.model))
        self._arrays = arrays
        self._metadata: MLAMetadata | None = None  # None between steps, when a graph has only padding

    def graph_break(self, slot_mapping: Tensor) -> MLAGraphBreak:
        buffers = self._query, self._gate, self._indexer_inputs, self._heads
        query, gate, indexer_inputs, heads = (buffer[: len(slot_mapping)] for buffer in buffers)
        return MLAGraphBreak(self._arrays, slot_mapping, query, gate, indexer_inputs, heads, self._run_in_break)

    @contextmanager
    def step(self, metadata: MLAMetadata) -> Iterator[None]:
        """Gives the breaks a step's metadata. Its rows of padding stay alike, and so all go to the same few experts."""
        end = metadata.prefills[0].rows.start if metadata.prefills else len(metadata.slot_mapping)
        self._heads[len(metadata.decode_seq_lens) : end].zero_()
        self._metadata = metadata
        try:
            yield
        finally:
            self._metadata = None

    def _run_in_break(self, attend: Callable[[MLAMetadata], None]) -> None:
        graph_break(lambda: attend(self._metadata) if self._metadata else None)
