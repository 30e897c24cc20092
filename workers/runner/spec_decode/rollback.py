"""KDA cannot forget a rejected draft, so verification leaves the states alone and the accepted tokens are replayed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kimi_launch.kernels.common.runs import Records
from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.spec_decode.rejection_sampler import Accepted
from kimi_launch.workers.step import Replay, Verify


class Rollback:
    """This object undoes rejected drafts in the KDA layers, by applying only the accepted tokens to the states."""

    def __init__(self, ctx: ModelContext, kv_tensors: KVCacheTensors) -> None:
        self._replay = ctx.kernels.kda_replay
        self._tokens_per_block = ctx.settings.tokens_per_block
        self._kv_tensors = kv_tensors

    def keep(self, runs: Sequence[Verify], accepted: Accepted) -> None:
        """Advances each run's state by the tokens that it keeps, and saves a state snapshot where they end a page."""
        if not self._kv_tensors.states:
            return
        saving = [at for at, run in enumerate(runs) if run.snapshot_slot is not None]
        if saving:  # This goes first, since both start from the old state.
            table = self._upload([(0, runs[at].slot, runs[at].snapshot_slot or 0, at) for at in saving])
            tokens, sources, targets, which = table
            tokens.copy_((accepted.num_kept - accepted.ends % self._tokens_per_block)[which].clamp_(min=0))
            torch.where(tokens > 0, targets, sources, out=targets)  # With no tokens, a state is written over itself.
            self._apply(table[:3])
        orders = self._upload([(0, run.slot, run.slot) for run in runs])
        orders[0].copy_(accepted.num_kept)
        self._apply(orders)

    @torch.inference_mode()
    def replay(self, replays: Sequence[Replay]) -> None:
        """Does the same in a stage that learns from the host what was kept."""
        saving = [each for each in replays if each.target_slot != each.slot]
        for orders in (saving, [each for each in replays if each.target_slot == each.slot]):
            if orders and self._kv_tensors.states:
                self._apply(self._upload(orders))

    def _upload(self, orders: Sequence[tuple[int, ...]]) -> Tensor:
        return upload(list(zip(*orders, strict=True)), torch.int32, self._kv_tensors.states[0].device)

    def _apply(self, orders: Tensor) -> None:
        window, state = self._kv_tensors.states
        self._replay(window, state, Records(*self._kv_tensors.all_records), orders)
