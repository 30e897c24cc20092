"""A prefill rank opens its cache to the decode ranks, on each transport that the recipe allows."""

import logging

import torch
from torch import Tensor

from kimi_launch.workers.kv_connector.addresses import KVServerInfo
from kimi_launch.workers.kv_connector.gloo_transport import GlooServer
from kimi_launch.workers.kv_connector.nixl_transport import NixlServer
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings

logger = logging.getLogger(__name__)

TRIAL_ARRAY, TRIAL_BYTES = -1, 2**20  # After the cache's arrays comes one of known bytes.


class KVServer:
    """The server keeps its transports open for as long as it lives."""

    def __init__(self, settings: EngineSettings, sizes: PoolSizes, arrays: list[Tensor], host: str) -> None:
        arrays = [*arrays, trial_bytes(arrays[0].device)]
        self._nixl = None
        if settings.kv_transport != "torch":
            try:
                self._nixl = NixlServer(arrays)
            except Exception as error:
                require_no_nixl(settings, error)
        self._gloo = None if settings.kv_transport == "nixl" else GlooServer(arrays, host)
        self.info = KVServerInfo(
            settings, sizes, self._nixl.address if self._nixl else None, self._gloo.address if self._gloo else None
        )


def trial_bytes(device: torch.device) -> Tensor:
    return torch.arange(TRIAL_BYTES // 4, dtype=torch.int32, device=device).view(torch.uint8)


def require_no_nixl(settings: EngineSettings, error: Exception) -> None:
    """Raises if the recipe names NIXL, which has failed with this error. Otherwise it logs the error."""
    if settings.kv_transport == "nixl":
        raise LaunchError(
            f"disaggregation.transport=nixl cannot run: {type(error).__name__}: {error}\n"
            "  install it with `pip install nixl`, or set disaggregation.transport=torch"
        ) from error
    logger.warning("NIXL cannot run (%s: %s), so caches move over torch.distributed", type(error).__name__, error)
