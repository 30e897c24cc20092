"""This module says which of the graphs for prefills that a recipe asks for a rank has."""

from kimi_launch.workers.spec.settings import EngineSettings

# A step with prefills runs eagerly if all replicas together would have more padding. The experts take every replica's.
MAX_PREFILL_PADDING = 256


def prefill_graph_rows(settings: EngineSettings) -> tuple[int, ...]:
    """Leaves out the sizes that one replica's prefill could not use, however many decodes the others have."""
    backends = settings.kernels.backends()
    # Torch's versions read the spans back from the device, which no graph can capture.
    reads_spans = settings.kernels.capability and "torch" in (backends["short_conv"], backends["kda_prefill"])
    if reads_spans or not settings.cuda_graph_batch_sizes:
        return ()
    others, decodes = settings.parallel_config.dp_size - 1, settings.max_batch_size * (1 + settings.max_draft_len)
    sizes = (rows for rows in settings.cuda_graph_prefill_tokens if rows <= settings.max_num_tokens)
    return tuple(rows for rows in sizes if others * (rows - decodes) <= MAX_PREFILL_PADDING)
