"""This module says which graphs a rank has, where they are not simply those that its recipe lists."""

from dataclasses import replace

from kimi_launch.workers.spec.settings import EngineSettings

# A step with prefills runs eagerly if all replicas together would have more padding. The experts take every replica's.
MAX_PREFILL_PADDING = 256
MAX_TAPED_BATCH = 32  # Beyond it, Python is a small part of a CPU's step.


def with_tapes(settings: EngineSettings) -> EngineSettings:
    """Returns the settings of a CPU that replays its steps. Padding costs it dearly, so each batch size has a graph."""
    if settings.cuda_graph_batch_sizes:
        return settings
    sizes = range(1, 1 + min(MAX_TAPED_BATCH, settings.max_batch_size, settings.max_num_tokens))
    return replace(settings, cuda_graph_batch_sizes=tuple(sizes), cuda_graph_enable_padding=False)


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
