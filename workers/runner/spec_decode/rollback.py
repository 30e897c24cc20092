"""KDA cannot forget a rejected draft, so verification leaves the states alone and the accepted tokens are replayed."""

from collections.abc import Sequence

import torch

from kimi_launch.kernels.common.runs import Records
from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.step import Verify


class Rollback:
    """This object undoes rejected drafts in the KDA layers, by applying only the accepted tokens to the states."""

    def __init__(self, ctx: ModelContext, kv_tensors: KVCacheTensors) -> None:
        self._replay = ctx.kernels.kda_replay
        self._tokens_per_block = ctx.settings.tokens_per_block
        self._kv_tensors = kv_tensors

    def keep(self, verifies: Sequence[Verify], kept: Sequence[int]) -> None:
        """Advances each run's state by `kept` of its tokens, and saves a state snapshot where they end a page."""
        snapshots, commits = [], []
        for run, (verify, tokens) in enumerate(zip(verifies, kept, strict=True)):
            commits.append((run, tokens, verify.slot, verify.slot))
            to_boundary = tokens - (verify.prefix_len + tokens) % self._tokens_per_block
            if verify.snapshot_slot is not None and to_boundary > 0:
                snapshots.append((run, to_boundary, verify.slot, verify.snapshot_slot))
        for orders in (snapshots, commits):  # in this order, since both start from the old state
            if orders and self._kv_tensors.states:
                window, state = self._kv_tensors.states
                table = upload(list(zip(*orders, strict=True)), torch.int32, state.device)
                self._replay(window, state, Records(*self._kv_tensors.all_records), table)
