"""Hooks for real ranks. They live here so that a rank's own process can import them."""

import torch

from tests.support.workers.host_copies import units_of


def audit_restores(rank):
    """Require every restored unit to equal what was stored."""
    offload_worker, layout = rank.runner.offload_worker, rank.settings.parallel_config
    pools = {"pages": rank.kv_tensors.byte_views("mla_attention"), "states": rank.kv_tensors.byte_views("mamba")}
    owners, stored, restoring, before_step = layout.dcp_size, {}, {}, offload_worker.before_step

    device = rank.parallel_state.device

    def contents(kind, unit):
        return torch.cat(
            [torch.empty(0, dtype=torch.uint8, device=device), *(array[unit].flatten() for array in pools[kind])]
        )

    def own_units(transfer):
        for kind, unit, copy in units_of(transfer, owners):
            if kind == "states":
                yield kind, unit, copy
            elif unit % owners == rank.parallel_state.rank % owners:
                yield kind, unit // owners, copy

    def audited(orders):
        for kind, unit, _ in (unit for t in orders.transfers if not t.to_host for unit in own_units(t)):
            for array in pools[kind]:
                array[unit] = 255  # NaN, where the same bytes might still lie from before
        before_step(orders)
        if rank.parallel_state.device.type == "cuda":
            torch.cuda.synchronize()
        for page in (page // owners for page in orders.gathers if page % owners == rank.parallel_state.rank % owners):
            assert torch.equal(contents("pages", page), restoring.pop(page))
        for transfer in orders.transfers:
            for kind, unit, copy in own_units(transfer):
                if transfer.to_host:
                    stored[copy] = contents(kind, unit)
                elif kind == "pages":
                    restoring[unit] = stored[copy]  # whole only after its gather
                else:
                    assert torch.equal(contents(kind, unit), stored[copy])

    offload_worker.before_step = audited


def fail_restores_on_rank(failing_rank, rank):
    offload_worker, move = rank.runner.offload_worker, rank.runner.offload_worker._move

    def failing(*arguments, to_host):
        if not to_host and rank.parallel_state.rank == failing_rank:
            raise torch.OutOfMemoryError("no room to stage it")
        move(*arguments, to_host=to_host)

    offload_worker._move = failing
