"""This module puts FlashInfer's one-sided all-to-all for NVLink, which is TensorRT-LLM's, beside the all-gather.

A rank writes each token into the buffers of the ranks that hold one of its experts. Each of those has room for the
longest rank's tokens from every rank, and marks the rows that got none, so the host needs no count.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kimi_launch.kernels.moe.topk import Routing
from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module
from kimi_launch.workers.distributed.flashinfer.workspace import CommBackend, build_together
from kimi_launch.workers.distributed.group import Group, RunLocalExperts
from kimi_launch.workers.distributed.moe_dispatch import TokenDispatcher
from kimi_launch.workers.distributed.symmetric import VECTOR_BYTES
from kimi_launch.workers.distributed.trials import (
    CollectiveUnavailable,
    Timing,
    launch_together,
    time_together,
    together,
)
from kimi_launch.workers.spec.collectives import ROUTED_DISPATCH, size_classes
from kimi_launch.workers.spec.settings import EngineSettings

# This is the longest wait for a peer that FlashInfer allows. Its kernels then trap, but deadlines are the controller's.
PEER_DEADLINE_S = 24 * 60 * 60


class OneSidedDispatch:
    """This routed dispatch holds FlashInfer's workspace. Its calls share that, so they must not overlap."""

    def __init__(self, settings: EngineSettings, backend: CommBackend) -> None:
        moe_ep, moe = flashinfer_module("moe_ep"), settings.model.moe
        self._all_to_all = moe_ep.NVLinkOneSidedAlltoAll(
            moe_ep.BootstrapConfig(world_size=backend.Get_size(), rank=backend.Get_rank()),
            moe_ep.MoEEpCommParams(
                num_experts=moe.num_experts,
                top_k=moe.num_experts_per_token,
                max_tokens_per_rank=ROUTED_DISPATCH.max_tokens(settings),
                hidden_size=settings.model.expert_hidden_size,
                dtype=torch.bfloat16,
                invalid_expert_id=-1,
            ),
            moe_ep.NVLinkOneSidedConfig(comm_backend=backend, timeout_sec=PEER_DEADLINE_S),
        )
        # Whether it takes the steps of a size class, by the class's most tokens on a rank, in ascending order.
        self.is_chosen = dict.fromkeys(size_classes(ROUTED_DISPATCH.max_tokens(settings)), True)

    @property
    def name(self) -> str:
        return ROUTED_DISPATCH.name + ("" if all(self.is_chosen.values()) else "+nccl")

    def takes(self, sizes: Sequence[int]) -> bool:
        longest = max(sizes)
        return longest > 0 and next((chosen for limit, chosen in self.is_chosen.items() if longest <= limit), False)

    def __call__(self, local_experts: RunLocalExperts, x: Tensor, routing: Routing, sizes: Sequence[int]) -> Tensor:
        payloads = map(_packed, (x, routing.expert_ids, routing.weights))
        arrived = self._all_to_all.dispatch(*payloads, runtime_max_tokens_per_rank=max(sizes))
        partial_sums = local_experts(arrived.hidden_states, Routing(arrived.topk_ids, arrived.topk_weights))
        routed_sum: Tensor = self._all_to_all.combine(_packed(partial_sums))
        return routed_sum

    def close(self) -> None:
        self._all_to_all.destroy()


def _packed(rows: Tensor) -> Tensor:
    """FlashInfer takes only contiguous rows that start on a vector's boundary."""
    if rows.is_contiguous() and rows.data_ptr() % VECTOR_BYTES == 0:
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


def open_dispatch(
    settings: EngineSettings, group: Group, cpu_group: Group, device: torch.device, report: Callable[[Timing], None]
) -> OneSidedDispatch | None:
    """Tries and times the routed dispatch, on a group that has none. Returns None if NCCL is always faster."""
    routed = build_together(cpu_group, partial(OneSidedDispatch, settings))
    trial = _Trial(settings, routed, group, cpu_group, device)
    most, ranks = ROUTED_DISPATCH.max_tokens(settings), group.size
    uneven = [most * rank // (ranks - 1) for rank in range(ranks)]  # The first rank has no token.
    for seed, sizes in enumerate(([most] * ranks, uneven, [1] * ranks)):  # The later ones meet the first's stale rows.
        trial.check(sizes, seed)
    if not ROUTED_DISPATCH.is_named(settings):
        for tokens in routed.is_chosen:
            report(timing := trial.time(tokens))
            routed.is_chosen[tokens] = timing.fastest == ROUTED_DISPATCH.name
    if not any(routed.is_chosen.values()):
        together(cpu_group, routed.close)
        return None
    return routed


class _Trial:
    """The trial sets the routed dispatch against the all-gather and the reduce-scatter, at the model's shapes."""

    def __init__(
        self, settings: EngineSettings, routed: OneSidedDispatch, group: Group, cpu_group: Group, device: torch.device
    ) -> None:
        self._model, self._routed, self._device = settings.model, routed, device
        self._group, self._cpu_group = group, cpu_group
        self._held = settings.parallel_config.experts_of(group.rank, settings.model.moe.num_experts)

    def check(self, sizes: Sequence[int], seed: int) -> None:
        arguments = self._scale_by_held_weights, *self._tokens(sizes[self._group.rank], seed)
        expected = TokenDispatcher(self._group, [sizes])(*arguments).cpu()
        result = launch_together(self._cpu_group, partial(self._routed, *arguments, sizes), ROUTED_DISPATCH.way_out)
        together(self._cpu_group, partial(_require_equal, result, expected))

    def time(self, tokens: int) -> Timing:
        """The experts take no time here."""
        sizes, (x, routing) = [tokens] * self._group.size, self._tokens(tokens, seed=0)
        sums = x.new_zeros(sum(sizes), x.shape[1])
        arguments = lambda *_: sums, x, routing
        calls = {
            ROUTED_DISPATCH.replacement: partial(TokenDispatcher(self._group, [sizes]), *arguments),
            ROUTED_DISPATCH.name: partial(self._routed, *arguments, sizes),
        }
        return Timing(ROUTED_DISPATCH.key, tokens, time_together(self._cpu_group, calls, ROUTED_DISPATCH.way_out))

    def _tokens(self, count: int, seed: int) -> tuple[Tensor, Routing]:
        """Returns whole numbers so small that every sum is exact in BF16. As in a step, `x` is part of wider rows."""
        moe, width = self._model.moe, self._model.expert_hidden_size
        generator = torch.Generator().manual_seed(seed * self._group.size + self._group.rank)
        wider = torch.randint(-2, 3, (count, 2 * width), generator=generator).to(self._device, torch.bfloat16)
        ids = torch.rand(count, moe.num_experts, generator=generator).topk(moe.num_experts_per_token).indices
        weights = torch.randint(1, 5, ids.shape, generator=generator)
        return wider[:, :width], Routing(ids.to(self._device, torch.int32), weights.to(self._device, torch.float32))

    def _scale_by_held_weights(self, x: Tensor, routing: Routing) -> Tensor:
        """Stands in for the experts, as if each of them returned its input."""
        is_held = (routing.expert_ids >= self._held.start) & (routing.expert_ids < self._held.stop)
        return x * routing.weights.where(is_held, 0).sum(dim=1, keepdim=True).to(x.dtype)


def _require_equal(result: Tensor, expected: Tensor) -> None:
    if not torch.equal(result.cpu(), expected):
        raise CollectiveUnavailable("a trial dispatch differs from NCCL's")
