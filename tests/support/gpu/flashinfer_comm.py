"""Stand-ins for the native parts of FlashInfer's all-reduce and all-to-all: their kernels, and their mapped memory.

They move their data over a real gloo group, and restate the C++ launchers' checks. `record.fault` is called with the
name of each stage and its result, which it may spoil.
"""

from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch

from kimi_launch.workers.distributed.group import Group

GRANULE_BYTES = 2 * 2**20


def _granules(size):
    return -(-size // GRANULE_BYTES) * GRANULE_BYTES


def _require_packed(*tensors):
    assert all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in tensors)


def pretend_collectives(record):
    """`record.groups` must be given the process groups of `all_reduce` and `dispatch`."""
    record.groups, record.mapped_bytes, record.fault = {}, {}, lambda stage, result=None: None
    _pretend_all_reduce(record)
    _pretend_all_to_all(record)


def current_gpu():
    return patch.multiple(torch.cuda, current_device=lambda: 0, synchronize=lambda: None)


class _TorchOnCpu:
    def __getattr__(self, name):
        return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)


def _pretend_all_reduce(record):
    module, mnnvl = import_module("flashinfer.comm.trtllm_mnnvl_ar"), import_module("flashinfer.comm.mnnvl")

    class Memory(mnnvl.SymmDeviceMemory):
        def __init__(self, size, ranks, rank, device_index, backend):
            assert backend.allgather(rank) == list(range(ranks))
            record.fault("mapping")
            self.mc_ptr = backend.bcast(4096 if rank == 0 else None, root=0)
            self.uc_ptrs, self.uc_ptrs_dev, self._mapped = [8192] * ranks, 256, True
            self.SIGNAL_PAD_SIZE = mnnvl.SIGNAL_PAD_SIZE
            record.mapped_bytes["all_reduce"] = self.allocation_size = _granules(size + self.SIGNAL_PAD_SIZE)

        __del__ = lamport_initialize = lambda *_: None

    def kernel(x, multicast, peers, local, flags, ranks, rank, fuses_norm, with_pdl, one_shot, out, *_):
        group, (rows, width) = Group(record.groups["all_reduce"]), x.shape
        _require_packed(x, out)
        assert (ranks, rank, fuses_norm, out.shape) == (group.size, group.rank, False, x.shape)
        assert width * x.itemsize % 16 == 0
        assert width * x.itemsize <= 8 * 1024 * 16
        assert (ranks * rows if one_shot else 2 * -(-rows // ranks) * ranks) * width * x.itemsize <= flags[2].item()
        record.fault("launch")
        record.launches.append("one-shot" if one_shot else "two-shot")
        out.copy_(sum(group.all_gather(x).float()))
        record.fault(record.launches[-1], out)

    launcher = SimpleNamespace(trtllm_mnnvl_allreduce_fusion=kernel)
    mnnvl.SymmDeviceMemory, module.torch = Memory, _TorchOnCpu()
    module.gen_trtllm_mnnvl_comm_module = lambda: SimpleNamespace(build_and_load=lambda: launcher)


def _pretend_all_to_all(record):
    package = "flashinfer.moe_ep.backends.split.comm"
    module = import_module(f"{package}.nvlink_one_sided.communication")
    memory = import_module("flashinfer.comm.mnnvl").MnnvlMemory

    def map_memory(self, mapping, size):
        backend = memory.get_comm(mapping)
        assert backend.allgather(size) == [size] * mapping.world_size
        record.fault("mapping")
        record.mapped_bytes["dispatch"] = _granules(size)
        self.rows = torch.full((size,), 0xFF, dtype=torch.uint8).expand(mapping.world_size, -1)  # NaN in any float

    memory.__init__, memory.as_torch_strided_tensor = map_memory, lambda self, dtype: self.rows
    memory.initialize = lambda: None
    module.nvlink_platform_supported = import_module(f"{package}.nvlink_common").nvlink_platform_supported = lambda: 1
    module.get_nvlink_one_sided_alltoall_module = lambda: _AllToAll(record)
    module.layout_constants = lambda: _AllToAll.INDEX


class _AllToAll:
    """It has Blackwell's sentinel protocol, in which a token keeps its row, and the rows of others are left stale."""

    INDEX = SimpleNamespace(
        MAX_RANKS=256,
        MAX_PAYLOADS=4,
        WORKSPACE_ALIGNMENT=256,
        NUM_METAINFO_FIELDS=4,
        WORKSPACE_SIZE_INDEX=0,
        SENTINEL_MAX_RANKS=64,
        SENTINEL_MAX_TOP_K=22,
        SENTINEL_IDS_SENTINEL=0x88888888,
        SENTINEL_FORMAT_BF16=0,
    )

    def __init__(self, record):
        self._record = record

    def moe_a2a_sentinel_available(self):
        return True

    def moe_a2a_sentinel_row_bytes(self, payload_format, width, top_k):
        assert width % 8 == 0
        return 2 * width, 0, 1, 3 * 2 * width + 3 * 16 * -(-top_k // 4) + 8 * top_k

    def moe_a2a_get_workspace_layout(self, ranks, tokens, top_k, dispatch_bytes, combine_bytes, *rest):
        rest[-1].copy_(torch.tensor([8 * tokens * top_k + dispatch_bytes + combine_bytes, ranks, tokens, top_k]))

    def moe_a2a_sentinel_extend_workspace_layout(self, layout, tokens, payload_format, width):
        assert tokens == layout[2]
        layout[0] += layout[1] * tokens * self.moe_a2a_sentinel_row_bytes(payload_format, width, layout[3])[-1]

    def moe_a2a_initialize(self, workspace, layout, rank, ranks):
        assert workspace.shape == (ranks, layout[0])

    def moe_a2a_dispatch(self, ids, payloads, workspace, layout, slots, rank, ranks, top_k, num_experts, *rest):
        id_index, invalid_id, is_sentinel = rest[2:5]
        self._group = group = Group(self._record.groups["dispatch"])
        _require_packed(*payloads)
        assert (rank, ranks, ids.dtype, ids.shape[1], is_sentinel) == (group.rank, group.size, torch.int32, top_k, True)
        assert payloads[id_index] is ids
        assert len(ids) <= slots <= layout[2]
        self._record.launches.append("dispatch")
        padded = [torch.cat([each, each.new_full((slots - len(each), each.shape[1]), -1)]) for each in payloads]
        sent = [group.all_gather(each).flatten(0, 1) for each in padded]
        self._is_here = (sent[id_index] // (num_experts // ranks) == rank).any(dim=1)
        offsets, end = [], 0
        for index, rows in enumerate(sent):
            arrived = workspace[rank, end : end + rows.nbytes].view(rows.dtype).view(rows.shape)
            arrived[~self._is_here] = invalid_id if index == id_index else torch.nan
            arrived[self._is_here] = rows[self._is_here]
            self._record.fault(f"payload {index}", arrived)
            offsets.append(end)
            end += -(-rows.nbytes // 128) * 128
        return offsets, end, -1

    def moe_a2a_combine(self, partial_sums, tokens, workspace, layout, slots, rank, ranks, *rest):
        out = rest[7]
        _require_packed(partial_sums, out)
        assert partial_sums.shape == (ranks, slots, out.shape[1])
        self._record.launches.append("combine")
        read = partial_sums.flatten(0, 1).where(self._is_here[:, None], 0).float()
        out.copy_(self._group.reduce_scatter_rows(read, [slots] * ranks)[:tokens])
        self._record.fault("combine", out)
