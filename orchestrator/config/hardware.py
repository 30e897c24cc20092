"""These are published facts about the GPUs that a recipe can name. None was measured by this project."""

from dataclasses import dataclass

GIB = 2**30


def size_text(size: float) -> str:
    """Returns a number of bytes as text, such as 100.8 GiB."""
    unit, scale = next(((u, s) for u, s in (("GiB", GIB), ("MiB", 2**20)) if abs(size) >= s), ("KiB", 2**10))
    return f"{size / scale:,.1f} {unit}"


@dataclass(frozen=True)
class Gpu:
    """This describes one kind of GPU, and the node that it usually comes in."""

    name: str
    memory_gib: float  # what PyTorch sees, which is 0.5 to 1.1 GiB below the driver's figure
    capability: tuple[int, int]
    bandwidth_tb_s: float
    bf16_tflop_s: int  # dense
    per_node: int
    nvlink_domain: int  # GPUs that reach each other without the network
    host_memory_gb: int = 2000  # assumed for its usual node, where the recipe gives no cluster.host_memory

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * GIB)


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("h100", 79.18, (9, 0), 3.35, 989, 8, 8),
        Gpu("h200", 139.80, (9, 0), 4.8, 989, 8, 8),
        Gpu("b200", 178.35, (10, 0), 7.7, 2250, 8, 8),
        Gpu("gb200", 184.31, (10, 0), 8.0, 2500, 4, 72, host_memory_gb=960),
        Gpu("b300", 267.69, (10, 3), 7.75, 2250, 8, 8),
        Gpu("gb300", 276.50, (10, 3), 8.0, 2500, 4, 72, host_memory_gb=960),
        # PyTorch's figure is not published: this is the driver's 97,887 MiB less the largest gap above.
        Gpu("rtx-pro-6000", 94.49, (12, 0), 1.79, 468, 8, 1),
    )
}
