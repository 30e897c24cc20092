"""This module says which of the graphs for prefills that a recipe asks for a rank can have."""

from kimi_launch.workers.spec.settings import EngineSettings


def prefill_graph_rows(settings: EngineSettings) -> tuple[int, ...]:
    """Torch's versions of KDA's prefill read a graph's tables back from the device, which no GPU can capture."""
    backends = settings.kernels.backends()
    reads_tables = settings.kernels.capability and "torch" in (backends["short_conv"], backends["kda_prefill"])
    return settings.cuda_graph_prefill_tokens if settings.cuda_graph_batch_sizes and not reads_tables else ()
