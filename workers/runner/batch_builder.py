"""The batch builder turns a `SchedulerOutput` into the model's inputs, as vLLM's `_prepare_inputs` does."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata, run_table
from kimi_launch.kernels.common.spans import PaddedSpans, PrefillMetadata, StateSnapshot, kda_chunk_size
from kimi_launch.kernels.common.upload import upload, upload_together
from kimi_launch.workers.batching import Bucket, decode_rows, may_have_placeholders, num_rows, share_of_spans
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.model.forward_batch import (
    ForwardBatch,
    IndexerShare,
    KDAMetadata,
    MLAGraphBreak,
    MLAMetadata,
    MLAPrefillMetadata,
)
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.page_tables import DCPPageTables, PageTables
from kimi_launch.workers.runner.slot_states import PositionOffsets, SlotStates
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.tensors import DTYPE_BYTES
from kimi_launch.workers.step import MAX_GRAPH_PREFILLS, MAX_GRAPH_SNAPSHOTS, SchedulerOutput


class BatchBuilder:
    """The batch builder makes each step's `ForwardBatch`, and keeps the page tables up to date."""

    def __init__(self, settings: EngineSettings, kv_tensors: KVCacheTensors, parallel_state: ParallelState) -> None:
        self._settings = settings
        self._kv_tensors = kv_tensors
        self.slot_states = SlotStates(settings, parallel_state.device)
        self._dp_rank, self._device = parallel_state.dp_rank, parallel_state.device
        self._attn_tp_rank = parallel_state.attn_tp_group.rank
        self._chunk_size = kda_chunk_size(settings.model.kda.head_dim, DTYPE_BYTES[settings.dtype])
        self.page_tables = (
            PageTables(settings, parallel_state.device)
            if settings.parallel_config.dcp_size == 1
            else DCPPageTables(settings, parallel_state.device, owner=parallel_state.dcp_group.rank)
        )

    def build(self, plan: SchedulerOutput, offsets: PositionOffsets | None = None) -> ForwardBatch:
        """Returns an eager step's batch. Its rows are the plan's `decode_rows`, then padding, then its prefills."""
        padding = num_rows(plan, None, self._dp_rank) - plan.tokens
        arrays, decodes, spans = self._arrays(plan, padding), plan.decodes + padding, self._spans(plan)
        token_ids, slots, positions, *_ = tensors = upload_together(arrays, self._device)
        self.complete(plan, offsets, tensors)
        runs = self._runs(plan)
        prefill_slots = upload(_prefill_slots(plan), torch.int32, self._device) if spans else slots[:0]
        plain_slots = slots[runs.tokens if runs else 0 : decodes]
        return ForwardBatch(
            token_ids=token_ids,
            positions=positions,
            decodes=decodes,
            spans=spans,
            kda=KDAMetadata(self._kv_tensors.arrays, plain_slots, prefill_slots, runs, self._kv_tensors.records),
            mla=self._mla_metadata(plan, tensors, _longest(arrays[-1], offsets), decodes, runs),
            num_tokens_across_dp=plan.num_tokens_across_dp,
        )

    def padded_arrays(self, plan: SchedulerOutput, bucket: Bucket) -> list[np.ndarray]:
        """Returns all that tells one step of a bucket from another, as host arrays. The token ids come first."""
        *arrays, seq_lens = self._arrays(plan, bucket.rows - plan.tokens)
        first_prefill_row = len(seq_lens)
        arrays.append(np.pad(seq_lens, (0, bucket.rows - first_prefill_row)) if plan.prefills else seq_lens)
        if bucket.verifying:
            slots, lengths = _run_columns(plan)
            empty = min(bucket.rows, self._settings.max_batch_size) - len(slots)
            arrays.append(run_table(slots + [RESERVED] * empty, lengths + [0] * empty))
        if bucket.prefilling:
            is_decode = np.arange(decode_rows(self._settings, bucket)) < plan.decodes
            arrays += [is_decode.view(np.uint8), np.where(is_decode, arrays[1][: len(is_decode)], RESERVED)]
            arrays += self._span_arrays(plan, bucket, first_prefill_row)
        return arrays

    def padded_batch(self, bucket: Bucket, tensors: list[Tensor], graph_break: MLAGraphBreak | None) -> ForwardBatch:
        """Returns a batch made of the device's copy of `padded_arrays`. No shape depends on their values."""
        token_ids, slots, positions, slot_mapping, seq_lens, *rest = tensors
        settings, arrays, none = self._settings, self._kv_tensors.arrays, slots[:0]
        decodes, replicas = decode_rows(settings, bucket), settings.parallel_config.dp_size
        runs = VerifyMetadata(rest.pop(0), decodes, 1 + settings.max_draft_len) if bucket.verifying else None
        kda = KDAMetadata(arrays, none if runs else slots, none, runs, self._kv_tensors.records)
        if bucket.prefilling:
            is_decode, decode_slots, prefill_slots, table, chunks, bounds = rest
            kda = replace(
                kda,
                decode_slots=none if runs else decode_slots,
                prefill_slots=prefill_slots,
                padded_spans=PaddedSpans(table, chunks, bounds, self._chunk_size),
                is_decode=is_decode.view(torch.bool)[:, None],
            )
        return ForwardBatch(
            token_ids=token_ids,
            positions=positions,
            decodes=decodes,
            kda=kda,
            mla=graph_break
            or MLAMetadata(
                arrays,
                slot_mapping,
                self.page_tables.table(slots, settings.max_seq_len),
                seq_lens,
                [],
                runs,
                self.page_tables.entries(slots, settings.max_seq_len),
            ),
            num_tokens_across_dp=(bucket.rows,) * replicas if replicas > 1 else (),
        )

    def unpadded_mla_metadata(
        self, plan: SchedulerOutput, offsets: PositionOffsets | None, arrays: list[np.ndarray], tensors: list[Tensor]
    ) -> MLAMetadata:
        """Returns what MLA needs in a prefill graph's breaks, given `padded_arrays` and their completed copy."""
        _, _, _, _, seq_lens, *_ = arrays
        return self._mla_metadata(plan, tensors, _longest(seq_lens, offsets), plan.decodes, self._runs(plan))

    def complete(self, plan: SchedulerOutput, offsets: PositionOffsets | None, tensors: list[Tensor]) -> None:
        """Writes into the device's copy of the arrays what only the device knows, from the step in flight."""
        token_ids, slots, positions, slot_mapping, seq_lens, *_ = tensors
        if may_have_placeholders(self._settings, plan):
            self.slot_states.fill_placeholders(plan, token_ids, slots)
        if offsets:
            positions[: len(offsets.slots)].add_(offsets.values)
            offsets.look_up(self.page_tables.slot_mapping, slot_mapping)
            offsets.pick(self.page_tables.own_lengths(offsets.slots, offsets.candidates + 1), seq_lens)

    def _mla_metadata(
        self, plan: SchedulerOutput, tensors: list[Tensor], longest: int, decodes: int, runs: VerifyMetadata | None
    ) -> MLAMetadata:
        _, slots, _, slot_mapping, seq_lens, *_ = tensors
        table, prefills = self.page_tables.table(slots[:decodes], longest), []
        if spans := self._spans(plan):
            prefills = self.page_tables.prefill_reads(spans, _prefill_slots(plan), len(slots) - sum(spans.lengths))
            prefills = [replace(each, indexer_share=self._indexer_share(each)) for each in prefills]
        entries = self.page_tables.entries(slots[:decodes], longest)
        # MLA's tiles follow the longest run, so it is told the same in every step.
        runs = runs and VerifyMetadata(runs.table, runs.tokens, 1 + self._settings.max_draft_len)
        return MLAMetadata(self._kv_tensors.arrays, slot_mapping, table, seq_lens[:decodes], prefills, runs, entries)

    def _indexer_share(self, prefill: MLAPrefillMetadata) -> IndexerShare | None:
        spans, dsa = list(zip(prefill.spans.lengths, prefill.spans.prefix_lens, strict=True)), self._settings.model.dsa
        if dsa is None or not self._settings.shares_indexer(spans):
            return None
        most = self._settings.parallel_config.own_rows(sum(prefill.spans.lengths))
        parts = share_of_spans(spans, first := self._attn_tp_rank * most, first + most)
        lengths, prefix_lens = (tuple(part[at] for part in parts.values()) for at in range(2))
        seen = np.concatenate([prefix_len + 1 + np.arange(tokens) for tokens, prefix_len in spans])
        return IndexerShare(
            slice(prefill.rows.start + first, prefill.rows.start + first + sum(lengths)),
            PrefillMetadata(lengths, prefix_lens, self._device),
            prefill.table.narrow(0, min(parts, default=0), len(parts)),
            upload(seen.clip(max=dsa.index_topk), torch.int32, self._device),
        )

    def _runs(self, plan: SchedulerOutput) -> VerifyMetadata | None:
        return VerifyMetadata.of(*_run_columns(plan), self._device) if plan.verifies else None

    def _span_arrays(self, plan: SchedulerOutput, bucket: Bucket, first_row: int) -> list[np.ndarray]:
        """Returns the prefills' slots and the tables of `PaddedSpans`. A span or a snapshot may cut a chunk short."""
        slots = np.full(min(MAX_GRAPH_PREFILLS, self._settings.max_batch_size), RESERVED, np.int32)
        slots[: len(plan.prefills)] = _prefill_slots(plan)
        chunks = min(bucket.rows, bucket.rows // self._chunk_size + len(slots) + MAX_GRAPH_SNAPSHOTS)
        spans = self._spans(plan) or PrefillMetadata((), (), self._device)
        return [slots, *PaddedSpans.arrays(spans, first_row, self._chunk_size, (len(slots), chunks))]

    def _arrays(self, plan: SchedulerOutput, padding: int) -> list[np.ndarray]:
        """Returns each row's token id, slot, position and `slot_mapping`, and each decode's sequence length."""
        self.page_tables.update(plan.page_table_updates)
        slot_list, position_list, id_list = plan.decode_rows()
        slot_list += [RESERVED] * padding
        position_list += [0] * padding
        id_list += [0] * padding
        decodes = len(slot_list)
        for prefill in plan.prefills:
            id_list += prefill.token_ids
            slot_list += [prefill.slot] * len(prefill.token_ids)
            position_list += range(prefill.prefix_len, prefill.prefix_len + len(prefill.token_ids))
        token_ids, slots, positions = (np.array(each, np.int32) for each in (id_list, slot_list, position_list))
        seq_lens = self.page_tables.own_lengths(slots[:decodes], positions[:decodes] + 1)
        return [token_ids, slots, positions, self.page_tables.slot_mapping(slots, positions), seq_lens]

    def _spans(self, plan: SchedulerOutput) -> PrefillMetadata | None:
        if not plan.prefills:
            return None
        lengths = tuple(len(prefill.token_ids) for prefill in plan.prefills)
        snapshots = (StateSnapshot(span, *at) for span, prefill in enumerate(plan.prefills) for at in prefill.snapshots)
        return PrefillMetadata(
            lengths,
            tuple(prefill.prefix_len for prefill in plan.prefills),
            self._device,
            tuple(snapshots),
        )


def _run_columns(plan: SchedulerOutput) -> tuple[list[int], list[int]]:
    return [run.slot for run in plan.verifies], [len(run.token_ids) for run in plan.verifies]


def _prefill_slots(plan: SchedulerOutput) -> list[int]:
    return [prefill.slot for prefill in plan.prefills]


def _longest(seq_lens: np.ndarray, offsets: PositionOffsets | None) -> int:
    return int(seq_lens.max(initial=1)) + (len(offsets.candidates) - 1 if offsets else 0)
