"""Whenever an instance of `disaggregation` starts, it is linked with those of the other side, by a trial transfer."""

import asyncio
from collections.abc import Callable

from kimi_launch.orchestrator.cluster.protocol import Notice
from kimi_launch.orchestrator.controller.group.engine_group import TCP_BYTES_PER_S
from kimi_launch.orchestrator.controller.instance import Instance
from kimi_launch.workers.spec.errors import LaunchError


class KVLinks:
    """This object connects each decode instance to each prefill instance. The router uses only pairs that passed."""

    def __init__(self, tell: Callable[[Notice], None]) -> None:
        self._tell = tell
        self._started: dict[Instance, int] = {}  # with the start of each that was ready for a link

    async def connect(self, instance: Instance) -> None:
        """Links an instance with the others that are up. Of two that start together, the later makes the link."""
        role, self._started[instance] = instance.config.settings.role, instance.link.start
        others = [
            other
            for other, start in self._started.items()
            if other.config.settings.role != role and start == other.link.start
        ]
        pairs = [(instance, other) if role == "prefill" else (other, instance) for other in others]
        await asyncio.gather(*(self._link(*pair) for pair in pairs))

    def disconnect(self, instance: Instance) -> None:
        """Makes no more links with an instance that has failed, whose trials would only time out."""
        self._started.pop(instance, None)

    async def _link(self, prefill: Instance, decode: Instance) -> None:
        starts, pair = (
            (prefill.link.start, decode.link.start),
            f"from instance {prefill.index} to instance {decode.index}",
        )
        try:
            trial = await decode.group.connect_kv_source(prefill.index, starts[0], prefill.group.kv_servers)
        except LaunchError as failure:
            self._tell(Notice(f"a trial transfer {pair} failed, so no prompt is handed over that way: {failure}"))
            return
        if starts != (prefill.link.start, decode.link.start):
            return
        decode.link.sources.add(prefill.index)
        text = f"a trial transfer {pair} ran at {trial.bytes_per_s / 1e9:.2f} GB/s a rank, over {trial.transport}"
        slow = trial.bytes_per_s < TCP_BYTES_PER_S and decode.config.budget.gpu is not None
        if slow:
            text += ", which is TCP's speed; see that NIXL is installed, and that UCX finds the fast links"
        self._tell(Notice(text, warning=slow))
